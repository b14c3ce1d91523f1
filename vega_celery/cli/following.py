"""Lets `--follow` and `--watch` outlast an outage of the database."""

import time
from collections.abc import Callable
from typing import TypeVar

from vega_celery.cli.screen import Screen
from vega_celery.cli.session import cause_of
from vega_celery.store.connections.errors import is_outage

T = TypeVar("T")

_RETRY_SECONDS = 1


def patiently(screen: Screen, read: Callable[[], T]) -> T:
    """Calls `read`, again and again while the database is out, and says once that it is waiting."""
    has_said = False
    while True:
        try:
            return read()
        except Exception as error:
            if not is_outage(error):
                raise
            if not has_said:
                screen.note(f"Waiting for the database: {cause_of(error)}")
            has_said = True
            time.sleep(_RETRY_SECONDS)
