"""Measures what counts against a task's time limit: its body and its hooks, and not its waits for the store."""

import threading
import time
from collections.abc import Callable, Iterator, MutableSet
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_BRIEF = 0.1
"""A body's wait of fewer seconds counts against its limit, or a loop of quick starts would outrun any limit."""


class Stopwatch:
    """A stopwatch whose whole state is one number, so that another process can read it with no lock.

    While it runs, the cell holds the time at which it read 0. While it is paused, the cell holds minus its reading.
    """

    def __init__(self, cells: Any = None, slot: int = 0) -> None:
        self._cells = [0.0] if cells is None else cells
        self._slot = slot
        self._waits: MutableSet[object] = set()
        self.in_body = False

    def read(self) -> float:
        cell: float = self._cells[self._slot]
        return time.monotonic() - cell if cell > 0 else -cell

    def set(self, reading: float) -> None:
        self._cells[self._slot] = -max(reading, 0.0) if self._waits else time.monotonic() - reading

    def pause(self, wait: object) -> None:
        self._waits.add(wait)
        self.set(self.read())

    def resume(self, wait: object, counted: float = 0.0) -> None:
        """Ends a pause, and adds `counted` seconds if no other pause is left. Safe to repeat."""
        is_last = self._waits == {wait}
        self._waits.discard(wait)
        self.set(self.read() + (counted if is_last else 0.0))

    def take_off(self, seconds: float) -> None:
        """Subtracts a wait that was another task's, and held this task up too."""
        if not self._waits:
            self.set(max(self.read() - seconds, 0.0))

    def detach(self) -> None:
        """Moves to a private cell.

        A thread that the body left behind must not write to a cell that is another task's by then.
        """
        self._slot = 0
        self._cells = [0.0]


_current: ContextVar[Stopwatch | None] = ContextVar("vega_stopwatch", default=None)

current = _current.get

around_waits: Callable[[], AbstractContextManager[object]] = nullcontext
"""Wraps each wait for the store. A pool in which one task's wait can hold up the others replaces it."""


def timed(watch: Stopwatch, call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Runs `call` with `watch` as the current stopwatch, from 0."""
    token = _current.set(watch)
    try:
        watch.set(0.0)
        return call(*args, **kwargs)
    finally:
        _current.reset(token)
        watch.pause(call)
        watch.detach()


@contextmanager
def attempt(watch: Stopwatch) -> Iterator[None]:
    """Restarts the stopwatch before and after an attempt.

    So each attempt in a parcel has the whole limit, and so has what the process does between attempts.
    """
    watch.set(0.0)
    try:
        yield
    finally:
        watch.set(0.0)


@contextmanager
def body(watch: Stopwatch) -> Iterator[None]:
    watch.in_body = True
    try:
        yield
    finally:
        watch.in_body = False


def paused(call: Callable[P, T]) -> Callable[P, T]:
    """Pauses the current stopwatch during `call`, which must wait for the store and run none of the user's code."""

    @wraps(call)
    def waiting(*args: P.args, **kwargs: P.kwargs) -> T:
        with around_waits():
            watch = current()
            if watch is None:
                return call(*args, **kwargs)
            wait = object()
            began = time.monotonic()
            try:
                try:
                    watch.pause(wait)
                    return call(*args, **kwargs)
                finally:
                    took = time.monotonic() - began
                    watch.resume(wait, took if watch.in_body and took < _BRIEF else 0.0)
            except BaseException:
                # A soft limit may have struck inside the `finally` above, and left the stopwatch paused. The soft
                # limit strikes only once, and the hard limit must still come.
                watch.resume(wait)
                raise

    return waiting


class Lock:
    """A lock whose holder may be waiting for the store. So a wait for the lock pauses the stopwatch too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            paused(self._lock.acquire)()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
