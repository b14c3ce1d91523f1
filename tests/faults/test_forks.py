"""A pool process must not inherit a lock that upkeep holds."""

import threading

from tests.support import PATIENCE, probe, task
from vega_celery.worker.upkeep import cancels

library_lock = threading.Lock()


def upkeep_mostly_holds_the_lock():
    pause = threading.Event()

    def job(node):
        with library_lock:
            probe.note("held")
            pause.wait(node.tick * 2)

    cancels.wake_stopped = job


@task
def needs_the_lock():
    return not library_lock.locked()


def test_no_pool_process_is_forked_while_upkeep_is_at_work(bare):
    bare.start_worker("--max-tasks-per-child", "1", concurrency=1, prelude=upkeep_mostly_holds_the_lock)
    probe.noted("held")
    assert [needs_the_lock.delay().get(PATIENCE) for _ in range(2)] == [True] * 2
