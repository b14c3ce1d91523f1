"""Tells Celery of the endings that nobody has told it of.

Each result backend has a thread of its own, so one that hangs holds up only the reports that need it.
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
        self._lanes: dict[Hashable, _Lane] = {}

    def report_due(self) -> float | None:
        """Returns 0 if there may be more."""
        main = self._main
        runtime = main.runtime
        until = time.monotonic() + main.lease
        in_hand = {task_id for lane in self._lanes.values() for task_id in lane.ids}  # so not to be made twice
        due, late = reports.take_due(runtime.database, main.task_names, but=self._roster.known_only_to_others())
        by_backend: dict[Hashable, list[task_reads.Found]] = {}
        taken = [task_id for task_id in due + late if task_id not in in_hand]
        for row in task_reads.for_report(runtime.database, taken) if taken else ():
            if _waits_for_its_app(main, row):
                reports.put_off(runtime.database, row.id, main.beat_interval)
            else:
                by_backend.setdefault(reporter.backend_needed(runtime, row), []).append(row)
        for backend, rows in sorted(by_backend.items(), key=lambda it: it[0] is not None):
            if backend not in self._lanes:
                self._lanes[backend] = _Lane(main.runtime, self._threads)
            if self._lanes[backend].offer(rows, until):
                rescues.note(rescues.LATE_REPORT, (row.id for row in rows if row.id in late))
        return 0 if max(len(due), len(late)) == BATCH else None


def _waits_for_its_app(main: MainProcess, row: task_reads.Found) -> bool:
    """Sent from here, a neighbour's link would land in this app's default queue, where Celery drops it."""
    runtime, database = main.runtime, main.runtime.database
    if row.name in main.task_names or not database.app.doubts(row.app, row.finished_at, database.lease):
        return False
    try:
        canvas = messages.load_canvas(row.known_as or row.id, row.canvas, runtime.accept)
        steps = signatures.leaves([canvas[it] for it in ("link", "link_error", "chain", "chord") if canvas.get(it)])
        unknown = (it for it in steps if it["task"] not in runtime.app.tasks and not it["options"].get("queue"))
        return not all(runtime.app.amqp.router.lookup_route(it["task"], (), {}, {}) for it in unknown)
    except Exception:
        return False  # the report meets the same error, and counts it


class _Lane:
    """Makes reports in order. One that it does not come to within a lease is due again, for any worker."""

    def __init__(self, runtime: Runtime, threads: Threads) -> None:
        self._runtime = runtime
        self._batches: deque[tuple[list[task_reads.Found], float]] = deque()
        self._moved_at = 0.0
        self._wanted = threading.Event()
        threads.start("vega-reporting", self._work, self._wanted)

    def offer(self, rows: list[task_reads.Found], until: float) -> bool:
        """Waits for room, unless the lane has stalled."""
        while self._is_full and time.monotonic() < self._moved_at + _STALLED_SECONDS:
            time.sleep(0.01)
        if self._is_full:
            return False
        self._moved_at = self._moved_at if self._batches else time.monotonic()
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
        self._moved_at = time.monotonic()
        return self._moved_at < until
