"""What both systems' workflow benchmarks share: how a wake-up is timed, and what the workers hold."""

import statistics
import time
from functools import cache

import psutil
import psycopg
import redis

from benchmarks import systems

WARM_UPS = 20
REPLAYS = 5
PATIENCE = 600


@cache
def broker():
    return redis.Redis.from_url(systems.REDIS, socket_timeout=None)


def tell(topic, number):
    """Passes a number through Redis, so that its reader need not poll the database that is being timed."""
    broker().rpush(f"bench {topic}", number)


def hear(topic):
    heard = broker().blpop(f"bench {topic}", PATIENCE)
    assert heard, f"nothing was said on {topic!r}"
    return float(heard[1])


def milliseconds_to_wake(wake):
    """From just before `wake()` until the time that the workflow tells."""
    began = systems.now()
    wake()
    return 1000 * (hear("woke") - began)


def percentiles(name, times):
    return {f"{name} p50": statistics.median(times), f"{name} p95": statistics.quantiles(times, n=20)[-1]}


def await_count(statement, wanted):
    """Waits for as long as the count keeps changing, until it is `wanted`."""
    began = changed = systems.now()
    last = None
    while (count := _scalar(statement)) != wanted:
        if count != last:
            last, changed = count, systems.now()
        assert systems.now() - changed < 60, f"stuck at {count} of {wanted}: {statement}"
        time.sleep(0.02 + (systems.now() - began) / 50)


def _scalar(statement):
    with psycopg.connect(systems.DATABASE) as connection:
        return connection.execute(statement).fetchone()[0]


def footprint():
    """The threads and the resident megabytes of all worker processes together."""
    processes = psutil.Process().children(recursive=True)
    return {
        "threads": sum(process.num_threads() for process in processes),
        "MB": sum(process.memory_info().rss for process in processes) / 2**20,
    }


def make_calls(size, is_mixed, step, start, wait):
    """Makes `size` recorded calls: steps alone, or a third each of starts, steps and waits."""
    children = [start(number) for number in range(size // 3 if is_mixed else 0)]
    for number in range(size - 2 * len(children)):
        assert step(number) == number
    for number, child in enumerate(children):
        assert wait(child) == number
