"""The statements that fire a narrow join and claim from a parcel, and keys that are taken together.

Each must leave what the settle step would, row by row. No worker runs.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from sqlalchemy import event

from tests.support import PATIENCE, by_hand, task, vega
from tests.support.postgres import holding, on_postgres, someone_waits
from tests.support.stock import echo
from vega_celery import KeyHeld
from vega_celery.calls.joins import series
from vega_celery.lifecycle import values
from vega_celery.lifecycle.jobs import Job
from vega_celery.runtime import codec
from vega_celery.settle import building, cancelling
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import floors, parcels, shortcuts
from vega_celery.store.claims import Claimant
from vega_celery.store.parcels import Parcel

DIFFER_BY_RUN = {
    "id",
    "seq",
    "call",
    "parent_id",
    "root_id",
    "stripe",
    "claim",
    "cause_id",
    "doom_id",
    "key_slot",
    "key_turn",
}


@task(key="{name}")
def keyed(name, *_):
    return name


@pytest.fixture(autouse=True)
def _on_duty(bare):
    by_hand.report_for_duty()


def traces(site, join):
    def column(name, value):
        return value is not None if name in DIFFER_BY_RUN or name.endswith("_at") else value

    def of(task_id):
        [row] = site.sql("SELECT * FROM vega_tasks WHERE id = :id", id=task_id)
        history = site.sql("SELECT what, reason, attempt FROM vega_events WHERE task_id = :id ORDER BY seq", id=task_id)
        return {name: column(name, value) for name, value in row._mapping.items()} | {"history": history}

    return [of(node.snapshot.id) for node in join.tree().walk()]


def branches(join):
    return [node.snapshot for node in join.tree().children if node.snapshot.branch is not None]


@contextmanager
def statements():
    """Those that go through SQLAlchemy, as the settle step's do."""
    made, engine = [], vega.runtime.database.engine

    def note(connection, cursor, statement, *_):
        made.append(statement)

    event.listen(engine, "before_cursor_execute", note)
    yield made
    event.remove(engine, "before_cursor_execute", note)


def narrow(names=None, then=None, **options):
    signatures = [echo.s()] * 3
    return vega.wait_all(
        dict(zip(names, signatures, strict=True)) if names else signatures, then or echo.s(), **options
    )


# By name: whether one statement fires it, the join, and the last branch's value.
JOINS = {
    "a list": (True, narrow, {"é": [1]}),
    "a dict": (True, lambda: narrow(["左", 7, "a'\"\\"]), "x"),
    "names that are dropped": (True, lambda: narrow("abc", merge="list"), None),
    "an immutable then": (True, lambda: narrow(then=echo.si(1).set(queue="other", priority=3)), 1),
    "harmless options": (True, lambda: narrow(tolerate=1, cancel_rest=True, deadline=600, backup_after=600), 1),
    "a link and a compensation": (True, lambda: narrow(link=echo.s(), compensate=echo.s()), 1),
    "a large value": (False, narrow, "x" * 20_000),
    "a value that was not kept": (False, narrow, values.UNKEPT),
    "a flat merge": (False, lambda: narrow(merge="flat"), {"a": 1}),
    "no merge": (False, lambda: narrow(merge="none"), 1),
    "a quorum": (False, lambda: vega.wait_n(3, [echo.s()] * 3, echo.s()), 1),
    "a late then": (False, lambda: narrow(then=echo.s().set(countdown=600)), 1),
    "a chain as then": (False, lambda: narrow(then=echo.s() | echo.s()), 1),
    "no then": (False, lambda: vega.wait_all([echo.s()] * 3), 1),
    "a paused then": (False, lambda: (vega.pause("other"), narrow(then=echo.s().set(queue="other")))[1], 1),
    "a throttled then": (False, lambda: narrow(then=echo.s().set(throttle="9/s")), 1),
}


@on_postgres
def test_a_last_arrival_leaves_what_the_settle_step_would(bare, monkeypatch):
    def play(start, value):
        join = start()
        last, *others = map(by_hand.claim, branches(join))
        for claimed in others:
            by_hand.succeed(claimed, {claimed.branch: "ok"})
        bare.take_messages()
        with statements() as made:
            if isinstance(value, bytes):
                by_hand.end(last, Ending(How.RETURNED, value))
            else:
                by_hand.succeed(last, value)
        sent = [
            (it.body, it.headers["task"], it.properties["priority"])
            for it in bare.take_messages() + bare.take_messages("other")
        ]
        found = traces(bare, join)
        for row in found:
            row |= {name: bool(row[name]) for name in ("error", "error_text", "undo", "options", "successors")}
        return not made, found, sent

    short = {name: play(start, value) for name, (_, start, value) in JOINS.items()}
    vega.unpause("other")
    bare.take_messages("other")
    monkeypatch.setattr(shortcuts, "succeed", lambda *_, **__: set())
    for name, (is_short, start, value) in JOINS.items():
        assert (name, *short[name]) == (name, is_short, *play(start, value)[1:])


@on_postgres
def test_a_narrow_join_is_not_planned_at_each_arrival_beside_a_huge_one(bare):
    vega.map(echo.s().set(queue="nobody"), range(20_000))
    bare.sql("UPDATE vega_tasks SET state = 'success' WHERE branch IS NOT NULL")
    bare.sql("ANALYZE vega_tasks")
    bare.sql("UPDATE vega_tasks SET state = 'queued' WHERE branch IS NOT NULL")
    for _ in range(6):
        for branch in branches(narrow()):
            by_hand.succeed(by_hand.claim(branch), 1)
    counts = "SELECT max(custom_plans), sum(generic_plans) FROM pg_prepared_statements WHERE statement ~ 'int4s[e]nd'"
    custom, generic = vega.runtime.database.run(lambda connection: connection.exec_driver_sql(counts).one())
    assert custom <= 5 < generic  # PostgreSQL plans the first five in any case


