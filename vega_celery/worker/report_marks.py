"""Marks that Celery has been told of a task's end."""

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
    """A crash may repeat a write to the backend, so those marks are saved up. Links must not go twice."""
    if at_once:
        # Another call may have taken the id for a new run meanwhile.
        moved_to = retired_id(claim.id, claim.call)
        through_outage(lambda: reports.mark_made(database, [claim.id]) or reports.mark_made(database, [moved_to]))
        return
    _unmarked.append((database, claim.id))
    if _is_scheduled.acquire(blocking=False):
        background.call_later(_BATCH_SECONDS, _mark)


def _mark() -> None:
    _is_scheduled.release()  # first, so that whatever is added from here on schedules the next
    _flush()


@signals.worker_process_shutdown.connect
@signals.worker_shutdown.connect
def _flush(**_: object) -> None:
    """A process that exits waits here for the marks that its timer's thread has taken."""
    with _flushing:
        ids: dict[Database, list[str]] = {}
        while _unmarked:
            database, task_id = _unmarked.popleft()
            ids.setdefault(database, []).append(task_id)
        for database, own in ids.items():
            reports.mark_made(database, own)


def _after_fork() -> None:
    _unmarked.clear()
    for lock in (_is_scheduled, _flushing):
        if lock.locked():
            lock.release()


at_fork(after_in_child=_after_fork)
