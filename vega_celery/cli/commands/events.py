"""`vega events`."""

import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

import click
from rich.text import Text

from vega_celery.cli import cells, session
from vega_celery.cli.following import patiently
from vega_celery.cli.screen import Screen, text
from vega_celery.handles import views
from vega_celery.inspection import lookup
from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.lifecycle.events import Event
from vega_celery.lifecycle.states import FINAL
from vega_celery.runtime import waiting
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import overview, stream, task_reads

_RECENT = 50
_BATCH = 1000
_ROOMY = 100


@click.command()
@click.argument("task", metavar="[ID]", required=False)
@click.option("-f", "--follow", is_flag=True, help="Keep printing: until the task ends, or with no ID for ever.")
@session.count_option("-n", "--limit", help=f"Begin with the last N. Default: all of one task's, or {_RECENT}.")
@click.option(
    "--after", metavar="CURSOR", callback=session.parsed_by(stream.Cursor.parse), help="Begin after this event."
)
@session.json_option
def events(task: str | None, follow: bool, limit: int | None, after: stream.Cursor | None, as_json: bool) -> None:
    """Print one task's history, or every task's events.

    With --follow, --json prints one object a line.
    """
    if after is not None and (task is not None or limit is not None):
        raise click.UsageError("--after goes with neither an ID nor --limit")
    screen = session.screen()
    with session.store() as vega, suppress(*[KeyboardInterrupt] * follow):
        runtime = vega.runtime
        if task is None:
            cursor = after or stream.recent(runtime.database, _RECENT if limit is None else limit)
            batches = _of_all(screen, runtime, cursor, follow)
        else:
            batches = _of_one(screen, runtime, lookup.full_id(runtime, task), limit, follow)
        if as_json and not follow:
            screen.json(list(chain.from_iterable(batches)))
            return
        for batch in batches:
            if as_json:
                for event in batch:
                    screen.json(event, indent=None)
            else:
                screen.lines(_lines(screen, runtime, batch))


def _of_all(screen: Screen, runtime: Runtime, cursor: stream.Cursor, follow: bool) -> Iterator[list[Event]]:
    def read() -> tuple[list[Event], stream.Cursor]:
        # A new reader for each try, so that one cut short by an outage has moved no cursor.
        reader, batch = stream.Reader(runtime.database, cursor), []
        for row in reader.read():
            batch.append(views.event(row, str(reader.cursor)))
            if len(batch) == _BATCH:
                break
        return batch, reader.cursor

    rests = waiting.pauses()
    while True:
        batch, cursor = patiently(screen, read) if follow else read()
        if batch:
            yield batch
            rests = waiting.pauses()
        if len(batch) < _BATCH:
            if not follow:
                return
            time.sleep(next(rests))


def _of_one(screen: Screen, runtime: Runtime, task_id: str, limit: int | None, follow: bool) -> Iterator[list[Event]]:
    database = runtime.database
    rows = overview.latest_events(database, task_id, None if limit is None else max(limit, 1))
    if limit != 0:
        yield [views.event(row) for row in rows]
    last, rests = max((row.seq for row in rows), default=0), waiting.pauses()
    while follow:
        # The state is read first: if it is final, the event that says so is in the read that follows.
        standing = patiently(screen, lambda: task_reads.standing(database, task_id))
        if standing is None:
            raise UnknownTask(task_id)
        if rows := patiently(screen, partial(task_reads.history, database, task_id, last)):
            yield [views.event(row) for row in rows]
            last, rests = rows[-1].seq, waiting.pauses()
        if standing.state in FINAL:
            return
        time.sleep(next(rests))


def _lines(screen: Screen, runtime: Runtime, batch: list[Event]) -> Iterator[Text]:
    """The columns have fixed widths, since later events are not known yet."""
    ids = {task_id for event in batch for task_id in (event.task_id, event.cause_id) if task_id is not None}
    found, short = patiently(screen, lambda: (overview.names(runtime.database, ids), lookup.short_ids(runtime, ids)))
    titles = {row.id: cells.title(screen, row.name, values.to_text(row.label)) for row in found}
    width = screen.width
    for event in batch:
        at = cells.moment(event.at)
        at = at if width is None or width >= _ROOMY else at[11:] if width >= 60 else at[11:19]
        notes = [event.reason] if event.reason and event.type != "task:parked" else []
        if event.cause_id is not None and event.cause_id != event.task_id:
            notes.append(f"from {short[event.cause_id]}")
        if event.attempt > 1:
            notes.append(f"attempt {event.attempt}")
        what = Text(str(event.state or event.type).ljust(14), cells.colour(event.state))
        title = Text.assemble(titles.get(event.task_id, ""), text(f" ({', '.join(notes)})" * bool(notes), "dim"))
        task_id = screen.id(event.task_id, short[event.task_id])
        yield screen.cut(Text("  ").join([Text(at, "dim"), task_id, what, title]), width)
