"""The product's part in a worker's main process: the threads of upkeep, and what they share.

They are threads of their own because Celery's timer stalls behind a solo task and during a warm shutdown.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

from celery import signals
from celery.platforms import EX_FAILURE
from celery.worker import state

from vega_celery.lifecycle.drafts import new_id
from vega_celery.runtime import background, django_link, task_names
from vega_celery.runtime.core import UPKEEP_THREAD, Runtime, runtime_of
from vega_celery.runtime.routing import ANY_QUEUE
from vega_celery.signals import bell
from vega_celery.store import agenda, workers
from vega_celery.store.errors import Meaning, is_outage, meaning
from vega_celery.store.forking import ForkGate
from vega_celery.worker.deliveries import Deliveries
from vega_celery.worker.errands import Errands
from vega_celery.worker.upkeep import alarms, cancels, forgets, retention
from vega_celery.worker.upkeep.heartbeat import Heartbeat
from vega_celery.worker.upkeep.holdings import Holdings
from vega_celery.worker.upkeep.reaper import Reaper
from vega_celery.worker.upkeep.reports import Reports
from vega_celery.worker.upkeep.resending import Resender
from vega_celery.worker.upkeep.roster import Roster
from vega_celery.worker.upkeep.steps import Steps
from vega_celery.worker.upkeep.unknown_tasks import UnknownTasks

logger = logging.getLogger("vega_celery")

_LONGEST_TICK = 0.25
_COMPLAIN_EVERY = 30
# A pool process that is forked while upkeep holds a library's lock would wait for that lock for ever. A job
# that takes longer than this is waiting for a server, and holds none. Gates shut in the reverse of this order,
# so the heartbeat goes on while a fork waits for the other jobs.
_heartbeat_gate = ForkGate(patience=1)
_fork_gate = ForkGate(patience=1)


class Node:
    def __init__(self, runtime: Runtime, hostname: str) -> None:
        self.runtime, self.hostname, self.id = runtime, hostname, new_id()
        self.consumer: Any = None  # while it takes messages
        self.deliveries = Deliveries()
        self.errands = Errands(self)
        self.heartbeat = Heartbeat(self)
        self.tick = min(_LONGEST_TICK, self.heartbeat.interval / 2)
        self.roster, self.unknown_tasks = Roster(self), UnknownTasks(self)
        self._holdings, self._reaper, self._resender = Holdings(), Reaper(), Resender()
        self._alarms, self._reports = alarms.Alarms(), Reports()
        self._steps, self._steps_wanted = Steps(runtime), threading.Event()
        runtime.leave_to_upkeep = self._hand_over
        self._stopping = threading.Event()
        self._upkeep_wanted, self._retries_wanted = threading.Event(), threading.Event()
        self._reports_wanted, self._forgets_wanted = threading.Event(), threading.Event()
        self._rings_for_reports, self._heard_of_reports = bell.listen(bell.REPORTS), 0
        self._threads: list[tuple[threading.Thread, threading.Event, bool]] = []
        self._complained_at: dict[type, float] = {}
        self._is_halted = False

    @property
    def queues(self) -> list[str]:
        return [*self.runtime.app.amqp.queues.consume_from, ANY_QUEUE]

    @property
    def task_names(self) -> list[str]:
        return task_names.registered(self.runtime.app)

    @property
    def has_room(self) -> bool:
        """Whether it would begin another task at once."""
        if (consumer := self.consumer) is None:
            return False
        # A green pool's `num_processes` counts only what runs, and an autoscaled pool's `limit` is its least.
        return len(state.reserved_requests) < max(consumer.pool.limit or 1, consumer.pool.num_processes or 1)

    def start(self) -> None:
        self._start("vega-heartbeat", self._beat, threading.Event(), _heartbeat_gate)
        self._start("vega-cancels", self._ring, threading.Event())
        self._start(UPKEEP_THREAD, self._upkeep, self._upkeep_wanted)
        self._start(UPKEEP_THREAD, partial(alarms.retry_failed, self), self._retries_wanted)
        self._start(UPKEEP_THREAD, self._steps.go_on, self._steps_wanted)
        self._start("vega-reports", partial(self._reports.report_due, self), self._reports_wanted)
        self._start("vega-forgets", self._forget, self._forgets_wanted)
        if (age := self.runtime.settings.retention) is not None:
            self._start("vega-retention", partial(retention.prune, self, age), threading.Event(), None)

    def start_thread(self, name: str, job: Callable[[], float | None]) -> threading.Event:
        """Runs the job again after the seconds that it returns, or when the event is set."""
        wanted = threading.Event()
        self._start(name, job, wanted)
        return wanted

    def stop(self) -> None:
        """Call once the pool has drained."""
        self._stopping.set()
        threads, until = list(self._threads), time.monotonic() + 5
        for _, wanted, _ in threads:
            wanted.set()
        for thread, _, is_brief in threads:
            if is_brief:  # pruning can be cut off anywhere
                thread.join(max(0.0, until - time.monotonic()))
        self._guarded(self._leave)

    def hear_of_reports(self) -> None:
        if (rings := self._rings_for_reports()) != self._heard_of_reports:
            self._heard_of_reports = rings
            self._reports_wanted.set()

    def wake_upkeep(self) -> None:
        self._upkeep_wanted.set()

    def _hand_over(self, trees: dict[str, int]) -> None:
        self._steps.handed_over.append(trees)
        self._steps_wanted.set()

    def _beat(self) -> float:
        try:
            return self.heartbeat.beat()
        except Exception as error:
            background.call_later(0, partial(self._complain, error, may_halt=True))
            return self.tick

    def _ring(self) -> float:
        cancels.ring_for_stopped(self)
        return self.tick

    def _upkeep(self) -> float:
        unknown = self.unknown_tasks
        for chore in (self.errands.run, unknown.record, unknown.send_held_again, self.roster.look_at_apps):
            self._guarded(chore)
        try:
            due = agenda.read(self.runtime.database, self.queues)
        except Exception as error:
            self._complain(error, may_halt=True)
            return self.tick
        self._steps.has_due |= due.has_jobs
        for is_due, wanted in (
            (due.has_jobs, self._steps_wanted),
            (due.has_retries, self._retries_wanted),
            (due.has_reports, self._reports_wanted),
            (due.has_forgets, self._forgets_wanted),
        ):
            if is_due:
                wanted.set()
        jobs = (self._alarms.wake_due, self._holdings.reconcile, self._reaper.reap, self._resender.resend)
        for job in (*jobs, unknown.fail_unregistered):
            self._guarded(partial(job, self, due))
        return self.tick if due.next_wake is None else max(0.005, min(self.tick, due.next_wake - due.now))

    def _forget(self) -> float | None:
        try:
            return forgets.erase_due(self)
        finally:
            django_link.close_old_connections()  # those of the result backend

    def _leave(self) -> None:
        self.deliveries.drop_waiting()
        self.errands.run()
        self.unknown_tasks.record()
        self._holdings.let_go_of_all(self)
        workers.leave(self.runtime.database, self.id)

    def _start(
        self, name: str, job: Callable[[], float | None], wanted: threading.Event, gate: ForkGate | None = _fork_gate
    ) -> None:
        thread = threading.Thread(target=self._repeat, args=(job, wanted, gate), name=name, daemon=True)
        thread.start()
        self._threads.append((thread, wanted, gate is not None))

    def _repeat(self, job: Callable[[], float | None], wanted: threading.Event, gate: ForkGate | None) -> None:
        while True:
            wanted.clear()
            if self._stopping.is_set():
                return
            with gate.passage() if gate else nullcontext():
                rest = self._guarded(job, self.tick)
            wanted.wait(rest)

    def _guarded(self, job: Callable[[], Any], otherwise: Any = None) -> Any:
        try:
            return job()
        except Exception as error:
            self._complain(error)
            return otherwise

    def _complain(self, error: Exception, may_halt: bool = False) -> None:
        """Only an error that surely came from the store may halt the worker, and not one from an errback, say."""
        cause = getattr(error, "orig", error)
        if may_halt and meaning(error) is Meaning.OF_THE_PROCESS:
            self._halt(cause)
        elif time.monotonic() - self._complained_at.get(type(error), float("-inf")) > _COMPLAIN_EVERY:
            self._complained_at[type(error)] = time.monotonic()
            if is_outage(error):
                logger.warning("Upkeep cannot reach the database: %s", cause)
            else:
                logger.error("Upkeep failed, and goes on", exc_info=error)

    def _halt(self, cause: object) -> None:
        if not self._is_halted:
            self._is_halted = True
            logger.critical("The worker stops, since it cannot use its database: %s", cause)
            signals.worker_shutdown.connect(_exit_with_failure)  # the last receiver, so the others have had their turn
            cast(Any, state).should_stop = EX_FAILURE  # a warm shutdown, as Celery's own signal handlers ask for one


def _exit_with_failure(**_: Any) -> None:
    """`app.worker_main()` drops the worker's exit code."""
    raise SystemExit(EX_FAILURE)


def create(app: Any, hostname: str) -> Node:
    app.vega_node = node = Node(runtime_of(app), hostname)
    return node


def of(app: Any) -> Node:
    node: Node = app.vega_node
    return node
