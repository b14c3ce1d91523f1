"""While a session holds a snapshot, PostgreSQL keeps the index entries of every task that has had a key."""

from collections import deque
from contextlib import closing, contextmanager, suppress

import psycopg
import pytest
from sqlalchemy import event

from tests.conftest import open_site, require
from tests.support import by_hand, lines, vega
from tests.support.pgbouncer import PgBouncer
from tests.support.stock import echo
from vega_celery import KeyHeld
from vega_celery.settle import pruning
from vega_celery.store import floors, keys

on_postgres = pytest.mark.parametrize("bare", ["postgres"], indirect=True)

# The unique index reads the table for each duplicate that it checks, which only the count of blocks shows.
WORK = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FILTER (WHERE relkind = 'i'),
    sum(pg_stat_get_xact_blocks_fetched(oid))
FROM pg_class WHERE relname IN ('vega_tasks', 'vega_tasks_holders', 'vega_tasks_contenders', 'vega_key_floors_pkey')"""
ROUNDS = 30


@pytest.fixture(autouse=True)
def eager_floors(monkeypatch):
    """Fewer tasks then show the same thing."""
    monkeypatch.setattr(floors, "_ONE_IN", 3)


@contextmanager
def snapshot(site):
    with psycopg.connect(site.url) as session:
        session.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        session.execute("SELECT count(*) FROM vega_tasks")
        yield


def work_of(rounds):
    """The index entries and the blocks that the transactions of `rounds()` read."""
    engine, totals, began = vega.runtime.database.engine, [0, 0], []

    def before(connection, cursor, statement, *_):
        raw = connection.connection.dbapi_connection
        if raw.info.transaction_status.name != "INTRANS":
            return
        if not began:
            began.extend(raw.execute(WORK).fetchone())
        if statement in ("COMMIT", "ROLLBACK"):
            totals[:] = [
                sum_ + now - then for sum_, now, then in zip(totals, raw.execute(WORK).fetchone(), began, strict=True)
            ]
            began.clear()

    event.listen(engine, "before_cursor_execute", before)
    rounds()
    event.remove(engine, "before_cursor_execute", before)
    return totals


def assert_flat(site, one_round):
    def rounds():
        for _ in range(ROUNDS):
            one_round()

    site.vega.migrate()
    with snapshot(site):
        early = work_of(rounds)
        rounds()
        rounds()
        late = work_of(rounds)
    assert min(early) > 0
    assert 2 * late[0] <= 3 * early[0] and late[1] <= 2 * early[1], (early, late)


def start(**options):
    with suppress(KeyHeld):
        return echo.apply_async(key="hot", **options)


@on_postgres
@pytest.mark.parametrize("policy", ["queue", "drop", "replace", "latest", "share", "raise"])
def test_a_key_that_is_free_at_each_call(bare, policy):
    assert_flat(bare, lambda: by_hand.succeed(by_hand.claim(start(on_conflict=policy))))


@on_postgres
@pytest.mark.parametrize("limit", [1, 3])
def test_a_long_line_behind_holders_that_never_end(bare, limit):
    for _ in range(limit - 1):
        start(key_limit=limit)
    start(key_limit=limit, countdown=3600)
    line = deque(start(key_limit=limit) for _ in range(100))

    def one_round():
        line.append(start(key_limit=limit))
        by_hand.succeed(by_hand.claim(line.popleft()))

    assert_flat(bare, one_round)


@on_postgres
def test_a_line_whose_head_stands_still_while_others_give_up(bare):
    start(), start()
    assert_flat(bare, lambda: start().cancel())


@on_postgres
@pytest.mark.parametrize("policy", ["latest", "replace"])
@pytest.mark.parametrize("countdown", [None, 3600])
def test_newcomers_that_put_out_the_last_one(bare, policy, countdown):
    by_hand.claim(start())
    assert_flat(bare, lambda: start(on_conflict=policy, countdown=countdown))


@on_postgres
def test_joins_that_hold_the_key_beside_one_that_is_not_due(bare):
    vega.wait_all([echo.s()], key="hot", countdown=3600)

    def one_round():
        vega.wait_all([echo.s()], key="hot").cancel()
        start(on_conflict="drop")

    assert_flat(bare, one_round)


@pytest.mark.parametrize("waiter", ["task", "join"])
def test_a_waiter_that_is_not_due_is_found_after_the_floor_has_risen(bare, waiter):
    early = start(countdown=3600) if waiter == "task" else vega.wait_all([echo.s()], key="hot", countdown=3600)
    for _ in range(10):
        start().cancel()
    assert start(on_conflict="drop").snapshot().reason == "dedupe"
    start(on_conflict="latest")
    assert early.snapshot().reason == "orphaned-intent"


def mishaps(site):
    def roll_back(work):
        for key in ("limit 1", "limit 3") * 5:
            keys.standing(work, key)
        raise KeyError

    def one(chance):
        mishap = chance.randrange(12)
        if mishap == 0:
            with suppress(KeyError):
                vega.runtime.apply(roll_back)
        elif mishap == 1:
            site.sql("DELETE FROM vega_key_floors")

    return one


@pytest.mark.parametrize("limit", [1, 3])
def test_limit_and_order_hold_through_rollbacks_and_lost_floors(bare, limit):
    lines.assert_first_in_first_out(bare, limit, [lines.here], 100, mishaps(bare))


def test_limit_and_order_hold_behind_pgbouncer(request, databases, tmp_path):
    require("pgbouncer")
    url = databases.create()
    request.addfinalizer(lambda: databases.drop(url))
    with closing(PgBouncer(url)) as pooler, open_site(request, tmp_path, "postgres", pooler.start().url) as site:
        lines.assert_first_in_first_out(site, 3, [lines.here], 100, mishaps(site))


@on_postgres
def test_a_sequence_that_is_set_back_gives_no_second_holder(bare, monkeypatch):
    monkeypatch.setattr(floors, "_ONE_IN", 1)
    bare.sql("SELECT setval('vega_tasks_seq_seq', 1000)")
    start().cancel()
    bare.sql("SELECT setval('vega_tasks_seq_seq', 1)")
    line = [start() for _ in range(3)]
    line[0].cancel()
    assert [it.snapshot().state for it in line] == ["cancelled", "queued", "parked:coordinator"]


@on_postgres
def test_floors_are_pruned(bare, monkeypatch):
    monkeypatch.setattr(floors, "_ONE_IN", 1)
    start().cancel()
    for age, dry_run, left in ((3600, False, 1), (0, True, 1), (0, False, 0)):
        pruning.prune(vega.runtime.database, age, dry_run)
        assert len(bare.sql("SELECT key FROM vega_key_floors")) == left
