"""What a run that has failed keeps for its resume, and what becomes of the wait that ended it."""

import pytest

from tests.support import PATIENCE, probe, reaches, until
from tests.support.current import vega, workflow
from tests.support.stock import echo, gated
from tests.workflows.bodies import at_rest, break_, do, effects, mend, parked, work
from vega_celery import WaitTimeout, current_context

MODULES = ["tests.workflows.bodies"]


@workflow
def ships(other_id):
    ctx = current_context()
    charged = ctx.step(do, "charge")
    unread = [work.delay("reserve"), vega.handle(other_id), vega.promise("paid")]
    probe.hold("ship")
    ctx.step(do, "ship")
    return [charged, *(handle.get() for handle in unread)]


def test_nothing_that_a_resumable_run_needs_is_pruned_or_forgotten(site):
    break_("ship")
    other, promise = echo.delay("other"), vega.promise("paid")
    promise.resolve("paid")
    handle = ships.delay(other.id)
    child = vega.handle(until(lambda: handle.tree().children)[0].snapshot.id)
    for needed in (other, promise, child):
        needed.get(PATIENCE)
    probe.release("ship")
    at_rest(site, handle)

    for needed in (other, promise, child):
        needed.forget()
    aged = "UPDATE vega_tasks SET created_at = created_at - 7200, finished_at = finished_at - 7200"
    site.sql(f"{aged} WHERE id != :id", id=handle.id)
    vega.prune(3600)
    mend("ship")
    assert handle.resume().get(PATIENCE) == ["charge 1", "reserve 1", "other", "paid"]
    assert effects() == ["charge", "reserve", "ship"]


def waits_briefly_at_first():
    child = gated.delay("child")
    probe.noted("child")
    return child.get(timeout=None if probe.notes("patient") else 0)


@workflow
def cancels_its_child():
    return waits_briefly_at_first()


@workflow(cascade_errors=False)
def spares_its_child():
    return waits_briefly_at_first()


@pytest.mark.parametrize(("is_spared", "starts"), [(False, 2), (True, 1)])
def test_a_wait_that_timed_out_restarts_its_child_only_if_that_was_cancelled(site, is_spared, starts):
    handle = (spares_its_child if is_spared else cancels_its_child).delay()
    assert isinstance(reaches(handle, "error").error, WaitTimeout)
    until(lambda: handle.tree().children[0].snapshot.state == ("running" if is_spared else "cancelled"))
    probe.note("patient")
    probe.release("child")
    at_rest(site, handle)
    assert (handle.resume().get(PATIENCE), len(probe.notes("child"))) == ("child", starts)


@workflow(bind=True)
def retries_its_wait(self):
    try:
        return waits_briefly_at_first()
    except WaitTimeout:
        probe.note("patient")
        raise self.retry(countdown=0)  # noqa: B904


def test_a_retry_waits_afresh_for_a_child_that_is_still_running(site):
    handle = retries_its_wait.delay()
    parked(handle)
    probe.release("child")
    assert (handle.get(PATIENCE), handle.snapshot().attempt, probe.notes("child")) == ("child", 2, [1])
