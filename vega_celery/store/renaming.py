"""Gives a finished task another id, in every place that names it."""

from typing import Any

from sqlalchemy import Column, bindparam, case, select, update

from vega_celery.store import tree
from vega_celery.store.rows import Row
from vega_celery.store.schema import deferred, events, forgotten, tasks, waits
from vega_celery.store.sql import among
from vega_celery.store.unit_of_work import UnitOfWork

_ID_COLUMNS = ("id", "parent_id", "root_id", "cause_id", "doom_id", "origin_id", "resumed_id", "error_source")


def _replaced(*columns: Column[Any]) -> dict[str, Any]:
    """Assignments that put the new id in each column that has the old one."""
    return {
        column.name: case((column == bindparam("old"), bindparam("new", type_=column.type)), else_=column)
        for column in columns
    }


_WAITERS = select(waits.c.waiter_id).where(waits.c.target_id == bindparam("old"))
_IN_RELATIVES = [
    update(tasks).where(among(tasks.c.id)).values(_replaced(*(tasks.c[name] for name in _ID_COLUMNS))),
    update(events)
    .where(among(events.c.task_id), (events.c.task_id == bindparam("old")) | (events.c.cause_id == bindparam("old")))
    .values(_replaced(events.c.task_id, events.c.cause_id)),
]
_IN_OTHER_TABLES = [
    update(column.table).where(column == bindparam("old")).values(_replaced(column))
    for column in (
        waits.c.waiter_id,
        waits.c.target_id,
        forgotten.c.task_id,
        deferred.c.root_id,
        deferred.c.task_id,
        deferred.c.other_id,
    )
]


def rename(work: UnitOfWork, row: Row, new_id: str) -> None:
    old_id = row.id
    elsewhere = [*work.execute(_WAITERS, old=old_id).scalars(), *filter(None, (row.origin_id, row.resumed_id))]
    ids = [old_id, *work.rows(elsewhere), *(found.id for found in tree.descendants(work, row, spared=True))]
    work.flush_events()
    for statement in _IN_RELATIVES:
        work.execute(statement, ids=ids, old=old_id, new=new_id)
    for statement in _IN_OTHER_TABLES:
        work.execute(statement, old=old_id, new=new_id)
    work.was_renamed(old_id, new_id, _ID_COLUMNS)
