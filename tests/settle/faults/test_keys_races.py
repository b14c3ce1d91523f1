"""Callers that ask for one key at the same instant, each on a connection of its own."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import PATIENCE, probe, task, vega
from tests.support.joined import children, stopped
from tests.support.stock import echo
from vega_celery import KeyHeld


@task
def exclusive(key):
    probe.note(key, 1)
    time.sleep(0.002)
    probe.note(key, -1)


def together(count, call):
    """What each of the callers, released at one instant, got or raised."""
    barrier = threading.Barrier(count)

    def attempt(number):
        barrier.wait()
        try:
            return call(number)
        except KeyHeld as held:
            return held

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(attempt, range(count)))


@pytest.mark.parametrize("limit", [1, 2])
def test_bodies_of_racing_callers_never_overlap(site, limit):
    def start(_):
        return [exclusive.apply_async(["raced"], key="raced", key_limit=limit) for _ in range(6)]

    for handles in together(5, start):
        handles[-1].get(PATIENCE)
    changes = probe.noted("raced", 60)
    assert max(sum(changes[:at]) for at in range(60)) <= limit


@pytest.mark.parametrize("policy", ["drop", "replace", "latest", "share", "raise"])
def test_racing_callers_leave_one_survivor(site, policy):
    for key in (f"{policy}{round}" for round in range(8)):
        answers = together(4, lambda _, key=key: echo.apply_async(key=key, on_conflict=policy, queue="unserved"))
        alive = [it.id for it in vega.find(key=key) if it.state != "cancelled"]
        assert len(alive) == (2 if policy == "latest" else 1)
        if policy in ("share", "raise"):
            assert {getattr(it, "holder", it).id for it in answers} == set(alive)


def test_joins_that_replace_two_keys_in_opposite_orders_do_not_deadlock(site):
    def start(number):
        keys = "AB" if number else "BA"
        return vega.wait_all([echo.s().set(key=key, on_conflict="replace", queue="unserved") for key in keys])

    for _ in range(10):
        loser, winner = sorted(together(2, start), key=lambda join: join.snapshot().state != "error")
        stopped(loser)
        assert {it.id for key in "AB" for it in vega.find(key=key, state="queued")} == {
            it.id for it in children(winner)
        }
