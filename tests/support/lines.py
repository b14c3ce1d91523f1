"""Starts and cancels on one key at random, and compares who holds it with a plain list."""

import random

from tests.support import vega
from tests.support.stock import echo


def start(key, limit):
    return echo.apply_async(key=key, key_limit=limit, queue="unserved").id


def cancel(task_id):
    vega.handle(task_id).cancel()


def assert_first_in_first_out(site, limit, callers, steps, between=lambda chance: None):
    """Each of `callers` runs a function of this module with its arguments."""
    chance, key, line = random.Random(limit), f"limit {limit}", []
    for _ in range(steps):
        call = chance.choice(callers)
        if chance.randrange(limit + 5) >= len(line):
            line.append(call(start, key, limit))
        else:
            call(cancel, line.pop(chance.choice([0, limit - 1, -1]) % len(line)))
        between(chance)
        states = dict(site.sql("SELECT id, state FROM vega_tasks WHERE key = :key AND state <> 'cancelled'", key=key))
        assert states == {it: "queued" if at < limit else "parked:coordinator" for at, it in enumerate(line)}


def here(function, *arguments):
    return function(*arguments)
