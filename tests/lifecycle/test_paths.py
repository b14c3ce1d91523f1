"""Every story in the lifecycle's path table, through a real worker."""

import pytest

from tests.support import PATIENCE, path, probe, reaches, task
from tests.support.stock import die, echo, fail, gated
from vega_celery import TaskCancelled, current_context

STARTS = ["idle", "queued", "running"]


@task(bind=True)
def retries_once(self):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return current_context().attempt


@task
def delegates(name, fails=False):
    return gated.delay(name, fails=fails)


def test_returns(site):
    handle = echo.delay(7)
    assert handle.get(PATIENCE) == 7
    assert path(handle) == [*STARTS, "success"]


def test_raises(site):
    handle = fail.delay("no stock")
    with pytest.raises(ValueError, match="no stock"):
        handle.get(PATIENCE)
    assert path(handle) == [*STARTS, "error"]


def test_cancelled_while_running(site):
    handle = gated.delay("a")
    probe.noted("a")
    assert handle.cancel() == "requested"
    assert handle.when_cancelled(PATIENCE) == "abort"
    assert path(handle) == [*STARTS, "cancelling", "cancelled"]


def test_cancelled_before_it_starts(bare):
    handle = gated.delay("a")
    assert handle.cancel() == "cancelled"
    bare.start_worker(concurrency=1)
    echo.delay().get(PATIENCE)
    assert path(handle) == ["idle", "queued", "cancelled"]
    assert handle.snapshot().reason == "abort"
    assert probe.notes("a") == []


def test_dependency_succeeds(site):
    handle = echo.apply_async([1], after=gated.delay("first"))
    assert handle.snapshot().state == "parked:deps"
    probe.release("first")
    assert handle.get(PATIENCE) == 1
    assert path(handle) == ["idle", "parked:deps", "queued", "running", "success"]


@pytest.mark.parametrize("how", ["fails", "is cancelled"])
def test_dependency_does_not_succeed(site, how):
    first = gated.delay("first", fails=True)
    handle = echo.apply_async(after=first)
    probe.release("first") if how == "fails" else first.cancel()
    with pytest.raises(TaskCancelled) as raised:
        handle.get(PATIENCE)
    assert (raised.value.reason, handle.snapshot().cause_id) == ("dep-failure", first.id)
    assert path(handle) == ["idle", "parked:deps", "cancelled"]


def test_key_is_held(site):
    first = gated.delay("first")
    gated.apply_async(["holder"], key="k")
    handle = echo.apply_async(key="k", after=first)
    probe.release("first")
    reaches(handle, "parked:coordinator")
    probe.release("holder")
    handle.get(PATIENCE)
    assert path(handle) == ["idle", "parked:deps", "parked:coordinator", "queued", "running", "success"]


def test_retries(site):
    handle = retries_once.delay()
    assert handle.get(PATIENCE) == 2
    assert path(handle) == [*STARTS, "queued", "running", "success"]
    assert [event.attempt for event in handle.events()] == [0, 0, 1, 1, 2, 2]


def test_loses_its_process(site):
    handle = die.delay("a")
    assert handle.get(PATIENCE) == "a"
    assert path(handle) == [*STARTS, "queued", "running", "success"]
    assert probe.notes("a") == [1, 2]


@pytest.mark.parametrize(("fails", "end"), [(False, "success"), (True, "error")])
def test_returns_a_handle(site, fails, end):
    handle = delegates.delay("child", fails)
    reaches(handle, "parked:deps")
    probe.release("child")
    snapshot = reaches(handle, end)
    assert (snapshot.data, repr(snapshot.error)) == (
        (None, "ValueError('child broke')") if fails else ("child", "None")
    )
    assert path(handle) == [*STARTS, "parked:deps", end]


@pytest.mark.parametrize(("fails", "end"), [(False, "success"), (True, "error")])
def test_cancelled_but_never_looks(site, fails, end):
    handle = gated.delay("a", heed=False, fails=fails)
    probe.noted("a")
    assert handle.cancel() == "requested"
    probe.release("a")
    assert reaches(handle, end).reason is None
    assert path(handle) == [*STARTS, "cancelling", end]
