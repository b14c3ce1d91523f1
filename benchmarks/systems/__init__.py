"""One module for each system: its tasks, `workers()`, and its workloads, which return what they measured."""

import os
import statistics
import sys
import time

DATABASE, REDIS = os.environ.get("BENCH_DATABASE", ""), os.environ.get("BENCH_REDIS", "")
PSYCOPG = DATABASE.replace("postgresql://", "postgresql+psycopg://")
POSTGRES_LOG = os.environ.get("BENCH_POSTGRES_LOG", "")
PROCESSES = int(os.environ.get("BENCH_PROCESSES", "2"))

now = time.monotonic  # one clock for all processes of a machine


def celery_worker(module):
    quiet = ["--without-mingle", "--without-gossip", "--loglevel", "WARNING"]
    return [[sys.executable, "-m", "celery", "-A", module, "worker", "--concurrency", str(PROCESSES), *quiet]]


def rate_of_join(size, start):
    """Branches a second, from the first submit until the callback runs. `start` waits for the callback's answer."""
    began = now()
    total, called_at = start()
    assert total == sum(range(size)), total
    return size / (called_at - began)


def rate_of_singles(size, task):
    """Tasks a second, from the first submit until the last body runs."""
    began = now()
    handles = [task.delay(number) for number in range(size)]
    handles[-1].get(600)
    answers = [handle.get(600) for handle in handles]
    assert [number for number, _ in answers] == list(range(size))
    return size / (max(ran_at for _, ran_at in answers) - began)


def milliseconds_of_small_joins(times, join):
    return sorted(3000 / join(3) for _ in range(times))[times // 2]


def milliseconds_late(times, task):
    """From the last line of a body of 1.5 s until `get()` returns. The lengths differ, so no poll is in step."""

    def late(seconds):
        ended_at = task.delay(seconds).get(60)
        return 1000 * (now() - ended_at)

    return statistics.median(late(1.5 + 0.017 * number) for number in range(times))
