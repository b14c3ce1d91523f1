"""Acts on rows whose time has come: countdowns, deadlines, backups, and tasks written in a caller's transaction."""

import time
from collections.abc import Sequence
from typing import Any

from vega_celery.runtime import setbacks
from vega_celery.settle import timers
from vega_celery.store import agenda
from vega_celery.store.agenda import TIMER, Agenda
from vega_celery.store.unit_of_work import UnitOfWork
from vega_celery.worker.main_process import MainProcess

_BATCH = 16  # a transaction holds a stripe for each


class Timers:
    """A timer can take long to fail, as under a `statement_timeout`, and nothing tells it from others beforehand.

    So after a failure timers go one at a time, in turn from both ends of the line, and in larger batches as they work.
    """

    def __init__(self, main: MainProcess) -> None:
        self._main = main
        self._size, self._newest_first = _BATCH, False

    def wake_due(self, due: Agenda) -> None:
        if due.next_wake is None or due.next_wake > due.now:
            return
        runtime, until = self._main.runtime, time.monotonic() + self._main.tick
        while rows := agenda.due_timers(runtime.database, self._size, self._newest_first):
            error, is_all = setbacks.commit(runtime, rows, _wake), len(rows) < self._size
            if error is not None and len(rows) == 1:
                setbacks.count(runtime, TIMER, rows[0].id, error, timers.give_up)
            self._size = 1 if error is not None else min(self._size * 2, _BATCH)
            self._newest_first = self._size < _BATCH and not self._newest_first
            if (is_all and error is None) or time.monotonic() > until:
                return

    def retry_failed(self) -> None:
        """In a thread of its own, so that a timer holds up the others only the first time that it fails."""
        runtime = self._main.runtime
        setbacks.attempt(runtime, TIMER, agenda.timers_to_retry(runtime.database, _BATCH), _wake, timers.give_up)


def _wake(work: UnitOfWork, rows: Sequence[Any]) -> None:
    timers.wake(work, [row.id for row in rows])
