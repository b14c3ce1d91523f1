"""The reports job: tells Celery of the endings that no attempt has reported.

Each result backend has a thread of its own, so a backend that hangs holds up only the reports that need it.
"""

import threading
import time
from collections import deque
from collections.abc import Hashable
from functools import partial

from vega_celery.runtime import django_link, rescues
from vega_celery.runtime.broker import messages
from vega_celery.runtime.celery_results import reporter, signatures
from vega_celery.runtime.core import Runtime
from vega_celery.store import reports
from vega_celery.store.reads import task_reads
from vega_celery.store.sql import BATCH
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.upkeep.roster import Roster
from vega_celery.worker.upkeep.threads import Threads

_STALLED_SECONDS = 0.5


class Reports:
    def __init__(self, main: MainProcess, roster: Roster, threads: Threads) -> None:
        self._main, self._roster, self._threads = main, roster, threads
        self._queues: dict[Hashable, _ReportQueue] = {}  # by result backend; None for reports that need no backend

    def report_due(self) -> float | None:
        """Hands the due reports to their backends' threads. Returns 0, to run again at once, if more may be due."""
        main = self._main
        runtime = main.runtime
        until = time.monotonic() + main.lease
        # A report that is still queued here must not be made twice.
        queued = {task_id for queue in self._queues.values() for task_id in queue.ids}
        due, late = reports.take_due(runtime.database, main.task_names, but=self._roster.known_only_to_others())
        by_backend: dict[Hashable, list[task_reads.Found]] = {}
        taken = [task_id for task_id in due + late if task_id not in queued]
        found = task_reads.for_report(runtime.database, taken) if taken else []
        for row in found:
            if _waits_for_its_app(main, row):
                reports.put_off(runtime.database, row.id, main.beat_interval)
            else:
                by_backend.setdefault(reporter.backend_needed(runtime, row), []).append(row)
        # Reports that need no backend go first, since `offer` may wait.
        for backend, rows in sorted(by_backend.items(), key=lambda pair: pair[0] is not None):
            if backend not in self._queues:
                self._queues[backend] = _ReportQueue(main.runtime, self._threads)
            if self._queues[backend].offer(rows, until):
                rescues.note(rescues.LATE_REPORT, (row.id for row in rows if row.id in late))
        return 0 if max(len(due), len(late)) == BATCH else None


def _waits_for_its_app(main: MainProcess, row: task_reads.Found) -> bool:
    """Whether the row may be another app's, and has a next step that this app cannot route.

    Sent from here, that step would land in this app's default queue, where Celery would drop it.
    """
    runtime, database = main.runtime, main.runtime.database
    if row.name in main.task_names or not database.app.doubts(row.app, row.finished_at, database.lease):
        return False
    try:
        canvas = messages.load_canvas(row.known_as or row.id, row.canvas, runtime.accept)
        following = [canvas[name] for name in ("link", "link_error", "chain", "chord") if canvas.get(name)]
        for step in signatures.leaves(following):
            if runtime.app.tasks.get(step["task"]) is not None or step["options"].get("queue"):
                continue
            if not runtime.app.amqp.router.lookup_route(step["task"], (), {}, {}):
                return True
        return False
    except Exception:
        return False  # the report meets the same error, and counts it


class _ReportQueue:
    """Makes one backend's reports in order. A report not reached within a lease is due again, for any worker."""

    def __init__(self, runtime: Runtime, threads: Threads) -> None:
        self._runtime = runtime
        self._batches: deque[tuple[list[task_reads.Found], float]] = deque()  # rows, and their monotonic deadline
        self._moved_at = 0.0  # when the thread last made progress, or got work after being idle
        self._wanted = threading.Event()
        threads.start("vega-reporting", self._work, self._wanted)

    def offer(self, rows: list[task_reads.Found], until: float) -> bool:
        """Queues the rows, waiting while the queue is full. Returns False if the queue is full and has stalled."""
        while self._is_full and time.monotonic() < self._moved_at + _STALLED_SECONDS:
            time.sleep(0.01)
        if self._is_full:
            return False
        if not self._batches:
            self._moved_at = time.monotonic()
        self._batches.append((rows, until))
        self._wanted.set()
        return True

    @property
    def ids(self) -> list[str]:
        return [row.id for rows, _ in self._batches.copy() for row in rows]

    @property
    def _is_full(self) -> bool:
        return len(self.ids) >= BATCH

    def _work(self) -> float | None:
        if self._batches:
            rows, until = self._batches[0]
            try:
                reporter.report_rows(self._runtime, rows, partial(self._may_go_on, until))
            finally:
                self._batches.popleft()
                django_link.close_old_connections()  # those of errbacks, overrides and the result backend
        return 0 if self._batches else None

    def _may_go_on(self, until: float) -> bool:
        """Notes that the thread is making progress, and says whether the batch's deadline is still ahead."""
        self._moved_at = time.monotonic()
        return self._moved_at < until
