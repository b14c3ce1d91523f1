"""The pages on the lifecycle, cancellation and settings say what the code does."""

import ast
import re
import subprocess
import sys
from dataclasses import asdict, fields
from pathlib import Path

import pytest
from celery import Celery

from tests.support import PATIENCE, vega
from vega_celery import CancelReason, Snapshot, State
from vega_celery.lifecycle.states import TRANSITIONS
from vega_celery.runtime.settings import Settings
from vega_celery.store import schema

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def table(page, heading):
    """The cells of the table whose first column has that heading."""
    rows = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", (DOCS / page).read_text(), re.MULTILINE)[1]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows.splitlines()]


def names(page, heading):
    return {name for row in table(page, heading) for name in re.findall("`(.*?)`", row[0])}


def test_the_diagram_is_the_transition_table():
    (diagram,) = blocks("lifecycle.md", "mermaid")
    drawn = re.findall(r"(\w+) --> (\w+)", diagram)
    allowed = [(old.replace(":", "_"), new.replace(":", "_")) for old in TRANSITIONS for new in TRANSITIONS[old]]
    assert sorted(drawn) == sorted(allowed)


def test_the_tables_name_what_exists():
    assert names("lifecycle.md", "State") == set(State)
    assert names("cancellation.md", "Reason") == set(CancelReason)
    assert names("lifecycle.md", "Snapshot fields") == {field.name for field in fields(Snapshot)}
    assert names("lifecycle.md", "Columns of `vega_tasks`") <= set(schema.tasks.c.keys())


def test_the_defaults_are_the_codes():
    documented = {row[0].strip("`"): ast.literal_eval(row[1].strip("`")) for row in table("settings.md", "Setting")}
    defaults = {f"vega_{name}": value for name, value in asdict(Settings.of(Celery(set_as_current=False))).items()}
    assert defaults.items() <= documented.items()


def test_the_settings_example_runs(tmp_path):
    subprocess.run([sys.executable, "-c", *blocks("settings.md", "python")], cwd=tmp_path, check=True, timeout=PATIENCE)
    assert (tmp_path / "shop.sqlite3").exists()


def examples():
    return ast.parse("".join(blocks("lifecycle.md", "python") + blocks("cancellation.md", "python"))).body


def run(statements):
    exec(compile(ast.Module(statements, []), "docs", "exec"), {"__name__": "shop", "vega": vega})


def define_the_examples_tasks():
    run([it for it in examples() if isinstance(it, ast.FunctionDef | ast.ImportFrom)])


@pytest.mark.parametrize("bare", ["sqlite"], indirect=True)
def test_the_examples_run(bare):
    bare.start_worker(prelude=define_the_examples_tasks)
    run(examples())
    bare.app.tasks["shop.add"].apply_async([1, 2], countdown=3600)
    assert bare.sql(*blocks("lifecycle.md", "sql")) == [("shop.add", "queued", 1)]
