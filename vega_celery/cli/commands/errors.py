"""`vega errors`."""

import click
from rich.text import Text

from vega_celery.cli import cells, session
from vega_celery.cli.grid import Column, lay_out
from vega_celery.cli.screen import text
from vega_celery.inspection import lookup, phrases
from vega_celery.inspection.errors import groups

_COLUMNS = [
    Column("COUNT", align_right=True),
    Column("TASK", min_width=22),
    Column("ERROR", min_width=21),
    Column("FIRST", align_right=True, drop_rank=2),
    Column("LAST", align_right=True, drop_rank=1),
    Column("EXAMPLE", min_width=36),
    Column("MESSAGE", min_width=16, drop_rank=3),
]


@click.command()
@session.json_option
def errors(as_json: bool) -> None:
    """Group the failed tasks and held workflows by name and error."""
    screen = session.screen()
    with session.store() as vega:
        found = groups(vega.runtime)
        short_ids = lookup.short_ids(vega.runtime, [group.example_id for group in found])
        now = lookup.now(vega.runtime)
    if as_json:
        screen.json(found)
        return
    if not found:
        screen.note("No task has failed, and no workflow is held.")
        return

    rows = [
        [
            Text(f"{group.count:,}"),
            cells.title(screen, group.name, None),
            Text.assemble(text(group.type, "red"), cells.held(group.is_held)),
            Text(phrases.relative(group.first_seen, now)),
            Text(phrases.relative(group.last_seen, now)),
            screen.id(group.example_id, short_ids[group.example_id]),
            cells.brief(screen, group.message),
        ]
        for group in found
    ]
    screen.lines(lay_out(screen, _COLUMNS, rows))
