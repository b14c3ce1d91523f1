"""A time limit counts what the body and its hooks do, and no wait for the store."""

import subprocess
import threading
import time
from contextlib import contextmanager
from unittest import mock

import billiard
import pytest
from celery import Task
from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded
from sqlalchemy.exc import OperationalError

from tests.support import PATIENCE, any_pool, current, faults, probe, task, until, vega
from tests.support.faults import WIDE
from tests.support.stock import die, echo
from vega_celery.runtime.broker.messages import PARCEL_SECONDS
from vega_celery.runtime.outages import through_outage
from vega_celery.store import stopwatch
from vega_celery.worker.pool import limits
from vega_celery.worker.processes import is_alive

CONF = {"vega_lease_seconds": 3600}
LIMIT = 3
HARD, BOTH = {"time_limit": LIMIT}, {"soft_time_limit": LIMIT - 0.5, "time_limit": LIMIT}


@contextmanager
def writes_stalled(site):
    """Nothing raises: a write just waits. The stall outlasts every limit that began with it."""
    with faults.sqlite_locked(site.url), site.engine().connect() as connection:
        if site.is_postgres:
            connection.exec_driver_sql("LOCK TABLE vega_tasks IN EXCLUSIVE MODE")
        over = time.monotonic() + LIMIT + 2.5  # without an event loop, Celery looks once a second
        yield
        until(lambda: time.monotonic() > over)
    connection.engine.dispose()


@stopwatch.paused
def wait_for_the_stall():
    """Not counted, so that a slow machine may take its time to get there."""
    probe.note("ready")
    probe.hold("stall", heed=False)


@task
def finishes(item=0):
    if item == 0:
        wait_for_the_stall()
    return item


@task
def works_on():
    """Under gevent, a neighbour that waits for SQLite holds it up too."""
    wait_for_the_stall()
    for _ in range(10):
        time.sleep(0.05)
    return "worked"


@task
def starts_a_child():
    wait_for_the_stall()
    echo.apply_async(queue="nobody")
    for _ in range(5):
        time.sleep(0.05)  # a limit that was only put off would strike here
    return "started"


@task
def overruns():
    probe.hold("never", heed=False)


@task
def overruns_in_the_stall():
    wait_for_the_stall()
    overruns.run()


@task
def overruns_after_the_stall():
    starts_a_child.run()
    try:
        probe.hold("never", heed=False)
    except SoftTimeLimitExceeded:
        probe.note("soft")
        probe.hold("never", heed=False)


@task
def starts_for_ever():
    while True:
        echo.apply_async(queue="nobody")
        time.sleep(0)


@task
def seldom_yields():
    while True:
        busy_until = time.monotonic() + 0.2
        while time.monotonic() < busy_until:
            pass
        time.sleep(0.001)


class HangsAfterwards(Task):
    def on_success(self, *_):
        overruns.run()


@task(base=HangsAfterwards)
def has_a_hook_that_hangs():
    return "done"


@task
def stalls_its_own_parcel(item):
    def stall():
        with writes_stalled(current.site):
            probe.note("stalled")

    if item == 4:
        threading.Thread(target=stall).start()
        stopwatch.paused(probe.noted)("stalled")
        time.sleep(2 * PARCEL_SECONDS)  # another thread begins to write for the branches beside it
    return item


POOLS = [("sqlite", "prefork"), ("postgres", "prefork"), ("sqlite", "gevent"), ("postgres", "gevent")]


