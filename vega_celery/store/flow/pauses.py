"""The paused queues. Each transaction reads them as it begins, and each shortcut in its own statement."""

from sqlalchemy import ColumnElement, bindparam, delete, exists, select

from vega_celery.store.database import Database
from vega_celery.store.schema import pauses
from vega_celery.store.sql import insert_new, now
from vega_celery.store.unit_of_work import UnitOfWork

_ADD = insert_new(pauses, queue=bindparam("name"), at=now())
_REMOVE = delete(pauses).where(pauses.c.queue == bindparam("name"))
_ALL = select(pauses).order_by(pauses.c.queue)


def is_paused(queue: ColumnElement[str]) -> ColumnElement[bool]:
    return exists().where(pauses.c.queue == queue)


def add(work: UnitOfWork, queue: str) -> bool:
    """False if the queue was paused already."""
    statement = _ADD[work.transaction.connection.dialect.name].execution_options(preserve_rowcount=True)
    return work.execute(statement, name=queue).rowcount > 0


def remove(work: UnitOfWork, queue: str) -> bool:
    """False if the queue was not paused."""
    return work.execute(_REMOVE, name=queue).rowcount > 0


def since(database: Database) -> dict[str, float]:
    """By each paused queue, when it was paused."""
    return {found.queue: found.at for found in database.all(_ALL)}
