"""Ids that Celery's revoke named when they had no row. A later step of a canvas may yet come with such an id."""

from collections.abc import Collection

from sqlalchemy import Connection, bindparam, delete, select

from vega_celery.store.database import Database
from vega_celery.store.schema import revokes
from vega_celery.store.sql import insert_many, now
from vega_celery.store.unit_of_work import UnitOfWork

_KEPT_SECONDS = 30 * 86400

_CLOCK = select(now())
_EXPIRE = delete(revokes).where(revokes.c.at < bindparam("before"))
_HAS = select(revokes.c.at).where(revokes.c.task_id == bindparam("id")).limit(1)
_REMOVE = delete(revokes).where(revokes.c.task_id == bindparam("id"))


def add(database: Database, ids: Collection[str]) -> None:
    def write(connection: Connection) -> None:
        at = connection.execute(_CLOCK).scalar_one()
        insert_many(connection, revokes, {"at": at}, {"task_id": list(ids)})
        connection.execute(_EXPIRE, {"before": at - _KEPT_SECONDS})

    database.transact(lambda transaction: write(transaction.connection))


def has(database: Database, task_id: str) -> bool:
    return bool(database.all(_HAS, id=task_id))


def remove(work: UnitOfWork, task_id: str) -> None:
    work.execute(_REMOVE, id=task_id)
