"""Finding tasks by what a person typed, and reading them at a bounded cost."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from types import SimpleNamespace
from typing import Any

from vega_celery.handles import views
from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import UnknownTask, VegaError
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.runtime import checks
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import overview, task_reads

_CANDIDATES = 3
_BATCH = 2000
_SHORT = 8
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# A JSON string's body, in whole characters, so that one cut short still parses.
_STRING = rb'((?:[^"\\]|\\u[0-9a-f]{4}|\\[^u])*)'
_ERROR_START = re.compile(rb'\{"module":"%b","type":"%b(?:","message":"%b)?' % (_STRING, _STRING, _STRING))


class AmbiguousId(VegaError, LookupError):
    """More than one id starts with the text."""


@dataclass(frozen=True)
class Large:
    """Stands for a result that a brief snapshot left unread."""

    size: int


def full_id(runtime: Runtime, typed: str) -> str:
    """The task with this id, else the only one whose id starts with it."""
    # An unset shell variable must not match the only task there is.
    found = (
        task_reads.ids_with_prefix(runtime.database, typed, _CANDIDATES + 1)
        if typed and checks.is_storable(typed)
        else []
    )
    if not found:
        raise UnknownTask(typed)
    if len(found) > 1 and found[0] != typed:
        more = " and more" * (len(found) > _CANDIDATES)
        raise AmbiguousId(f"ambiguous id {typed!r}: it matches {', '.join(found[:_CANDIDATES])}{more}")
    return found[0]


def short_ids(runtime: Runtime, ids: Collection[str]) -> dict[str, str]:
    """For each id, text that `full_id` takes. One that somebody chose stays whole, since its start may say nothing."""
    uuids = [task_id for task_id in ids if _UUID.fullmatch(task_id)]
    alone = set(overview.alone_with_prefix(runtime.database, uuids, _SHORT))
    return {task_id: task_id[:_SHORT] if task_id in alone else task_id for task_id in ids}


def now(runtime: Runtime) -> datetime:
    """By the database's clock, which wrote every time that this is compared with."""
    return datetime.fromtimestamp(overview.clock(runtime.database), timezone.utc)


def snapshots(runtime: Runtime, ids: Sequence[str], *, brief: bool) -> list[Snapshot]:
    """In the order of `ids`, without any that were pruned. Brief ones have no large result and no traceback."""
    read, view = (overview.brief_rows, _brief) if brief else (task_reads.tasks_by_id, views.snapshot)
    found = {
        row.id: view(runtime, row)
        for at in range(0, len(ids), _BATCH)
        for row in read(runtime.database, ids[at : at + _BATCH])
    }
    return [found[task_id] for task_id in ids if task_id in found]


def _brief(runtime: Runtime, row: task_reads.Found) -> Snapshot:
    plain: Any = SimpleNamespace(**row._asdict())
    if row.error is not None:
        start = _ERROR_START.match(row.error)
        parts = [json.loads(b'"%b"' % part) for part in start.groups(b"")] if start else ["", "Exception", ""]
        # With no module the class is a stand-in, whose text is the stored message whatever the real one's `__str__`.
        plain.error = values.to_json({"module": "", "type": parts[1], "message": parts[2]})
    snapshot = views.snapshot(runtime, plain)
    return replace(snapshot, data=Large(row.result_size)) if row.result is None and row.result_size else snapshot
