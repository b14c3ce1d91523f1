"""The lines that a body has logged under one claim, until they are written."""

import os
import threading

from vega_celery.lifecycle import logs
from vega_celery.lifecycle.logs import Excerpt, Line
from vega_celery.store.claims import Claim
from vega_celery.store.database import Database
from vega_celery.store.logs import Part


class AttemptLog:
    """The body's threads add lines, and one other thread at a time takes them. It never holds more than an excerpt."""

    def __init__(self, database: Database, claim: Claim, level: int) -> None:
        self.database = database
        self.level = level
        self.has_lines = False
        self._claim = claim._replace(meta=None, input=None)
        self._open_in: int | None = os.getpid()
        self._lock = threading.RLock()  # a signal handler or a `__del__` may log while it is held
        self._unwritten = Excerpt()
        self._parts = self._lines_taken = self._bytes_taken = self._lost = 0

    @property
    def is_open(self) -> bool:
        """False once the body has ended, and in a process that the body has forked, which may inherit a held lock."""
        return self._open_in == os.getpid()

    @property
    def size(self) -> int:
        return self._unwritten.size

    def close(self) -> None:
        self._open_in = None

    def add(self, line: Line) -> None:
        with self._lock:
            self._unwritten.add(line)
        self.has_lines = True

    def take(self) -> Part | None:
        """The lines that have been added since the last part."""
        with self._lock:
            taken, self._unwritten = self._unwritten, Excerpt()
        if not taken:
            return None
        first, *rest = *taken.head, *taken.tail
        lines = [first.after(self._lost), *rest]
        self._lost = 0
        self._parts += 1
        self._lines_taken += logs.count(lines)
        self._bytes_taken += taken.size
        # What a workflow's earlier stretches have logged is known only to the store.
        fits = not self._claim.is_workflow and logs.is_within_limits(self._lines_taken, self._bytes_taken)
        return Part(self._claim, self._parts, lines, may_exceed_limits=not fits)

    def note_lost(self, part: Part) -> None:
        """The next part will say that this one's lines were left out."""
        self._lost += logs.count(part.lines)
