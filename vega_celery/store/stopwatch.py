"""Measures what counts against a task's time limit: its body and its hooks, and not its waits for the store."""

import time
from collections.abc import Callable, Iterator, MutableSet
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ClassVar, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_BRIEF = 0.1
"""A body's call that is answered this fast is its own work, or a loop of starts would outrun any limit."""
_BETWEEN_ATTEMPTS = object()


class Stopwatch:
    """Its reading is one cell, so that another process can take it with no lock.

    While it runs, the cell holds the time at which it read 0. While it stands, the cell holds minus its reading.
    """

    of_process: ClassVar["Stopwatch | None"] = None  # if set, it stands while anything here waits for the store

    def __init__(self, cells: Any = None, slot: int = 0) -> None:
        self._cells, self._slot = [0.0] if cells is None else cells, slot
        self._waits: MutableSet[object] = set()
        self.in_body = False

    def read(self) -> float:
        cell: float = self._cells[self._slot]
        return time.monotonic() - cell if cell > 0 else -cell

    def time_stood(self) -> float:
        """Grows only while it stands."""
        return time.monotonic() - self.read()

    def set(self, reading: float) -> None:
        self._cells[self._slot] = -max(reading, 0.0) if self._waits else time.monotonic() - reading

    def pause(self, wait: object) -> None:
        self._waits.add(wait)
        self.set(self.read())

    def resume(self, wait: object, counted: float = 0.0) -> None:
        """Safe to repeat."""
        is_last = self._waits == {wait}
        self._waits.discard(wait)
        self.set(self.read() + counted * is_last)

    def detach(self) -> None:
        """A thread that the body left behind must not write to a cell that is another task's by then."""
        self._slot, self._cells = 0, [0.0]


_current: ContextVar[Stopwatch | None] = ContextVar("vega_stopwatch", default=None)

current = _current.get


def timed(watch: Stopwatch, call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    token = _current.set(watch)
    try:
        watch.set(0.0)
        return call(*args, **kwargs)
    finally:
        _current.reset(token)
        watch.resume(_BETWEEN_ATTEMPTS)
        watch.detach()


@contextmanager
def attempt(watch: Stopwatch) -> Iterator[None]:
    """Each attempt has its whole limit. Between those of a parcel, the process only writes, or waits for a write."""
    watch.set(0.0)
    watch.resume(_BETWEEN_ATTEMPTS)
    try:
        yield
    finally:
        watch.pause(_BETWEEN_ATTEMPTS)


@contextmanager
def body(watch: Stopwatch) -> Iterator[None]:
    watch.in_body = True
    try:
        yield
    finally:
        watch.in_body = False


def paused(call: Callable[P, T]) -> Callable[P, T]:
    """For a function that waits for the store, and runs none of the user's code."""

    @wraps(call)
    def waiting(*args: P.args, **kwargs: P.kwargs) -> T:
        own, shared = current(), Stopwatch.of_process
        if own is None and shared is None:
            return call(*args, **kwargs)
        watches, wait, began = [it for it in (own, shared) if it is not None], object(), time.monotonic()
        try:
            try:
                for watch in watches:
                    watch.pause(wait)
                return call(*args, **kwargs)
            finally:
                took = time.monotonic() - began
                for watch in watches:
                    watch.resume(wait, took if watch.in_body and took < _BRIEF else 0.0)
        except BaseException:
            # A soft limit may have struck in the clause above. It strikes once, and the hard one must still come.
            for watch in watches:
                watch.resume(wait)
            raise

    return waiting
