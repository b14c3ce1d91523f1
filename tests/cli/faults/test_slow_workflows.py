"""Workflows with many steps or parks, and promises through each entry point. They are too slow for `make test`."""

import json
import sys
from pathlib import Path

from sqlalchemy import insert

from tests.cli import flows
from tests.cli.flows import lines
from tests.cli.test_scale import counting
from tests.django.projects import Project, on_postgres, on_sqlite
from tests.support import PATIENCE, vega
from tests.support.commands import child, report, run
from tests.web.conftest import Page, client_of
from vega_celery.store.schema import steps

MODULES = flows.MODULES
PROGRAMS = Path(sys.executable).parent


def lengthen(site, handle, total):
    """Adds steps to the record, of which the 5,000th call is the slowest."""
    common = {"task_id": handle.id, "kind": "step", "name": "more", "answer": "value", "generation": 0, "at": 1.0}
    rows = [
        {
            **common,
            "number": number,
            "digest": str(number),
            "ended_run": False,
            "is_recent": False,
            "took": 9.0 if number == 4999 else 0.0,
        }
        for number in range(len(handle.steps()), total)
    ]
    site.vega.runtime.database.transact(lambda transaction: transaction.connection.execute(insert(steps), rows))
    site.sql("UPDATE vega_tasks SET calls = :total WHERE id = :id", total=total, id=handle.id)


def test_a_record_of_10000_steps_folds_to_its_failures_its_slowest_and_its_latest(site, monkeypatch):
    handle = flows.counts.delay(30)
    handle.get(PATIENCE)

    def reads():
        with counting(monkeypatch) as sizes:
            for command in ("tree", "timeline", "show", "why"):
                run(site, command, handle.id)
        return len(sizes), max(sizes) < 20

    short = reads()
    lengthen(site, handle, 10_000)
    assert reads() == short == (short[0], True)
    top = report(site, "tree", handle.id)
    assert {6, 5000, 9998, 9999, 10_000} <= {it["number"] for it in top["steps"]}
    left_out = 10_000 - len(top["steps"])
    assert lines(site, "tree", handle.id)[-1] == f"└─ … {left_out:,} more steps and waits: {left_out:,} success"
    assert f"{left_out:,} more steps and waits" in Page(client_of(site).get(f"/tasks/{handle.id}")).text
    assert len(lines(site, "tree", handle.id, "--all")) == 10_001


def test_a_tree_costs_the_same_reads_however_many_workflows_it_has(site, monkeypatch):
    def reads(workflows):
        join = vega.wait_all([flows.counts.s(steps) for steps in [2, 25] * workflows])
        join.get(PATIENCE)
        with counting(monkeypatch) as sizes:
            assert run(site, "tree", join.id).count("more steps") == workflows
        return len(sizes)

    assert reads(1) == reads(9)


def test_a_workflow_that_parks_often_is_drawn_as_mostly_parked(site):
    handle = flows.sleeps.delay(0.05, 40)
    handle.get(100)
    # Each park lasts an hour longer.
    parks = "SELECT count(*) FROM vega_events it WHERE it.task_id = :id AND what = 'parked:deps' AND it.seq < e.seq"
    site.sql(f"UPDATE vega_events AS e SET at = at + 3600 * ({parks}) WHERE task_id = :id", id=handle.id)
    site.sql("UPDATE vega_tasks SET finished_at = finished_at + 3600 * parks WHERE id = :id", id=handle.id)
    bar = run(site, "timeline", handle.id).splitlines()[1]
    assert 1 <= bar.count("█") <= 2 and bar.count("▒") > 40


def test_a_promise_is_decided_through_vega_and_celery_vega(site, tmp_path):
    (tmp_path / "shop.py").write_text(
        "import celery, vega_celery\napp = celery.Celery('site')\n"
        f"app.conf.update({site.conf!r})\nvega_celery.Vega(app)\n"
    )
    resolved, rejected = flows.waits.delay("yes"), flows.waits.delay("no")
    with (
        child(PROGRAMS / "vega", "-A", "shop", "resolve", "yes", "[1]", "--json", cwd=tmp_path) as alone,
        child(PROGRAMS / "celery", "-A", "shop", "vega", "reject", "no", "why", "--json", cwd=tmp_path) as in_celery,
    ):
        assert [json.loads(it.ends())["decided"] for it in (alone, in_celery)] == [True, True]
    assert (resolved.get(PATIENCE), str(rejected.get(PATIENCE, propagate=False))) == ([1], "why")


def test_a_promise_is_decided_through_manage_py(request, site, tmp_path):
    if site.is_postgres:
        databases = request.getfixturevalue("databases")
        url = databases.create()
        request.addfinalizer(lambda: databases.drop(url))
    project = Project(tmp_path, on_postgres(url) if site.is_postgres else on_sqlite(tmp_path))
    project.manage("migrate")
    assert project.manage("vega", "resolve", "paid", '{"cents": 5}').startswith("resolved: the promise paid.")
    assert project.manage("vega", "reject", "paid", "no").startswith("too-late: ")
    assert json.loads(project.manage("vega", "show", "paid", "--json"))["data"] == {"cents": 5}
