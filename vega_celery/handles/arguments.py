"""A task's arguments as text, made from what is stored to run it."""

import json
from collections.abc import Sequence
from dataclasses import replace

from celery.utils.saferepr import saferepr

from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.runtime import codec
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import task_reads
from vega_celery.store.reads.task_reads import Found

_BRIEF_BYTES = 64 << 10
_BRIEF_LENGTH = 1024
_WHOLE = 1 << 30


def if_shown(runtime: Runtime, tasks: Sequence[Snapshot]) -> list[Snapshot]:
    """The snapshots, which under `vega_show_arguments` get their arguments."""
    return added(runtime, tasks) if runtime.settings.show_arguments else list(tasks)


def added(runtime: Runtime, tasks: Sequence[Snapshot], whole: bool = False) -> list[Snapshot]:
    """The snapshots, each with its arguments if its row still has those."""
    rows = task_reads.arguments(runtime.database, [task.id for task in tasks], _WHOLE if whole else _BRIEF_BYTES)
    texts = {row.id: _text(runtime, row, _WHOLE if whole else _BRIEF_LENGTH) for row in rows}
    return [replace(task, arguments=texts.get(task.id, task.arguments)) for task in tasks]


def _text(runtime: Runtime, row: Found, most: int) -> str:
    options = json.loads(row.options or b"{}")
    given = {**options, **(options.get("headers") or {})}  # schema 0001 has them among the options
    keywords = ""
    try:
        if row.payload is None:
            positional = f"({row.size:,} bytes)"
        else:
            args, kwargs = codec.decode(row.payload, runtime.accept)
            fed = [] if row.input is None else [codec.decode(row.input, runtime.accept)]
            positional, keywords = saferepr((*fed, *args), most), saferepr(kwargs, most)
    except Exception as error:
        positional = f"(unreadable here: {error})"
    return f"{given.get('argsrepr') or positional} {given.get('kwargsrepr') or keywords}".rstrip()
