"""A worker is frozen past its lease and replaced, and then wakes up."""

import pytest

from tests.support import PATIENCE, crashes, faults, path, probe, reaches, task, until, vega
from tests.support.stock import gated, record
from vega_celery import Aborted, current_context

CONF = {"vega_lease_seconds": 2}
DEEDS = ("return", "raise", "retry", "progress", "start a child", "start a join", "add a branch", "watch its signal")
WORKER = ("--concurrency", str(len(DEEDS)))
RECOVERED = ["idle", "queued", "running", "queued", "running"]


@task(bind=True)
def haunted(self, deed):
    """The first attempt does the deed once it has been replaced. The second waits, and succeeds."""
    ctx = current_context()
    if ctx.attempt > 1:
        probe.note("heirs")
        probe.hold("heirs")
        return "heir"
    try:
        if deed == "add a branch":
            with vega.open_join() as join:
                wait_to_be_replaced(heed=False)
                join.add(record.s("zombie"))
        wait_to_be_replaced(heed=deed == "watch its signal")
        if deed == "raise":
            raise ValueError("zombie")
        if deed == "retry":
            raise self.retry(countdown=0)
        if deed == "progress":
            ctx.progress(1, 2)
            probe.hold("progress", heed=False)
        if deed == "start a child":
            record.delay("zombie")
        if deed == "start a join":
            vega.wait_all([record.s("zombie")])
    except Aborted:
        probe.note("aborted", deed)
        raise
    return "zombie"


def wait_to_be_replaced(heed):
    probe.note("zombies")
    probe.hold("never" if heed else "zombies", heed)


def test_a_replaced_attempt_is_aborted_and_none_of_its_writes_count(site, fleet):
    handles = {deed: haunted.apply_async([deed], link=record.s("links")) for deed in DEEDS}
    probe.noted("zombies", len(DEEDS))
    zombie = fleet.worker
    faults.freeze(site, zombie.pid)
    fleet.add()
    probe.noted("heirs", len(DEEDS))
    probe.release("zombies")
    zombie.thaw()
    assert set(probe.noted("aborted", 4)) == set(DEEDS[4:])
    faults.leases_pass(site, 0.3)  # progress is written a moment after it is reported
    probe.release("progress")
    zombie.stop()
    assert {deed: path(handle) for deed, handle in handles.items()} == dict.fromkeys(DEEDS, RECOVERED)
    assert (probe.notes("hooks"), probe.notes("links")) == ([], [])
    assert handles["progress"].snapshot().progress is None
    assert vega.find(name=record) == []

    probe.release("heirs")
    assert [handle.get(PATIENCE) for handle in handles.values()] == ["heir"] * len(DEEDS)
    assert probe.noted("links", len(DEEDS)) == ["heir"] * len(DEEDS)


def test_a_late_success_does_not_undo_a_cancel_or_start_what_follows(site, fleet):
    handle = gated.apply_async(["a"], {"heed": False}, link=record.s())
    join = vega.wait_all([handle], tolerate=1)
    probe.noted("a")
    zombie = fleet.worker
    faults.freeze(site, zombie.pid)
    assert handle.cancel() == "requested"
    fleet.add()
    assert handle.when_cancelled(PATIENCE) == "abort"
    probe.release("a")
    zombie.thaw()
    zombie.stop()
    assert path(handle) == ["idle", "queued", "running", "cancelling", "cancelled"]
    assert (handle.snapshot().data, faults.hooks(handle), probe.notes("record")) == (None, [], [])
    assert [event.reason for event in join.events() if event.type == "join:redundant"] == ["stale"]


def test_a_worker_that_wakes_before_anyone_replaced_it_keeps_its_task(site, fleet):
    handle = gated.delay("a")
    probe.noted("a")
    faults.freeze(site, fleet.worker.pid)
    until(lambda: not site.sql("SELECT 1 FROM vega_workers WHERE expires_at > :now", now=faults.clock(site)))
    fleet.worker.thaw()
    faults.leases_pass(site, 0.3)
    probe.release("a")
    assert reaches(handle, "success").attempt == 1


@pytest.mark.parametrize("_fleet", ["postgres"], indirect=True)
def test_a_worker_frozen_inside_a_transaction_loses_its_locks(site, fleet):
    join = vega.wait_all([gated.delay("a")], then=record.s())  # with its own branch, it would fire in one statement
    probe.noted("a")
    zombie = fleet.worker
    crashes.arm("after last write", "frozen")
    probe.release("a")
    crashes.happened("after last write")
    fleet.add()
    assert join.get(PATIENCE) == ["a"]
    zombie.thaw()
    zombie.stop()
    assert (probe.notes("a"), probe.notes("record")) == ([1, 2], [["a"]])
