PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint chaos bench

demo: .venv/.product
	@$(BIN)/vega demo

test: .venv/.test
	$(BIN)/python -m pytest -q -n 4 --dist loadfile --ignore tests/matrix $(ARGS)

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
