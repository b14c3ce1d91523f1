"""The product's part in a worker's main process: three threads of upkeep, and what they share.

They are threads of their own because Celery's timer stalls behind a solo task and during a warm shutdown.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from vega_celery.lifecycle.drafts import new_id
from vega_celery.runtime import django_link
from vega_celery.runtime.core import UPKEEP_THREAD, Runtime, runtime_of
from vega_celery.runtime.drafting import is_tracked
from vega_celery.runtime.routing import ANY_QUEUE
from vega_celery.settle.work import Work
from vega_celery.signals import bell
from vega_celery.store import workers
from vega_celery.store.errors import is_outage
from vega_celery.store.forking import ForkGate
from vega_celery.worker.deliveries import Deliveries
from vega_celery.worker.errands import Errands
from vega_celery.worker.upkeep import alarms, cancels, forgets, reports, retention
from vega_celery.worker.upkeep.heartbeat import Heartbeat
from vega_celery.worker.upkeep.holdings import Holdings
from vega_celery.worker.upkeep.reaper import Reaper
from vega_celery.worker.upkeep.resending import Resender

logger = logging.getLogger("vega_celery")

_LONGEST_TICK = 0.25
_COMPLAIN_EVERY = 30
# A pool process that is forked while upkeep holds a library's lock would wait for that lock for ever. A job
# that takes longer than this is waiting for a server, and holds none.
_fork_gate = ForkGate(patience=1)


class Node:
    def __init__(self, runtime: Runtime, hostname: str) -> None:
        self.runtime, self.hostname, self.id = runtime, hostname, new_id()
        self.deliveries = Deliveries()
        self.errands = Errands(self)
        self.heartbeat = Heartbeat(self)
        self.tick = min(_LONGEST_TICK, self.heartbeat.interval / 2)
        self._holdings, self._reaper, self._resender = Holdings(), Reaper(), Resender()
        self._stopping = threading.Event()
        self._upkeep_wanted, self._reports_wanted = threading.Event(), threading.Event()
        self._rings_for_reports, self._heard_of_reports = bell.listen(bell.REPORTS), 0
        self._threads: list[threading.Thread] = []
        self._complained_at = float("-inf")

    @property
    def queues(self) -> list[str]:
        return [*self.runtime.app.amqp.queues.consume_from, ANY_QUEUE]

    @property
    def task_names(self) -> list[str]:
        return [name for name, task in list(self.runtime.app.tasks.items()) if is_tracked(task)]

    def start(self) -> None:
        # The pulse needs only the database, so a broker or result backend that hangs cannot cost the lease.
        loops: dict[str, tuple[Any, ...]] = {
            "vega-pulse": (self._pulse, threading.Event()),
            UPKEEP_THREAD: (self._upkeep, self._upkeep_wanted),
            "vega-reports": (self._reports, self._reports_wanted),
        }
        if (age := self.runtime.settings.retention) is not None:
            loops["vega-retention"] = (partial(retention.prune, self, age), threading.Event(), False)
        for name, loop in loops.items():
            thread = threading.Thread(target=self._repeat, args=loop, name=name, daemon=True)
            self._threads.append(thread)
            thread.start()

    def stop(self) -> None:
        """Call once the pool has drained."""
        self._stopping.set()
        self._upkeep_wanted.set()
        self._reports_wanted.set()
        for thread in self._threads[:3]:  # pruning can be cut off anywhere
            thread.join(5)
        self._guarded(self._leave)

    def hear_of_reports(self) -> None:
        if (rings := self._rings_for_reports()) != self._heard_of_reports:
            self._heard_of_reports = rings
            self._reports_wanted.set()

    def wake_upkeep(self) -> None:
        self._upkeep_wanted.set()

    def apply_alone(self, change: Callable[[Work], object], stripes: list[int]) -> bool:
        """False if the change failed. One tree that cannot be settled must not hold up the upkeep of all others."""
        try:
            self.runtime.apply(change, stripes)
        except Exception as error:
            if is_outage(error):
                raise
            self._complain(error)
            return False
        return True

    def _pulse(self) -> float:
        self._guarded(self.heartbeat.beat_if_due)
        cancels.ring_for_stopped(self)
        return self.tick

    def _upkeep(self) -> float:
        self.errands.run()
        agenda = workers.agenda(self.runtime.database, self.queues)
        if any(due is not None and due <= agenda.now for due in (agenda.next_report, agenda.next_forget)):
            self._reports_wanted.set()
        for job in (alarms.wake_due, self._holdings.reconcile, self._reaper.reap, self._resender.resend):
            self._guarded(lambda job=job: job(self, agenda))  # type: ignore[misc]
        return self.tick if agenda.next_wake is None else max(0.005, min(self.tick, agenda.next_wake - agenda.now))

    def _reports(self) -> float | None:
        try:
            reports.report_due(self)
            forgets.erase_due(self)  # here, since it too waits for the result backend
        finally:
            django_link.close_old_connections()  # those of errbacks, overrides and the result backend
        return None

    def _leave(self) -> None:
        self.deliveries.drop_waiting()
        self.errands.run()
        self._holdings.let_go_of_all(self)
        workers.leave(self.runtime.database, self.id)

    def _repeat(self, job: Callable[[], float | None], wanted: threading.Event, is_brief: bool = True) -> None:
        while not self._stopping.is_set():
            wanted.clear()
            with _fork_gate.passage() if is_brief else nullcontext():
                rest = self._guarded(job, self.tick)
            wanted.wait(rest)

    def _guarded(self, job: Callable[[], Any], otherwise: Any = None) -> Any:
        try:
            return job()
        except Exception as error:
            self._complain(error)
            return otherwise

    def _complain(self, error: Exception) -> None:
        if time.monotonic() - self._complained_at > _COMPLAIN_EVERY:
            self._complained_at = time.monotonic()
            if is_outage(error):
                logger.warning("Upkeep cannot reach the database: %s", getattr(error, "orig", error))
            else:
                logger.error("Upkeep failed, and goes on", exc_info=error)


def create(app: Any, hostname: str) -> Node:
    app.vega_node = node = Node(runtime_of(app), hostname)
    return node


def of(app: Any) -> Node:
    node: Node = app.vega_node
    return node
