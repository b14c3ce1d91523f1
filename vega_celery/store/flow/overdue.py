"""The releases that are overdue: nothing holds their tasks back any longer, and a live worker serves their queue."""

import json
from functools import partial
from typing import Any

from sqlalchemy import ColumnElement, Double, Select, Table, bindparam, exists, func, select, union_all

from vega_celery.lifecycle.flow import NO_KEY
from vega_celery.lifecycle.sending import PAUSED
from vega_celery.store import apps
from vega_celery.store.database import Database
from vega_celery.store.flow.passes import STILL_COUNTS
from vega_celery.store.flow.pauses import is_paused
from vega_celery.store.schema import lines, parcels, passes, tasks, throttles, turns, waiters, workers
from vega_celery.store.sql import now

_task = tasks.c
_line = lines.c
_before = bindparam("before", type_=Double)


def _one_waiter_of(table: Table, *conditions: ColumnElement[bool]) -> Select[Any]:
    waiter = select(waiters.c.task_id).where(_line.waits_for == table.c.id, waiters.c.line_id == _line.id).limit(1)
    return select(waiter.scalar_subquery().label("task_id"), table.c.queue, table.c.app).where(*conditions)


# Only a queue that has no unclaimed message with a fair key is sure to have a place for one.
_may_be_full = exists().where(passes.c.queue == turns.c.queue, passes.c.fair_key > NO_KEY, STILL_COUNTS)
_was_served = exists().where(_line.waits_for == turns.c.id, _line.served_at >= _before)
_due = union_all(
    _one_waiter_of(throttles, throttles.c.at < _before),
    _one_waiter_of(turns, ~_was_served, (turns.c.fair_key == NO_KEY) | ~_may_be_full),
    select(_task.id, parcels.c.queue, func.coalesce(_task.app, "")).where(
        parcels.c.sent_at == PAUSED, _task.id == parcels.c.task_id, _task.created_at < _before
    ),
).subquery("due")
_DUE = select(_due).where(_due.c.task_id.is_not(None), ~is_paused(_due.c.queue))
_SERVING = select(workers.c.app, workers.c.queues).where(workers.c.expires_at > now()).distinct()


def find(database: Database, before: float, lease: float) -> dict[tuple[str, str], list[str]]:
    """By queue and app: a waiter of each turn and throttle that has been left since `before`, and a parcel's join."""
    found: dict[tuple[str, str], list[str]] = {}
    for row in database.by_index(_DUE, before=before):
        found.setdefault((row.queue, row.app), []).append(row.task_id)
    served = _served(database, lease) if found else ()
    return {place: ids for place, ids in found.items() if place in served}


def _served(database: Database, lease: float) -> set[tuple[str, str]]:
    """The (queue, app) pairs that a live worker releases. An empty name stands for any."""
    known = database.run(partial(apps.ids_by_app, lease=lease))
    served: set[tuple[str, str]] = set()
    for worker in database.all(_SERVING):
        ids = known.get(worker.app, {worker.app})
        if queues := json.loads(worker.queues):
            served.update((queue, it) for queue in ("", *queues) for it in ("", *ids))
    return served
