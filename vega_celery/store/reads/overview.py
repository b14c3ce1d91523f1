"""Reads for commands and pages. No read brings back more rows, or larger ones, than a screen can use."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from sqlalchemy import ColumnElement, LargeBinary, Select, Text, bindparam, case, cast, func, literal, or_, select
from sqlalchemy.sql.selectable import FromClause

from vega_celery.lifecycle import values
from vega_celery.lifecycle.events import KNOWN
from vega_celery.lifecycle.states import ACTIVE, FINAL, CancelReason, State
from vega_celery.store.database import Database
from vega_celery.store.reads import flow, task_reads
from vega_celery.store.reads.task_reads import Found
from vega_celery.store.schema import events, tasks
from vega_celery.store.sql import among, descending, now, one_of

BRIEF_BYTES = 4096
_LARGEST_ERROR = 4 << 20
_RECENT = 20_000  # a search tries this many of the newest rows first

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


@dataclass(frozen=True)
class Filter:
    """In `name` and `label`, `*` stands for any text. `name` may leave out the module."""

    states: Sequence[State] = ()
    name: str | None = None
    label: str | None = None
    key: str | None = None
    queue: str | None = None
    younger_than: float | None = None
    older_than: float | None = None
    roots: bool = False
    held: bool = False
    parent: str | None = None
    text: str | None = None
    """Part of the label or the name, the whole key, or the start of the id."""
    before: str | None = None
    """Only tasks that were written before the one with this id."""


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


def newest_ids(database: Database, wanted: Filter, most: int | None) -> list[str]:
    where: list[ColumnElement[bool]] = []
    if wanted.states:
        where.append(one_of(_task.state, wanted.states))
    if wanted.name is not None:
        where.append(or_(*(_matches(database, _task.name, name) for name in (wanted.name, f"*.{wanted.name}"))))
    if wanted.label is not None:
        where.append(_matches(database, _task.label, wanted.label))
    if wanted.key is not None:
        where.append(_task.key == wanted.key)
    if wanted.queue is not None:
        where.append(_task.queue == wanted.queue)
    if wanted.younger_than is not None:
        where.append(_task.created_at > select(now() - wanted.younger_than).scalar_subquery())
    if wanted.older_than is not None:
        where.append(_task.created_at < select(now() - wanted.older_than).scalar_subquery())
    if wanted.roots:
        where.append(_task.parent_id.is_(None))
    if wanted.held:
        where.append(_task.is_held.is_not(None))
    if wanted.parent is not None:
        where.append(_task.parent_id == wanted.parent)
    if wanted.text is not None:
        where.append(_mentions(database, wanted.text))
    newest = (
        select(func.max(_task.seq)) if wanted.before is None else select(_task.seq - 1).where(_task.id == wanted.before)
    )
    top = database.all(select(newest.scalar_subquery()))[0][0] or 0
    matching = select(_task.id).where(*where)
    recent = matching.where(_task.seq.between(top - _RECENT, top)).order_by(_task.seq.desc())
    ids = [found.id for found in database.all(recent.limit(most))]
    if top > _RECENT and (most is None or len(ids) < most):
        # Matches are rare. PostgreSQL reads the table in parallel far sooner than it walks back along the index,
        # and `seq + 0` keeps it off the index.
        seq = _task.seq + 0 if database.is_postgres else _task.seq
        older = matching.where(seq < top - _RECENT).order_by(seq.desc())
        still_wanted = None if most is None else most - len(ids)
        ids += [found.id for found in database.all(older.limit(still_wanted))]
    return ids


def _mentions(database: Database, text: str) -> ColumnElement[bool]:
    """The condition for `Filter.text`. In a label, the case of ASCII letters does not count."""

    def lowered(stored: ColumnElement[Any]) -> ColumnElement[Any]:
        return func.lower(func.encode(stored, "escape") if database.is_postgres else cast(stored, Text))

    position = func.strpos if database.is_postgres else func.instr
    sought = select(lowered(literal(values.from_text(text), LargeBinary))).scalar_subquery()
    starts_id = (_task.id >= text) & (_task.id < text + "\U0010ffff")
    return or_(position(lowered(_task.label), sought) > 0, position(_task.name, text) > 0, _task.key == text, starts_id)


def _matches(database: Database, column: ColumnElement[Any], pattern: str) -> ColumnElement[bool]:
    """Whether the column matches a pattern in which `*` stands for any text."""
    is_bytes = isinstance(column.type, LargeBinary)
    if "*" not in pattern:
        return column == (values.from_text(pattern) if is_bytes else pattern)
    if database.is_postgres:
        like = re.sub(r"[\\%_]", r"\\\g<0>", pattern).replace("*", "%")
        return column.bool_op("LIKE")(values.from_text(like) if is_bytes else like)
    # SQLite's LIKE ignores case, and PostgreSQL's does not.
    glob = literal(values.from_text(re.sub(r"[\[?]", r"[\g<0>]", pattern)), LargeBinary)
    return cast(column, Text).bool_op("GLOB")(cast(glob, Text))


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
