"""The tasks whose value is to be erased, and when to look at each again."""

from sqlalchemy import bindparam, case, delete, insert, select, update

from vega_celery.store.database import Database
from vega_celery.store.schema import forgotten
from vega_celery.store.sql import among
from vega_celery.store.unit_of_work import UnitOfWork

BATCH = 100
_SHORTEST, _LONGEST, _SHARE_OF_WAIT = 0.25, 600.0, 0.25

_f = forgotten.c
_DUE = select(_f.task_id).where(_f.due_at <= bindparam("at")).order_by(_f.due_at).limit(BATCH)
_REMOVE = delete(forgotten).where(among(_f.task_id))
_pause = (bindparam("at", type_=_f.asked_at.type) - _f.asked_at) * _SHARE_OF_WAIT + _SHORTEST
_PUT_OFF = (
    update(forgotten)
    .where(among(_f.task_id))
    .values(due_at=case((_pause > _LONGEST, _LONGEST), else_=_pause) + bindparam("at"))
)


def add(work: UnitOfWork, task_id: str) -> None:
    remove(work, [task_id])
    work.execute(insert(forgotten), task_id=task_id, asked_at=work.now, due_at=work.now + _SHORTEST)


def remove(work: UnitOfWork, ids: list[str]) -> None:
    work.execute(_REMOVE, ids=ids)


def put_off(work: UnitOfWork, ids: list[str]) -> None:
    work.execute(_PUT_OFF, ids=ids, at=work.now)


def due(database: Database, at: float) -> list[str]:
    return [found.task_id for found in database.all(_DUE, at=at)]
