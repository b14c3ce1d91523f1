"""Blocking until something is so in the store."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from celery.exceptions import TimeoutError

from vega_celery.runtime import celery_private
from vega_celery.store.connections.errors import is_outage

T = TypeVar("T")

_SHORTEST, _LONGEST = 0.005, 0.25
_SHARE_OF_WAIT = 0.05


def refuse_in_a_task() -> None:
    if celery_private.is_in_worker_task():
        raise RuntimeError(
            "Never wait for a result inside a task: it holds a worker, and can deadlock. "
            "Return the handle instead, or a join over several."
        )


def pauses(timeout: float | None = None) -> Iterator[float]:
    """How long to rest after each look. A twentieth of the time waited, so a long wait costs little."""
    began = time.monotonic()
    while True:
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            raise TimeoutError("The operation timed out.")
        pause = min(max(waited * _SHARE_OF_WAIT, _SHORTEST), _LONGEST)
        yield pause if timeout is None else min(pause, timeout - waited)


def look_once(look: Callable[[], T | None]) -> T | None:
    """A task outlives an outage of the database, and so does a wait for it."""
    try:
        return look()
    except Exception as error:
        if not is_outage(error):
            raise
        return None


def until(look: Callable[[], T | None], timeout: float | None) -> T:
    rests = pauses(timeout)
    while (found := look_once(look)) is None:
        time.sleep(next(rests))
    return found
