"""A pool claims only while its worker's lease holds. Otherwise others would take back each claim, and run it again."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from vega_celery.runtime.outages import through_outage
from vega_celery.store import stopwatch
from vega_celery.store.claims import Claimant
from vega_celery.worker import shared_memory
from vega_celery.worker.shared_memory import IS_CLOSING, IS_GIVEN_UP, LEASE

T = TypeVar("T")

logger = logging.getLogger("vega_celery")

_NAP = 0.02
_FIRST_BEAT_SECONDS = 5
_COMPLAIN_EVERY = 30


class Lapsed(Exception):
    """The worker is stopping and has lost or given up its lease, so its pool leaves the message to others."""


def renewed(worker_id: str, until: float) -> None:
    """`until` is by the monotonic clock, counted from before the heartbeat was sent."""
    if (cells := shared_memory.of(worker_id)) is not None:
        cells[LEASE] = until


def stop_waiting(worker_id: str) -> None:
    shared_memory.of(worker_id)[IS_CLOSING] = 1.0


def give_up(worker_id: str) -> None:
    shared_memory.of(worker_id)[IS_GIVEN_UP] = 1.0


def claim(by: Claimant, write: Callable[[], T]) -> T:
    """Persists a claim, each try under the lease. While it waits, other workers may take the task."""
    cells = shared_memory.of(by.worker_id)

    def under_lease() -> T:
        if cells is not None and cells[LEASE] <= time.monotonic():
            _wait(cells, by)
        if cells is not None and cells[IS_GIVEN_UP]:
            raise Lapsed(f"{by.hostname} is in a cold shutdown")
        return write()

    return through_outage(under_lease)


@stopwatch.paused
def _wait(cells: Any, by: Claimant) -> None:
    complain_at = time.monotonic() + (0 if cells[LEASE] else _FIRST_BEAT_SECONDS)
    while cells[LEASE] <= (now := time.monotonic()):
        if cells[IS_CLOSING]:
            raise Lapsed(f"{by.hostname} is stopping, and its lease has run out")
        if now >= complain_at:
            complain_at = now + _COMPLAIN_EVERY
            logger.warning("The lease of %s has run out, so it starts no task until it has reported", by.hostname)
        time.sleep(_NAP)
