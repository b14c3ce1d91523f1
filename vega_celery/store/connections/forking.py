"""Keeps a fork from happening while a thread is somewhere that a child must not inherit.

SQLite notes in process memory which file locks the process holds, and a child inherits the notes without the
locks. A worker forks replacement pool processes at any time, so a fork waits here until no other thread uses SQLite.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there are forks. Windows has none."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


class ForkGate:
    """A fork waits until no other thread is inside a `passage`, or for `patience` seconds if that is given."""

    def __init__(self, patience: float | None = None) -> None:
        self._patience = patience
        self.before_fork: list[Callable[[], None]] = []
        self._reset()
        at_fork(before=self._shut, after_in_parent=self._open, after_in_child=self._reset)

    @contextmanager
    def passage(self) -> Iterator[None]:
        """A block that holds off forks. Entering waits for a fork that is under way, unless the thread is inside."""
        this_thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: not self._forks or this_thread in self._inside)
            self._inside.append(this_thread)
        try:
            yield
        finally:
            with self._changed:
                self._inside.remove(this_thread)
                self._changed.notify_all()

    def _shut(self) -> None:
        this_thread = threading.get_ident()
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: all(thread == this_thread for thread in self._inside), self._patience)
        for close in self.before_fork:
            close()

    def _open(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._inside: list[int] = []
        self._forks = 0


sqlite_gate = ForkGate()
