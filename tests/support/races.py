"""The `race` fixture: two connections at the same instant."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import PATIENCE, by_hand, vega


class Race:
    """Holds back whichever side won last, so that the rounds gather where the two transactions overlap."""

    def __init__(self, threads):
        self._threads, self._random = threads, random.Random(0)
        self._head_start = 0.0
        self._wins = Counter()

    def run(self, one, other):
        # Each order is forced once, so both are covered on any machine.
        if self._wins.total() == 0:
            return one(), other()
        if self._wins.total() == 1:
            return (other(), one())[::-1]
        barrier, lead = threading.Barrier(2), self._head_start + self._random.uniform(-0.0005, 0.0005)

        def side(call, handicap):
            barrier.wait(PATIENCE)
            time.sleep(max(handicap, 0))
            return call()

        sides = [self._threads.submit(side, one, -lead), self._threads.submit(side, other, lead)]
        return [it.result(PATIENCE) for it in sides]

    def score(self, one_was_first):
        self._wins[bool(one_was_first)] += 1
        self._head_start += -0.0005 if one_was_first else 0.0005

    def had_both_orders(self):
        return len(self._wins) == 2


@pytest.fixture
def race(bare):
    by_hand.report_for_duty()
    # Messages stay in the outbox: the races are in the store, and sending would double their cost.
    vega.runtime.has_broker = False
    with ThreadPoolExecutor(2) as threads:
        race = Race(threads)
        yield race
    assert race.had_both_orders()
