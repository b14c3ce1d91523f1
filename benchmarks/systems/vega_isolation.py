"""Very wide, deep and large work on vega-celery, and what it costs its neighbours."""

import tempfile
import threading
import time
from itertools import count

import psutil
from celery import Celery
from sqlalchemy import text

from benchmarks import systems
from benchmarks.systems import vega as base
from benchmarks.systems.vega import app, item, sync, vega
from vega_celery import JoinFailed, Vega


@vega.task
def page(left):
    if not left:
        raise ValueError("no such page")
    return vega.wait_all([page.s(left - 1)])


@vega.task
def large(megabytes):
    return "x" * (megabytes << 20)


prepare = base.prepare


def workers():
    return systems.celery_worker(__name__)


def keyed_map(size):
    """The slowest of the unrelated starts, in ms, that are made while a keyed map is started and cancelled."""
    return _slowest_start(vega, sync, item, size)


def keyed_map_on_sqlite(size):
    with tempfile.TemporaryDirectory() as folder:
        own = Vega(Celery(broker=app.conf.broker_url, set_as_current=False), f"sqlite:///{folder}/store.sqlite3")
        keyed = own.task(key="sync-{domain}", queue="nobody", name="sync")(sync.run)
        return _slowest_start(own, keyed, own.task(name="item")(item.run), size)


def _slowest_start(own, keyed, other, size):
    waits, done = [], threading.Event()

    def start_others():
        for number in count():
            began = systems.now()
            other.apply_async([0], key=f"other-{number}", queue="nobody")
            waits.append(systems.now() - began)
            if done.wait(0.02):
                return

    other.apply_async([0], key="warm", queue="nobody")
    thread = threading.Thread(target=start_others)
    thread.start()
    try:
        own.map(keyed, range(size)).cancel()
    finally:
        done.set()
        thread.join()
    return 1000 * max(waits)


def deep_failure(depth):
    """The largest stored error in kB, once the failure has climbed to the top."""
    error = _error_of(page.delay(depth))
    assert "no such page" in str(error)
    for _ in range(depth):
        error = error.failures[0].error
    assert isinstance(error, ValueError)
    return _scalar("SELECT max(length(error)) FROM vega_tasks") / 1000


def wide_deadline(size):
    """The peak resident MB of the largest worker process."""
    join = vega.map(item, range(size), merge="none", deadline=3600, queue="nobody")
    # The deadline comes once the planner knows that this join has all the rows.
    for statement in ("ANALYZE vega_tasks", "UPDATE vega_tasks SET wake_at = 1 WHERE wake_at IS NOT NULL"):
        vega.runtime.database.write(text(statement))
    assert f"{size} of {size}" in str(_error_of(join))
    while _scalar("SELECT count(*) FROM vega_deferred"):
        time.sleep(0.2)
    assert not vega.find(state="queued", name=item.name, limit=1)
    return _largest_worker()


def large_values(branches):
    """The same, when branches of 10 MB each are too much for their join."""
    assert "a join merges at most" in str(_error_of(vega.wait_all([large.s(10) for _ in range(branches)])))
    return _largest_worker()


def _error_of(handle):
    error = handle.get(3600, propagate=False)
    assert isinstance(error, JoinFailed), error
    return error


def _scalar(statement):
    return vega.runtime.database.run(lambda connection: connection.exec_driver_sql(statement).scalar())


def _largest_worker():
    return max(base.peak_kilobytes(process.pid) for process in psutil.Process().children(recursive=True)) / 1024
