"""A worker shuts down while its round of upkeep is blocked."""

import os
import signal
from contextlib import contextmanager

import pytest
from celery import Celery

from tests.support import faults, probe, reaches, until
from tests.support.stock import echo, gated
from tests.worker.faults.test_deploys import paid, reasons
from vega_celery.calls import revoking
from vega_celery.store import outbox, workers
from vega_celery.worker.upkeep import schedule

CONF = {"vega_lease_seconds": 2}
pytestmark = pytest.mark.parametrize("bare", ["postgres"], indirect=True)


def known_only_here():
    pass


def noting(owner, name):
    original = getattr(owner, name)

    def noted(*args, **kwargs):
        probe.note(name)
        return original(*args, **kwargs)

    setattr(owner, name, noted)


def watched():
    schedule._STOP_SECONDS = 0.2
    noting(schedule.Upkeep, "_leave")
    noting(revoking, "cancel")
    noting(outbox, "pass_over")


@contextmanager
def blocking(site, statement, **parameters):
    """Holds a lock, as a frozen worker would. Yields a function that waits until somebody is blocked by it."""
    engine = site.engine()
    with engine.begin() as connection:
        connection.exec_driver_sql(statement, parameters or None)
        pid = connection.exec_driver_sql("SELECT pg_backend_pid()").scalar_one()
        blocked = "SELECT 1 FROM pg_stat_activity WHERE :pid = ANY(pg_blocking_pids(pid))"
        yield lambda: until(lambda: site.sql(blocked, pid=pid), "a write to wait for the lock")
    engine.dispose()


@contextmanager
def round_blocked(site):
    """The round waits for a stripe, to cancel the task that is yielded. A plain app revokes it, and writes nothing."""
    taken = {stripe for (stripe,) in site.sql("SELECT stripe FROM vega_tasks")}
    stripe = None
    while stripe is None or stripe in taken:
        handle = echo.apply_async(countdown=3600)
        [(stripe,)] = site.sql("SELECT stripe FROM vega_tasks WHERE id = :id", id=handle.id)
    with blocking(site, site.vega.runtime.database.locking("pg_advisory_xact_lock", [stripe])) as wait:
        with Celery(set_as_current=False) as plain:
            plain.conf.update(site.conf)
            plain.control.revoke(handle.id)
        wait()
        yield handle


def test_a_cold_shutdown_ends_in_time_and_uses_no_recovery(bare):
    worker, handle = bare.start_worker(concurrency=1), gated.delay("a")
    probe.noted("a")
    with round_blocked(bare):
        os.kill(worker.pid, signal.SIGQUIT)
        worker.wait_for_exit()
        probe.release("a")
        bare.start_worker(concurrency=1)
        reaches(handle, "success")
    assert (reasons(handle), paid(bare, handle)) == (["interrupted"], 0)


@pytest.mark.parametrize("lease", [2, 3600])
def test_the_store_hears_of_the_shutdown_before_a_supervisor_kills_the_worker(bare, lease):
    bare.configure(vega_lease_seconds=lease)
    worker = bare.start_worker(concurrency=1)
    gated.delay("a")
    probe.noted("a")
    with round_blocked(bare):
        worker.stop(wait=False)
        until(lambda: bare.sql("SELECT 1 FROM vega_workers WHERE is_stopping"), "the note of the shutdown")


def test_the_lease_lasts_until_the_last_write_and_no_longer(bare):
    worker = bare.start_worker(concurrency=1, prelude=watched)
    with round_blocked(bare):
        worker.stop(wait=False)
        probe.noted("_leave")
        faults.leases_pass(bare, 1)
    worker.wait_for_exit()
    assert workers.alive(bare.vega.runtime.database) == []


def test_a_deferred_write_is_made_once(bare):
    worker = bare.start_worker(concurrency=1, prelude=watched)
    with round_blocked(bare) as revoked:
        worker.stop(wait=False)
        probe.noted("_leave")
    worker.wait_for_exit()
    assert (len(probe.notes("cancel")), revoked.snapshot().state) == (1, "cancelled")
    assert "Traceback" not in worker.logs()


def test_a_message_that_was_passed_over_is_marked_once(bare):
    unknown = bare.vega.task(name="unknown", shared=False)(known_only_here)
    worker = bare.start_worker(concurrency=1, prelude=watched)
    handle = unknown.apply_async(queue="elsewhere")
    [message] = bare.take_messages("elsewhere")
    with blocking(bare, "LOCK vega_tasks IN SHARE MODE") as wait:
        bare.deliver(message)
        probe.noted("pass_over")
        wait()
        worker.stop(wait=False)
        probe.noted("_leave")
    worker.wait_for_exit()
    assert len(probe.notes("pass_over")) == 1
    assert "Traceback" not in worker.logs()
    handle.cancel()
