"""The schedule of upkeep: every job, and when and in which thread it runs.

A quick job runs in the round, which comes every tick. A job that may wait for long has a thread of its own.
"""

import threading
import time
from functools import partial

from vega_celery.runtime import background
from vega_celery.runtime.core import UPKEEP_THREAD
from vega_celery.store import agenda, workers
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.upkeep import cancels, forgets, indexing, retention
from vega_celery.worker.upkeep.deferred_jobs import DeferredJobs
from vega_celery.worker.upkeep.flow import Releases
from vega_celery.worker.upkeep.heartbeat import Heartbeat
from vega_celery.worker.upkeep.reaper import Reaper
from vega_celery.worker.upkeep.reconcile import Reconciler
from vega_celery.worker.upkeep.reports import Reports
from vega_celery.worker.upkeep.resending import Resender
from vega_celery.worker.upkeep.roster import Roster
from vega_celery.worker.upkeep.threads import HEARTBEAT_GATE, Threads
from vega_celery.worker.upkeep.timers import Timers
from vega_celery.worker.upkeep.unknown_tasks import UnknownTasks

_SHORTEST_REST = 0.005
_STOP_SECONDS = 4
_LAST_BEAT_SECONDS = 1


class Upkeep:
    def __init__(self, main: MainProcess) -> None:
        self._main = main
        self._threads = Threads(rest_after_error=main.tick)
        self._heartbeat_thread = Threads(rest_after_error=main.tick)  # apart, since it outlasts the others
        self._heartbeat = Heartbeat(main)
        self.roster = Roster(main)
        self.unknown_tasks = UnknownTasks(main, self._heartbeat, self.roster)
        self._timers = Timers(main)
        self._reconciler = Reconciler(main)
        self._reaper = Reaper(main, self._heartbeat)
        self._resender = Resender(main, self._heartbeat)
        self._reports = Reports(main, self.roster, self._threads)
        self._deferred_jobs = DeferredJobs(main.runtime)
        main.runtime.leave_to_upkeep = self._deferred_jobs.take_over
        self._retries_wanted = threading.Event()
        self._forgets_wanted = threading.Event()

    def start(self) -> None:
        main, start = self._main, self._threads.start
        self._heartbeat_thread.start("vega-heartbeat", self._beat, gate=HEARTBEAT_GATE)
        start("vega-cancels", self._tell_of_cancels)
        start(UPKEEP_THREAD, self._round, main.upkeep_wanted)
        start(UPKEEP_THREAD, self._timers.retry_failed, self._retries_wanted)
        start(UPKEEP_THREAD, self._deferred_jobs.go_on, self._deferred_jobs.wanted)
        start(UPKEEP_THREAD, Releases(main, self.roster).release_due, main.release_wanted)
        start("vega-reports", self._reports.report_due, main.reports_wanted)
        start("vega-forgets", partial(forgets.erase_due, main.runtime), self._forgets_wanted)
        start("vega-indexing", partial(indexing.keep_up, main, not_before=time.monotonic() + main.beat_interval))
        if (age := main.runtime.settings.retention) is not None:
            # Pruning can be cut off anywhere, so nothing waits for it.
            start("vega-retention", partial(retention.prune, main, self.roster, age), gate=None)

    def stop(self) -> None:
        """Call once the pool has drained. The lease is renewed until the last writes are made, or have failed."""
        self._threads.stop(_STOP_SECONDS)
        self._threads.guarded(self._leave)

    def _round(self) -> float:
        """Runs each quick job once, and returns the seconds until the next round."""
        main, threads = self._main, self._threads
        for chore in (
            main.deferred_writes.run,
            self.unknown_tasks.record,
            self.unknown_tasks.send_held_again,
            self.roster.look_at_apps,
        ):
            threads.guarded(chore)
        try:
            due = agenda.read(main.runtime.database, main.queues, main.overlapping_queues)
        except Exception as error:
            threads.complain(error, may_halt=True)
            return main.tick
        self._wake_threads(due)
        for job in (
            self._timers.wake_due,
            self._reconciler.reconcile,
            self._reaper.reap,
            self._resender.resend,
            self.unknown_tasks.fail_unregistered,
        ):
            threads.guarded(partial(job, due))
        if due.next_wake is None:
            return main.tick
        return max(_SHORTEST_REST, min(main.tick, due.next_wake - due.now))

    def _wake_threads(self, due: agenda.Agenda) -> None:
        if due.has_jobs:
            self._deferred_jobs.look_for_abandoned()
        if due.has_held_back:
            self._main.release_wanted.set()
        if due.has_retries:
            self._retries_wanted.set()
        if due.has_reports:
            self._main.reports_wanted.set()
        if due.has_forgets:
            self._forgets_wanted.set()

    def _beat(self) -> float:
        try:
            return self._heartbeat.keep_up()
        except Exception as error:
            # The heartbeat must not wait for a log's handler.
            background.call_later(0, partial(self._threads.complain, error, may_halt=True))
            return self._main.tick

    def _tell_of_cancels(self) -> float:
        cancels.wake_stopped(self._main)
        return self._main.tick

    def _leave(self) -> None:
        """Makes the last writes, gives back what the worker still holds, and ends its lease.

        A round that was blocked may still be running. It takes turns at the two queues, and the rest is fenced.
        """
        main = self._main
        try:
            self._heartbeat.note_stopping(main.runtime.database)  # a quick shutdown is over before the heartbeat looks
            main.deliveries.drop_waiting()
            main.deferred_writes.run()
            self.unknown_tasks.record()
            self._reconciler.let_go_of_all()
        finally:
            self._heartbeat_thread.stop(_LAST_BEAT_SECONDS)  # or a beat would renew the lease that ends below
        workers.leave(main.runtime.database, main.id)
