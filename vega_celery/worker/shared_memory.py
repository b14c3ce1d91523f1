"""Numbers that a worker's main process and its pool both see, whether the pool is forked or spawned."""

from collections.abc import Callable
from typing import Any

from billiard.sharedctypes import RawArray  # type: ignore[import-not-found,import-untyped,unused-ignore]

LEASE, IS_CLOSING, IS_GIVEN_UP, IS_STOPPING, RULES = range(5)
RUNNING_BRANCHES = range(5, 4096)
STOPWATCHES = range(4096, 20480)

_cells: dict[str, Any] = {}  # by worker


def create(worker_id: str, has_processes: bool) -> Any:
    _cells[worker_id] = RawArray("d", STOPWATCHES.stop) if has_processes else [0.0] * STOPWATCHES.start
    return _cells[worker_id]


def of(worker_id: str) -> Any:
    """None outside that worker."""
    return _cells.get(worker_id)


def attach(worker_id: str, cells: Any, initializer: Callable[..., object], *args: Any) -> None:
    """Starts a pool process. billiard hands a spawned one the memory with its initializer."""
    _cells[worker_id] = cells
    initializer(*args)
