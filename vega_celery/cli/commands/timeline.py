"""`vega timeline`."""

import math
from collections.abc import Iterator
from typing import Any

import click
from rich.text import Text

from vega_celery.cli import cells, session, trees
from vega_celery.cli.screen import Screen
from vega_celery.inspection import lookup, phrases
from vega_celery.inspection.plain import beside_snapshot
from vega_celery.inspection.records import Entry
from vega_celery.inspection.spans import Span
from vega_celery.inspection.timeline import Timeline, load
from vega_celery.lifecycle.states import ACTIVE, State

_FILLS = {
    State.IDLE: ("·", "dim"),
    State.PARKED_DEPS: ("▒", "yellow"),
    State.PARKED_COORDINATOR: ("▒", "yellow"),
    State.QUEUED: ("─", "bright_black"),
    State.RUNNING: ("█", "cyan"),
    State.CANCELLING: ("▓", "magenta"),
}
_LEGEND = "· idle  ▒ parked  ─ queued  █ running  ▓ cancelling  ░ lost  2 an attempt begins  < held its join up"
_WIDTH_IN_A_PIPE = 100
_TOOK_WIDTH = 8
_MOST_NOTES = 5  # of one task


@click.command()
@click.argument("task", metavar="ID")
@session.count_option("--depth", help="Fold what is more than N levels down.")
@session.json_option
def timeline(task: str, depth: int | None, as_json: bool) -> None:
    """Draw a task and all below it as a Gantt chart."""
    screen = session.screen()
    with session.store() as vega:
        chart = load(vega.runtime, lookup.full_id(vega.runtime, task), depth)
    if as_json:
        screen.json({"start": chart.start, "end": chart.end, "tasks": list(_json_entries(chart))})
    else:
        screen.lines(screen.cut(line, screen.width) for line in _lines(screen, chart))
        for note in _notes(screen, chart):
            screen.say(note)
        screen.say(screen.drawn(_LEGEND), "dim")


def _json_entries(chart: Timeline) -> Iterator[dict[str, Any]]:
    for depth, node in chart.top.walk():
        task = node.snapshot
        yield {
            "id": task.id,
            "name": task.name,
            "label": task.label,
            "state": task.state,
            "parent_id": task.parent_id,
            "branch": task.branch,
            "depth": depth,
            "held_up_by": chart.held_up_by.get(task.id),
            "spans": chart.spans[task.id],
            **beside_snapshot(node),
        }


def _lines(screen: Screen, chart: Timeline) -> Iterator[Text]:
    rows = list(trees.outline(screen, chart.top))
    width = screen.width or _WIDTH_IN_A_PIPE
    longest_title = max(title.cell_len for title, node in rows if node)
    title_width = min(longest_title, max(width * 2 // 5, 8))
    bar_width = max(width - title_width - _TOOK_WIDTH - 4, 4)
    total = phrases.span(chart.seconds)
    began = cells.moment(chart.start)
    origin = began if bar_width > len(began + total) else "0"
    yield Text(" " * (title_width + 2) + origin.ljust(bar_width - len(total)) + total, "dim")
    slowest = set(chart.held_up_by.values())
    for title, node in rows:
        if node is None:
            yield title
            continue
        title = screen.cut(title, title_width)
        padding = " " * (title_width - title.cell_len + 2)
        if isinstance(node, Entry):
            spans = chart.entry_bar(node)
            took = ("reused" if node.is_reused else cells.took(node, chart.now).plain).rjust(_TOOK_WIDTH)
        else:
            spans = chart.bar(node.snapshot.id)
            seconds = chart.took(node.snapshot)
            took = ("reused" if node.snapshot.is_reused else "" if seconds is None else phrases.span(seconds)).rjust(
                _TOOK_WIDTH
            )
            if node.snapshot.id in slowest:
                took += " <"
        line = Text.assemble(title, padding, *_bar(screen, chart, spans, bar_width), took)
        line.rstrip()
        yield line


def _notes(screen: Screen, chart: Timeline) -> Iterator[str]:
    """What the bars cannot show."""
    for _, node in chart.top.walk():
        task = node.snapshot
        title = cells.title(screen, task.name, task.label).plain
        for span in chart.story(task.id)[-_MOST_NOTES:]:
            yield f"{title} {phrases.told(span)}{lookup.shortened(span.holder_id or '')}"
        if task.ignored_cancel is not None:
            yield f"{title} ignored its cancel ({task.ignored_cancel})"
        if task.waits_for is not None and task.waits_for.until is not None:
            yield f"{title} {phrases.waiting(task.waits_for, chart.now)}"


def _bar(screen: Screen, chart: Timeline, spans: list[Span], bar_width: int) -> list[tuple[str, str]]:
    """The character and the style of each cell of a bar."""
    bar = [(" ", "")] * bar_width
    # Attempts are drawn last, so that even the shortest attempt gets a cell.
    for span in sorted(spans, key=lambda span: (span.state in ACTIVE, not span.is_lost, not span.is_woken)):
        low = min(int(chart.place(span.start) * bar_width), bar_width - 1)
        high = max(math.ceil(chart.place(span.end) * bar_width - 0.5), low + 1)
        fill, style = ("░", "red") if span.is_lost else _FILLS[span.state]
        bar[low:high] = [(screen.drawn(fill), style)] * (high - low)
        if span.begins_attempt and span.attempt > 1:
            bar[low] = (str(span.attempt) if span.attempt < 10 else "+", f"reverse {style}")
    return bar
