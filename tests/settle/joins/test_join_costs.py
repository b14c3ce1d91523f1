"""Costs that must not grow with a join's width or a key's line, and arrivals that race. No worker runs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from sqlalchemy import event

from tests.support import path, vega
from tests.support.joined import children, counts
from tests.support.stock import echo
from vega_celery.runtime import codec
from vega_celery.settle import attempts
from vega_celery.store import floors, shortcuts
from vega_celery.store.claims import Claimant
from vega_celery.worker import running

ROWS_READ = "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables"


@contextmanager
def cost(site):
    """The statements of the block, and their effort: rows read in PostgreSQL's transactions, or SQLite's steps."""
    spent, engine = SimpleNamespace(statements=[], effort=0, start=None), vega.runtime.database.engine

    def tick():
        spent.effort += 1

    def before(connection, cursor, statement, *_):
        if "pg_try_advisory" not in statement:  # not needed when two random ids happen to share a stripe
            spent.statements.append(statement)
        raw = connection.connection.dbapi_connection
        if not site.is_postgres:
            raw.set_progress_handler(tick, 10)
        elif spent.start is None:
            spent.start = raw.execute(ROWS_READ).fetchone()[0]
        elif statement == "COMMIT":
            spent.effort, spent.start = spent.effort + raw.execute(ROWS_READ).fetchone()[0] - spent.start, None

    event.listen(engine, "before_cursor_execute", before)
    try:
        yield spent
    finally:
        event.remove(engine, "before_cursor_execute", before)
        engine.dispose()


def assert_flat(small, large):
    assert len(large.statements) == len(small.statements) > 0
    assert large.effort <= 2 * small.effort + 20


def claim(task_id):
    by = Claimant(task_id, "test", "test")
    return vega.runtime.apply(lambda work: attempts.claim(work, task_id, 0, by))


def succeed(claimed, value=None):
    running.commit(vega.runtime, claimed, attempts.Ending(attempts.How.RETURNED, codec.encode(value, "json")))


def branch(site, join, number):
    where = {"join": join.id, "number": number}
    return vega.handle(
        site.sql("SELECT id FROM vega_tasks WHERE parent_id = :join AND branch = :number", **where)[0][0]
    )


def test_key_costs_the_same_with_a_short_line_and_a_long_one(bare, monkeypatch):
    monkeypatch.setattr(floors, "is_due", lambda number: False)  # a floor rises now and then, with a statement
    costs = []
    for waiters in (10, 500):
        key = f"line of {waiters}"
        line = vega.map(echo.s().set(key=key), range(waiters), tolerate="all")
        holder = claim(branch(bare, line, 0).id)
        with cost(bare) as handing_over:
            succeed(holder)
        assert [branch(bare, line, n).snapshot().state for n in (1, 2)] == ["queued", "parked:coordinator"]
        with cost(bare) as joining:
            echo.apply_async(key=key)
            echo.apply_async(key=key, on_conflict="drop")
        costs.append((handing_over, joining))
    for small, large in zip(*costs, strict=True):
        assert_flat(small, large)


def test_arrivals_and_counts_cost_the_same_in_a_small_join_and_a_wide_one(bare):
    costs = []
    for width in (10, 3000):
        join = vega.map(echo, range(width), max_parallel=2, tolerate="all")
        first, second = claim(branch(bare, join, 0).id), branch(bare, join, 1)
        with cost(bare) as arriving:
            succeed(first)
            second.cancel()
        with cost(bare) as counting:
            assert counts(join) == (1, 1, width - 2)
        costs.append((arriving, counting))
    for small, large in zip(*costs, strict=True):
        assert_flat(small, large)


def test_wide_map_is_written_and_cancelled_in_a_fixed_number_of_statements_a_page(bare):
    echo.delay().cancel()  # a process's first call also prepares the store
    statements = []
    for width in (100, 3000):
        with cost(bare) as spent:
            vega.map(echo, range(width)).cancel()
        statements.append(len(spent.statements))
    assert statements[0] <= 20 and statements[1] <= 3 * 30


def test_wide_map_is_resumed_without_a_statement_for_each_item(bare):
    join = vega.map(echo, range(300))
    join.cancel()
    with cost(bare) as spent:
        assert counts(join.resume()) == (0, 0, 300)
    assert len(spent.statements) < 100


def test_last_two_arrivals_together_dispatch_then_once(bare):
    barrier = threading.Barrier(2)

    def arrive(claimed, value):
        barrier.wait()
        succeed(claimed, value)

    with ThreadPoolExecutor(2) as pool:
        for _ in range(30):
            for start in (vega.wait_all, vega.wait_one):
                join = start([echo.s(), echo.s()], then=echo.s())
                list(pool.map(arrive, [claim(it.id) for it in children(join)], "ab"))
                assert (path(join), counts(join)) == (["idle", "parked:deps", "queued"], (2, 0, 0))


@pytest.mark.parametrize(("merge", "reads"), [("none", False), (None, True)])
def test_a_join_reads_its_branches_values_only_to_merge_them(bare, merge, reads):
    join = vega.wait_all([echo.s()], merge=merge)
    last = claim(branch(bare, join, 0).id)
    with cost(bare) as firing:
        succeed(last, "value")
    assert join.snapshot().state == "success"
    assert any("vega_tasks.result" in statement for statement in firing.statements) is reads


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_a_small_join_whose_reply_is_lost_is_written_once(bare, monkeypatch):
    write = shortcuts.write_new_tree
    monkeypatch.setattr(shortcuts, "write_new_tree", lambda *given: write(*given) and write(*given))
    join = vega.wait_all({"a": echo.s("\0 text"), "b": echo.s()}, label="order")
    assert [path(handle) for handle in (join, *(vega.handle(it.id) for it in children(join)))] == [
        ["idle", "parked:deps"]
    ] + [["idle", "queued"]] * 2
    assert len(vega.find()) == 3
