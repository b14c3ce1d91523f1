"""Reads for commands and pages. No read brings back more rows, or larger ones, than a screen can use."""

import json
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from sqlalchemy import ColumnElement, LargeBinary, Select, Text, bindparam, case, func, select
from sqlalchemy.sql.selectable import FromClause

from vega_celery.lifecycle.events import KNOWN
from vega_celery.lifecycle.states import ACTIVE, FINAL, CancelReason, State
from vega_celery.store.database import Database
from vega_celery.store.reads import flow, task_reads
from vega_celery.store.reads.task_reads import Found
from vega_celery.store.schema import events, tasks
from vega_celery.store.sql import among, descending, now, one_of

BRIEF_BYTES = 4096
_LARGEST_ERROR = 4 << 20

_task = tasks.c
_result = task_reads.shown_result(_task)
_BRIEF = select(
    *(_task[name] for name in task_reads.SHOWN if name != "error"),
    *task_reads.awaited(tasks),
    *flow.for_snapshot(tasks),
    case((func.length(_result) <= BRIEF_BYTES, _result)).label("result"),
    func.length(_result).label("result_size"),
    func.substr(_task.error, 1, BRIEF_BYTES, type_=LargeBinary).label("error"),
).where(among(_task.id))
_NAMES = select(_task.id, _task.name, _task.label).where(among(_task.id))
_TALLY = (
    select(_task.parent_id, _task.state, func.count().label("children"))
    .where(among(_task.parent_id))
    .group_by(_task.parent_id, _task.state)
)
_LATEST_EVENTS = (
    select(events)
    .where(events.c.task_id == bindparam("id"), one_of(events.c.what, KNOWN))
    .order_by((events.c.seq + 0).desc())  # `+ 0` keeps the planner on the index by task, and off that on `seq`
)


def clock(database: Database) -> float:
    return float(database.all(select(now()))[0][0])


def brief_rows(database: Database, ids: Collection[str]) -> list[Found]:
    """As `task_reads.tasks_by_id`, with no large result and only the start of an error."""
    return database.all(_BRIEF, ids=ids)


def names(database: Database, ids: Collection[str]) -> list[Found]:
    return database.all(_NAMES, ids=ids)


def alone_with_prefix(database: Database, ids: Collection[str], length: int) -> list[str]:
    """The ids whose first `length` characters begin no other id."""
    prefix = func.substr(_task.id, 1, length, type_=Text)
    other = tasks.alias("other").c
    rival = select(other.id).where(other.id >= prefix, other.id < prefix + "\U0010ffff", other.id != _task.id).limit(1)
    alone = select(_task.id).where(among(_task.id), rival.scalar_subquery().is_(None))
    return [found.id for found in database.by_index(alone, ids=ids)]


def latest_events(database: Database, task_id: str, most: int | None) -> list[Found]:
    return database.all(_LATEST_EVENTS.limit(most), id=task_id)[::-1]


def _outline(table: FromClause, widest: int) -> list[ColumnElement[Any]]:
    """A row's place in its tree. `width` is the number of its children, or `widest + 1` for any more."""
    row = table.c
    child = tasks.alias()
    first_children = (
        select(child.c.parent_id).where(child.c.parent_id == row.id).limit(widest + 1).correlate(table).subquery()
    )
    width = case((row.has_children, select(func.count()).select_from(first_children).scalar_subquery()), else_=0)
    return [row.id, row.parent_id, row.seq, row.state, width.label("width")]


@lru_cache(maxsize=8)
def _walk(widest: int, on_postgres: bool) -> Select[Any]:
    found = select(*_outline(tasks, widest)).where(among(_task.parent_id)).cte("below", recursive=True)
    child = tasks.alias("child")
    deeper = select(*_outline(child, widest)).where(child.c.parent_id == found.c.id)
    return select(descending(found, deeper, on_postgres, found.c.width.between(1, widest))).limit(bindparam("most"))


def outlines(database: Database, ids: Collection[str], widest: int) -> list[Found]:
    return database.by_index(select(*_outline(tasks, widest)).where(among(_task.id)), ids=ids)


def outlines_below(database: Database, ids: Collection[str], widest: int, most: int) -> list[Found]:
    """Descendants, level by level until there are `most`. The walk does not enter a row wider than `widest`."""
    return database.by_index(_walk(widest, database.is_postgres), ids=ids, most=most)


def children_by_state(database: Database, ids: Collection[str]) -> dict[str, dict[State, int]]:
    tallies: dict[str, dict[State, int]] = {task_id: {} for task_id in ids}
    for found in database.by_index(_TALLY, ids=ids):
        tallies[found.parent_id][State(found.state)] = found.children
    return tallies


def notable_children(database: Database, parent_id: str, state: State, most: int) -> list[str]:
    """The children in `state` that are most worth showing.

    Those are the first to fail, the longest running, the slowest to succeed, or the next in line.
    """
    order: list[ColumnElement[Any]] = []
    if state is State.ERROR:
        order = [_task.finished_at]
    elif state is State.CANCELLED:
        order = [_task.reason == CancelReason.PARENT.value, _task.started_at.is_(None)]
    elif state is State.SUCCESS:
        order = [func.coalesce(_task.started_at, _task.created_at) - _task.finished_at]
    elif state in ACTIVE:
        order = [_task.started_at]
    chosen = select(_task.id).where(_task.parent_id == parent_id, _task.state == state.value)
    return [found.id for found in database.by_index(chosen.order_by(*order, _task.seq).limit(most))]


def has_unfinished_below(database: Database, task_id: str) -> bool:
    found = (
        select(_task.id, _task.state, _task.has_children).where(_task.parent_id == task_id).cte("below", recursive=True)
    )
    child = tasks.alias("child").c
    deeper = select(child.id, child.state, child.has_children).where(child.parent_id == found.c.id)
    below = descending(found, deeper, database.is_postgres, found.c.has_children)
    return bool(database.by_index(select(below.c.id).where(~one_of(below.c.state, FINAL)).limit(1)))


def has_undos_to_come(database: Database, ids: Collection[str]) -> bool:
    """Whether one of these workflows has ended without success, and has undos that have not all ended."""
    owing = select(_task.id).where(among(_task.id), _task.compensates, one_of(_task.state, FINAL - {State.SUCCESS}))
    return bool(database.all(owing.limit(1), ids=ids))


def traceback_of(database: Database, task_id: str) -> str | None:
    """The error's traceback. None also if the error is too large to be worth reading, as a wide join's can be."""
    found = database.all(select(_task.error).where(_task.id == task_id, func.length(_task.error) <= _LARGEST_ERROR))
    traceback: str | None = json.loads(found[0].error).get("traceback") if found else None
    return traceback
