"""`vega_runtime`: nothing runs until it is drained, and time passes when the test says so."""

import asyncio
import re
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
from celery import chain, group
from celery.exceptions import NotRegistered, TimeoutError
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine

from tests.app.inline.bakery import add, app, doubled, errback, fail, flaky, note, starting, total, vega
from tests.support import path
from vega_celery import JoinFailed, SetupError, current_context
from vega_celery.testing import isolated

pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True)
def checked(vega_runtime, log):
    yield
    assert vega.check() == []


def test_a_task_waits_until_it_is_drained(vega_runtime):
    handle = add.delay(1, 2)
    with pytest.raises(TimeoutError, match="call drain"):
        handle.get()
    assert (vega_runtime.drain(), handle.get(), vega_runtime.drain()) == (1, 3, 0)


def test_draining_runs_what_it_makes_due_in_order(vega_runtime, log):
    join = starting(lambda: vega.wait_all([note.s(1), doubled.s(1) | note.s()], then=total.s()))
    after = note.apply_async(["after"], after=join)
    assert vega_runtime.drain() == 6
    assert (join.get(), after.get(), log) == (3, "after", [1, 2, "after"])


def test_a_wide_map_is_drained(vega_runtime):
    join = vega.map(add.s(1), range(250))
    assert (vega_runtime.drain(), join.get()) == (250, list(range(1, 251)))


def test_a_cancel_before_the_drain_stops_the_tree(vega_runtime, log):
    join = vega.wait_all([note.s(1), note.s(2)], then=note.s())
    assert (join.cancel(), vega_runtime.drain(), log) == ("cancelled", 0, [])
    assert [node.snapshot.reason for node in join.tree().walk()] == ["abort", "parent", "parent"]


def test_a_cancel_reaches_a_running_body(vega_runtime):
    def body():
        assert not current_context().signal.aborted
        handle.cancel()
        current_context().signal.raise_if_aborted()

    handle = starting(body)
    vega_runtime.drain()
    assert path(handle) == ["idle", "queued", "running", "cancelling", "cancelled"]


def test_countdowns_and_etas_fall_due_in_order(vega_runtime, log):
    note.apply_async(["day"], eta=datetime.now(timezone.utc) + timedelta(days=1))
    note.apply_async(["two hours"], countdown=7200)
    starting(lambda: note.apply_async(["90 minutes"], countdown=1800), countdown=3600)
    assert (vega_runtime.advance(3000), log) == (0, [])
    assert (vega_runtime.advance(timedelta(seconds=4200)), log) == (3, ["90 minutes", "two hours"])
    assert (vega_runtime.advance(timedelta(hours=22)), log[-1]) == (1, "day")


def test_a_retry_waits_for_its_delay(vega_runtime):
    handle = flaky.delay(3, countdown=600)
    assert (vega_runtime.drain(), handle.snapshot().state) == (1, "queued")
    assert (vega_runtime.advance(1200), handle.get()) == (2, "worked")


def test_a_deadline_decides_the_join(vega_runtime):
    branches = [add.s(1, 1), note.s().set(countdown=7200)]
    strict, tolerant = vega.wait_all(branches, deadline=3600), vega.wait_all(branches, deadline=3600, tolerate=1)
    assert vega_runtime.advance(7200) == 2
    with pytest.raises(JoinFailed):
        strict.get()
    assert tolerant.get()[0] == 2 and isinstance(tolerant.get()[1].error, TimeoutError)


def test_time_that_passes_counts_for_expiry(vega_runtime):
    stale = note.apply_async(countdown=7200, expires=3600)
    assert (vega_runtime.advance(7200), stale.when_cancelled()) == (0, "abort")
    fresh = note.apply_async(countdown=1800, expires=3600)
    assert (vega_runtime.advance(7200), fresh.state) == (1, "SUCCESS")


def test_a_key_debounces(vega_runtime, log):
    for number in range(3):
        note.apply_async([number], key="save", on_conflict="replace", countdown=600)
        vega_runtime.advance(300)
    vega_runtime.advance(300)
    assert log == [2]


