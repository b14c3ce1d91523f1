"""Finds and counts the tasks that match a filter. However few they are, the table is read at most once."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Integer,
    LargeBinary,
    Text,
    cast,
    false,
    func,
    literal,
    literal_column,
    or_,
    select,
)

from vega_celery.lifecycle import values
from vega_celery.lifecycle.filters import Filter
from vega_celery.lifecycle.search import BEFORE_LABEL, GROUP_ID_LENGTH, fold
from vega_celery.store import rules
from vega_celery.store.database import Database
from vega_celery.store.reads.task_reads import Found, newest_seq
from vega_celery.store.schema import tasks
from vega_celery.store.sql import now, one_of

_NEAR = 20_000  # a page is first looked for among this many rows
_BLOCK = 2048
_BLOCKS_AT_ONCE = 100
_UUID_LENGTH = 36
_SHORTEST_IN_A_UUID = 4  # shorter text is in too many by chance, and finds only those that start with it

_task = tasks.c
GROUP_ID = func.substr(_task.error_group, literal_column("1"), literal_column(str(GROUP_ID_LENGTH)), type_=LargeBinary)


class Search:
    """Each row that it gives has a `seq` and an `id`."""

    def __init__(self, database: Database, wanted: Filter) -> None:
        self._database = database
        self._where = list(conditions(database, wanted))

    @property
    def total(self) -> int:
        return sum(block.tasks for block in self._blocks)

    def newest(self, most: int | None, before: int | None = None) -> list[Found]:
        """The newest matches whose `seq` is below `before`, newest first."""
        high = newest_seq(self._database) if before is None else before - 1
        return self._from(high, -1, most)

    def oldest(self, most: int, after: int = 0) -> list[Found]:
        """The oldest matches whose `seq` is above `after`, oldest first."""
        return self._from(after + 1, 1, most)

    @cached_property
    def _blocks(self) -> list[Found]:
        """Where the matches are: the `low` and `high` of their `seq` in each block that has any, in order.

        PostgreSQL reads the table in parallel far sooner than it walks along the index.
        """
        ends = (func.min(_task.seq).label("low"), func.max(_task.seq).label("high"))
        counted = select(*ends, func.count().label("tasks")).where(*self._where)
        return sorted(self._database.all(counted.group_by(_task.seq // literal_column(str(_BLOCK), Integer))))

    def _from(self, start: int, direction: int, most: int | None) -> list[Found]:
        order = _task.seq if direction > 0 else _task.seq.desc()
        found: list[Found] = []
        for within in self._ranges(start, direction):
            matching = select(_task.seq, _task.id).where(within, *self._where).order_by(order)
            found += self._database.all(matching.limit(None if most is None else most - len(found)))
            if len(found) == most:
                break
        return found

    def _ranges(self, start: int, direction: int) -> Iterator[ColumnElement[bool]]:
        edge = start + direction * _NEAR
        yield _task.seq.between(min(start, edge), max(start, edge))
        if edge <= 0:
            return
        if direction > 0:
            beyond = [(max(block.low, edge + 1), block.high) for block in self._blocks if block.high > edge]
        else:
            beyond = [(block.low, min(block.high, edge - 1)) for block in self._blocks[::-1] if block.low < edge]
        size = 1
        while beyond:
            yield or_(*(_task.seq.between(low, high) for low, high in beyond[:size]))
            beyond, size = beyond[size:], min(4 * size, _BLOCKS_AT_ONCE)


def conditions(database: Database, wanted: Filter) -> Iterator[ColumnElement[bool]]:
    def ago(seconds: float) -> Any:
        return select(now() - seconds).scalar_subquery() if wanted.as_of is None else wanted.as_of - seconds

    if wanted.state is not None:
        yield one_of(_task.state, wanted.state) if wanted.state else false()
    for name, given in (("key", wanted.key), ("queue", wanted.queue), ("parent_id", wanted.parent)):
        if given is not None:
            yield _task[name] == given
    if wanted.roots:
        yield _task.parent_id.is_(None)
    if wanted.held:
        yield _task.is_held.is_not(None)
    if wanted.unresolved:
        yield rules.is_unresolved(_task)
    ended_at = func.coalesce(_task.finished_at, _task.failed_at, 0)
    if wanted.since is not None:
        yield (_task.created_at > ago(wanted.since)) | (ended_at > ago(wanted.since))
    if wanted.older_than is not None:
        yield _task.created_at < ago(wanted.older_than)
    if wanted.as_of is not None:
        yield (_task.created_at <= wanted.as_of) & (ended_at <= wanted.as_of)
    if wanted.error is not None or wanted.group is not None:
        yield _task.error_group.is_not(None)  # for its index
    if wanted.group is not None:
        yield GROUP_ID.in_([wanted.group.encode()])
    if wanted.error is not None:
        yield _contains(database, _task.error_text, fold(wanted.error))
    if wanted.name is not None:
        yield _is_named(wanted.name)
    if wanted.label is not None:
        is_alike = _like(database, _task.search, b"*" + BEFORE_LABEL + fold(wanted.label))
        yield _task.label.is_not(None) & (is_alike | (_task.label == values.from_text(wanted.label)))
    if wanted.search is not None:
        yield _mentions(database, wanted.search)


def _is_named(pattern: str) -> ColumnElement[bool]:
    escaped = re.sub(r"[\\%_]", r"\\\g<0>", pattern).replace("*", "%")
    forms = [escaped] if "." in pattern else [escaped, f"%.{escaped}"]
    # Both sides are lowered alike, which on both databases is only in ASCII.
    return or_(*(func.lower(_task.name).like(_ascii_lower(form), escape="\\") for form in forms))


def _ascii_lower(text: str) -> str:
    return text.encode().lower().decode()


def _mentions(database: Database, text: str) -> ColumnElement[bool]:
    folded = fold(text)
    sought = folded.decode() if folded.isascii() else _ascii_lower(text)
    in_name, in_key, in_id = (_contains(database, func.lower(_task[name]), sought) for name in ("name", "key", "id"))
    if len(sought) < _SHORTEST_IN_A_UUID:
        starts_id = (_task.id >= sought) & (_task.id < sought + "\U0010ffff")
        in_id = starts_id | ((func.length(_task.id) != _UUID_LENGTH) & in_id)
    return or_(in_name, in_key, in_id, _contains(database, _task.search, folded))


def _contains(database: Database, column: ColumnElement[Any], part: str | bytes) -> ColumnElement[bool]:
    position = func.pg_catalog.position if database.is_postgres else func.instr
    return position(column, literal(part, LargeBinary if isinstance(part, bytes) else Text)) > 0


def _like(database: Database, column: ColumnElement[bytes], pattern: bytes) -> ColumnElement[bool]:
    """Whether the bytes match a pattern in which `*` stands for any text."""
    if database.is_postgres:
        return column.bool_op("LIKE")(re.sub(rb"[\\%_]", rb"\\\g<0>", pattern).replace(b"*", b"%"))
    glob = literal(re.sub(rb"[\[?]", rb"[\g<0>]", pattern), LargeBinary)
    return cast(column, Text).bool_op("GLOB")(cast(glob, Text))
