"""Costs that must not grow with the number of tasks that a key, or a line in a join, has had.

No worker runs: this process starts, claims and ends each task itself. An old key or line takes turns with a new one,
so both are timed under one load.
"""

import statistics
import time
from collections import deque
from contextlib import ExitStack, closing, contextmanager
from tempfile import TemporaryDirectory

import psycopg

from tests.support import by_hand, vega
from tests.support.sites import Site, served_conf
from tests.support.stock import echo

HISTORY, LINE, TIMED = 2000, 500, 100


@contextmanager
def _site(bench):
    url = bench.postgres.create()
    with TemporaryDirectory() as folder, closing(Site(folder, [], served_conf(url, bench.redis.url))) as site:
        site.activate()
        vega.migrate()
        vega.runtime.has_broker = False
        yield site
    bench.postgres.drop(url)


def _seconds(step):
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def _old_against_new(old, new, history):
    for _ in range(history):
        old()
    olds, news = zip(*((_seconds(old), _seconds(new)) for _ in range(TIMED)), strict=True)
    return statistics.mean(olds) / statistics.mean(news)


def _turns(key, waiters):
    """A function that starts one more task with the key, and runs the one that has it."""
    line = deque(echo.apply_async(key=key) for _ in range(waiters))

    def turn():
        line.append(echo.apply_async(key=key))
        by_hand.succeed(by_hand.claim(line.popleft()))

    return turn


def _adds(join):
    """A function that adds a branch after the last."""
    line = [join.add(echo.s())]
    return lambda: line.append(join.add(echo.s().set(after=line.pop())))


def keys(bench):
    for _ in range(bench.rounds):
        for waiters in (0, 100):
            with _site(bench) as site, psycopg.connect(site.url) as session:
                session.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                session.execute("SELECT count(*) FROM vega_tasks")
                ratio = _old_against_new(_turns("old", waiters), _turns("new", waiters), HISTORY)
                bench.add(f"hot key under a snapshot, {waiters} waiters", ratio)
        with _site(bench), ExitStack() as blocks:
            old, new = (_adds(blocks.enter_context(vega.open_join(key=key))) for key in ("old", "new"))
            bench.add("line in a keyed open join", _old_against_new(old, new, LINE))
