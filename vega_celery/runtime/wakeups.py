"""How a worker's main process tells a running body to read its row. A check for a wake-up is one memory read."""

import mmap
import time
import zlib
from collections.abc import Callable

REPORTS = "reports"
"""The token of a wake-up in the other direction: a pool process has left a report to its main process."""

_SLOTS = 4096
_POLLS_PER_SECOND = 2

_counters: memoryview | None = None


def install() -> None:
    """Call in the main process before the pool is forked, so that the pool's processes share the counters."""
    global _counters
    if _counters is None:
        _counters = memoryview(mmap.mmap(-1, _SLOTS * 4)).cast("I")


def wake(token: str) -> None:
    if _counters is not None:
        slot = _slot(token)
        _counters[slot] = (_counters[slot] + 1) & 0xFFFFFFFF


def listen(token: str) -> Callable[[], int]:
    """Returns a function whose result changes at each wake-up for the token, when the row is worth reading.

    A process that was not forked from the main process has no counters, so there the result changes with the clock.
    """
    counters = _counters
    slot = _slot(token)
    if counters is None:
        return lambda: int(time.monotonic() * _POLLS_PER_SECOND)
    return lambda: counters[slot]


def _slot(token: str) -> int:
    return zlib.crc32(token.partition("/")[0].encode()) % _SLOTS
