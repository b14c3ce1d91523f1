"""With `task_always_eager`, everything runs inside the call, from a store of its own."""

import asyncio
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from celery import Celery, chain, chord, group, signals
from celery.exceptions import TimeoutError
from celery.result import EagerResult, task_join_will_block
from sqlalchemy import create_engine, text

from tests.app.inline.bakery import (
    add,
    app,
    bodies,
    call,
    doubled,
    errback,
    fail,
    flaky,
    note,
    starting,
    total,
    untracked,
    vega,
)
from tests.support import PATIENCE, path
from vega_celery import Failure, JoinFailed, KeyHeld, TaskCancelled, Vega, current_context
from vega_celery.settle import attempts


@pytest.fixture(autouse=True)
def eager(log):
    app.conf.update(task_always_eager=True, task_eager_propagates=False)
    yield
    findings = vega.check()
    app.conf.task_always_eager = False
    assert findings == []


def test_a_task_has_run_when_delay_returns_and_the_result_backend_is_left_alone():
    handle = add.delay(1, 2)
    assert (handle.state, handle.get()) == ("SUCCESS", 3)
    assert path(handle) == ["idle", "queued", "running", "success"]
    assert app.backend.get(app.backend.get_key_for_task(handle.id)) is None


def test_a_body_has_its_request_and_its_context():
    def body():
        context, request = current_context(), call.request
        context.progress(1, 2)
        call.update_state(state="BAKING", meta={"done": 2, "total": 2})
        return [context.id, request.id, request.called_directly, context.meta, request.headers["tenant"]]

    handle = starting(body, meta={"a": 1}, headers={"tenant": "t1"})
    assert handle.get() == [handle.id, handle.id, False, {"a": 1}, "t1"]
    assert handle.snapshot().progress.done == 2


def test_an_error_waits_in_the_handle_unless_it_is_to_propagate():
    with pytest.raises(ValueError, match="burnt"):
        fail.apply_async(throw=True)
    handle = fail.delay()
    assert handle.state == "FAILURE"
    app.conf.task_eager_propagates = True
    with pytest.raises(ValueError, match="burnt"):
        fail.delay()
    with pytest.raises(ValueError, match="burnt"):
        starting(lambda: fail.delay() and None)
    assert flaky.delay(2).get() == "worked"


def test_a_link_that_raises_is_not_left_owed_to_a_later_call():
    app.conf.task_eager_propagates = True
    handle = add.apply_async((1, 2), link=fail.s())
    assert handle.get() == 3
    assert vega.find(limit=1)[0].state == "error"
    rows = vega.runtime.database.run(lambda it: it.execute(text("SELECT report_at FROM vega_tasks")).scalars().all())
    assert set(rows) == {None}


def test_countdowns_and_retry_delays_are_skipped(log):
    assert note.apply_async(["late"], countdown=3600).get() == "late"
    assert vega.wait_all([add.s(1, 2)], countdown=3600).get() == [3]
    assert flaky.delay(3).get() == "worked"
    assert log == ["late", (1, 0), (2, 1), (3, 2)]
    with pytest.raises(ConnectionError):
        flaky.delay(9).get()


def test_joins_fire():
    assert vega.wait_all([add.s(1, 2), add.s(1, 1) | add.s(5)], then=total.s()).get() == 10
    assert vega.wait_one([fail.s(), add.s(1, 1)]).get() == 2
    assert vega.wait_n(1, {"a": fail.s(), "b": add.s(1, 1)}).get() == {"b": 2}
    assert vega.map(add.s(1), range(70), max_parallel=3).get() == list(range(1, 71))
    assert vega.map(add.s(1), range(70), then=total.s(), deadline=3600, backup_after=0).get() == sum(range(1, 71))
    with vega.open_join(then=total.s()) as join:
        assert join.add(add.s(1, 2)).get() == 3
        join.add(add.delay(2, 2))
    assert join.get() == 7


def test_a_failed_join_compensates_and_resumes(log):
    assert isinstance(vega.wait_all([fail.s()], tolerate=1).get()[0], Failure)
    join = vega.wait_all([add.s(1, 1), fail.s()], then=note.s(), compensate=note.s())
    with pytest.raises(JoinFailed):
        join.get()
    [[value, failure]] = log
    assert (value, str(failure.error)) == (2, "burnt")
    log.clear()

    def works_the_second_time():
        log.append("tried")
        return 1 / (len(log) - 1)

    assert starting(works_the_second_time).resume().get() == 1


def test_a_returned_handle_gives_its_outcome():
    handle = starting(lambda: vega.wait_all([add.s(1, 2), add.s(3, 4)], then=total.s()))
    assert handle.get() == 10
    assert len(list(handle.tree().walk())) == 4
    assert starting(lambda: call.replace(add.s(1, 2) | add.s(4))).get() == 7
    assert starting(lambda: call.replace(group(add.s(1, 2), add.s(3, 4)))).get() == [3, 7]


def test_a_blocking_wait_in_a_body_is_refused_as_on_a_worker():
    with pytest.raises(RuntimeError, match="Return the handle"):
        starting(lambda: add.delay(1, 2).get()).get()


def test_a_key_is_held_while_the_body_runs(log):
    def holder():
        note.apply_async(["successor"], key="oven")
        log.append(note.apply_async(["twin"], key="oven", on_conflict="drop", parent=None).snapshot().reason)
        with pytest.raises(KeyHeld):
            note.apply_async(key="oven", on_conflict="raise", parent=None)
        note.apply_async(["stranger"], key="oven", parent=None)
        log.append("holder")

    starting(holder, key="oven").get()
    assert log == ["dedupe", "holder", "successor", "stranger"]


