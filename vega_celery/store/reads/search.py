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
_UUID_LENGTH = 36
_SHORTEST_IN_A_UUID = 4  # shorter text is in too many by chance, and finds only those that start with it
_QUALIFIED = re.compile(r"(?:\w+\.)+([A-Z]\w*)(:.*)?", re.DOTALL)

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
        return sorted(self._database.by_block(counted.group_by(_task.seq // literal_column(str(_BLOCK), Integer))))

    def _from(self, start: int, direction: int, most: int | None) -> list[Found]:
        order = _task.seq if direction > 0 else _task.seq.desc()
        found: list[Found] = []
        for low, high in self._ranges(start, direction):
            matching = select(_task.seq, _task.id).where(_task.seq.between(low, high), *self._where).order_by(order)
            found += self._database.all(matching.limit(None if most is None else most - len(found)))
            if len(found) == most:
                break
        return found

    def _ranges(self, start: int, direction: int) -> Iterator[tuple[int, int]]:
        """The near rows, and then each block beyond them that has a match."""
        edge = start + direction * _NEAR
        yield min(start, edge), max(start, edge)
        if direction > 0:
            yield from ((max(it.low, edge + 1), it.high) for it in self._blocks if it.high > edge)
        elif edge > 0:
            yield from ((it.low, min(it.high, edge - 1)) for it in self._blocks[::-1] if it.low < edge)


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
        yield _has_error(database, wanted.error)
    if wanted.name is not None:
        yield _is_named(database, wanted.name)
    if wanted.label is not None:
        is_alike = _like(database, _task.search, [b"", *(BEFORE_LABEL + fold(wanted.label)).split(b"*")])
        yield _task.label.is_not(None) & (is_alike | (_task.label == values.from_text(wanted.label)))
    if wanted.search is not None:
        yield _mentions(database, wanted.search)


def _has_error(database: Database, text: str) -> ColumnElement[bool]:
    """A traceback prints a type with its module, and `error_text` begins with the type alone."""
    within = _like(database, _task.error_text, [b"", fold(text), b""])
    typed = _QUALIFIED.fullmatch(text)
    return (
        within
        if typed is None
        else within | _like(database, _task.error_text, [fold(typed[1] + (typed[2] or ":")), b""])
    )


def _is_named(database: Database, pattern: str) -> ColumnElement[bool]:
    forms = [pattern] if "." in pattern else [pattern, f"*.{pattern}"]
    return or_(*(_like(database, _task.name, form.encode().split(b"*")) for form in forms))


def _mentions(database: Database, text: str) -> ColumnElement[bool]:
    folded = fold(text)
    sought = folded if folded.isascii() else text.encode()
    in_name, in_key, in_id = (_like(database, column, [b"", sought, b""]) for column in _task["name", "key", "id"])
    if len(sought) < _SHORTEST_IN_A_UUID:
        in_id &= (func.length(_task.id) != _UUID_LENGTH) | _like(database, _task.id, [sought, b""])
    return or_(in_name, in_key, in_id, _like(database, _task.search, [b"", folded, b""]))


def _like(database: Database, column: ColumnElement[Any], pieces: list[bytes]) -> ColumnElement[bool]:
    """Whether the column is these pieces with any text between them. The case of ASCII letters does not count.

    A column of bytes has folded text.
    """
    pattern = b"%".join(re.sub(rb"[\\%_]", rb"\\\g<0>", piece.lower()) for piece in pieces)
    is_bytes = isinstance(column.type, LargeBinary)
    if not database.is_postgres:
        return cast(column, Text).like(cast(literal(pattern, LargeBinary), Text), escape="\\")
    return column.bool_op("LIKE")(pattern) if is_bytes else func.lower(column).like(pattern.decode())
