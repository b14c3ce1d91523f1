"""Trees too wide or too deep to read whole."""

import json
from contextlib import contextmanager

from sqlalchemy import insert

from tests.support.commands import report, run
from tests.support.stock import echo
from vega_celery.inspection import folding
from vega_celery.store.database import Database
from vega_celery.store.schema import tasks


def seed(site, parents, state_of=lambda task_id: "success"):
    """Writes a tree from {id: parent's id}, with no history."""
    site.is_damaged = True
    inner, root_id = set(parents.values()), next(iter(parents))
    common = {"name": "step", "root_id": root_id, "stripe": 0, "created_at": 1.0}
    rows = [
        {**common, "id": task_id, "parent_id": parent_id, "state": state_of(task_id), "has_children": task_id in inner}
        for task_id, parent_id in parents.items()
    ]
    site.vega.runtime.database.transact(lambda transaction: transaction.connection.execute(insert(tasks), rows))


@contextmanager
def counting(monkeypatch):
    """The number of rows that each read brought back."""
    sizes, real = [], Database._run

    def counted(database, work, *settings):
        result = real(database, work, *settings)
        sizes.append(len(result))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Database, "_run", counted)
        yield sizes


def test_a_join_costs_the_same_reads_however_wide(bare, monkeypatch):
    def reads(width):
        join = bare.vega.map(echo, range(width))
        with counting(monkeypatch) as sizes:
            assert run(bare, "tree", join.id).endswith(f"… {width - 2:,} more: {width - 2:,} queued\n")
        return len(sizes), max(sizes)

    assert reads(30) == reads(3000)


def test_a_tree_10000_deep_is_drawn_in_a_few_reads(bare, monkeypatch):
    seed(bare, {f"t{depth}": f"t{depth - 1}" if depth else None for depth in range(10_001)})
    with counting(monkeypatch) as sizes:
        lines = run(bare, "tree", "t0").splitlines()
    assert len(sizes) < 30
    assert len(lines) == 10_001 and max(map(len, lines)) < 100
    assert lines[-1].split() == ["10000…", "✓", "step", "success", "t10000"]

    # Python's own parser would recurse, so the nesting is taken apart by hand.
    *levels, end = run(bare, "tree", "t0", "--json").split(', "children": [')
    assert [json.loads(level + "}")["id"] for level in levels] == [f"t{depth}" for depth in range(10_001)]
    assert end == "]}" * 10_001 + "\n"


def test_a_bushy_tree_is_bounded_and_opens_where_the_trouble_is(bare):
    ids = [f"t{number:0{depth}}" for depth in (1, 2, 3, 4) for number in range(10**depth)]
    seed(bare, {"t": None} | {it: it[:-1] for it in ids}, lambda it: "running" if "t9876".startswith(it) else "success")
    top = folding.load(bare.vega.runtime, "t")
    nodes = [node for _, node in top.walk()]
    assert len(nodes) < 600
    assert "t9876" in [node.snapshot.id for node in nodes]
    inner = [node for node in nodes if len(node.snapshot.id) < 5]
    assert {len(node.children) + sum(node.folded.values()) for node in inner} == {10}
    assert len(report(bare, "tree", "t98", "--all")["children"][9]["children"]) == 10


def test_a_task_that_runs_inside_a_fold_keeps_a_watch_going(bare):
    parents = {"top": None, "child": "top", "grandchild": "child"}
    seed(bare, parents, lambda it: "running" if it == "grandchild" else "success")
    runtime = bare.vega.runtime
    assert not folding.has_stopped(runtime, folding.load(runtime, "top", depth=0))
    bare.sql("UPDATE vega_tasks SET state = 'success'")
    assert folding.has_stopped(runtime, folding.load(runtime, "top", depth=0))
