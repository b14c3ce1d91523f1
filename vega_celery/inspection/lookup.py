"""Finding tasks by what a person typed, and reading them at a bounded cost."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from types import SimpleNamespace
from typing import Any

from vega_celery.handles import arguments, views
from vega_celery.lifecycle import promises, values
from vega_celery.lifecycle.errors import UnknownTask, VegaError
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.runtime import checks
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import overview, task_reads

_MOST_CANDIDATES = 3
_BATCH = 2000
_SHORT_ID_LENGTH = 8
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class AmbiguousId(VegaError, LookupError):
    """More than one id starts with the text."""


@dataclass(frozen=True)
class Large:
    """Stands for a result that a brief snapshot left unread."""

    size: int


def full_id(runtime: Runtime, typed: str) -> str:
    """The id that equals `typed`, else the id of the promise with that name, else the only id that starts so."""
    # Empty text, as from an unset shell variable, must not match the only task there is.
    if not typed or not checks.is_storable(typed):
        raise UnknownTask(typed)
    found = task_reads.ids_with_prefix(runtime.database, typed, _MOST_CANDIDATES + 1)
    if typed not in found and task_reads.standing(runtime.database, promises.id_of(typed)) is not None:
        return promises.id_of(typed)
    if not found:
        raise UnknownTask(typed)
    if len(found) > 1 and found[0] != typed:
        more = " and more" if len(found) > _MOST_CANDIDATES else ""
        raise AmbiguousId(f"ambiguous id {typed!r}: it matches {', '.join(found[:_MOST_CANDIDATES])}{more}")
    return found[0]


def promise_name(runtime: Runtime, typed: str) -> str:
    """`typed`, unless no promise has that name and it is a promise's id, whole or as commands print it."""
    database = runtime.database
    if len(typed) < _SHORT_ID_LENGTH or task_reads.standing(database, promises.id_of(typed)) is not None:
        return typed
    found = task_reads.tasks_by_id(database, task_reads.ids_with_prefix(database, typed, 2))
    if len(found) == 1 and found[0].name == Placeholder.PROMISE:
        return values.to_text(found[0].label) or typed
    return typed


def short_ids(runtime: Runtime, ids: Collection[str]) -> dict[str, str]:
    """For each id, text that `full_id` accepts: the start of a UUID if that is unique, else the whole id.

    An id that somebody chose stays whole, since its start may say nothing.
    """
    uuids = [task_id for task_id in ids if _UUID.fullmatch(task_id)]
    unique = set(overview.alone_with_prefix(runtime.database, uuids, _SHORT_ID_LENGTH))
    return {task_id: task_id[:_SHORT_ID_LENGTH] if task_id in unique else task_id for task_id in ids}


def shortened(task_id: str) -> str:
    """The start of a UUID, or any other id whole. It tells a tree's tasks apart, but may not be unique in the store."""
    return task_id[:_SHORT_ID_LENGTH] if _UUID.fullmatch(task_id) else task_id


def now(runtime: Runtime) -> datetime:
    """The time by the database's clock, which is also the clock of every stored time."""
    return datetime.fromtimestamp(overview.clock(runtime.database), timezone.utc)


def snapshots(runtime: Runtime, ids: Sequence[str], *, brief: bool) -> list[Snapshot]:
    """In the order of `ids`, without pruned tasks. A brief snapshot has no large result and no traceback."""
    read_rows = overview.brief_rows if brief else task_reads.tasks_by_id
    to_snapshot = _brief_snapshot if brief else views.snapshot
    found = {}
    for start in range(0, len(ids), _BATCH):
        for row in read_rows(runtime.database, ids[start : start + _BATCH]):
            found[row.id] = to_snapshot(runtime, row)
    return arguments.if_shown(runtime, [found[task_id] for task_id in ids if task_id in found])


def with_brief_error(row: task_reads.Found) -> Any:
    """For a row that has only the start of its error's JSON: a copy with an error that can be decoded."""
    copy = SimpleNamespace(**row._asdict())
    if row.error is not None:
        type_name, message = values.error_start(row.error)
        # With no module, the error is rebuilt as a substitute class. Its text is the stored message, whatever the real
        # class's `__str__` would say.
        copy.error = values.to_json({"module": "", "type": type_name, "message": message})
    return copy


def or_large(data: Any, row: task_reads.Found) -> Any:
    """The row's decoded result, or what stands for it if it was left unread."""
    return Large(row.result_size) if row.result is None and row.result_size else data


def _brief_snapshot(runtime: Runtime, row: task_reads.Found) -> Snapshot:
    snapshot = views.snapshot(runtime, with_brief_error(row))
    data = or_large(snapshot.data, row)
    return snapshot if data is snapshot.data else replace(snapshot, data=data)
