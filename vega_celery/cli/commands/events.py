"""`vega events`."""

import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import partial
from itertools import chain

import click
from rich.text import Text

from vega_celery.cli import cells, session
from vega_celery.cli.following import patiently
from vega_celery.cli.screen import Screen, text
from vega_celery.handles import views
from vega_celery.inspection import lookup, phrases
from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.lifecycle.events import Event
from vega_celery.lifecycle.states import FINAL
from vega_celery.runtime import waiting
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import overview, stream, task_reads

_RECENT = 50
_BATCH = 1000
_WIDTH_FOR_DATES = 100
_WIDTH_FOR_MILLISECONDS = 60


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
    ends_at_ctrl_c = suppress(KeyboardInterrupt) if follow else nullcontext()
    with session.store() as vega, ends_at_ctrl_c:
        runtime = vega.runtime
        if task is None:
            cursor = after or stream.recent(runtime.database, _RECENT if limit is None else limit)
            batches = _batches_of_all_tasks(screen, runtime, cursor, follow)
        else:
            batches = _batches_of_one_task(screen, runtime, lookup.full_id(runtime, task), limit, follow)
        if as_json and not follow:
            screen.json(list(chain.from_iterable(batches)))
            return
        for batch in batches:
            if as_json:
                for event in batch:
                    screen.json(event, indent=None)
            else:
                screen.lines(_lines(screen, runtime, batch))


def _batches_of_all_tasks(
    screen: Screen, runtime: Runtime, cursor: stream.Cursor, follow: bool
) -> Iterator[list[Event]]:
    def read() -> tuple[list[Event], stream.Cursor]:
        # A new reader for each try, so that a read that an outage cuts short does not move `cursor`.
        reader = stream.Reader(runtime.database, cursor)
        batch = []
        for row in reader.read():
            batch.append(views.event(row, str(reader.cursor)))
            if len(batch) == _BATCH:
                break
        return batch, reader.cursor

    pauses = waiting.pauses()
    while True:
        batch, cursor = patiently(screen, read) if follow else read()
        if batch:
            yield batch
            pauses = waiting.pauses()
        if len(batch) < _BATCH:
            if not follow:
                return
            time.sleep(next(pauses))


def _batches_of_one_task(
    screen: Screen, runtime: Runtime, task_id: str, limit: int | None, follow: bool
) -> Iterator[list[Event]]:
    database = runtime.database
    # Even with a limit of 0 the newest event is read, since following goes on after that event.
    rows = overview.latest_events(database, task_id, None if limit is None else max(limit, 1))
    if limit != 0:
        yield [views.event(row) for row in rows]
    last_seq = max((row.seq for row in rows), default=0)
    pauses = waiting.pauses()
    while follow:
        # The state is read first: if it is final, the event that says so is in the read that follows.
        standing = patiently(screen, lambda: task_reads.standing(database, task_id))
        if standing is None:
            raise UnknownTask(task_id)
        if rows := patiently(screen, partial(task_reads.history, database, task_id, last_seq)):
            yield [views.event(row) for row in rows]
            last_seq = rows[-1].seq
            pauses = waiting.pauses()
        if standing.state in FINAL:
            return
        time.sleep(next(pauses))


def _lines(screen: Screen, runtime: Runtime, batch: list[Event]) -> Iterator[Text]:
    """A line for each event. The columns have fixed widths, since later events are not known yet."""
    ids = {event.task_id for event in batch} | {event.cause_id for event in batch if event.cause_id is not None}
    ids |= {event.detail.holder_id for event in batch if event.detail and event.detail.holder_id}
    rows, short_ids = patiently(screen, lambda: (overview.names(runtime.database, ids), lookup.short_ids(runtime, ids)))
    titles = {row.id: cells.title(screen, row.name, values.to_text(row.label)) for row in rows}
    width = screen.width
    for event in batch:
        at = Text(_time_that_fits(event.at, width), "dim")
        task_id = screen.id(event.task_id, short_ids[event.task_id])
        what = Text(str(event.state or event.type).ljust(14), cells.colour(event.state))
        title = Text.assemble(titles.get(event.task_id, ""), text(_notes(event, short_ids), "dim"))
        yield screen.cut(Text("  ").join([at, task_id, what, title]), width)


def _time_that_fits(at: datetime, width: int | None) -> str:
    """A narrow screen loses the date, and a narrower one the milliseconds too."""
    moment = cells.moment(at)
    if width is None or width >= _WIDTH_FOR_DATES:
        return moment
    return moment[11:] if width >= _WIDTH_FOR_MILLISECONDS else moment[11:19]


def _notes(event: Event, short_ids: dict[str, str]) -> str:
    """The event's reason, cause, attempt and detail, in parentheses after a space. Empty if there is nothing to say."""
    notes = phrases.event_notes(event)
    if event.cause_id is not None and event.cause_id != event.task_id:
        notes.insert(1, f"from {short_ids[event.cause_id]}")
    if event.detail and event.detail.holder_id:
        notes.append(f"held by {short_ids[event.detail.holder_id]}")
    return f" ({', '.join(notes)})" if notes else ""
