"""Marks a row's report as made once Celery has been told of the task's end, so that upkeep does not repeat it."""

import threading
from collections import deque

from celery import signals

from vega_celery.lifecycle.drafts import retired_id
from vega_celery.runtime import background
from vega_celery.runtime.outages import through_outage
from vega_celery.store import reports
from vega_celery.store.claims import Claim
from vega_celery.store.connections.forking import at_fork
from vega_celery.store.database import Database

_BATCH_SECONDS = 0.25

_unmarked: deque[tuple[Database, str]] = deque()
_is_scheduled = threading.Lock()
_flushing = threading.Lock()


def note(database: Database, claim: Claim, at_once: bool) -> None:
    """Marks the report of the claim's task as made, now or with the next batch.

    A crash loses the batch, and its reports are made again. That is harmless for a write to the result backend. Links
    must not be sent twice, so a task that has links needs `at_once`.
    """
    if at_once:
        # Another call may have taken the id for a new run meanwhile, which moves this run's row to a retired id.
        moved_to = retired_id(claim.id, claim.call)
        through_outage(lambda: reports.mark_made(database, [claim.id]) or reports.mark_made(database, [moved_to]))
        return
    _unmarked.append((database, claim.id))
    if _is_scheduled.acquire(blocking=False):
        background.call_later(_BATCH_SECONDS, _on_timer)


def _on_timer() -> None:
    _is_scheduled.release()  # before the flush, so that a mark added from here on schedules another flush
    _flush()


@signals.worker_process_shutdown.connect
@signals.worker_shutdown.connect
def _flush(**_: object) -> None:
    """Writes the batch. Through the lock, an exiting process waits for marks that the timer's thread is writing."""
    with _flushing:
        by_database: dict[Database, list[str]] = {}
        while _unmarked:
            database, task_id = _unmarked.popleft()
            by_database.setdefault(database, []).append(task_id)
        for database, task_ids in by_database.items():
            reports.mark_made(database, task_ids)


def _after_fork() -> None:
    _unmarked.clear()
    for lock in (_is_scheduled, _flushing):
        if lock.locked():
            lock.release()


at_fork(after_in_child=_after_fork)
