"""Numbers that a worker's main process and its pool both see, whether the pool is forked or spawned."""

from collections.abc import Callable
from typing import Any

from billiard.sharedctypes import RawArray  # type: ignore[import-not-found,import-untyped,unused-ignore]

# Indexes into a worker's array.
LEASE = 0  # the monotonic time at which the lease ends
IS_CLOSING = 1  # claims no longer wait for the lease to be renewed
IS_GIVEN_UP = 2  # a cold shutdown has begun, and nothing more may be claimed
IS_STOPPING = 3  # a shutdown has begun, and turns on parcels must end
RULES = 4  # counts the control commands that change how the worker treats a message
RUNNING_BRANCHES = range(5, 4096)  # for each delivered parcel, a checksum of the id of the branch that is running
STOPWATCHES = range(4096, 20480)  # for each task with a time limit, its stopwatch; only in a prefork pool

_cells: dict[str, Any] = {}  # by worker id


def create(worker_id: str, has_processes: bool) -> Any:
    _cells[worker_id] = RawArray("d", STOPWATCHES.stop) if has_processes else [0.0] * STOPWATCHES.start
    return _cells[worker_id]


def of(worker_id: str) -> Any:
    """The worker's array, or None in a process that is not part of that worker."""
    return _cells.get(worker_id)


def attach(worker_id: str, cells: Any, initializer: Callable[..., object], *args: Any) -> None:
    """The initializer of a pool process. billiard passes the array to a spawned process along with its initializer."""
    _cells[worker_id] = cells
    initializer(*args)
