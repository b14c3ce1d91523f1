"""Marks that Celery has been told of a task's end."""

import os
from collections import deque

from vega_celery.runtime import background
from vega_celery.runtime.persisting import persist
from vega_celery.store import outbox
from vega_celery.store.database import Database

_BATCH_SECONDS = 0.25

_unmarked: dict[Database, deque[str]] = {}
os.register_at_fork(after_in_child=_unmarked.clear)


def note(database: Database, task_id: str, at_once: bool) -> None:
    """Writing a result to the backend twice does no harm, so those marks are saved up. Links must not go twice."""
    if at_once:
        persist(lambda: outbox.mark_reported(database, [task_id]))
        return
    waiting = _unmarked.setdefault(database, deque())
    waiting.append(task_id)
    if len(waiting) == 1:
        background.call_later(_BATCH_SECONDS, lambda: _mark(database, waiting))


def _mark(database: Database, waiting: deque[str]) -> None:
    ids = []
    while waiting:
        ids.append(waiting.popleft())
    if ids:
        outbox.mark_reported(database, ids)
