"""Renews the worker's lease, and knows whether it is fit to judge the leases of others."""

import time

from vega_celery.runtime.presence import warn
from vega_celery.store import workers
from vega_celery.worker import leases
from vega_celery.worker.main_process import MainProcess


class Heartbeat:
    def __init__(self, main: MainProcess) -> None:
        self._main = main
        self._lease, self._interval = main.lease, main.beat_interval
        self._has_failed = False
        self._seen: tuple[float, float] | None = None  # the last beat, and since when there has been no gap

    def beat(self) -> float:
        """Returns the seconds until the next."""
        began = time.monotonic()
        main, database = self._main, self._main.runtime.database
        self._has_failed, had_failed = True, self._has_failed
        uptime = workers.uptime(database) if self._seen is None else None
        at = workers.beat(database, main.id, main.hostname, filter(None, main.queues), main.task_names)
        leases.renewed(main.id, began + self._lease)
        if self._seen is None:
            # A new worker cannot have seen an outage. With no sign of one it gives the others two beats.
            after_outage = had_failed or (uptime is not None and uptime < self._lease)
            steady_since = at if after_outage else at - self._lease + 2 * self._interval
        else:
            steady_since = at if at - self._seen[0] > self._lease / 2 else self._seen[1]
            if (silence := at - self._seen[0]) > self._lease:
                warn("This worker's lease had run out: it was silent for %.1f s, so its tasks may run twice", silence)
        self._seen = (at, steady_since)
        return max(0.0, began + self._interval - time.monotonic())

    def is_steady(self, now: float) -> bool:
        return self._seen is not None and now - self._seen[0] <= self._lease / 2

    def may_judge(self, now: float) -> bool:
        """Only after a full lease in which this worker could report, so that the others could too."""
        return self._seen is not None and self.is_steady(now) and now - self._seen[1] >= self._lease