@pytest.mark.parametrize(("bare", "pool"), [*POOLS, ("postgres", "spawn")], indirect=["bare"])
def test_a_stall_fails_no_task_and_saves_none_that_overruns(bare, pool):
    unclaimed = [echo.apply_async([1], **HARD), vega.map(echo.s().set(**BOTH), range(WIDE))]
    messages = bare.take_messages()
    any_pool.start(bare, pool, concurrency=9)
    finishing = [finishes.apply_async(**HARD), vega.map(finishes.s().set(**HARD), range(WIDE))]
    starting, late = starts_a_child.apply_async(**BOTH), overruns_after_the_stall.apply_async(**BOTH)
    working, hanging = works_on.apply_async(**HARD), overruns_in_the_stall.apply_async(**HARD)
    probe.noted("ready", 6)
    with writes_stalled(bare):
        probe.release("stall")
        for message in messages:
            bare.deliver(message)
        if (pool, bare.is_postgres) != ("gevent", False):
            until(lambda: f"exceeded for {overruns_in_the_stall.name}" in bare.workers[0].logs())
    assert [it.get(PATIENCE) for it in unclaimed] == [1, list(range(WIDE))]
    assert [it.get(PATIENCE) for it in finishing] == [0, list(range(WIDE))]
    assert (starting.get(PATIENCE), working.get(PATIENCE)) == ("started", "worked")
    for handle in (hanging, late):
        with pytest.raises(TimeLimitExceeded):
            handle.get(PATIENCE)
    assert len(probe.notes("soft")) == (pool != "gevent")
    assert len(probe.notes("ready")) == 6
    until(lambda: bare.workers[0].logs().count("Hard time limit") == 2)


@pytest.mark.parametrize(("bare", "pool"), [*POOLS[:2], POOLS[3]], indirect=["bare"])
def test_a_body_that_overruns_is_ended_and_so_is_a_hook(bare, pool):
    any_pool.start(bare, pool)
    hooked = has_a_hook_that_hangs.apply_async(time_limit=1)
    for handle in [it.apply_async(time_limit=1) for it in (starts_for_ever, overruns, seldom_yields)]:
        with pytest.raises(TimeLimitExceeded):
            handle.get(PATIENCE)
    until(lambda: f"(1s) exceeded for {has_a_hook_that_hangs.name}" in bare.workers[0].logs())
    assert hooked.get(PATIENCE) == "done"


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_a_parcel_that_waits_for_its_other_threads_write_is_not_ended(bare):
    worker = bare.start_worker(concurrency=1)
    assert vega.map(stalls_its_own_parcel.s().set(**HARD), range(WIDE)).get(PATIENCE) == list(range(WIDE))
    assert "time limit" not in worker.logs()


def test_tries_that_fail_at_once_do_not_add_up_over_an_outage(monkeypatch):
    now, watch = [1000.0], stopwatch.Stopwatch()

    @stopwatch.paused
    def write():
        now[0] += 0.05
        if now[0] < 4600:
            raise OperationalError("", None, ConnectionRefusedError("connection refused"))

    def call():
        with stopwatch.body(watch):
            through_outage(write, in_body=True)
        return watch.read()

    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now[0])
        patch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
        assert stopwatch.timed(watch, call) == pytest.approx(0.05)


@task(time_limit=1)
def is_killed_as_it_reports():
    """A process that is told to end writes to the pool's pipe, under a lock that all of them share."""
    try:
        probe.hold("never", heed=False)
    finally:
        billiard.current_process()._target.outq._wlock.acquire()
        probe.hold("never", heed=False)


@pytest.mark.parametrize("bare", ["sqlite"], indirect=True)
def test_a_kill_at_the_limit_does_not_hang_a_pool_that_shares_one_pipe(bare):
    worker = bare.start_worker(concurrency=2)
    with pytest.raises(TimeLimitExceeded):
        is_killed_as_it_reports.delay().get(PATIENCE)
    worker.logged("SIGKILL")
    assert [echo.delay(number).get(PATIENCE) for number in range(3)] == [0, 1, 2]


def test_the_pipe_stays_locked_until_the_killed_process_is_dead():
    """A release wakes one waiter, which must not be the one that is dying."""
    with subprocess.Popen(["sleep", "60"]) as dying, mock.patch.object(limits.shared_memory, "of"):
        own, was_alive = limits.ProcessLimits("worker", {}), []
        own._strike_hard = lambda job: threading.Timer(0.05, dying.kill).start()
        own.pipe_lock = mock.Mock(release=lambda: was_alive.append(is_alive(dying.pid)))
        with mock.patch.object(limits, "_PIPE_SECONDS", PATIENCE):
            own._kill(mock.Mock(worker_pids=lambda: [dying.pid]))
    assert was_alive == [False]


def test_a_process_that_died_before_its_limit_is_lost_and_did_not_time_out(bare):
    bare.start_worker(concurrency=1, worker_lost_wait=4)
    handle = die.apply_async(["once"], time_limit=2)
    assert handle.get(PATIENCE) == "once"
    assert len(faults.recoveries(handle)) == 1
