"""Waits out an outage of the database, so that a worker loses nothing that it has received or finished."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from celery.exceptions import SoftTimeLimitExceeded

from vega_celery.store import stopwatch
from vega_celery.store.connections.errors import Meaning, meaning

T = TypeVar("T")

logger = logging.getLogger("vega_celery")

_sleep = stopwatch.paused(lambda seconds: time.sleep(seconds))


def through_outage(write: Callable[[], T], in_body: bool = False) -> T:
    """Repeats `write` until the database is back.

    `write` must be safe to repeat after a commit whose reply was lost. A soft time limit ends the wait only with
    `in_body`.
    """
    failures = 0
    watch = stopwatch.current()
    reading = watch.read() if watch else 0.0
    while True:
        try:
            if failures:
                _sleep(min(0.05 * 2 ** min(failures, 5), 1.0))
            return write()
        except SoftTimeLimitExceeded:
            if in_body:
                raise
        except Exception as error:
            if meaning(error) is not Meaning.PASSING:
                raise
            if watch:
                watch.set(reading)  # over a long outage, failed tries would add up against the time limit
            if failures % 30 == 0:
                logger.warning("The database cannot be reached; waiting for it: %s", getattr(error, "orig", error))
            failures += 1
