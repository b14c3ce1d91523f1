"""What crashes cost a run, when its timers count from, and wake-ups whose sender dies."""

import os
import signal

import pytest

from tests.support import PATIENCE, crashes, faults, path, probe, reaches, until
from tests.support.current import vega, workflow
from tests.workflows.bodies import at_rest, do, effects, parked, undo
from vega_celery import WaitTimeout, current_context

MODULES = ["tests.workflows.bodies"]
CONF = {"vega_lease_seconds": 1, "vega_max_recoveries": 1}


def die():
    probe.note("deaths", current_context().attempt)
    os.kill(os.getpid(), signal.SIGKILL)


def survive_second_time(number):
    probe.note(f"id {number}", current_context().step_id)
    crashes.die_once(f"step {number}")
    return number


@workflow
def stumbles(has_undos):
    ctx = current_context()
    return [ctx.step(survive_second_time, number, undo=undo.s() if has_undos else None) for number in range(3)]


@pytest.mark.parametrize("has_undos", [False, True])
def test_a_run_outlasts_any_number_of_crashes_that_are_each_at_a_later_step(site, has_undos):
    handle = stumbles.delay(has_undos)
    assert handle.get(PATIENCE) == [0, 1, 2]
    assert len(faults.recoveries(handle)) == 3
    ids = [probe.notes(f"id {number}") for number in range(3)]
    assert ids == [[first, first] for first, _ in ids]
    assert len({first for first, _ in ids}) == 3


@workflow(bind=True)
def kills_its_process(self, where):
    ctx = current_context()
    ctx.step(do, "reserve", undo=undo.s())
    if where == "after a retry" and not self.request.retries:
        raise self.retry(countdown=0)
    if where == "between calls":
        die()
    if where == "as it parks":
        try:
            vega.promise(ctx.id).get()
        finally:
            die()
    ctx.step(die, undo=None if where == "in a step" else undo.s())


@pytest.mark.parametrize(
    "where", ["in a step", "in a step with an undo", "after a retry", "between calls", "as it parks"]
)
def test_a_run_that_always_kills_its_process_at_one_place_fails_and_is_undone(site, where):
    handle = kills_its_process.delay(where)
    until(lambda: handle.ready() or len(probe.notes("deaths")) > 4)
    assert len(probe.notes("deaths")) == 2
    at_rest(site, handle)
    assert type(handle.snapshot().error).__name__ == "WorkerLostError"
    assert effects() == ["reserve", "undo reserve 1"]


def charge_or_die():
    probe.note("ids", current_context().step_id)
    probe.hold("charge", heed=False)
    return do("charge") if probe.notes("mended") else die()


@workflow
def charges():
    ctx = current_context()
    ctx.step(do, "reserve", undo=undo.s())
    return ctx.step(charge_or_die, undo=undo.s())


def test_a_step_that_was_cut_short_for_good_has_the_same_id_in_the_resumed_run(site):
    probe.release("charge")
    handle = charges.delay()
    at_rest(site, handle)
    probe.note("mended")
    assert handle.resume().get(PATIENCE) == "charge 1"
    assert probe.notes("ids") == probe.notes("ids")[:1] * 3
    assert effects() == ["reserve", "undo reserve 1", "reserve", "charge"]


def test_a_run_that_dies_after_its_cancel_is_undone_and_not_recovered(site):
    handle = charges.delay()
    probe.noted("ids")
    assert handle.cancel() == "requested"
    probe.release("charge")
    at_rest(site, handle)
    assert path(handle)[2:] == ["running", "cancelling", "cancelled"]
    assert effects() == ["reserve", "undo reserve 1"]


@workflow
def dies_as_it_parks(how, seconds):
    ctx = current_context()
    if ctx.attempt > 1:
        probe.hold("second attempt")
    try:
        return ctx.sleep(seconds) if how == "sleep" else vega.promise(ctx.id).get(timeout=seconds)
    except WaitTimeout:
        return None
    finally:
        crashes.die_once("parking")


def due_time(site, handle):
    probe.noted("parking")
    [(due,)] = site.sql("SELECT until FROM vega_steps WHERE task_id = :id", id=handle.id)
    return due


@pytest.mark.parametrize("how", ["sleep", "wait"])
def test_a_recovered_run_parks_until_the_time_that_its_first_arrival_set(site, how):
    handle = dies_as_it_parks.delay(how, 3600)
    due = due_time(site, handle)
    probe.release("second attempt")
    parked(handle)
    assert site.sql("SELECT wake_at, attempt FROM vega_tasks WHERE id = :id", id=handle.id) == [(due, 2)]


@pytest.mark.parametrize("how", ["sleep", "wait"])
def test_a_run_that_is_recovered_after_its_time_does_not_park(site, how):
    handle = dies_as_it_parks.delay(how, 0.2)
    due = due_time(site, handle)
    until(lambda: faults.clock(site) > due)
    probe.release("second attempt")
    reaches(handle, "success")
    assert "parked:deps" not in path(handle)


@workflow
def waits(name):
    ctx = current_context()
    ctx.step(do, "before")
    try:
        return vega.promise(name).get(timeout=3600)
    except WaitTimeout:
        return "timed out"


def resolve(name):
    vega.promise(name).resolve("paid")


@pytest.mark.parametrize("point", ["before publish", "after publish"])
def test_a_run_is_woken_once_when_the_caller_that_resolved_its_promise_dies(site, point):
    handle = waits.delay(point)
    parked(handle)
    crashes.arm(point)
    crashes.call_and_die(site, resolve, point)
    assert handle.get(PATIENCE) == "paid"
    assert (effects(), path(handle).count("running")) == (["before"], 2)


@pytest.mark.parametrize("point", ["after last write", "before publish"])
def test_a_run_is_woken_once_when_the_worker_that_reached_its_timeout_dies(site, fleet, point):
    handle = waits.delay(f"timer {point}")
    parked(handle)
    crashes.arm(point, "worker")
    site.sql("UPDATE vega_tasks SET wake_at = wake_at - 3600 WHERE id = :id", id=handle.id)
    fleet.worker.wait_for_exit()
    fleet.replace()
    assert handle.get(PATIENCE) == "timed out"
    assert (effects(), path(handle).count("running")) == (["before"], 2)
