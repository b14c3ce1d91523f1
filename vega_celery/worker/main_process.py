"""What the hooks and the threads of a worker's main process share."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from celery.worker import state

from vega_celery.lifecycle.drafts import new_id
from vega_celery.runtime import task_names, wakeups
from vega_celery.runtime.broker import routing
from vega_celery.runtime.broker.routing import ANY_QUEUE
from vega_celery.runtime.core import Runtime, runtime_of
from vega_celery.runtime.presence import BEATS_PER_LEASE
from vega_celery.worker.deferred_writes import DeferredWrites
from vega_celery.worker.deliveries import Deliveries

if TYPE_CHECKING:
    from celery import Celery
    from celery.worker.consumer import Consumer

_LONGEST_TICK = 0.25


class MainProcess:
    def __init__(self, runtime: Runtime, hostname: str) -> None:
        self.runtime, self.hostname = runtime, hostname
        self.id = new_id()
        self.lease = runtime.settings.lease_seconds
        self.beat_interval = self.lease / BEATS_PER_LEASE
        self.tick = min(_LONGEST_TICK, self.beat_interval / 2)  # between two rounds of upkeep
        self.consumer: Consumer | None = None  # set only while the consumer takes messages
        self.upkeep_wanted = threading.Event()
        self.reports_wanted = threading.Event()
        self.release_wanted = threading.Event()
        self.concurrency = 1  # as the worker was started; with autoscaling, the most
        self._freed_places = 0
        self.deliveries = Deliveries()
        self.deferred_writes = DeferredWrites(runtime, self.id, self.deliveries, on_added=self.wake_upkeep)
        self._report_wakeups = wakeups.listen(wakeups.REPORTS)
        self._report_wakeups_seen = 0

    @property
    def queues(self) -> list[str]:
        return [*self.runtime.app.amqp.queues.consume_from, ANY_QUEUE]

    @property
    def overlapping_queues(self) -> set[str]:
        """The other queues whose messages may reach this worker too."""
        return routing.overlapping(self.runtime.app, self.queues)

    @property
    def task_names(self) -> list[str]:
        return task_names.registered(self.runtime.app)

    @property
    def has_room(self) -> bool:
        """Whether the worker would begin another task at once."""
        return len(state.reserved_requests) < self._pool_size

    @property
    def processes(self) -> int:
        """How many tasks the worker can run at once."""
        return max(self.concurrency, self._pool_size)

    @property
    def _pool_size(self) -> int:
        if (consumer := self.consumer) is None:
            return 0
        # A green pool's `num_processes` counts only what runs, and an autoscaled pool's `limit` is its minimum.
        return max(consumer.pool.limit or 1, consumer.pool.num_processes or 1)

    def free_place(self) -> None:
        """A task with a fair key has begun. Its place is filled together with those of the pool's other processes."""
        self._freed_places += 1
        if self._freed_places >= self.processes:
            self._freed_places = 0
            self.release_wanted.set()

    def wake_upkeep(self) -> None:
        self.upkeep_wanted.set()

    def hear_of_reports(self) -> None:
        """Wakes the reports' thread if a pool process has left a report for that thread to make."""
        if (count := self._report_wakeups()) != self._report_wakeups_seen:
            self._report_wakeups_seen = count
            self.reports_wanted.set()


def create(app: Celery[Any], hostname: str) -> MainProcess:
    app.vega_main_process = main = MainProcess(runtime_of(app), hostname)  # type: ignore[attr-defined]
    return main


def find(app: Celery[Any]) -> MainProcess | None:
    """The app's main process, or None if the app has no Vega or runs no worker."""
    return getattr(app, "vega_main_process", None)


def of(app: Celery[Any]) -> MainProcess:
    """The main process of an app that is known to run a worker."""
    main: MainProcess = app.vega_main_process  # type: ignore[attr-defined]
    return main
