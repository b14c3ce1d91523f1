"""`.delay()` checks its arguments and gives `Handle[T]`, whether or not the user has Celery's stubs."""

import subprocess
import sys
from pathlib import Path

import pytest

SAMPLES = Path(__file__).with_name("typed_samples.py")
# No sample touches these, and reading them would be most of mypy's work.
UNREAD = ["sqlalchemy", "alembic", "kombu", "billiard", "amqp", "redis", "django", "click", "rich", "pydantic"]


@pytest.mark.parametrize("unread", [UNREAD, [*UNREAD, "celery"]], ids=["with stubs", "without stubs"])
def test_mypy_follows_a_task_from_its_arguments_to_its_result(tmp_path, unread):
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\n"
        f"[mypy-{','.join(f'{name}.*' for name in unread)}]\n"
        "follow_imports = skip\nfollow_imports_for_stubs = True\nignore_missing_imports = True\n"
    )
    options = ["--config-file", tmp_path / "mypy.ini", "--cache-dir", tmp_path]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", *options, SAMPLES], cwd=SAMPLES.parents[2], capture_output=True, text=True
    )
    assert checked.stdout + checked.stderr == "Success: no issues found in 1 source file\n"
