"""Workers that are slow, busy, draining or wrong about the time, and are not dead."""

import os
import signal
import time
from datetime import timedelta
from functools import partial

import pytest
from celery import Celery

from tests.support import PATIENCE, faults, path, probe, reaches, task
from tests.support.stock import echo, gated
from vega_celery import current_context

CONF = {"vega_lease_seconds": 2}
WORKER = ("--queues", "celery")
ONE_RUN = ["idle", "queued", "running", "success"]


@task
def seizes_its_process():
    probe.note("pid", os.getpid())
    os.kill(os.getpid(), signal.SIGSTOP)  # no thread of this process runs, as under a C call that keeps the GIL
    return current_context().attempt


@task(bind=True)
def retries_in_a_second(self):
    if not self.request.retries:
        raise self.retry(countdown=1)


def set_the_clock(seconds):
    real_time, real_now = time.time, Celery.now
    time.time = lambda: real_time() + seconds
    Celery.now = lambda app: real_now(app) + timedelta(seconds=seconds)


@pytest.fixture
def extra(site, fleet):
    """Starts workers on queues of their own, beside the fleet's, which judges their leases."""
    judge, started = fleet.worker, []

    def start(queue, **options):
        started.append(site.start_worker("--queues", queue, concurrency=1, **options))
        site.workers.remove(judge)
        site.workers.append(judge)
        return started[-1]

    yield start
    for worker in started:
        worker.kill()


def test_a_task_is_left_alone_for_three_leases_however_busy_its_process(site, extra):
    extra("slow")
    handle = seizes_its_process.apply_async(queue="slow")
    [pid] = probe.noted("pid")
    faults.leases_pass(site, 3)
    os.kill(pid, signal.SIGCONT)
    assert handle.get(PATIENCE) == 1
    assert path(handle) == ONE_RUN


def test_a_draining_worker_keeps_its_task_and_hears_a_cancel(site, extra):
    workers = {pool: extra(pool, pool=pool) for pool in ("prefork", "threads", "solo")}
    handles = {pool: gated.apply_async([pool], queue=pool) for pool in workers}
    for pool, worker in workers.items():
        probe.noted(pool)
        worker.stop(wait=False)
    faults.leases_pass(site, 2.7)  # on the embedded broker, Celery takes up to 2 s to begin the shutdown
    assert [path(handle) for handle in handles.values()] == [ONE_RUN[:3]] * 3
    cancelled = handles.pop("prefork")
    assert cancelled.cancel() == "requested"
    assert cancelled.when_cancelled(PATIENCE) == "abort"
    probe.release(*handles)
    for worker in workers.values():
        worker.wait_for_exit()
    assert [path(handle) for handle in handles.values()] == [ONE_RUN] * 2


def test_leases_and_due_times_follow_the_database_clock(site, extra):
    extra("ahead", prelude=partial(set_the_clock, 3600))
    extra("behind", prelude=partial(set_the_clock, -3600))
    queues = ("ahead", "behind")
    later = [echo.apply_async(countdown=1800, queue=queue) for queue in queues]
    for handle in [retries_in_a_second.apply_async(queue=queue) for queue in queues]:
        handle.get(PATIENCE)
        retried, began_again = (event.at for event in handle.events()[3:5])
        assert began_again - retried >= timedelta(seconds=0.999)
    held = [gated.apply_async([queue], queue=queue) for queue in (*queues, "celery")]
    for handle in held:
        reaches(handle, "running")
    faults.leases_pass(site, 1.5)
    assert [path(handle) for handle in held] == [ONE_RUN[:3]] * 3
    assert [handle.snapshot().state for handle in later] == ["queued"] * 2
    probe.release(probe.EVERY_GATE)
    assert [handle.get(PATIENCE) for handle in held] == [*queues, "celery"]