def test_a_scope_ends_with_its_block_and_releases_what_waits_for_it(log):
    with vega.scope() as scope:
        inside = note.delay("inside")
        after = note.apply_async(["after"], after=scope, parent=None)
        with pytest.raises(TimeoutError, match="it waits for something"):
            after.get()
    assert (inside.snapshot().parent_id, scope.state, log) == (scope.id, "SUCCESS", ["inside", "after"])
    with vega.scope() as scope:
        scope.cancel()
        assert note.delay("never").when_cancelled() == "parent"


def test_a_body_sees_a_cancel():
    def body():
        vega.handle(current_context().id).cancel()
        current_context().signal.sleep(PATIENCE)

    with pytest.raises(TaskCancelled):
        starting(body).get()


def test_canvas_mixes_tracked_and_untracked_tasks(log):
    assert chain(add.s(1, 2), untracked.s(), add.s(4)).delay().get() == 7
    assert group(add.s(1, 2), untracked.s(5)).delay().get() == [3, 5]
    assert chord([add.s(1, 2), untracked.s(5)], total.s()).delay().get() == 8
    assert chain(add.s(1, 1), vega.wait_all.s([add.s(1), add.s(2)]), total.s()).delay().get() == 7
    with pytest.raises(ValueError, match="burnt"):
        chain(fail.s(), note.s()).delay().get()
    log.clear()
    add.apply_async((1, 2), link=[note.s(), untracked.s()])
    failed = fail.apply_async(link=note.s(), link_error=[errback.s(), note.s()])
    assert log == [3, ("untracked", 3), ("errback", "ValueError('burnt')"), failed.id]


def test_branches_with_links_do_not_nest(log):
    branches = [add.s(number, 0).set(link=note.s()) for number in range(80)]
    assert vega.wait_all(branches).get() == log == list(range(80))


def test_an_async_body_runs_also_when_the_caller_has_a_loop():
    async def test():
        value = await doubled.delay(2)
        await asyncio.sleep(0)
        return value

    assert (doubled.delay(1).get(), asyncio.run(test())) == (2, 4)


def test_tasks_run_inside_a_transaction_that_never_commits_and_see_its_rows(tmp_path):
    engine = create_engine(f"sqlite:///{tmp_path}/own.sqlite3")
    with engine.connect() as connection:
        connection.execute(text("CREATE TABLE orders (id)"))
        connection.execute(text("INSERT INTO orders VALUES (7)"))
        with vega.transaction(connection):
            assert starting(lambda: connection.scalar(text("SELECT id FROM orders"))).get() == 7
    engine.dispose()


def test_an_interrupted_body_frees_its_key():
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        starting(interrupted, key="door")
    assert add.apply_async((1, 2), key="door").get() == 3


def test_each_thread_runs_its_own_tasks(log):
    first_runs, second_runs, first_is_done = threading.Event(), threading.Event(), threading.Event()

    def branch(name):
        log.append((name, threading.get_ident()))
        if name == "a1":
            first_runs.set()
            assert second_runs.wait(PATIENCE)
        elif name == "b1":
            second_runs.set()
            assert first_is_done.wait(PATIENCE)

    def caller(*names):
        vega.wait_all([call.s("branch", name) for name in names]).get()
        first_is_done.set()
        return threading.get_ident()

    bodies["branch"] = branch
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(caller, "a1", "a2")
        assert first_runs.wait(PATIENCE)
        second = pool.submit(caller, "b1", "b2")
    assert log == [("a1", first.result()), ("b1", second.result()), ("a2", first.result()), ("b2", second.result())]
    assert not task_join_will_block()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_has_a_store_of_its_own():
    def child():
        assert vega.find() == []
        assert add.apply_async((1, 2), label="child's").get() == 3

    add.delay(1, 2)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(PATIENCE)
    assert (process.exitcode, vega.find(label="child's")) == (0, [])


def test_a_task_tracked_by_name_stays_celerys_own_eager_task_but_can_be_a_branch():
    other = Celery("other", set_as_current=False)
    other.conf.update(task_always_eager=True, vega_track=["legacy"])
    others = Vega(other)

    @other.task(name="legacy", shared=False)
    def legacy(value):
        return value

    result = legacy.delay(1)
    assert (type(result), result.get()) == (EagerResult, 1)
    assert others.wait_all([legacy.s(1), legacy.s(2)]).get() == [1, 2]


def test_a_long_line_of_joins_does_not_exhaust_the_stack():
    pages = iter(range(120))

    def page():
        if next(pages, None) is None:
            raise LookupError("no such page")
        return vega.wait_all([call.s("page")])

    handle = starting(page)
    with pytest.raises(JoinFailed, match="no such page"):
        handle.get()
    assert not vega.find(state=["queued", "running", "cancelling"])


def test_celery_is_not_told_of_a_retry_that_could_not_be_stored(monkeypatch):
    heard = []

    def on_retry(request, **_):
        heard.append(request.id)

    signals.task_retry.connect(on_retry)
    try:
        retried = flaky.delay(2)
        monkeypatch.setattr(attempts, "_retry", mock.Mock(side_effect=RuntimeError("the row cannot be written")))
        failed = flaky.delay(2)
    finally:
        signals.task_retry.disconnect(on_retry)
    assert (retried.state, failed.state) == ("SUCCESS", "FAILURE")
    assert heard == [retried.id]


def test_a_coroutines_call_has_run_when_it_returns():
    async def main():
        handle = await add.adelay(1, 2)
        return [snapshot.data async for snapshot in handle.watch()]

    assert asyncio.run(main()) == [3]
