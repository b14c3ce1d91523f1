"""Renews the worker's lease, and knows whether it is fit to judge the leases of others."""

import time
from typing import TYPE_CHECKING

from vega_celery.runtime.presence import BEATS_PER_LEASE, warn
from vega_celery.store import workers
from vega_celery.worker import leases

if TYPE_CHECKING:
    from vega_celery.worker.node import Node


class Heartbeat:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self.lease = node.runtime.settings.lease_seconds
        self.interval = self.lease / BEATS_PER_LEASE
        self._has_failed = False
        self._seen: tuple[float, float] | None = None  # the last beat, and since when there has been no gap

    def beat(self) -> float:
        """Returns the seconds until the next."""
        began = time.monotonic()
        node, database = self._node, self._node.runtime.database
        self._has_failed, had_failed = True, self._has_failed
        uptime = workers.uptime(database) if self._seen is None else None
        at = workers.beat(database, node.id, node.hostname, filter(None, node.queues), node.task_names)
        leases.renewed(node.id, began + self.lease)
        if self._seen is None:
            # A new worker cannot have seen an outage. With no sign of one it gives the others two beats.
            after_outage = had_failed or (uptime is not None and uptime < self.lease)
            steady_since = at if after_outage else at - self.lease + 2 * self.interval
        else:
            steady_since = at if at - self._seen[0] > self.lease / 2 else self._seen[1]
            if (silence := at - self._seen[0]) > self.lease:
                warn("This worker's lease had run out: it was silent for %.1f s, so its tasks may run twice", silence)
        self._seen = (at, steady_since)
        return max(0.0, began + self.interval - time.monotonic())

    def is_steady(self, now: float) -> bool:
        return self._seen is not None and now - self._seen[0] <= self.lease / 2

    def may_judge(self, now: float) -> bool:
        """Only after a full lease in which this worker could report, so that the others could too."""
        return self._seen is not None and self.is_steady(now) and now - self._seen[1] >= self.lease
