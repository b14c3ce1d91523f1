"""How a worker's main process tells a running body to look at its row, at the cost of one memory read."""

import mmap
import time
import zlib
from collections.abc import Callable

REPORTS = "reports"
"""Rung the other way, by a pool process that has left a report to its worker."""

_SLOTS = 4096
_POLLS_PER_SECOND = 2

_counters: memoryview | None = None


def install() -> None:
    """Call in the main process before the pool is forked, which then shares the counters."""
    global _counters
    _counters = _counters or memoryview(mmap.mmap(-1, _SLOTS * 4)).cast("I")


def wake(token: str) -> None:
    if _counters is not None:
        slot = _slot(token)
        _counters[slot] = (_counters[slot] + 1) & 0xFFFFFFFF


def listen(token: str) -> Callable[[], int]:
    """A number that changes when the row is worth reading. A process that was not forked has only the clock."""
    counters, slot = _counters, _slot(token)
    if counters is None:
        return lambda: int(time.monotonic() * _POLLS_PER_SECOND)
    return lambda: counters[slot]


def _slot(token: str) -> int:
    return zlib.crc32(token.partition("/")[0].encode()) % _SLOTS
