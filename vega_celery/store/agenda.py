"""What upkeep has to do now, for the rows of its own app."""

from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Row, bindparam, exists, func, select

from vega_celery.lifecycle.sending import IN_OUTBOX, PASSED_OVER
from vega_celery.store.apps import is_of_own_task, is_own
from vega_celery.store.database import Database
from vega_celery.store.flow import due
from vega_celery.store.outbox import is_own_message
from vega_celery.store.schema import deferred, forgotten, parcels, setbacks, tasks, workers
from vega_celery.store.setbacks import has_failed, is_resting
from vega_celery.store.sql import among, now

# The jobs of upkeep, as setbacks and events name them.
TIMER = "timer"
REPORT = "report"
FORGET = "forget"
RECOVERY = "recovery"
MESSAGE = "message"
DEFERRED_JOB = "step"

# How many seconds ahead to look for the next timer: longer than a tick of upkeep. Without a bound, the search would
# read through all of another app's timers.
HORIZON = 1.0


class Agenda(NamedTuple):
    now: float
    next_wake: float | None  # the earliest timer, if it is within `HORIZON`
    next_expiry: float | None  # the earliest end of a worker's lease
    has_retries: bool  # a timer that has failed is due to be tried again
    has_reports: bool
    has_forgets: bool
    has_jobs: bool
    has_unsent: bool
    has_passed_over: bool
    has_held_back: bool  # flow control may have tasks to release, now or within `HORIZON`


def _stripe_of(task_id: ColumnElement[str]) -> ColumnElement[int]:
    return func.coalesce(select(tasks.c.stripe).where(tasks.c.id == task_id).scalar_subquery(), 0).label("stripe")


def _has_message(sent_at: float) -> ColumnElement[bool]:
    in_tasks, in_parcels = (
        exists().where(among(table.c.queue, "queues"), table.c.sent_at == sent_at, is_own_message(table))
        for table in (tasks, parcels)
    )
    return in_tasks | in_parcels


_task = tasks.c
_setback = setbacks.c
_forget = forgotten.c
_now = select(now()).scalar_subquery()  # as a subquery the clock is read once, so an index can compare with it
_is_fresh = is_own() & ~has_failed(TIMER, _task.id)
_is_retry = (_setback.job == TIMER) & (_setback.retry_at <= _now) & is_of_own_task(_setback.task_id)
_is_forget = (_forget.due_at <= _now) & is_of_own_task(_forget.task_id) & ~is_resting(FORGET, _forget.task_id)

_AGENDA = select(
    now(),
    select(_task.wake_at)
    .where(_task.wake_at <= _now + HORIZON, _is_fresh)
    .order_by(_task.wake_at)
    .limit(1)
    .scalar_subquery(),
    select(func.min(workers.c.expires_at)).scalar_subquery(),
    exists().where(_is_retry),
    exists().where(_task.report_at <= _now, is_own()),
    exists().where(_is_forget),
    exists().where(deferred.c.due_at <= _now),
    _has_message(IN_OUTBOX),
    _has_message(PASSED_OVER),
    due.has_any(until=_now + HORIZON),
)
_TIMERS = {
    newest_first: select(_task.id, _task.stripe)
    .where(_task.wake_at <= _now, _is_fresh)
    .order_by(order)
    .limit(bindparam("most"))
    for newest_first, order in ((False, _task.wake_at), (True, _task.wake_at.desc()))
}
_RETRIES = (
    select(_setback.task_id.label("id"), _stripe_of(_setback.task_id))
    .where(_is_retry)
    .order_by(_setback.retry_at)
    .limit(bindparam("most"))
)
_FORGETS = (
    select(_forget.task_id.label("id"), _stripe_of(_forget.task_id))
    .where(_is_forget)
    .order_by(_forget.due_at)
    .limit(bindparam("most"))
)


def read(database: Database, queues: Collection[str], also_released: Collection[str] = ()) -> Agenda:
    """The one statement that an idle worker repeats."""
    [found] = database.all(_AGENDA, queues=queues, released=[*queues, *also_released], apps=database.app.ids)
    at, next_wake, next_expiry, *flags = list(found)
    return Agenda(at, next_wake, next_expiry, *map(bool, flags))


def due_timers(database: Database, most: int, newest_first: bool) -> list[Row[Any]]:
    """The due timers that have not failed before."""
    return database.all(_TIMERS[newest_first], most=most, apps=database.app.ids)


def timers_to_retry(database: Database, most: int) -> list[Row[Any]]:
    return database.all(_RETRIES, most=most, apps=database.app.ids)


def due_forgets(database: Database, most: int) -> list[Row[Any]]:
    return database.all(_FORGETS, most=most, apps=database.app.ids)
