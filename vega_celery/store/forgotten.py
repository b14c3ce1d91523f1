"""The tasks whose value is to be erased, and when to look at each again."""

from sqlalchemy import bindparam, case, delete, insert, select, update

from vega_celery.store.database import Database
from vega_celery.store.schema import events, forgotten
from vega_celery.store.sql import among
from vega_celery.store.unit_of_work import UnitOfWork

BATCH = 100
# The pause before the next look, in seconds, grows with the time since the value was asked to be forgotten.
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 600.0
_SHARE_OF_WAIT = 0.25

_forget = forgotten.c
_DUE = select(_forget.task_id).where(_forget.due_at <= bindparam("at")).order_by(_forget.due_at).limit(BATCH)
_REMOVE = delete(forgotten).where(among(_forget.task_id))
_ERASE_RETRIES = (
    update(events).where(events.c.task_id == bindparam("task"), events.c.reason == "retry").values(detail=None)
)
_pause = (bindparam("at", type_=_forget.asked_at.type) - _forget.asked_at) * _SHARE_OF_WAIT + _SHORTEST_PAUSE
_PUT_OFF = (
    update(forgotten)
    .where(among(_forget.task_id))
    .values(due_at=case((_pause > _LONGEST_PAUSE, _LONGEST_PAUSE), else_=_pause) + bindparam("at"))
)


def add(work: UnitOfWork, task_id: str) -> None:
    remove(work, [task_id])
    work.execute(insert(forgotten), task_id=task_id, asked_at=work.now, due_at=work.now + _SHORTEST_PAUSE)


def erase_retries(work: UnitOfWork, task_id: str) -> None:
    """Erases the exceptions that the task's history has."""
    work.execute(_ERASE_RETRIES, task=task_id)


def remove(work: UnitOfWork, ids: list[str]) -> None:
    work.execute(_REMOVE, ids=ids)


def put_off(work: UnitOfWork, ids: list[str]) -> None:
    work.execute(_PUT_OFF, ids=ids, at=work.now)


def due(database: Database, at: float) -> list[str]:
    return [found.task_id for found in database.all(_DUE, at=at)]
