"""`vega ls`."""

from functools import partial
from typing import Any

import click
from rich.text import Text

from vega_celery.calls import keys
from vega_celery.cli import cells, session
from vega_celery.cli.grid import Column, lay_out
from vega_celery.cli.screen import text
from vega_celery.cli.session import parsed_by
from vega_celery.inspection import lookup, parsing, phrases
from vega_celery.lifecycle.states import State
from vega_celery.runtime import checks
from vega_celery.store.reads import overview

_COLUMNS = [
    Column("ID", min_width=36),
    Column("STATE"),
    Column("TASK", min_width=28),
    Column("QUEUE", min_width=10, drop_rank=4),
    Column("AGE", align_right=True, drop_rank=1),
    Column("TOOK", align_right=True, drop_rank=3),
    Column("DETAIL", min_width=16, drop_rank=2),
]
_check_identifier = parsed_by(partial(checks.identifier, "it"))
_parse_duration = parsed_by(parsing.duration)


@click.command()
@click.option(
    "-s",
    "--state",
    "states",
    multiple=True,
    metavar="STATE",
    callback=parsed_by(parsing.states),
    help="One or more states, or parked, waiting, active, unfinished or finished.",
)
@click.option(
    "--name", callback=_check_identifier, help="The task's name, with or without its module. * matches any text."
)
@click.option("--label", help="The task's label. * matches any text.")
@click.option("--key", callback=parsed_by(keys.stored), help="The task's key.")
@click.option("-Q", "--queue", callback=_check_identifier, help="The task's queue.")
@click.option(
    "--since",
    "--newer-than",
    "younger_than",
    metavar="AGE",
    callback=_parse_duration,
    help="Created within this time, such as 90m.",
)
@click.option("--older-than", metavar="AGE", callback=_parse_duration, help="Created before that, such as 7d.")
@click.option("--roots", is_flag=True, help="Only tasks with no parent.")
@click.option("--held", is_flag=True, help="Only workflows that are held.")
@session.count_option("-n", "--limit", default=50, help="At most this many, or 0 for all. Default: 50.")
@session.json_option
def ls(states: list[list[State]], limit: int, as_json: bool, **filters: Any) -> None:
    """List tasks, newest first."""
    screen = session.screen()
    wanted = overview.Filter([state for group in states for state in group], **filters)
    with session.store() as vega:
        # One id more than the limit tells whether there are more tasks.
        ids = overview.newest_ids(vega.runtime.database, wanted, limit + 1 if limit else None)
        tasks = lookup.snapshots(vega.runtime, ids[: limit or None], brief=not as_json)
        now = lookup.now(vega.runtime)
        short_ids = lookup.short_ids(vega.runtime, ids)
    if as_json:
        screen.json(tasks)
        return
    if not tasks:
        screen.note("No tasks yet." if wanted == overview.Filter([]) else "No task matches.")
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
        ]
        for task in tasks
    ]
    screen.lines(lay_out(screen, _COLUMNS, rows))
    if 0 < limit < len(ids):
        screen.note(f"These are the newest {limit:,}. For more, raise --limit.")
