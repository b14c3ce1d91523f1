"""Draws folded trees, once or as they change."""

import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

from rich.console import Group
from rich.live import Live
from rich.text import Text

from vega_celery.cli import cells
from vega_celery.cli.grid import Column, lay_out
from vega_celery.cli.screen import Screen, text
from vega_celery.inspection import phrases
from vega_celery.inspection.folding import FoldedNode

Frame = tuple[Sequence[FoldedNode], datetime]
"""Trees, and the time at which they were read."""

_COLUMNS = [
    Column(least=22),
    Column(),
    Column(right=True, spare=2),
    Column(least=36, spare=1),
    Column(least=12, spare=3),
]
_MOST_INDENTS = 12


def draw(screen: Screen, frame: Frame) -> list[Text]:
    trees, now = frame
    rows: list[list[Text]] = []
    for top in trees:
        rows += [[Text()]] * bool(rows)
        rows += _rows(screen, top, now)
    return list(lay_out(screen, _COLUMNS, rows))


def watch(screen: Screen, frames: Iterator[Frame]) -> None:
    """Redraws in place on a terminal. Anything else gets each frame that differs from the one before."""
    if not screen.is_live:
        for number, frame in enumerate(changes(frames)):
            screen.lines([Text()] * bool(number) + draw(screen, frame))
        return
    lines: list[Text] = []
    try:
        with Live(console=screen.console, auto_refresh=False, transient=True) as live:
            for frame in frames:
                lines, room = draw(screen, frame), max(screen.console.height - 2, 1)
                below = [Text(f"and {len(lines) - room:,} more lines", "dim")] * (len(lines) > room)
                live.update(Group(*lines[:room], *below), refresh=True)
    finally:
        screen.lines(lines)


def changes(frames: Iterator[Frame]) -> Iterator[Frame]:
    before = None
    for frame in frames:
        tasks = [(node.snapshot, node.folded) for top in frame[0] for _, node in top.walk()]
        seen = [(it.id, it.state, it.attempt, it.counts, repr(it.progress), folded) for it, folded in tasks]
        if seen != before:
            yield frame
        before = seen


def polled(read: Callable[[], Frame], is_last: Callable[[Frame], bool], interval: float) -> Iterator[Frame]:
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
        else:
            task, task_id = node.snapshot, screen.id(node.snapshot.id, node.short_id)
            yield [title, cells.state(task), cells.took(task, now), task_id, cells.detail(screen, task, now)]


def outline(screen: Screen, top: FoldedNode) -> Iterator[tuple[Text, FoldedNode | None]]:
    """Each line's guides and title, with its task unless it counts a fold."""
    most = min(_MOST_INDENTS, max((screen.width or 1000) // 12, 2))
    # Each entry has a depth, the guides of the levels above, whether it is the last of its level, and what to draw.
    stack: list[tuple[int, str, bool, FoldedNode | str]] = [(0, "", True, top)]
    while stack:
        depth, above, is_last, node = stack.pop()
        # Past the deepest indent the lines stay where they are, and a number gives the depth.
        elbow = "" if not depth else f"{depth}… " if depth > most else "└─ " if is_last else "├─ "
        guide = Text(screen.drawn(above + elbow), "dim")
        if isinstance(node, str):
            yield Text.assemble(guide, (screen.drawn("… ") + node, "dim")), None
            continue
        task = node.snapshot
        branch = "" if task.branch is None else f"[{task.branch}] "
        title = Text.assemble(
            guide, cells.mark(screen, task), " ", text(branch, "dim"), cells.title(screen, task.name, task.label)
        )
        yield title, node
        below: list[FoldedNode | str] = [*node.children]
        if node.folded:
            below.append(f"{sum(node.folded.values()):,} {'more' if below else 'below'}: {phrases.tally(node.folded)}")
        above += ("   " if is_last else "│  ") if 0 < depth <= most else ""
        stack += [(depth + 1, above, at == 0, child) for at, child in enumerate(reversed(below))]
