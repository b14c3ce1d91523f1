"""`vega show`."""

from collections.abc import Iterator
from datetime import datetime

import click
from rich.cells import chop_cells
from rich.text import Text

from vega_celery.cli import cells, session, trees
from vega_celery.cli.screen import Screen
from vega_celery.handles import arguments
from vega_celery.inspection import folding, lookup, phrases
from vega_celery.inspection.plain import escaped, plain
from vega_celery.inspection.records import CallName
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import State
from vega_celery.store.reads import overview

_NAME_WIDTH = 14
_MOST_LINES = 60
_LONGEST_LINE = 2000
_LONGEST_INLINE_VALUE = 64


@click.command()
@click.argument("task", metavar="ID")
@session.arguments_option
@session.json_option
def show(task: str, with_arguments: bool, as_json: bool) -> None:
    """Show everything about one task."""
    screen = session.screen()
    with session.store() as vega:
        handle = vega.handle(lookup.full_id(vega.runtime, task))
        snapshot = handle.snapshot()
        if with_arguments:
            (snapshot,) = arguments.added(vega.runtime, [snapshot], whole=True)
            if snapshot.arguments is None:
                screen.note("It has no arguments stored. They are erased when a task succeeds.")
        if as_json:
            screen.json({**plain(snapshot), "steps": handle.steps()} if snapshot.is_workflow else snapshot)
            return
        top = folding.load(vega.runtime, snapshot.id, depth=1 if snapshot.is_workflow else 0)
        children = overview.children_by_state(vega.runtime.database, [snapshot.id])[snapshot.id]
        cause_ids = [snapshot.cause_id] if snapshot.cause_id and snapshot.cause_id != snapshot.id else []
        causes = lookup.snapshots(vega.runtime, cause_ids, brief=True)
        now = lookup.now(vega.runtime)
    cause = causes[0] if causes else None
    styles = {"state": cells.colour(snapshot.state), "error": "red", "label": "bold"}
    for name, value in _fields(snapshot, children, cause, top.undoes, now):
        if value is not None and value != "":
            screen.lines(_field_lines(screen, name, str(value), styles.get(name, "")))
    if top.below():
        screen.lines([Text(), *trees.draw(screen, trees.Frame([top], now))])


def _fields(
    task: Snapshot, children: dict[State, int], cause: Snapshot | None, undoes: CallName | None, now: datetime
) -> Iterator[tuple[str, object]]:
    """Each field's name and value, in the order of printing. A value that is None or empty is not printed."""
    yield "id", task.id
    yield "name", task.name
    yield "label", task.label
    yield "state", cells.state(task).plain
    if awaited := task.waits_for:
        yield "waits for", awaited.name if awaited.task_id is None else f"{awaited.name} ({awaited.task_id})"
        yield "until", awaited.until and _time(awaited.until, now)
    yield "held back", phrases.held_back(task)
    yield "undoes", undoes and phrases.call(undoes)
    yield "reason", task.reason
    yield "ignored", task.ignored_cancel and f"its cancel ({task.ignored_cancel})"
    if task.cause_id != task.id:
        yield "cause", f"{cause.id} ({cause.name}, {cause.state})" if cause else task.cause_id
    if task.progress:
        yield "progress", phrases.progress(task.progress)
    if task.counts:
        yield "branches", f"{phrases.branches(task.counts)}, {task.counts.pending:,} pending"
    yield "children", phrases.tally({state: children[state] for state in folding.NOTABLE if state in children})
    yield "parent", task.parent_id
    yield "root", None if task.root_id in (task.id, task.parent_id) else task.root_id
    yield "branch", task.branch
    yield "reused from" if task.is_reused else "resumed from", task.resumed_from
    yield "resumed as", task.resumed_as
    yield "key", task.key
    yield "throttle", task.throttle
    yield "throttle key", task.throttle_key
    yield "fair key", task.fair_key
    yield "queue", task.queue
    yield "worker", task.worker
    yield "attempt", task.attempt or None
    due_at = None if task.waits_for else task.due_at  # a sleep's end has been given
    times = {"created": task.created_at, "due": due_at, "started": task.started_at, "finished": task.finished_at}
    for name, at in times.items():
        yield name, at and _time(at, now)
    if task.finished_at:
        yield "took", cells.took(task, now).plain
    yield "arguments", task.arguments
    yield "meta", None if task.meta is None else _value(task.meta)
    yield "data", _value(task.data) if task.state is State.SUCCESS else None
    yield "error", None if task.error is None else phrases.error(task.error)
    if task.traceback:
        yield "traceback", task.traceback.rstrip()


def _time(at: datetime, now: datetime) -> str:
    return f"{cells.moment(at)} ({phrases.relative(at, now)})"


def _value(data: object) -> str:
    one_line = phrases.value(data)
    return one_line if len(one_line) <= _LONGEST_INLINE_VALUE else phrases.value(data, indent=2)


def _field_lines(screen: Screen, name: str, value: str, style: str) -> Iterator[Text]:
    """Every line but the first is indented, so no value can pass for another field."""
    lines = value.split("\n")
    if len(lines) > _MOST_LINES:
        # The middle is left out, since a traceback's end matters most.
        half = _MOST_LINES // 2
        lines[half:-half] = [f"({len(lines) - _MOST_LINES:,} more lines: --json has them)"]
    for line in lines:
        if len(line) > _LONGEST_LINE:
            line = f"{line[:_LONGEST_LINE]} ({len(line) - _LONGEST_LINE:,} more characters: --json has them)"
        line = escaped(line)
        parts = [line] if screen.width is None else chop_cells(line, max(screen.width - _NAME_WIDTH, 8))
        for part in parts:
            yield Text.assemble((name.ljust(_NAME_WIDTH), "dim"), (part, style))
            name = ""
