"""A worker and its pool are killed outright."""

import os
import signal

import pytest
from celery.exceptions import WorkerLostError

from tests.support import PATIENCE, crashes, faults, path, probe, reaches, task, until, vega
from tests.support.stock import echo, gated, record
from vega_celery import JoinFailed

CONF = {"vega_lease_seconds": 1}
WORKER = ("--concurrency", "3")


@task(max_recoveries=0)
def charge(name):
    probe.note(name)
    probe.hold(name)


def test_its_task_runs_again_after_the_lease_with_the_same_options(site, fleet):
    handle = gated.apply_async(["a"], label="order", meta={"n": 1})
    probe.noted("a")
    lost = fleet.worker
    lost.kill()
    [(expiry,)] = site.sql("SELECT expires_at FROM vega_workers WHERE hostname = :name", name=lost.hostname()) or [(0,)]
    heir = fleet.add()
    assert probe.noted("a", 2) == [1, 2]
    probe.release("a")
    assert handle.get(PATIENCE) == "a"
    assert path(handle) == ["idle", "queued", "running", "queued", "running", "success"]
    assert faults.recoveries(handle)[0].at.timestamp() >= expiry
    snapshot = handle.snapshot()
    assert (snapshot.worker, snapshot.label, snapshot.meta) == (heir.hostname(), "order", {"n": 1})
    until(lambda: not site.sql("SELECT 1 FROM vega_workers WHERE hostname = :name", name=lost.hostname()))


def test_an_at_most_once_task_fails_and_so_does_what_waits_for_it(site, fleet):
    handle = charge.apply_async(["a"], key="card", link_error=record.si("errback"))
    child = echo.apply_async(parent=handle, countdown=3600)
    dependent, waiter = echo.apply_async(after=handle), echo.apply_async([1], key="card")
    join = vega.wait_all([handle])
    probe.noted("a")
    fleet.replace()
    with pytest.raises(WorkerLostError):
        handle.get(PATIENCE)
    with pytest.raises(JoinFailed):
        join.get(PATIENCE)
    assert (child.snapshot().reason, dependent.snapshot().reason) == ("parent", "dep-failure")
    assert waiter.get(PATIENCE) == 1
    assert probe.noted("record") == ["errback"]
    assert len(probe.notes("a")) == 1


def test_a_cancel_that_it_never_confirmed_ends_and_frees_the_key_and_the_join(site, fleet):
    holder = gated.apply_async(["a"], {"heed": False}, key="k")
    waiter = echo.apply_async([1], key="k")
    join = vega.wait_all([holder], tolerate=1)
    probe.noted("a")
    assert holder.cancel() == "requested"
    assert waiter.snapshot().state == "parked:coordinator"
    fleet.replace()
    assert holder.when_cancelled(PATIENCE) == "abort"
    assert path(holder) == ["idle", "queued", "running", "cancelling", "cancelled"]
    assert waiter.get(PATIENCE) == 1
    assert [failure.reason for failure in join.get(PATIENCE)] == ["abort"]
    assert probe.notes("a") == [1]


def test_its_task_keeps_a_key_through_recovery_unless_the_policy_replaces_it(site, fleet):
    kept = gated.apply_async(["kept"], key="queue")
    replaced = gated.apply_async(["replaced"], key="replace")
    other = gated.delay("other")
    behind = record.apply_async(["behind"], key="queue")
    for name in ("kept", "replaced", "other"):
        probe.noted(name)
    fleet.worker.kill()
    newcomer = echo.apply_async([1], key="replace", on_conflict="replace")
    fleet.add()
    assert (replaced.when_cancelled(PATIENCE), newcomer.get(PATIENCE)) == ("dedupe", 1)
    probe.noted("kept", 2)
    assert behind.snapshot().state == "parked:coordinator"
    probe.release("kept", "other")
    assert [it.get(PATIENCE) for it in (kept, behind, other)] == ["kept", "behind", "other"]
    assert echo.apply_async([2], key="queue", on_conflict="raise").get(PATIENCE) == 2


def test_the_messages_that_it_had_fetched_run_elsewhere_at_no_cost_in_recoveries(site, fleet):
    for name in "abc":
        gated.delay(name)
        probe.noted(name)
    fetched = charge.delay("fetched")
    until(lambda: site.sql("SELECT worker_id FROM vega_tasks WHERE id = :id", id=fetched.id)[0][0])
    fleet.worker.kill()
    probe.release(probe.EVERY_GATE)
    fleet.add()
    assert reaches(fetched, "success").attempt == 1


def test_a_sweep_that_dies_half_way_is_finished_by_the_next_worker(site, fleet):
    handles = [gated.apply_async([name], task_id=f"swept-{name}") for name in "abc"]
    for name in "abc":
        probe.noted(name)
    fleet.worker.kill()
    crashes.arm("after recovery", "worker", skip=1)
    fleet.add(wait=False).wait_for_exit()
    assert sum(len(faults.recoveries(handle)) for handle in handles) == 1
    probe.release(probe.EVERY_GATE)
    fleet.add()
    assert [handle.get(PATIENCE) for handle in handles] == list("abc")
    # The one that was recovered may have begun on the worker that then died.
    assert sorted(len(faults.recoveries(handle)) for handle in handles) in ([1, 1, 1], [1, 1, 2])


def test_a_cold_shutdown_is_a_loss_and_neither_a_cancel_nor_an_error(site, fleet):
    handle = gated.delay("a")
    probe.noted("a")
    os.kill(fleet.worker.pid, signal.SIGQUIT)
    fleet.worker.wait_for_exit()
    probe.release("a")
    fleet.replace()
    assert reaches(handle, "success").attempt > 1
