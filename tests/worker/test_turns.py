"""A shutdown that waits for the round's turn at a queue does not repeat a write that has just failed."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support import PATIENCE
from vega_celery.worker.turns import Turns


def test_a_failure_is_shared_with_whoever_waited_for_it_and_with_nobody_later():
    turns, is_waiting, made, waiters = Turns(), threading.Event(), [], []
    lock = turns._lock

    @contextmanager
    def announced():
        is_waiting.set()
        with lock:
            yield

    def failing():
        turns._lock = announced()
        waiters.append(pool.submit(turns.run, lambda: made.append("waiter")))
        assert is_waiting.wait(PATIENCE)
        turns._lock = lock
        raise ConnectionError

    with ThreadPoolExecutor(1) as pool, pytest.raises(ConnectionError):
        turns.run(failing)
    assert isinstance(waiters[0].exception(), ConnectionError)
    turns.run(lambda: made.append("later"))
    assert made == ["later"]
