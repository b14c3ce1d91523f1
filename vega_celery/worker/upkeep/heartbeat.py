"""The heartbeat job: renews the worker's lease, and tracks whether this worker may judge the leases of others.

It also tells the store of a shutdown, since no lock on a task can hold it up.
"""

import time
from typing import NamedTuple

from vega_celery.runtime.presence import warn
from vega_celery.store import losses, workers
from vega_celery.store.database import Database
from vega_celery.worker import leases
from vega_celery.worker.main_process import MainProcess


class _Beat(NamedTuple):
    """A successful heartbeat. Both times are by the database's clock."""

    at: float
    steady_since: float  # the beats have had no gap since this time


class Heartbeat:
    def __init__(self, main: MainProcess) -> None:
        self._main = main
        self._lease, self._interval = main.lease, main.beat_interval
        self._has_tried = False
        self._last: _Beat | None = None  # replaced whole, since other threads read it with no lock
        self._next_beat = 0.0
        self._has_said_stopping = False

    def keep_up(self) -> float:
        """Beats if that is due, and returns the seconds until the next look.

        It looks every tick, since a signal handler cannot wake it, and a supervisor may soon kill a stopping worker.
        """
        main = self._main
        if time.monotonic() >= self._next_beat or (main.deliveries.is_stopping and not self._has_said_stopping):
            self._beat()
            self.note_stopping(main.runtime.database.reserved())  # after each beat, which may have made the row anew
        return max(0.0, min(main.tick, self._next_beat - time.monotonic()))

    def note_stopping(self, database: Database) -> None:
        """If the worker was told to shut down, stores that. What is recovered from it then uses no recovery."""
        if self._main.deliveries.is_stopping:
            losses.note_stopping(database, self._main.id)
            self._has_said_stopping = True

    def _beat(self) -> None:
        began = time.monotonic()
        main, database = self._main, self._main.runtime.database
        had_tried = self._has_tried
        self._has_tried = True
        uptime = workers.uptime(database) if self._last is None else None
        at = workers.beat(database, main.id, main.hostname, filter(None, main.queues), main.task_names, main.processes)
        leases.renewed(main.id, began + self._lease)
        if self._last is None:
            # A new worker cannot have seen an earlier outage. The signs of an outage are a failed first try, or a
            # database that has only just started. With neither sign, the other workers get two beats to report.
            after_outage = had_tried or (uptime is not None and uptime < self._lease)
            steady_since = at if after_outage else at - self._lease + 2 * self._interval
        else:
            silence = at - self._last.at
            steady_since = at if silence > self._lease / 2 else self._last.steady_since
            if silence > self._lease:
                warn("This worker's lease had run out: it was silent for %.1f s, so its tasks may run twice", silence)
        self._last = _Beat(at, steady_since)
        self._next_beat = began + self._interval

    def is_steady(self, now: float) -> bool:
        """Whether a beat has succeeded within the last half lease."""
        return self._last is not None and now - self._last.at <= self._lease / 2

    def may_judge(self, now: float) -> bool:
        """Whether this worker has been able to report for a full lease, so that other workers could have too."""
        return self._last is not None and self.is_steady(now) and now - self._last.steady_since >= self._lease
