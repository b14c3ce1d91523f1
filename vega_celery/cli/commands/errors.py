"""`vega errors`."""

from typing import Any

import click
from rich.text import Text

from vega_celery.calls import finding
from vega_celery.cli import cells, filters, session
from vega_celery.cli.grid import Column, lay_out
from vega_celery.cli.screen import text
from vega_celery.inspection import lookup, phrases
from vega_celery.lifecycle.filters import Filter

_COLUMNS = [
    Column("GROUP"),
    Column("COUNT", align_right=True),
    Column("LEFT", align_right=True),
    Column("TASK", min_width=22),
    Column("ERROR", min_width=21),
    Column("RAISED AT", min_width=20, drop_rank=4),
    Column("FIRST", align_right=True, drop_rank=5),
    Column("LAST", align_right=True, drop_rank=2),
    Column("EXAMPLE", min_width=36, drop_rank=1),
    Column("MESSAGE", min_width=16, drop_rank=3),
]


@click.command()
@filters.options
@session.count_option("-n", "--limit", default=50, help="At most this many groups, or 0 for all. Default: 50.")
@session.json_option
def errors(limit: int, as_json: bool, **given: Any) -> None:
    """Group failures by task, error and the place raised.

    COUNT is how many tasks raised the error, and LEFT how many of those have left anything to resume.
    """
    screen = session.screen()
    wanted = filters.of(given)
    with session.store() as vega:
        found, total = finding.errors(vega.runtime, filters.with_full_ids(vega.runtime, wanted), limit or None)
        short_ids = lookup.short_ids(vega.runtime, [group.example_id for group in found])
        now = lookup.now(vega.runtime)
    rows = [
        [
            Text(group.id, "dim"),
            Text(f"{group.count:,}"),
            Text(f"{group.unresolved:,}"),
            cells.title(screen, group.name, None),
            Text.assemble(text(group.type, "red"), cells.held(group.is_held)),
            cells.brief(screen, group.place or ""),
            Text(phrases.relative(group.first_seen, now)),
            Text(phrases.relative(group.last_seen, now)),
            screen.id(group.example_id, short_ids[group.example_id]),
            cells.brief(screen, group.message),
        ]
        for group in found
    ]
    if as_json:
        screen.json(found)
    elif found:
        screen.lines(lay_out(screen, _COLUMNS, rows))
    else:
        screen.note("No task has failed, and no workflow is held." if wanted == Filter() else "No failure matches.")
    if total > len(found):
        screen.note(f"These are the latest {limit:,} of {total:,} groups. For more, raise --limit.")
