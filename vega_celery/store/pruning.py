"""Finding old rows, and deleting them with their events, waits, parcels, records and logs."""

from typing import Any

from sqlalchemy import Row as Found
from sqlalchemy import bindparam, delete, func, select

from vega_celery.lifecycle.waits import Wait
from vega_celery.store import logs
from vega_celery.store.database import Database
from vega_celery.store.schema import events, offers, parcels, steps, tasks, waiters, waits
from vega_celery.store.sql import among, now
from vega_celery.store.unit_of_work import UnitOfWork

BATCH = 250

_BOUNDS = select(*(select(end(tasks.c.seq)).scalar_subquery() for end in (func.min, func.max)), now())
_FIRST_FROM = (
    select(tasks.c.seq, tasks.c.created_at).where(tasks.c.seq >= bindparam("seq")).order_by(tasks.c.seq).limit(1)
)
_BEFORE = (
    select(tasks.c.seq, tasks.c.id, tasks.c.stripe, tasks.c.name, tasks.c.finished_at)
    .where(tasks.c.seq < bindparam("seq"))
    .order_by(tasks.c.seq.desc())
    .limit(BATCH)
)
_CHILDREN = select(tasks.c.id).where(tasks.c.parent_id == bindparam("parent"))
_WAITS_ON = select(waits).where(among(waits.c.target_id))
_DELETE = [
    delete(column.table).where(among(column))
    for column in (
        events.c.task_id,
        waits.c.waiter_id,
        parcels.c.task_id,
        steps.c.task_id,
        offers.c.task_id,
        waiters.c.task_id,
        tasks.c.id,
    )
]


def span(database: Database, age: float) -> tuple[int, int, float]:
    """The range of `seq` (from, and below) in which rows may be `age` seconds old, and the time that long ago."""
    first, last, at = list(database.all(_BOUNDS)[0])
    cutoff = at - age
    low = first or 0
    high = (last or -1) + 1
    while low < high:  # a binary search, since `seq` rises in the order of creation
        middle = (low + high) // 2
        found = database.all(_FIRST_FROM, seq=middle)
        if found and found[0].created_at <= cutoff:
            low = found[0].seq + 1
        else:
            high = middle
    return first or 0, low, cutoff


def before(database: Database, seq: int) -> list[Found[Any]]:
    """A batch of the rows below `seq`, newest first."""
    return database.all(_BEFORE, seq=seq)


def children(work: UnitOfWork, parent_id: str, most: int | None) -> list[str]:
    return list(work.execute(_CHILDREN.limit(most), parent=parent_id).scalars())


def waits_on(work: UnitOfWork, ids: list[str]) -> list[Wait]:
    return [Wait._make(found) for found in work.execute(_WAITS_ON, ids=ids)] if ids else []


def remove(work: UnitOfWork, ids: list[str]) -> None:
    if not ids:
        return
    logs.remove(work, work.rows(ids).values())
    for statement in _DELETE:
        work.execute(statement, ids=ids)
