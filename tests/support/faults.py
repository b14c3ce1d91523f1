"""Faults that a test can cause, and ways to know that upkeep has had its chance to answer them."""

import sqlite3
from contextlib import ExitStack, closing, contextmanager
from unittest import mock

import psutil
from celery import signals
from celery.concurrency.asynpool import AsynPool
from kombu import Producer
from sqlalchemy import make_url, select

from tests.support import crashes, probe
from tests.support.stock import echo
from tests.support.waits import PATIENCE, until
from vega_celery.store.sql import now
from vega_celery.worker import running

WIDE = 64
"""From this many alike branches on, they travel together in parcels."""


def instrument():
    """A worker's prelude: crash points, and notes of what it "sent" and "skipped", and of which "hooks" fired."""
    crashes.install()
    skipped = running.skipped
    running.skipped = lambda: probe.note("skipped") or skipped()
    AsynPool.timers = property(lambda pool: {pool.maintain_pool: 0.1})  # Celery reports a dead process every 5 s
    publish = Producer.publish

    def noting(producer, body, **options):
        sent = publish(producer, body, **options)
        if "task" in (options.get("headers") or ()):
            probe.note("sent", options["headers"]["id"])
        return sent

    Producer.publish = noting
    signals.task_success.connect(lambda sender, **_: probe.note("hooks", ["success", sender.request.id]), weak=False)
    signals.task_failure.connect(lambda task_id, **_: probe.note("hooks", ["failure", task_id]), weak=False)


def hooks(handle):
    return [kind for kind, task_id in probe.notes("hooks") if task_id == handle.id]


def recoveries(handle):
    return [event for event in handle.events() if event.reason == "recovered"]


def clock(site):
    return site.vega.runtime.database.all(select(now()))[0][0]


def leases_pass(site, leases):
    """Until the database's clock has moved on that far, and some worker has reported since."""
    then = clock(site) + leases * site.vega.runtime.settings.lease_seconds
    until(lambda: site.sql("SELECT 1 FROM vega_workers WHERE seen_at > :then", then=then), "a later heartbeat")


def losing_messages(site):
    """The broker takes what this process publishes, and loses it."""
    return mock.patch.object(Producer, "publish")


def round_of_resending(site, queue):
    """Loses a message and waits until it is sent again. By then, upkeep has judged every earlier one."""
    with losing_messages(site):
        lost = echo.apply_async(queue=queue)
    until(lambda: lost.id in probe.notes("sent"), "a lost message to be sent again")
    return lost


@contextmanager
def sqlite_locked(*urls):
    with ExitStack() as stack:
        for url in urls:
            if url.startswith("sqlite"):
                connection = sqlite3.connect(make_url(url).database, timeout=PATIENCE, isolation_level=None)
                stack.enter_context(closing(connection)).execute("BEGIN EXCLUSIVE")
        yield


def freeze(site, pid):
    """Stops a process and its children, at a moment when none has SQLite's lock, which nothing could take back."""
    with sqlite_locked(site.url, site.conf["broker_url"]):
        top = psutil.Process(pid)
        top.suspend()
        family = [top, *top.children()]
        for process in family:
            process.suspend()
        until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in family), "it to freeze")
