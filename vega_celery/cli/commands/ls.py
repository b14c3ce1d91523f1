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
from vega_celery.inspection import lookup, phrases, typed
from vega_celery.lifecycle.states import State
from vega_celery.runtime import checks
from vega_celery.store.reads import overview

_COLUMNS = [
    Column("ID", least=36),
    Column("STATE"),
    Column("TASK", least=28),
    Column("QUEUE", least=10, spare=4),
    Column("AGE", right=True, spare=1),
    Column("TOOK", right=True, spare=3),
    Column("DETAIL", least=16, spare=2),
]
_text = parsed_by(partial(checks.identifier, "it"))
_duration: dict[str, Any] = {"metavar": "AGE", "callback": parsed_by(typed.duration)}


@click.command()
@click.option(
    "-s",
    "--state",
    "states",
    multiple=True,
    metavar="STATE",
    callback=parsed_by(typed.states),
    help="One or more states, or parked, waiting, active, unfinished or finished.",
)
@click.option("--name", callback=_text, help="The task's name, with or without its module. * matches any text.")
@click.option("--label", help="The task's label. * matches any text.")
@click.option("--key", callback=parsed_by(keys.stored), help="The task's key.")
@click.option("-Q", "--queue", callback=_text, help="The task's queue.")
@click.option("--since", "--newer-than", "younger_than", **_duration, help="Created within this time, such as 90m.")
@click.option("--older-than", **_duration, help="Created before that, such as 7d.")
@click.option("--roots", is_flag=True, help="Only tasks with no parent.")
@session.count_option("-n", "--limit", default=50, help="At most this many, or 0 for all. Default: 50.")
@session.json_option
def ls(states: list[list[State]], limit: int, as_json: bool, **filters: Any) -> None:
    """List tasks, newest first."""
    screen = session.screen()
    wanted = overview.Filter([state for group in states for state in group], **filters)
    with session.store() as vega:
        ids = overview.newest_ids(vega.runtime.database, wanted, limit + 1 if limit else None)
        tasks = lookup.snapshots(vega.runtime, ids[: limit or None], brief=not as_json)
        now, short = lookup.now(vega.runtime), lookup.short_ids(vega.runtime, ids)
    if as_json:
        screen.json(tasks)
        return
    if not tasks:
        screen.note("No tasks yet." if wanted == overview.Filter([]) else "No task matches.")
        return
    rows = [
        [
            screen.id(task.id, short[task.id]),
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
