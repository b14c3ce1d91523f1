"""Lets a pool claim tasks only while its worker's lease holds.

Without a lease, other workers would take back each claim and run the task again.
"""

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

_POLL_SECONDS = 0.02
_FIRST_BEAT_SECONDS = 5
_COMPLAIN_EVERY = 30


class Lapsed(Exception):
    """The worker is stopping and has lost or given up its lease, so its pool leaves the message to others."""


def renewed(worker_id: str, until: float) -> None:
    """Tells the pool when the lease ends. `until` is a monotonic time, counted from before the heartbeat was sent."""
    if (cells := shared_memory.of(worker_id)) is not None:
        cells[LEASE] = until


def stop_waiting(worker_id: str) -> None:
    """From now on, a claim that finds the lease run out raises `Lapsed` and does not wait for a renewal."""
    shared_memory.of(worker_id)[IS_CLOSING] = 1.0


def give_up(worker_id: str) -> None:
    """From now on, every claim raises `Lapsed`."""
    shared_memory.of(worker_id)[IS_GIVEN_UP] = 1.0


def claim(by: Claimant, write: Callable[[], T]) -> T:
    """Calls `write` to store a claim, retrying through an outage.

    Each try first waits until the lease holds. Other workers may take the task during that wait.
    """
    cells = shared_memory.of(by.worker_id)

    def under_lease() -> T:
        if cells is not None and cells[LEASE] <= time.monotonic():
            _wait_for_renewal(cells, by)
        if cells is not None and cells[IS_GIVEN_UP]:
            raise Lapsed(f"{by.hostname} is in a cold shutdown")
        return write()

    return through_outage(under_lease)


@stopwatch.paused
def _wait_for_renewal(cells: Any, by: Claimant) -> None:
    # The cell is 0 until the worker's first heartbeat, which is given some time before a warning.
    complain_at = time.monotonic() + (0 if cells[LEASE] else _FIRST_BEAT_SECONDS)
    while cells[LEASE] <= (now := time.monotonic()):
        if cells[IS_CLOSING]:
            raise Lapsed(f"{by.hostname} is stopping, and its lease has run out")
        if now >= complain_at:
            complain_at = now + _COMPLAIN_EVERY
            logger.warning("The lease of %s has run out, so it starts no task until it has reported", by.hostname)
        time.sleep(_POLL_SECONDS)
