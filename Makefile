PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, which should not each compile the source.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m pytest -q -n 4 --dist loadfile

.PHONY: demo test faults lint chaos bench

demo: .venv/.product
	@$(BIN)/vega demo

test: .venv/.test
	$(PYTEST) --ignore-glob '*/faults' --ignore tests/chaos --ignore tests/machine --ignore tests/upgrade --ignore tests/matrix --ignore tests/adoption $(ARGS)

faults: .venv/.test
	$(PYTEST) tests/faults tests/*/faults tests/machine tests/chaos tests/upgrade tests/adoption $(ARGS)

chaos: .venv/.test
	$(BIN)/python -m tests.chaos $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.product: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --editable .
	@touch $@

.venv/.test: .venv/.product
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --group test
	@touch $@

.venv/.lint: .venv/.test
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --group lint
	@touch $@

.venv/.bench: .venv/.test
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --group bench
	@touch $@
