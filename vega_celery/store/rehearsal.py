"""Statements for a throw-away store, whose tasks run one at a time in the caller's process."""

from typing import Any

from sqlalchemy import Boolean, Row, and_, bindparam, or_, select, update

from vega_celery.lifecycle.states import State
from vega_celery.store.database import Database
from vega_celery.store.schema import tasks
from vega_celery.store.sql import now

_new = tasks.c.seq >= bindparam("since")
_is_countdown = tasks.c.wake_at == tasks.c.due_at
_TIMERS = select(tasks.c.id).where(
    _new,
    tasks.c.wake_at.is_not(None),
    tasks.c.state != State.RUNNING.value,
    or_(tasks.c.wake_at <= now(), and_(bindparam("skips", type_=Boolean), _is_countdown)),
)
_NEXT_UNSENT = select(tasks.c.id).where(_new, tasks.c.sent_at == 0).order_by(tasks.c.seq).limit(1)
_NEXT_REPORT = select(tasks.c.id, tasks.c.name).where(_new, tasks.c.report_at <= now()).limit(1)
_SHIFT = (
    update(tasks)
    .where(tasks.c.finished_at.is_(None))
    .values(wake_at=tasks.c.wake_at - bindparam("seconds"), due_at=tasks.c.due_at - bindparam("seconds"))
)
_NEXT_WAKE = select(tasks.c.wake_at - now()).where(tasks.c.wake_at.is_not(None)).order_by(tasks.c.wake_at).limit(1)


def timers(database: Database, since: int, skips_countdowns: bool) -> list[str]:
    return [found.id for found in database.all(_TIMERS, since=since, skips=skips_countdowns)]


def next_unsent(database: Database, since: int) -> list[str]:
    return [found.id for found in database.all(_NEXT_UNSENT, since=since)]


def next_report(database: Database, since: int) -> Row[Any] | None:
    return next(iter(database.all(_NEXT_REPORT, since=since)), None)


def seconds_to_next_timer(database: Database) -> float | None:
    return next((float(found[0]) for found in database.all(_NEXT_WAKE)), None)


def bring_forward(database: Database, seconds: float) -> None:
    """As if that much time had passed."""
    database.write(_SHIFT, seconds=seconds)
