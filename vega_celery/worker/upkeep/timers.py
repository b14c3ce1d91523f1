"""The timers job: acts on rows whose time has come.

Those are countdowns, deadlines, backups, and tasks written in a caller's transaction.
"""

import time
from collections.abc import Sequence

from vega_celery.runtime import setbacks
from vega_celery.settle import timers
from vega_celery.store import agenda
from vega_celery.store.agenda import TIMER, Agenda
from vega_celery.store.unit_of_work import UnitOfWork
from vega_celery.worker.main_process import MainProcess

_BATCH = 16  # a transaction holds a stripe for each row


class Timers:
    """A timer can take long to fail, as under a `statement_timeout`, and nothing marks such a timer beforehand.

    So after a failure the batch shrinks to one timer, and doubles with each success. Until it has its full size again,
    it is taken in turn from the oldest and from the newest timers that are due.
    """

    def __init__(self, main: MainProcess) -> None:
        self._main = main
        self._batch_size = _BATCH
        self._newest_first = False

    def wake_due(self, due: Agenda) -> None:
        """Acts on the due timers that have not failed before, for up to a tick."""
        if due.next_wake is None or due.next_wake > due.now:
            return
        runtime = self._main.runtime
        until = time.monotonic() + self._main.tick
        while rows := agenda.due_timers(runtime.database, self._batch_size, self._newest_first):
            error = setbacks.commit(runtime, rows, _wake)
            is_last_batch = len(rows) < self._batch_size
            if error is not None and len(rows) == 1:
                setbacks.count(runtime, TIMER, rows[0].id, error, timers.give_up)
            self._batch_size = 1 if error is not None else min(self._batch_size * 2, _BATCH)
            self._newest_first = self._batch_size < _BATCH and not self._newest_first
            if (is_last_batch and error is None) or time.monotonic() > until:
                return

    def retry_failed(self) -> None:
        """Retries failed timers. It has its own thread, so a timer holds up other timers only on its first failure."""
        runtime = self._main.runtime
        rows = agenda.timers_to_retry(runtime.database, _BATCH)
        setbacks.attempt(runtime, TIMER, rows, change=_wake, end=timers.give_up)


def _wake(work: UnitOfWork, rows: Sequence[setbacks.Item]) -> None:
    timers.wake(work, [row.id for row in rows])