def test_chains_groups_and_links_of_tracked_tasks_are_drained(vega_runtime, log):
    chained, grouped = chain(add.s(1, 2), add.s(4)).delay(), group(add.s(1, 1), add.s(2, 2)).delay()
    broken = chain(fail.s().on_error(errback.s()), note.s()).delay()
    starting(lambda: add.delay(2, 3), link=note.s())
    vega_runtime.drain()
    assert (chained.get(), grouped.get(), log) == (7, [2, 4], [("errback", "ValueError('burnt')"), 5])
    with pytest.raises(ValueError, match="burnt"):
        broken.get()


def test_a_transaction_counts_only_if_it_commits(vega_runtime, log):
    engine = create_engine("sqlite://")
    with engine.connect() as connection:
        with connection.begin(), vega.transaction(connection):
            note.delay("kept")
            with connection.begin_nested() as savepoint:
                note.delay("undone")
                savepoint.rollback()
            assert vega_runtime.drain() == 0
        with connection.begin() as transaction, vega.transaction(connection):
            note.delay("rolled back")
            transaction.rollback()
    engine.dispose()
    assert (vega_runtime.drain(), log) == (1, ["kept"])


def test_it_overrides_eager_mode(vega_runtime, monkeypatch):
    monkeypatch.setitem(app.conf, "task_always_eager", True)
    handle = add.delay(1, 2)
    assert (handle.ready(), vega_runtime.drain(), handle.get()) == (False, 1, 3)


def test_a_task_that_is_not_registered_fails(vega_runtime, monkeypatch):
    handle = add.delay(1, 2)
    monkeypatch.delitem(app.tasks, add.name)
    assert vega_runtime.drain() == 0
    assert isinstance(handle.result, NotRegistered)


def test_each_use_starts_empty_and_leaves_the_real_store_in_place(vega_runtime, monkeypatch):
    outer = note.delay()
    for _ in range(2):
        with isolated() as inner:
            assert vega.find() == list(vega.subscribe(follow=False)) == []
            note.apply_async(task_id="same", key="same", on_conflict="raise")
    with pytest.raises(RuntimeError, match="not the active one"):
        inner.drain()
    assert [snapshot.id for snapshot in vega.find()] == [outer.id]
    with monkeypatch.context() as patch, pytest.raises(SetupError, match="/no/such/folder"):
        patch.setattr("vega_celery.app.inline.isolation.IsolatedStore.active", None)
        vega.find()


@pytest.mark.parametrize("time", [-1, "soon", float("inf"), float("nan")])
def test_a_wrong_length_of_time_is_refused(vega_runtime, time):
    with pytest.raises((TypeError, ValueError), match="time must"):
        vega_runtime.advance(time)


def test_the_examples_in_the_docs_pass_in_a_project_with_no_conftest(pytester):
    page = (Path(__file__).parents[3] / "docs/testing.md").read_text()
    for name, source in re.findall(r"```python\n# (\w+)\.py\n(.*?)```", page, re.DOTALL):
        pytester.makepyfile(**{name: source})
    result = pytester.runpytest_subprocess("-p", "no:celery", "-p", "no:hypothesispytest")
    result.assert_outcomes(passed=len(re.findall(r"def test_", page)))
    assert list(pytester.path.glob("*.sqlite3*")) == []


def test_a_coroutines_transaction_starts_its_tasks_with_the_commit(vega_runtime, tmp_path):
    async def main():
        engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/own")
        async with engine.connect() as connection:
            for end in (connection.rollback, connection.commit):
                async with vega.transaction(connection):
                    handles = [await add.adelay(1, 2), add.delay(3, 4)]
                await end()
        await engine.dispose()
        return handles

    handles = asyncio.run(main())
    with pytest.raises(TimeoutError, match="drain"):
        list(handles[0].watch())
    assert (vega_runtime.drain(), [handle.get() for handle in handles]) == (2, [3, 7])
