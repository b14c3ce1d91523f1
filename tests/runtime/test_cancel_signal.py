"""What a running body sees of a cancel, and how its way of leaving decides its end."""

import asyncio
import time

import pytest
from celery.exceptions import Ignore, Reject
from sqlalchemy import event

from tests.support import PATIENCE, path, probe, reaches, task, until, vega
from tests.support.stock import echo, gated, record
from vega_celery import Aborted, Progress, current_context


def leave(self, how):
    if how == "raises":
        raise ValueError("it broke")
    if how == "retries":
        raise self.retry(countdown=0)
    if how == "ignores":
        raise Ignore
    if how == "requeues":
        raise Reject(requeue=True)
    return record.apply_async(parent=None, countdown=3600) if how == "returns a handle" else "done"


@task(bind=True)
def sees_it(self, by, how):
    signal = current_context().signal
    probe.note("body", [signal.aborted, signal.reason])
    try:
        if by == "reading":
            until(lambda: signal.aborted)
        elif by == "sleeping":
            signal.sleep(3600)
        else:
            until(signal.raise_if_aborted)
    except Aborted as aborted:
        probe.note("raised", aborted.reason)
    probe.note("seen", signal.reason)
    return leave(self, how)


@task(bind=True)
def looks_too_early(self, how):
    current_context().signal.raise_if_aborted()
    gated("body", heed=False)
    return leave(self, how)


@task(autoretry_for=(Exception,), default_retry_delay=0)
def swallows_exceptions():
    try:
        gated("body")
    except Exception:
        probe.note("swallowed")


@task
def describes_its_context():
    context = current_context()
    context.progress(1, 2)
    context.signal.raise_if_aborted()
    context.signal.sleep(0)
    return [context.id, context.attempt, context.meta, context.signal.aborted, context.signal.reason]


@task
def calls_plainly():
    return describes_its_context()


@task(tracked=False)
def calls_from_an_untracked_task():
    probe.note("context", describes_its_context())


@task
def counts_down(number):
    return number and number + counts_down(number - 1)


@task
def counts_statements(turns):
    context, engine, statements = current_context(), vega.runtime.database.engine, []

    def count(*call):
        statements.append(call[2])

    event.listen(engine, "before_cursor_execute", count)
    for turn in range(turns):
        context.signal.raise_if_aborted()
        context.progress(turn + 1, turns)
        assert not context.signal.aborted
    probe.hold("counted")
    event.remove(engine, "before_cursor_execute", count)
    return len(statements)


@task
async def adds_slowly(one, other):
    await asyncio.sleep(0)
    current_context().progress(1, 1)
    return [one + other, current_context().id, echo.delay().snapshot().parent_id]


@task(autoretry_for=(ValueError,), default_retry_delay=0, max_retries=1)
async def fails_slowly():
    await asyncio.sleep(0)
    raise ValueError(f"attempt {current_context().attempt}")


@task
async def sleeps(then):
    try:
        probe.note("body")
        await asyncio.sleep(3600)
    except asyncio.CancelledError:
        await asyncio.sleep(0.05)
        probe.note("unwound", current_context().signal.reason)
        if then == "raises":
            raise
    return "done"


@task
async def checks_without_awaiting():
    gated("body")


@task
async def never_awaits():
    gated("body", heed=False)
    return "done"


@task
async def delegates_slowly():
    return echo.delay("inner")


@task
async def doubles(number):
    return number * 2


@task
async def awaits_plainly():
    return await doubles(2)


@task
def runs_a_coroutine_plainly():
    return asyncio.run(doubles(3))


@task
def naps():
    began = time.monotonic()
    current_context().signal.sleep(0.05)
    return time.monotonic() - began


def cancelled_in_its_body(handle):
    probe.noted("body")
    assert handle.cancel() == "requested"
    return handle


@pytest.mark.parametrize("by", ["reading", "sleeping", "asking it to raise"])
def test_the_signal_tells_the_body_why(site, by):
    parent = echo.apply_async(countdown=3600)
    handle = sees_it.apply_async([by, "returns"], parent=parent)
    assert probe.noted("body") == [[False, None]]
    parent.cancel()
    assert handle.when_cancelled(PATIENCE) == "parent"
    assert (probe.notes("seen"), probe.notes("raised")) == (["parent"], [] if by == "reading" else ["parent"])


