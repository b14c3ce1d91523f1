"""Finds, counts and groups tasks by the filters that the API, the commands and the dashboard all take."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, TypedDict

from vega_celery.calls import keys
from vega_celery.calls.drafting import task_id_of
from vega_celery.handles import arguments, views
from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import SetupError
from vega_celery.lifecycle.filters import Filter
from vega_celery.lifecycle.search import GROUP_ID_LENGTH, Group, fold
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import State
from vega_celery.runtime import checks
from vega_celery.runtime.core import Runtime
from vega_celery.store import indexing
from vega_celery.store.reads import failures, task_reads
from vega_celery.store.reads.search import Search


class Filters(TypedDict, total=False):
    """`Filter` as a caller gives it."""

    state: str | Collection[str] | None
    name: Any
    label: str | None
    key: str | None
    queue: str | None
    error: str | type[BaseException] | None
    group: str | None
    search: str | None
    since: float | timedelta | None
    older_than: float | timedelta | None
    roots: bool
    held: bool
    unresolved: bool
    parent: Any


@dataclass(frozen=True)
class ErrorGroup:
    id: str
    """For the filter `group`."""
    name: str
    type: str
    place: str | None
    """The file, line and function that raised it."""
    is_held: bool
    count: int
    """How many tasks raised it."""
    unresolved: int
    """How many of those have left anything unresolved."""
    tasks: int
    """How many tasks match, with the joins and parents that failed because those did."""
    first_seen: datetime
    last_seen: datetime
    example_id: str
    message: str
    """The start of the example's message."""


def filter_of(given: Mapping[str, Any]) -> Filter:
    """Checks `Filters`. One that is None is not set."""
    if unknown := set(given) - set(Filters.__annotations__):
        raise TypeError(f"unknown filter {min(unknown)!r}: use one of {', '.join(Filters.__annotations__)}")
    return Filter(**{name: _checked(name, value) for name, value in given.items() if value is not None})


def _checked(name: str, value: Any) -> Any:
    if name == "state":
        words = value if isinstance(value, list | tuple | set | frozenset) else [value]
        return frozenset(State(checks.word(name, word, State)) for word in words)
    if name in ("roots", "held", "unresolved"):
        return checks.flag(name, value)
    if name in ("since", "older_than"):
        return checks.seconds(name, value)
    if name == "parent":
        return task_id_of(name, value)
    if name in ("label", "key"):
        if not isinstance(value, str):
            raise TypeError(f"{name} must be a string, not {checks.brief(value)}")
        return keys.stored(value) if name == "key" else value
    if name == "error" and isinstance(value, type):
        value = value.__name__
    text = checks.identifier(name, getattr(value, "name", value) if name == "name" else value)
    if name in ("error", "search") and not fold(text).strip():
        raise ValueError(f"{name} is blank, and would match everything")
    if name == "group" and not re.fullmatch(f"[0-9a-f]{{{GROUP_ID_LENGTH}}}", text := text.lower()):
        raise ValueError(f"group must be an id that `vega errors` gives, not {checks.brief(value)}")
    return text


def search(runtime: Runtime, wanted: Filter) -> Search:
    if wanted.needs_search_columns:
        _fill_in(runtime)
    return Search(runtime.database, wanted)


def find(runtime: Runtime, wanted: Filter, limit: int | None) -> list[Snapshot]:
    rows = task_reads.tasks_by_id(runtime.database, [found.id for found in search(runtime, wanted).newest(limit)])
    # A task may have left the state since it was found.
    rows = [row for row in rows if wanted.state is None or row.state in wanted.state]
    return arguments.if_shown(runtime, [views.snapshot(runtime, row) for row in sorted(rows, key=lambda row: -row.seq)])


def errors(runtime: Runtime, wanted: Filter, limit: int | None = None) -> tuple[list[ErrorGroup], int]:
    """The groups that were seen last, and the number of all the groups."""
    _fill_in(runtime)
    rows = failures.groups(runtime.database, wanted, limit)
    groups = [
        ErrorGroup(
            id=row.id.decode(),
            **Group.load(row.error_group)._asdict(),
            count=row.sources,
            unresolved=row.unresolved,
            tasks=int(row.tasks),
            first_seen=views.to_datetime(row.first_at),
            last_seen=views.to_datetime(row.last_at),
            example_id=row.example_id,
            message=values.error_start(row.error or b"")[1],
        )
        for row in rows
    ]
    return groups, rows[0].of if rows else 0


def _fill_in(runtime: Runtime) -> None:
    with suppress(SetupError):  # a reader that may not write leaves it to the workers
        indexing.fill_in(runtime.database)
