"""`vega.transaction`: tasks that commit, or roll back, with the application's own data."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from tests.support import PATIENCE, crashes, current, path, probe, reaches, task, until, vega
from tests.support.faults import WIDE
from tests.support.stock import echo, fail, gated, record
from vega_celery import SetupError, UnknownTask

WORKER = ("--concurrency", "3")
# On SQLite the caller's transaction is the only writer, so nothing can happen beside it.
on_postgres = pytest.mark.parametrize("_shared_site", ["postgres"], indirect=True)
NEW_ORDER = text("INSERT INTO orders VALUES (1)")


@task
def counts_orders():
    return current.site.sql("SELECT count(*) FROM orders")[0][0]


@task
def places_an_order():
    with current.site.engine().begin() as connection, vega.transaction(connection):
        return echo.delay("child")


@pytest.fixture
def engine(site):
    site.sql("CREATE TABLE IF NOT EXISTS orders (id integer)")
    site.sql("DELETE FROM orders")
    engine = site.engine()
    yield engine
    engine.dispose()


@pytest.fixture(params=["connection", "session", "scoped session"])
def target(request, engine):
    makers = {"connection": engine.connect, "session": lambda: Session(engine)}
    target = makers.get(request.param, lambda: scoped_session(sessionmaker(engine)))()
    yield target
    target.close()


@pytest.fixture
def connection(engine):
    with engine.connect() as connection:
        yield connection


def stored_state(target, handle):
    return target.scalar(text("SELECT state FROM vega_tasks WHERE id = :id"), {"id": handle.id})


def assert_unknown(*handles):
    for handle in handles:
        with pytest.raises(UnknownTask):
            vega.handle(handle.id)


def commit_and_die():
    with current.site.engine().connect() as connection, vega.transaction(connection):
        probe.note("ids", vega.wait_all([echo.s(1)], then=record.s()).id)
        connection.connection.dbapi_connection.commit()  # behind SQLAlchemy's back, so no hook of the product runs
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_task_has_its_id_at_once_and_runs_after_the_commit(target):
    with vega.transaction(target):
        handle = counts_orders.delay()
    target.execute(NEW_ORDER)
    assert stored_state(target, handle) == "idle"
    assert_unknown(handle)
    target.commit()
    assert handle.get(PATIENCE) == 1
    assert path(handle) == ["idle", "queued", "running", "success"]


def test_a_rollback_leaves_nothing_and_the_next_transaction_works(target):
    with vega.transaction(target):
        lost = [record.delay("lost"), vega.map(record, ["lost"] * WIDE)]
        target.rollback()
        kept = record.delay("kept")
        target.commit()
        lost.append(record.delay("lost"))
        target.rollback()
    assert kept.get(PATIENCE) == "kept"
    assert_unknown(*lost)
    assert probe.notes("record") == ["kept"]


def test_a_savepoint_takes_only_its_own_tasks_back(target):
    target.execute(NEW_ORDER)
    with vega.transaction(target):
        before = echo.delay("before")
        with pytest.raises(KeyError), target.begin_nested():
            undone = record.delay("undone")
            raise KeyError
        with target.begin_nested():
            released = echo.delay("released")
    assert_unknown(released)
    target.commit()
    assert (before.get(PATIENCE), released.get(PATIENCE)) == ("before", "released")
    assert_unknown(undone)


def test_a_released_savepoint_falls_with_its_transaction(target):
    target.execute(NEW_ORDER)
    with target.begin_nested(), vega.transaction(target):
        handle = record.delay()
    target.rollback()
    assert_unknown(handle)


def test_the_commit_starts_the_tasks_with_no_worker_up(bare):
    engine = bare.engine()
    with engine.begin() as connection, vega.transaction(connection):
        handle = echo.delay()
    reaches(handle, "queued")
    assert until(bare.take_messages)[0].headers["id"] == handle.id
    engine.dispose()


def test_tasks_run_though_the_caller_dies_right_after_the_commit(site):
    crashes.call_and_die(site, commit_and_die)
    assert vega.handle(probe.notes("ids")[0]).get(PATIENCE) == [1]
    assert probe.notes("record") == [[1]]


def test_a_call_after_the_block_is_not_in_the_transaction(connection):
    with vega.transaction(connection):
        pass
    handle = echo.delay(1)
    connection.rollback()
    assert handle.get(PATIENCE) == 1


def test_joins_dependencies_and_parents_may_name_tasks_of_the_same_transaction(connection):
    with vega.transaction(connection):
        first = record.delay("first")
        second = record.apply_async(["second"], after=first, parent=first)
        nested = {"lent": second, "map": vega.map.s(echo, range(WIDE)), "chain": echo.s(3) | echo.s()}
        join = vega.wait_all(nested, then=echo.s())
    connection.commit()
    assert join.get(PATIENCE) == {"lent": "second", "map": list(range(WIDE)), "chain": 3}
    assert (probe.notes("record"), second.snapshot().parent_id) == (["first", "second"], first.id)


def test_tasks_take_their_key_in_the_order_of_the_calls(connection):
    with vega.transaction(connection):
        handles = [record.apply_async([number], key="k") for number in range(5)]
    connection.commit()
    handles[-1].get(PATIENCE)
    assert probe.notes("record") == list(range(5))


def test_a_dependency_that_had_failed_cancels_the_task_after_the_commit(connection):
    failed = fail.delay()
    reaches(failed, "error")
    with vega.transaction(connection):
        handle = record.apply_async(after=failed)
    connection.commit()
    assert handle.when_cancelled(PATIENCE) == "dep-failure"


def test_a_countdown_is_kept(connection):
    with vega.transaction(connection):
        handle = echo.apply_async(countdown=3600)
    connection.commit()
    snapshot = reaches(handle, "queued")
    assert (snapshot.due_at - snapshot.created_at).total_seconds() == pytest.approx(3600)


def test_a_body_can_commit_a_child_and_return_it(site):
    parent = places_an_order.delay()
    assert parent.get(PATIENCE) == "child"
    assert [node.snapshot.data for node in parent.tree().children] == ["child"]


def test_a_scope_waits_for_a_task_that_was_committed_inside_it(connection, monkeypatch):
    # The caller's own look for committed rows is a race with the block's end. Here it always loses.
    monkeypatch.setattr("vega_celery.runtime.background.call_later", lambda delay, job: None)
    with vega.scope() as scope, vega.transaction(connection):
        member = gated.delay("member")
        connection.commit()
    probe.noted("member")
    assert scope.snapshot().state == "parked:deps"
    probe.release("member")
    scope.get(PATIENCE)
    assert member.snapshot().state == "success"


def test_an_id_that_exists_gives_the_existing_task(connection):
    existing = record.delay("first")
    with vega.transaction(connection):
        assert record.apply_async(["again"], task_id=existing.id).id == existing.id
    connection.commit()
    assert (existing.get(PATIENCE), probe.notes("record")) == ("first", ["first"])


@pytest.mark.parametrize("policy", ["share", "raise"])
def test_policies_that_answer_at_the_call_are_refused(connection, policy):
    with vega.transaction(connection):
        with pytest.raises(ValueError, match=policy):
            echo.apply_async(key="k", on_conflict=policy)
        with pytest.raises(ValueError, match=policy):
            vega.wait_all([echo.s().set(key="k", on_conflict=policy)])


def test_a_call_that_raises_writes_nothing_and_leaves_the_transaction_usable(site, connection):
    before = site.sql("SELECT count(*) FROM vega_tasks")
    connection.execute(NEW_ORDER)
    with vega.transaction(connection):
        with pytest.raises(UnknownTask):
            echo.apply_async(after="invented")
        with pytest.raises(UnknownTask):
            vega.wait_all([*(record.s(item) for item in range(WIDE)), echo.s().set(after="invented")])
    connection.commit()
    assert site.sql("SELECT count(*) FROM vega_tasks") == before
    assert site.sql("SELECT count(*) FROM orders") == [(1,)]


def test_a_connection_to_another_database_is_refused_and_stays_usable(site, request, tmp_path):
    engines = [create_engine(f"sqlite:///{tmp_path}/other.sqlite3")]
    if site.is_postgres:
        engines.append(create_engine(request.getfixturevalue("databases").url.replace("://", "+psycopg://", 1)))
    for other in engines:
        with other.connect() as connection:
            with pytest.raises(SetupError, match="not to vega's database"), vega.transaction(connection):
                pass
            assert connection.scalar(text("SELECT 1")) == 1
        other.dispose()


def test_only_a_session_or_a_connection_is_taken(engine):
    with pytest.raises(TypeError, match="session or connection"), vega.transaction(engine):
        pass


@on_postgres
def test_an_open_transaction_holds_up_neither_a_cancel_nor_a_key_nor_a_dependency(connection):
    parent, dependency = gated.delay("parent"), gated.delay("dependency")
    with vega.transaction(connection):
        child = record.apply_async(["child"], parent=parent)
        dependent = record.apply_async(["dependent"], after=dependency, key="k")
    parent.cancel()
    probe.release("dependency")
    assert echo.apply_async([1], after=dependency, key="k").get(PATIENCE) == 1
    connection.commit()
    assert (child.when_cancelled(PATIENCE), dependent.get(PATIENCE)) == ("parent", "dependent")
    assert probe.notes("record") == ["dependent"]


@on_postgres
def test_a_key_in_a_transaction_that_rolls_back_is_never_shared(connection):
    with vega.transaction(connection):
        uncommitted = echo.apply_async([1], key="k")
    second = echo.apply_async([2], key="k", on_conflict="share")
    connection.rollback()
    assert second.id != uncommitted.id
    assert second.get(PATIENCE) == 2


@on_postgres
def test_replacing_two_keys_in_opposite_orders_leaves_one_survivor_each(engine):
    handles = {"a": [], "b": []}
    with engine.connect() as one, engine.connect() as other, ThreadPoolExecutor(2) as threads:
        for connection, key in ((one, "a"), (other, "b"), (one, "b"), (other, "a")):
            with vega.transaction(connection):
                handles[key].append(gated.apply_async([key], key=key, on_conflict="replace"))
        list(threads.map(lambda connection: connection.commit(), (one, other)))
    for rivals in handles.values():
        until(lambda rivals=rivals: sorted(it.snapshot().state for it in rivals) == ["cancelled", "running"])
        assert {it.snapshot().reason for it in rivals} == {"dedupe", None}


@on_postgres
def test_two_transactions_that_start_one_id_together_both_commit(site, engine):
    def start(connection):
        connection.execute(NEW_ORDER)
        with vega.transaction(connection):
            return record.apply_async([1], task_id="order-42")

    waiting = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'transactionid'"
    with engine.connect() as one, engine.connect() as other, ThreadPoolExecutor(1) as threads:
        start(one)
        second = threads.submit(start, other)
        until(lambda: second.done() or site.sql(waiting))
        one.commit()
        handle = second.result(PATIENCE)
        other.commit()
    assert (handle.get(PATIENCE), probe.notes("record")) == (1, [1])
    assert site.sql("SELECT count(*) FROM orders") == [(2,)]


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_the_store_may_have_its_own_schema_and_the_connection_keeps_its_options(bare):
    bare.configure(vega_schema="jobs")
    engine = bare.engine(execution_options={"schema_translate_map": {None: "shop"}})
    with engine.begin() as connection, vega.transaction(connection):
        handle = echo.delay()
        assert connection.get_execution_options()["schema_translate_map"][None] == "shop"
    reaches(handle, "queued")
    engine.dispose()
