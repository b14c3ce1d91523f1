"""A prefork worker's cold shutdown does not end by itself."""

import os
import signal
import struct

import pytest
from billiard import connection, current_process
from celery import Celery, signals

from tests.support import faults, probe, reaches, task, until
from tests.support.stock import echo, gated
from tests.worker.faults.test_deploys import on_postgres, paid, reasons
from vega_celery.worker.pool import watchdog

CONF = {"vega_lease_seconds": 2}
KILLED = "so the worker kills its processes"
with_and_without_a_pass = pytest.mark.parametrize(
    "options", [{}, {"fair_key": "acme", "throttle": "1/h"}], ids=["plain", "with a pass"]
)


@task
def stubborn():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    probe.note("begun")
    probe.hold("end", heed=False)


@task
def garbling():
    """Leaves half a message in the pool's pipe, as a process does that is ended while it writes."""
    pipe = current_process()._target.outq._writer
    signal.signal(signal.SIGTERM, lambda *_: os.write(pipe.fileno(), struct.pack("!i", 1_000_000)))
    probe.note("begun")
    probe.hold("end", heed=False)


def killing_soon():
    watchdog._POOL_SECONDS, watchdog._EXIT_SECONDS = 1, 3600


def killing_soon_and_noting_receipts():
    """A signal that interrupts the line `received` leaves the log locked, and then only the exit ends the worker."""
    killing_soon()
    signals.task_received.connect(lambda **_: probe.note("received"), weak=False)


def exiting_soon():
    watchdog._POOL_SECONDS, watchdog._EXIT_SECONDS = 1, 1


def quitting_with_a_task_half_sent():
    """The signal comes between the two writes by which the event loop hands a task to a pool process."""
    killing_soon()
    send = connection.Connection.send_offset

    def send_and_quit(pipe, data, offset):
        connection.Connection.send_offset = send
        sent = send(pipe, data, offset)
        probe.hold("quit", heed=False)
        signal.raise_signal(signal.SIGQUIT)
        return sent

    connection.Connection.send_offset = send_and_quit


def going_on_after_the_worker():
    watch, worker_main = watchdog._watch, Celery.worker_main

    def noted_watch(has_shut_down):
        watch(has_shut_down)
        probe.note("stood down")

    def and_then_more(app, argv):
        try:
            worker_main(app, argv)
        finally:
            probe.hold("more", heed=False)
            probe.note("more")

    watchdog._watch, Celery.worker_main = noted_watch, and_then_more


def is_prefetched(site, handle):
    return site.sql("SELECT 1 FROM vega_tasks WHERE id = :id AND worker_id IS NOT NULL", id=handle.id)


@on_postgres
@with_and_without_a_pass
def test_a_task_that_was_half_sent_to_the_pool_goes_to_another_worker(bare, options):
    worker = bare.start_worker(concurrency=1, prelude=quitting_with_a_task_half_sent)
    handle = echo.apply_async(["x" * 100], **options)
    until(lambda: is_prefetched(bare, handle))
    probe.release("quit")
    bare.start_worker(concurrency=1)
    assert (reaches(handle, "success").attempt, paid(bare, handle)) == (1, 0)
    worker.wait_for_exit()
    assert KILLED in worker.logs()


def test_a_process_that_ignores_the_shutdown_is_killed_and_the_worker_leaves_in_order(bare):
    bare.configure(vega_lease_seconds=3600)
    worker, handle = bare.start_worker(concurrency=1, prelude=killing_soon_and_noting_receipts), stubborn.delay()
    probe.noted("begun")
    bare.app.send_task("pytest_celery.vendors.worker.tasks.ping")
    probe.noted("received", 2)
    os.kill(worker.pid, signal.SIGQUIT)
    worker.wait_for_exit()
    assert (reasons(handle), paid(bare, handle)) == (["interrupted"], 0)
    probe.release("end")
    bare.start_worker(concurrency=1).logged("'pong'")


@with_and_without_a_pass
def test_a_worker_that_waits_on_a_garbled_pipe_exits_and_keeps_no_task(bare, options):
    worker, running = bare.start_worker(concurrency=1, prelude=exiting_soon), garbling.delay()
    probe.noted("begun")
    waiting = echo.apply_async(**options)
    until(lambda: is_prefetched(bare, waiting))
    os.kill(worker.pid, signal.SIGQUIT)
    worker.wait_for_exit()
    assert worker.container.process.exitcode == 1
    probe.release("end")
    bare.start_worker(concurrency=1)
    assert [(reaches(it, "success").attempt, paid(bare, it)) for it in (running, waiting)] == [(2, 0), (1, 0)]


@on_postgres
@pytest.mark.parametrize(
    ("pool", "how", "soft"),
    [("prefork", signal.SIGQUIT, 3600), ("prefork", signal.SIGTERM, 0), ("threads", signal.SIGQUIT, 0)],
    ids=["soft", "warm", "threads"],
)
def test_a_task_that_a_shutdown_waits_for_is_not_hurried(bare, pool, how, soft):
    bare.configure(worker_soft_shutdown_timeout=soft)
    worker, handle = bare.start_worker(pool=pool, concurrency=1, prelude=exiting_soon), gated.delay("a")
    probe.noted("a")
    os.kill(worker.pid, how)
    faults.leases_pass(bare, 1.5)
    probe.release("a")
    assert reaches(handle, "success").attempt == 1


@on_postgres
def test_a_program_goes_on_after_its_worker_has_shut_down(bare):
    worker = bare.start_worker(concurrency=1, prelude=going_on_after_the_worker)
    os.kill(worker.pid, signal.SIGQUIT)
    probe.noted("stood down")
    probe.release("more")
    probe.noted("more")
    assert KILLED not in worker.logs()
