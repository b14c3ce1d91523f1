"""`vega ls`."""

from typing import Any

import click
from rich.text import Text

from vega_celery.calls import finding
from vega_celery.cli import cells, filters, session
from vega_celery.cli.grid import Column, lay_out
from vega_celery.cli.screen import text
from vega_celery.handles import arguments
from vega_celery.inspection import lookup, phrases
from vega_celery.lifecycle.filters import Filter

_COLUMNS = [
    Column("ID", min_width=36),
    Column("STATE"),
    Column("TASK", min_width=28),
    Column("QUEUE", min_width=10, drop_rank=4),
    Column("AGE", align_right=True, drop_rank=1),
    Column("TOOK", align_right=True, drop_rank=3),
    Column("DETAIL", min_width=16, drop_rank=2),
]
_ARGUMENTS = Column("ARGUMENTS", min_width=16)


@click.command()
@filters.options
@session.count_option("-n", "--limit", default=50, help="At most this many, or 0 for all. Default: 50.")
@click.option("--count", "only_count", is_flag=True, help="Print only how many match.")
@session.arguments_option
@session.json_option
def ls(limit: int, only_count: bool, with_arguments: bool, as_json: bool, **given: Any) -> None:
    """List tasks, newest first."""
    screen = session.screen()
    wanted = filters.of(given)
    with session.store() as vega:
        search = finding.search(vega.runtime, filters.with_full_ids(vega.runtime, wanted))
        if only_count:
            screen.json(search.total)
            return
        ids = [found.id for found in search.newest(limit or None)]
        tasks = lookup.snapshots(vega.runtime, ids, brief=not as_json)
        if with_arguments:
            tasks = arguments.added(vega.runtime, tasks, whole=as_json)
        if as_json:
            screen.json(tasks)
            return
        total = search.total if 0 < limit == len(ids) else len(ids)
        now = lookup.now(vega.runtime)
        short_ids = lookup.short_ids(vega.runtime, ids)
    if not tasks:
        screen.note("No tasks yet." if wanted == Filter() else "No task matches.")
        return
    rows = [
        [
            screen.id(task.id, short_ids[task.id]),
            cells.state(task),
            cells.title(screen, task.name, task.label),
            text(task.queue or ""),
            Text(phrases.span((now - task.created_at).total_seconds())),
            cells.took(task, now),
            cells.detail(screen, task, now),
            *([cells.brief(screen, task.arguments or "")] if with_arguments else []),
        ]
        for task in tasks
    ]
    screen.lines(lay_out(screen, [*_COLUMNS, _ARGUMENTS] if with_arguments else _COLUMNS, rows))
    if total > len(ids):
        screen.note(f"These are the newest {limit:,} of {total:,}. For more, raise --limit.")
