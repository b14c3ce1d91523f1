"""What upkeep has to do now, for the rows of its own app."""

from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import Row, bindparam, exists, func, select

from vega_celery.lifecycle.sending import IN_OUTBOX, PASSED_OVER
from vega_celery.store.apps import is_of_own_task, is_own
from vega_celery.store.database import Database
from vega_celery.store.outbox import is_own_message
from vega_celery.store.schema import deferred, forgotten, parcels, setbacks, tasks, workers
from vega_celery.store.setbacks import has_failed, is_resting
from vega_celery.store.sql import among, now

TIMER, REPORT, FORGET, RECOVERY, MESSAGE, DEFERRED_JOB = "timer", "report", "forget", "recovery", "message", "step"
"""The jobs, as setbacks and events name them."""

_HORIZON = 1.0  # longer than a tick. It keeps the search out of another app's timers.


class Agenda(NamedTuple):
    now: float
    next_wake: float | None
    next_expiry: float | None
    has_retries: bool
    has_reports: bool
    has_forgets: bool
    has_jobs: bool
    has_unsent: bool
    has_passed_over: bool


def _stripe_of(task_id: Any) -> Any:
    return func.coalesce(select(tasks.c.stripe).where(tasks.c.id == task_id).scalar_subquery(), 0).label("stripe")


def _has_message(sent_at: float) -> Any:
    letter, parcel = (
        exists().where(among(it.c.queue, "queues"), it.c.sent_at == sent_at, is_own_message(it))
        for it in (tasks, parcels)
    )
    return letter | parcel


_t, _s, _f = tasks.c, setbacks.c, forgotten.c
_now = select(now()).scalar_subquery()  # which an index can use
_is_fresh = is_own() & ~has_failed(TIMER, _t.id)
_is_retry = (_s.job == TIMER) & (_s.retry_at <= _now) & is_of_own_task(_s.task_id)
_is_forget = (_f.due_at <= _now) & is_of_own_task(_f.task_id) & ~is_resting(FORGET, _f.task_id)

_AGENDA = select(
    now(),
    select(_t.wake_at).where(_t.wake_at <= _now + _HORIZON, _is_fresh).order_by(_t.wake_at).limit(1).scalar_subquery(),
    select(func.min(workers.c.expires_at)).scalar_subquery(),
    exists().where(_is_retry),
    exists().where(_t.report_at <= _now, is_own()),
    exists().where(_is_forget),
    exists().where(deferred.c.due_at <= _now),
    _has_message(IN_OUTBOX),
    _has_message(PASSED_OVER),
)
_TIMERS = {
    newest_first: select(_t.id, _t.stripe).where(_t.wake_at <= _now, _is_fresh).order_by(order).limit(bindparam("most"))
    for newest_first, order in ((False, _t.wake_at), (True, _t.wake_at.desc()))
}
_RETRIES = (
    select(_s.task_id.label("id"), _stripe_of(_s.task_id))
    .where(_is_retry)
    .order_by(_s.retry_at)
    .limit(bindparam("most"))
)
_FORGETS = (
    select(_f.task_id.label("id"), _stripe_of(_f.task_id))
    .where(_is_forget)
    .order_by(_f.due_at)
    .limit(bindparam("most"))
)


def read(database: Database, queues: Collection[str]) -> Agenda:
    """The one statement that an idle worker repeats."""
    at, wake, expiry, *flags = list(database.all(_AGENDA, queues=queues, apps=database.app.ids)[0])
    return Agenda(at, wake, expiry, *map(bool, flags))


def due_timers(database: Database, most: int, newest_first: bool) -> list[Row[Any]]:
    """Those that have not failed before."""
    return database.all(_TIMERS[newest_first], most=most, apps=database.app.ids)


def timers_to_retry(database: Database, most: int) -> list[Row[Any]]:
    return database.all(_RETRIES, most=most, apps=database.app.ids)


def due_forgets(database: Database, most: int) -> list[Row[Any]]:
    return database.all(_FORGETS, most=most, apps=database.app.ids)
