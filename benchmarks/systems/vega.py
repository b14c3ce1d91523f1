"""vega-celery on PostgreSQL, with Redis as the broker and no result backend."""

import resource
import statistics
import time

import psutil
from celery import Celery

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
def watchful():
    try:
        current_context().signal.sleep(60)
    except Aborted:
        timed.apply_async([systems.now()], task_id=f"saw {current_context().id}")
        raise


def prepare():
    vega.migrate()


def workers():
    return systems.celery_worker(__name__)


def join(size):
    return systems.rate_of_join(size, lambda: vega.wait_all([item.s(n) for n in range(size)], callback.s()).get(3600))


def map(size):
    return systems.rate_of_join(size, lambda: vega.map(item, range(size), callback.s()).get(3600))


def singles(size):
    return systems.rate_of_singles(size, timed)


def small_joins(times):
    return systems.milliseconds_of_small_joins(times, join)


def slow_map(size):
    """Items of 50 ms, as a share of what the processes could do if the store cost nothing."""
    rate = systems.rate_of_join(size, lambda: vega.map(nap, range(size), callback.s()).get(3600))
    return 100 * rate * 0.05 / systems.PROCESSES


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
    peaks = [_peak_kilobytes(process.pid) for process in psutil.Process().children(recursive=True)]
    caller = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"each": 1e6 * seconds / size, "caller": caller / 1024, "worker": max(peaks) / 1024}


def idle(seconds):
    time.sleep(seconds)


def _peak_kilobytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
