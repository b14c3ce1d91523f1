"""One task brings down its whole worker. It alone pays."""

import os
import resource
import signal

import pytest
from celery.exceptions import WorkerLostError

from tests.support import PATIENCE, any_pool, by_hand, crashes, probe, task, until, vega
from tests.support.stock import echo, gated
from vega_celery.lifecycle import values
from vega_celery.settle import recovery, timers
from vega_celery.settle.attempts import Ending, How
from vega_celery.settle.suspects import Blame
from vega_celery.store import losses, workers

CONF = {"vega_lease_seconds": 1, "vega_max_recoveries": 1}
NEIGHBOURS = 6


@task
def segfaults(in_parent=False):
    probe.note("culprit")
    probe.hold("crash")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if in_parent:
        os.kill(os.getppid(), signal.SIGKILL)  # which takes the pool with it
    signal.raise_signal(signal.SIGSEGV)


@task
def healthy():
    probe.note("healthy")
    probe.hold("crash")
    if len(probe.notes("culprit")) < 3:
        probe.hold("never")  # so it is lost twice, and becomes a suspect too
    return "fine"


@task(max_recoveries=0)
def charge():
    probe.note("charge")
    probe.hold("never")


@pytest.mark.parametrize(
    ("bare", "pool"), [("sqlite", "threads"), ("postgres", "threads"), ("postgres", "prefork")], indirect=["bare"]
)
def test_the_neighbours_of_a_task_that_crashes_its_worker_succeed(bare, pool):
    worker = any_pool.start(bare, pool, concurrency=NEIGHBOURS + 5)
    endless, once = [gated.delay("endless") for _ in range(3)], charge.delay()
    neighbours, culprit = [healthy.delay() for _ in range(NEIGHBOURS)], segfaults.delay(pool == "prefork")
    for name, times in {"endless": 3, "charge": 1, "healthy": NEIGHBOURS, "culprit": 1}.items():
        probe.noted(name, times)
    probe.release("crash")
    while True:
        until(lambda worker=worker: any_pool.has_exited(worker) or culprit.snapshot().state.is_final)
        if culprit.snapshot().state.is_final:
            break
        assert len(bare.workers) < 16
        worker = any_pool.start(bare, pool, concurrency=NEIGHBOURS + 5)
    probe.release(probe.EVERY_GATE)
    assert [it.get(PATIENCE) for it in (*endless, *neighbours)] == ["endless"] * 3 + ["fine"] * NEIGHBOURS
    for lost in (culprit, once):
        with pytest.raises(WorkerLostError):
            lost.get(PATIENCE)
    assert len(probe.notes("charge")) == 1


def test_tasks_of_a_killed_worker_run_side_by_side_and_pay_nothing_though_the_sweep_is_cut_short(bare):
    worker = bare.start_worker(pool="threads")
    for name in "ab":
        gated.apply_async([name], task_id=f"swept-{name}", queue="celery")
        probe.noted(name)
    worker.kill()
    crashes.arm("after recovery", "worker")
    bare.start_worker("--queues", "other", pool="threads", prelude=crashes.install, wait=False).wait_for_exit()
    bare.start_worker(pool="threads")
    for name in "ab":
        probe.noted(name, 2)
    assert bare.sql("SELECT state, recoveries, shared_losses FROM vega_tasks") == [("running", 0, 1)] * 2


def suspect(site, shared_losses=losses.SUSPECT_FROM):
    handle = echo.delay()
    site.sql("UPDATE vega_tasks SET shared_losses = :n WHERE id = :id", n=shared_losses, id=handle.id)
    return handle


def test_suspects_take_turns_that_end_and_hold_up_no_other_task(bare):
    bare.configure(vega_lease_seconds=3600)
    first, second = suspect(bare), suspect(bare)
    by_hand.claim(first)
    assert by_hand.delivery(second)() is None
    assert vega.check() == []
    by_hand.claim(echo.delay())
    bare.sql("UPDATE vega_tasks SET started_at = started_at - 2 * 3600 WHERE id = :id", id=first.id)
    vega.runtime.apply(lambda work: timers.wake(work, [second.id], early=True))
    assert by_hand.claim(second).attempt == 1


@pytest.mark.parametrize("how", [How.LOST_WITH_OTHERS, How.INTERRUPTED], ids=lambda how: how.name)
def test_free_losses_come_to_an_end(bare, how):
    handle, database = echo.delay(), vega.runtime.database
    for epoch in range(200):
        by_hand.claim(handle, epoch)
        held = workers.held_by(database, by_hand.WORKER_ID)
        ending = Ending(how, values.stored_error(WorkerLostError, "lost"), by_body=False, blame=Blame.LIKELIEST)
        vega.runtime.apply(lambda work, held=held, ending=ending: recovery.end_claims(work, held, ending))
        if handle.snapshot().state == "error":
            return
    pytest.fail("it is still queued")