@on_postgres
@pytest.mark.parametrize("meanwhile", ["another arrives", "the join is cancelled"])
def test_an_arrival_that_has_waited_for_a_lock_goes_by_what_has_happened_since(bare, meanwhile):
    join = vega.wait_all([echo.s()] * 2, echo.s())
    first, second = map(by_hand.claim, branches(join))
    bare.take_messages()
    with ThreadPoolExecutor() as threads:
        if meanwhile == "another arrives":
            with holding(bare.url, f"SELECT FROM vega_tasks WHERE id = '{second.id}' FOR UPDATE"):
                late = threads.submit(by_hand.succeed, second, 2)
                someone_waits(bare.url)
                by_hand.succeed(first, 1)
        else:
            by_hand.succeed(first, 1)

            def cancel(work):
                arrival = threads.submit(by_hand.succeed, second, 2)
                someone_waits(bare.url)
                cancelling.cancel(work, join.id)
                return arrival

            late = vega.runtime.apply(cancel, [second.stripe])
        late.result(PATIENCE)
    if meanwhile == "another arrives":
        assert (len(bare.take_messages()), codec.decode(by_hand.claim(join).input, None)) == (1, [1, 2])
    else:
        assert (join.snapshot().state, bare.take_messages()) == ("cancelled", [])


@on_postgres
@pytest.mark.parametrize("case", ["plain", "one is cancelled", "all are cancelled", "paused", "being swept", "taken"])
def test_a_claim_from_a_parcel_leaves_what_the_longer_way_would(bare, case):
    by = Claimant("token", by_hand.WORKER_ID, "host")
    database = vega.runtime.database

    def play(claim):
        vega.unpause("celery")
        join = vega.map(echo, range(100))
        [row] = bare.sql("SELECT * FROM vega_parcels WHERE task_id = :id AND low = 0", id=join.id)
        parcel = Parcel(**row._mapping)
        for branch in branches(join)[: {"one is cancelled": 1, "all are cancelled": 3}.get(case, 0)]:
            vega.handle(branch.id).cancel()
        if case == "paused":
            bare.sql("INSERT INTO vega_pauses VALUES ('celery', 0)")
        if case == "taken":
            vega.runtime.apply(lambda work: parcels.unpack(work, parcel.id))
        if case == "being swept":
            vega.runtime.commit(lambda work: work.defer(Job.SWEEP, work.row(join.id)), [])
        claimed, rest = claim(parcel) or ([], None)
        left = bare.sql("SELECT low, high FROM vega_parcels WHERE id = :id", id=parcel.id)
        found = traces(bare, join)
        bare.sql("DELETE FROM vega_deferred")
        return [(it.branch, it.epoch, row.payload) for it, row in claimed], rest and (rest[0].low, left), found

    short = play(lambda parcel: shortcuts.claim_from_parcel(database, parcel, 3, by, 0))
    if case in ("plain", "one is cancelled"):
        assert short == play(lambda parcel: parcels.claim(database, parcel.id, parcel.stripe, 3, by, False))
        assert len(short[0]) == (3 if case == "plain" else 2)
    else:
        assert short == play(lambda parcel: None)


@pytest.mark.parametrize("policy", ["queue", "drop", "replace", "latest", "share"])
def test_a_keyed_map_leaves_what_one_key_at_a_time_would(bare, monkeypatch, policy):
    def play(prefix):
        keyed.delay(f"{prefix} held")
        keyed.apply_async([f"{prefix} not due"], countdown=600)
        keyed.delay(f"{prefix} was held").cancel()
        names = [*range(60), "held", "not due", "was held", 0, 59, "twice", "twice", "twice"]
        join = vega.map(keyed.s().set(on_conflict=policy), [f"{prefix} {name}" for name in names], tolerate="all")
        found = [
            (it.key.removeprefix(prefix), it.state, it.reason, [event.state for event in vega.handle(it.id).events()])
            for it in vega.find(name=keyed.name, limit=None)
            if it.key.startswith(prefix)
        ]
        return found, join.snapshot().counts

    monkeypatch.setattr(floors, "_ONE_IN", 2)
    together = play("a")
    monkeypatch.setattr(building, "_keys_to_take", lambda *_: set())
    monkeypatch.setattr(series, "_template_from", lambda *_: None)
    assert together == play("b")


def test_free_keys_cost_no_statement_each_and_a_held_one_is_still_refused(bare, monkeypatch):
    def count(names):
        with statements() as made:
            join = vega.map(keyed, names)
        join.cancel()
        return len(made)

    monkeypatch.setattr(floors, "_ONE_IN", 1)
    count(["old 1", "old 2"])
    monkeypatch.setattr(floors, "_ONE_IN", 1 << 40)
    assert count(["old 1", "old 2", *range(38)]) == count(["new 1", "new 2"])
    monkeypatch.setattr(floors, "_ONE_IN", 1)
    holder = keyed.delay("held")
    keyed.delay("held").cancel()  # the floor is now above the holder's slot
    with pytest.raises(KeyHeld) as refusal:
        vega.map(keyed.s().set(on_conflict="raise"), ["free", "held"])
    assert refusal.value.holder.id == holder.id
