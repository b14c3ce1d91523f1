"""How often a job of upkeep has failed on a task's row, and when it may try again."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import ColumnElement, Double, bindparam, delete, exists, select
from sqlalchemy.dialects import postgresql, sqlite

from vega_celery.store.database import Database
from vega_celery.store.schema import setbacks
from vega_celery.store.sql import among, now
from vega_celery.store.unit_of_work import UnitOfWork

_KEPT_SECONDS = 7 * 86400  # for a setback whose row was dealt with in some other way

_setback = setbacks.c
_of_job = (_setback.job == bindparam("of_job")) & among(_setback.task_id)
_READ = select(_setback.task_id, _setback.failures, (_setback.retry_at > now()).label("rests")).where(_of_job)
_CLEAR = delete(setbacks).where(_of_job)
_EXPIRE = delete(setbacks).where(_setback.retry_at < now() - _KEPT_SECONDS)
_counted = {"failures": bindparam("count"), "retry_at": now() + bindparam("pause", type_=Double)}
_WRITE = {
    is_postgres: dialect.insert(setbacks)
    .values(task_id=bindparam("task"), job=bindparam("of_job"), **_counted)
    .on_conflict_do_update(index_elements=["task_id", "job"], set_=_counted)
    for is_postgres, dialect in ((True, postgresql), (False, sqlite))
}


class Setback(NamedTuple):
    failures: int = 0
    is_resting: bool = False


def has_failed(job: str, task_id: ColumnElement[str]) -> ColumnElement[bool]:
    return exists().where(_setback.task_id == task_id, _setback.job == job)


def is_resting(job: str, task_id: ColumnElement[str]) -> ColumnElement[bool]:
    """Whether the row is backed off. A job's search skips such rows, so that they do not fill its batch."""
    return exists().where(_setback.task_id == task_id, _setback.job == job, _setback.retry_at > now())


def read(database: Database, job: str, ids: Collection[str]) -> dict[str, Setback]:
    return {row.task_id: Setback(row.failures, bool(row.rests)) for row in database.all(_READ, of_job=job, ids=ids)}


def write(database: Database, job: str, task_id: str, failures: int, pause: float) -> None:
    database.write(_WRITE[database.is_postgres], task=task_id, of_job=job, count=failures, pause=pause)
    if failures == 1:
        database.write(_EXPIRE)


def clear(database: Database, job: str, ids: Collection[str]) -> None:
    if ids:
        database.write(_CLEAR, of_job=job, ids=ids)


def take(work: UnitOfWork, job: str, task_id: str) -> bool:
    """Deletes the setback, to give the row up. True for only one of the workers that try at once.

    Also lifts the server's time limit for this transaction, since the limit may be what the row failed on.
    """
    if work.transaction.database.is_postgres:
        work.transaction.connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
    return work.execute(_CLEAR, of_job=job, ids=[task_id]).rowcount > 0
