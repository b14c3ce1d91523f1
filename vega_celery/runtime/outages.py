"""A worker keeps what it has received or finished until the database is back."""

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
    """Repeats `write` through an outage. It must be safe to repeat after a commit whose reply was lost."""
    failures, watch = 0, stopwatch.current()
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
                watch.set(reading)  # tries that fail at once would add up over a long outage
            if failures % 30 == 0:
                logger.warning("The database cannot be reached; waiting for it: %s", getattr(error, "orig", error))
            failures += 1
