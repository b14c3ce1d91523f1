"""vega-celery on PostgreSQL, with Redis as the broker and no result backend."""

import os
import resource
import signal
import statistics
import subprocess
import time

import psutil
from celery import Celery, signals

from benchmarks import systems
from vega_celery import Aborted, Vega, current_context

app = Celery("vega", broker=systems.REDIS)
vega = Vega(app, systems.DATABASE)


@vega.task
def item(number):
    return number


@vega.task
def timed(number):
    return number, systems.now()


@vega.task
def callback(numbers):
    return sum(numbers), systems.now()


@vega.task
def nap(number):
    time.sleep(0.05)
    return number


@vega.task
def slow(seconds):
    time.sleep(seconds)
    return systems.now()


@vega.task(key="sync-{domain}", queue="nobody")
def sync(domain):
    return domain


@vega.task
def watchful():
    try:
        current_context().signal.sleep(60)
    except Aborted:
        timed.apply_async([systems.now()], task_id=f"saw {current_context().id}")
        raise


@vega.task
def kills_its_worker():
    if current_context().attempt == 1:
        timed.apply_async([systems.now()], task_id="killed", queue="celery")
        os.killpg(0, signal.SIGKILL)
    return systems.now()


@vega.task(rate_limit="1/s")
def trickles(number):
    return number


def prepare():
    vega.migrate()


def workers():
    return systems.celery_worker(__name__)


def join(size):
    return systems.rate_of_join(size, lambda: vega.wait_all([item.s(n) for n in range(size)], callback.s()).get(3600))


def observed_map(size):
    """A receiver gives each item a header of its own, as tracing does, so each is composed."""

    def add_header(headers, **_):
        headers["span"] = headers["id"]

    signals.before_task_publish.connect(add_header)
    try:
        return map(size)
    finally:
        signals.before_task_publish.disconnect(add_header)


def map(size):
    return systems.rate_of_join(size, lambda: vega.map(item, range(size), callback.s()).get(3600))


def singles(size):
    return systems.rate_of_singles(size, timed)


def small_joins(times):
    return systems.milliseconds_of_small_joins(times, join)


def slow_map(size):
    return systems.rate_of_join(size, lambda: vega.map(nap, range(size), callback.s()).get(3600))


def lateness(times):
    return systems.milliseconds_late(times, slow)


def keyed_write(size):
    """Items a second, until each holds its key and has its message in the broker."""
    began = systems.now()
    join = vega.map(sync, range(size))
    seconds = systems.now() - began
    assert vega.count(name=sync.name, state="queued") == size
    join.cancel()
    return size / seconds


def cancel_seen(times):
    """Milliseconds from the call of `cancel` until the body has it, at p95."""
    waits = []
    for _ in range(times):
        handle = watchful.delay()
        handle.started(60)
        began = systems.now()
        handle.cancel()
        assert handle.when_cancelled(60) == "abort"
        waits.append(1000 * (vega.handle(f"saw {handle.id}").get(60)[0] - began))
    return statistics.quantiles(waits, n=20)[-1]


def cancel_tree(size):
    """Seconds to cancel 100 joins under one, with `size` queued branches in all."""
    with vega.scope() as scope:
        for _ in range(100):
            vega.map(item, range(size // 100), queue="nobody")
    began = systems.now()
    scope.cancel()
    seconds = systems.now() - began
    assert not vega.find(state="queued", limit=1)
    return seconds


def depth(levels):
    """The time to start a task under a parent at that depth, against one at depth 1."""
    top = deepest = item.apply_async([0], queue="nobody")
    for _ in range(levels - 1):
        deepest = item.apply_async([0], queue="nobody", parent=deepest)
    times = {top.id: [], deepest.id: []}
    for _ in range(300):
        for parent, own in times.items():
            began = systems.now()
            item.apply_async([0], queue="nobody", parent=parent)
            own.append(systems.now() - began)
    top.cancel()
    return statistics.median(times[deepest.id]) / statistics.median(times[top.id])


def unmerged_map(size):
    """Microseconds for each item, and the peak resident megabytes of the caller and of the largest worker process."""
    began = systems.now()
    handle = vega.map(item, range(size), timed.si(0), merge="none")
    seconds = handle.get(3600)[1] - began
    assert handle.snapshot().counts.succeeded == size
    peaks = [peak_kilobytes(process.pid) for process in psutil.Process().children(recursive=True)]
    caller = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"each": 1e6 * seconds / size, "caller": caller / 1024, "worker": max(peaks) / 1024}


def deadline_lateness(times):
    """Milliseconds, at the worst."""
    joins = [vega.wait_all([item.s(0).set(queue="nobody")], deadline=0.1 * n, tolerate=1) for n in range(1, times + 1)]
    ends = [(join.get(60), join.snapshot())[1] for join in joins]
    return max(1000 * (it.finished_at - it.created_at).total_seconds() - 100 * n for n, it in enumerate(ends, 1))


def hand_over(waiters):
    """The time to pass a key on with that many waiters, against ten. The two take turns, under one load."""

    def seconds(key):
        item.apply_async([0], key=key, queue="nobody", parent=lines[key])
        holder = vega.handle(vega.find(key=key, state="queued", limit=1)[0].id)
        began = systems.now()
        holder.cancel()
        return systems.now() - began

    lines = {
        key: vega.wait_all([item.s(0).set(key=key, queue="nobody") for _ in range(size)], tolerate="all")
        for key, size in (("long", waiters), ("short", 10))
    }
    long, short = zip(*((seconds("long"), seconds("short")) for _ in range(100)), strict=True)
    for line in lines.values():
        line.cancel()
    return statistics.median(long) / statistics.median(short)


def recovery(_):
    """Seconds from the death of a whole worker until its task runs on another, with default settings."""
    handle = kills_its_worker.apply_async(queue="doomed")
    command = systems.celery_worker(__name__)[0]
    subprocess.run([*command, "--queues", "doomed"], start_new_session=True, check=False)
    app.control.add_consumer("doomed")
    return handle.get(120) - vega.handle("killed").get(60)[0]


def backlog(size):
    """Messages gained by a long queue behind a slow worker in three leases, and seconds to refill it once flushed."""
    join = vega.map(trickles, range(size))
    with app.connection_for_write() as connection:
        redis = connection.default_channel.client
        time.sleep(3 * vega.runtime.settings.lease_seconds)
        # Against the rows, since the worker may still be sending a batch when `map` returns.
        gained, began = redis.llen("celery") - join.snapshot().counts.pending, systems.now()
        redis.delete("celery")
        while redis.llen("celery") < join.snapshot().counts.pending - 50:
            time.sleep(0.5)
    return {"messages gained": gained, "seconds to refill": systems.now() - began}


def idle(seconds):
    time.sleep(seconds)


def peak_kilobytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
