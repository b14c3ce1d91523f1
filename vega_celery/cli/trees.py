"""Draws folded trees, once or as they change."""

import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from rich.console import Group
from rich.live import Live
from rich.text import Text

from vega_celery.cli import cells
from vega_celery.cli.grid import Column, lay_out
from vega_celery.cli.screen import Screen, text
from vega_celery.inspection import phrases
from vega_celery.inspection.folding import FoldedNode
from vega_celery.inspection.records import Entry
from vega_celery.lifecycle.states import State

_COLUMNS = [
    Column(min_width=22),  # title
    Column(),  # state
    Column(align_right=True, drop_rank=2),  # time taken
    Column(min_width=36, drop_rank=1),  # id
    Column(min_width=12, drop_rank=3),  # detail
]
_MOST_INDENTS = 12


class Frame(NamedTuple):
    """Trees, and the time at which they were read."""

    trees: Sequence[FoldedNode]
    now: datetime


def draw(screen: Screen, frame: Frame) -> list[Text]:
    rows: list[list[Text]] = []
    for top in frame.trees:
        if rows:
            rows.append([Text()])
        rows += _rows(screen, top, frame.now)
    return list(lay_out(screen, _COLUMNS, rows))


def watch(screen: Screen, frames: Iterator[Frame]) -> None:
    """Redraws in place on a terminal. Any other output gets each frame that differs from the frame before."""
    if not screen.is_live:
        for number, frame in enumerate(changes(frames)):
            separator = [Text()] if number else []
            screen.lines(separator + draw(screen, frame))
        return
    lines: list[Text] = []
    try:
        with Live(console=screen.console, auto_refresh=False, transient=True) as live:
            for frame in frames:
                lines = draw(screen, frame)
                height = max(screen.console.height - 2, 1)
                visible = lines[:height]
                if len(lines) > height:
                    visible.append(Text(f"and {len(lines) - height:,} more lines", "dim"))
                live.update(Group(*visible), refresh=True)
    finally:
        screen.lines(lines)


def changes(frames: Iterator[Frame]) -> Iterator[Frame]:
    """Leaves out each frame in which no task has changed since the frame before."""
    before = None
    for frame in frames:
        seen = [_standing(node) for top in frame.trees for _, node in top.walk()]
        if seen != before:
            yield frame
        before = seen


def _standing(node: FoldedNode) -> tuple[object, ...]:
    task = node.snapshot
    steps = [(step.number, step.state) for step in node.steps]
    as_workflow = (task.waits_for, task.is_held, steps, node.folded_steps)
    return task.id, task.state, task.attempt, task.counts, repr(task.progress), node.folded, as_workflow


def polled(read: Callable[[], Frame], is_last: Callable[[Frame], bool], interval: float) -> Iterator[Frame]:
    """Reads frames at least `interval` seconds apart, up to and including the frame that `is_last` accepts."""
    while True:
        began = time.monotonic()
        frame = read()
        cost = time.monotonic() - began
        yield frame
        if is_last(frame):
            return
        # However large the tree, the database rests for longer than it worked.
        time.sleep(max(interval, 2 * cost))


def _rows(screen: Screen, top: FoldedNode, now: datetime) -> Iterator[list[Text]]:
    for title, node in outline(screen, top):
        if node is None:
            yield [title]
        elif isinstance(node, Entry):
            detail = cells.brief(screen, phrases.entry_detail(node, now), node.state is State.ERROR)
            yield [title, cells.state(node), cells.took(node, now), Text(f"#{node.number}", "dim"), detail]
        else:
            task = node.snapshot
            detail = cells.detail(screen, task, now, node.undoes)
            yield [title, cells.state(task), cells.took(task, now), screen.id(task.id, node.short_id), detail]


def outline(screen: Screen, top: FoldedNode) -> Iterator[tuple[Text, FoldedNode | Entry | None]]:
    """Each line's guides and title, with its task or its step, or with None for a line that counts a fold."""
    most_indents = min(_MOST_INDENTS, max((screen.width or 1000) // 12, 2))
    # Each entry has a depth, the guides of the levels above, whether it is the last of its level, and what to draw.
    stack: list[tuple[int, str, bool, FoldedNode | Entry | str]] = [(0, "", True, top)]
    while stack:
        depth, above, is_last, node = stack.pop()
        guide = Text(screen.drawn(above + _elbow(depth, most_indents, is_last)), "dim")
        if isinstance(node, str):
            yield Text.assemble(guide, (screen.drawn("… ") + node, "dim")), None
            continue
        if isinstance(node, Entry):
            yield Text.assemble(guide, cells.mark(screen, node), " ", cells.entry_title(screen, node)), node
            continue
        task = node.snapshot
        branch = "" if task.branch is None else f"[{task.branch}] "
        title = Text.assemble(
            guide, cells.mark(screen, task), " ", text(branch, "dim"), cells.title(screen, task.name, task.label)
        )
        yield title, node
        below: list[FoldedNode | Entry | str] = [*node.below()]
        if node.folded_steps:
            below.append(f"{phrases.folded_steps(node)}: {phrases.tally(node.folded_steps)}")
        if node.folded:
            where = "more" if node.children else "below"
            below.append(f"{sum(node.folded.values()):,} {where}: {phrases.tally(node.folded)}")
        if 0 < depth <= most_indents:
            above += "   " if is_last else "│  "
        stack += [(depth + 1, above, from_last == 0, child) for from_last, child in enumerate(reversed(below))]


def _elbow(depth: int, most_indents: int, is_last: bool) -> str:
    """The guide that joins a line to its parent."""
    if depth == 0:
        return ""
    if depth > most_indents:
        # Past the deepest indent, lines move no further right, and a number gives the depth.
        return f"{depth}… "
    return "└─ " if is_last else "├─ "