@pytest.mark.parametrize("how", ["returns", "raises", "retries", "returns a handle", "ignores", "requeues"])
def test_a_body_that_saw_the_signal_ends_cancelled_however_it_leaves(site, how):
    handle = cancelled_in_its_body(sees_it.delay("reading", how))
    snapshot = reaches(handle, "cancelled")
    assert (snapshot.reason, snapshot.data, snapshot.error) == ("abort", None, None)
    assert path(handle) == ["idle", "queued", "running", "cancelling", "cancelled"]


@pytest.mark.parametrize(
    ("how", "end"),
    [
        ("returns", "success"),
        ("raises", "error"),
        ("retries", "cancelled"),
        ("requeues", "cancelled"),
        ("returns a handle", "cancelled"),
    ],
)
def test_a_body_that_did_not_see_it_keeps_its_outcome_but_goes_no_further(site, how, end):
    handle = cancelled_in_its_body(looks_too_early.delay(how))
    probe.release("body")
    assert reaches(handle, end).reason == ("abort" if end == "cancelled" else None)
    assert path(handle) == ["idle", "queued", "running", "cancelling", end]


def test_neither_except_exception_nor_autoretry_swallows_it(site):
    snapshot = reaches(cancelled_in_its_body(swallows_exceptions.delay()), "cancelled")
    assert (snapshot.attempt, probe.notes("swallowed")) == (1, [])


def test_a_cancel_kills_no_process_and_disturbs_no_neighbour(site):
    pids, neighbour = site.workers[0].pool_pids(), gated.delay("neighbour")
    probe.noted("neighbour")
    reaches(cancelled_in_its_body(gated.delay("body")), "cancelled")
    probe.release("neighbour")
    assert neighbour.get(PATIENCE) == "neighbour"
    assert site.workers[0].pool_pids() == pids


def test_revoke_with_terminate_cancels_the_task_and_its_children(site):
    handle = gated.delay("body")
    child = echo.apply_async(parent=handle, countdown=3600)
    probe.noted("body")
    assert handle.revoke(terminate=True) == "requested"
    assert (handle.when_cancelled(PATIENCE), child.when_cancelled(PATIENCE)) == ("abort", "parent")


def test_an_undisturbed_sleep_is_not_cut_short(site):
    assert naps.delay().get(PATIENCE) >= 0.05


def test_a_plain_call_gets_its_callers_context(site):
    handle = calls_plainly.apply_async(meta="outer")
    assert handle.get(PATIENCE) == [handle.id, 1, "outer", False, None]
    assert (handle.snapshot().progress, handle.tree().children) == (Progress(1, 2), [])
    assert counts_down.delay(3).get(PATIENCE) == 6


def test_a_plain_call_outside_a_tracked_task_gets_an_inert_context(site):
    before = vega.find(limit=1)
    calls_from_an_untracked_task.delay()
    assert describes_its_context() == probe.noted("context")[0] == [None, 1, None, False, None]
    assert [it.id for it in vega.find(limit=1)] == [it.id for it in before]


def test_database_load_does_not_grow_with_checks_and_reports(site):
    turns = 200_000
    handle = counts_statements.delay(turns)
    until(lambda: handle.snapshot().progress == Progress(turns, turns))
    probe.release("counted")
    assert 1 <= handle.get(PATIENCE) < turns / 500


def test_an_async_body_has_its_context_and_its_children(site):
    handle = adds_slowly.delay(1, 2)
    assert handle.get(PATIENCE) == [3, handle.id, handle.id]
    assert handle.snapshot().progress == Progress(1, 1)
    assert delegates_slowly.delay().get(PATIENCE) == "inner"


def test_an_async_body_retries_and_fails_like_any_other(site):
    with pytest.raises(ValueError, match="attempt 2"):
        fails_slowly.delay().get(PATIENCE)


@pytest.mark.parametrize("then", ["raises", "returns"])
def test_an_async_body_gets_cancelled_error_once_and_may_await_while_it_unwinds(site, then):
    assert cancelled_in_its_body(sleeps.delay(then)).when_cancelled(PATIENCE) == "abort"
    assert probe.notes("unwound") == ["abort"]


def test_an_async_body_may_use_the_signal(site):
    assert cancelled_in_its_body(checks_without_awaiting.delay()).when_cancelled(PATIENCE) == "abort"


def test_an_async_body_that_could_not_be_told_keeps_its_outcome(site):
    handle = cancelled_in_its_body(never_awaits.delay())
    probe.release("body")
    assert handle.get(PATIENCE) == "done"


def test_an_async_task_called_plainly_is_a_coroutine(site):
    assert asyncio.run(doubles(1)) == 2
    assert (awaits_plainly.delay().get(PATIENCE), runs_a_coroutine_plainly.delay().get(PATIENCE)) == (4, 6)
