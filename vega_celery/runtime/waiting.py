"""Polls the store until a condition holds."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from celery.exceptions import TimeoutError

from vega_celery.runtime import celery_private
from vega_celery.store.connections.errors import is_outage

T = TypeVar("T")

_SHORTEST_PAUSE = 0.005
LONGEST_PAUSE = 0.25
_SHARE_OF_WAIT = 0.05


def refuse_in_a_task() -> None:
    if celery_private.is_in_worker_task():
        raise RuntimeError(
            "Never wait for a result inside a task: it holds a worker, and can deadlock. "
            "Return the handle instead, or a join over several, or make the task a @vega.workflow, which may wait."
        )


def pause_after(waited: float) -> float:
    """A twentieth of the time waited so far, so that a long wait costs little."""
    return min(max(waited * _SHARE_OF_WAIT, _SHORTEST_PAUSE), LONGEST_PAUSE)


def pauses(timeout: float | None = None, least: Callable[[], float] = float) -> Iterator[float]:
    """The seconds to sleep after each poll. Raises Celery's `TimeoutError` once `timeout` has passed."""
    began = time.monotonic()
    while True:
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            raise TimeoutError("The operation timed out.")
        pause = max(pause_after(waited), least())
        yield pause if timeout is None else min(pause, timeout - waited)


def look_once(look: Callable[[], T | None]) -> T | None:
    """Calls `look`, and returns None during an outage. A task outlives an outage, so a wait for it must too."""
    try:
        return look()
    except Exception as error:
        if not is_outage(error):
            raise
        return None


def until(look: Callable[[], T | None], timeout: float | None) -> T:
    """Calls `look` until it returns something other than None, and returns that."""
    remaining_pauses = pauses(timeout)
    while (found := look_once(look)) is None:
        time.sleep(next(remaining_pauses))
    return found
