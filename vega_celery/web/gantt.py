"""Lays a timeline out as the rows and ticks of the task page."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vega_celery.inspection import phrases
from vega_celery.inspection.folding import FoldedNode
from vega_celery.inspection.records import Entry
from vega_celery.inspection.timeline import Timeline

_MOST_INDENTS = 8
_MOST_TICKS = 6
_TRAILING_ZEROS = re.compile(r"\.0(?=s)|(?<=[mhd])00[smh]")
_TICK_INTERVALS = [
    *(digit * unit for unit in (0.001, 0.01, 0.1, 1) for digit in (1, 2, 5)),
    *(10, 15, 30, 60, 120, 300, 600, 900, 1800),
    *(hours * 3600 for hours in (1, 2, 3, 6, 12)),
    *(days * 86400 for days in (1, 2, 7, 14, 30, 90, 365)),
]
_CONTINUED_GUIDES = {"tee": "line", "end": "gap"}
"""What a parent's guide becomes in the rows of its children."""


@dataclass(frozen=True)
class Row:
    node: FoldedNode
    depth: int
    guides: list[str]
    """For each indent: `line`, `gap`, `tee` or `end`."""
    is_fold: bool = False
    """The row counts the children of `node` that are left out."""
    is_fold_of_steps: bool = False
    entry: Entry | None = None
    """The row shows this step of `node`."""


def rows(top: FoldedNode) -> Iterator[Row]:
    stack = [Row(top, 0, [])]
    while stack:
        row = stack.pop()
        yield row
        if row.is_fold or row.is_fold_of_steps or row.entry is not None:
            continue
        inherited = [_CONTINUED_GUIDES.get(guide, guide) for guide in row.guides[: _MOST_INDENTS - 1]]
        below = [
            replace(row, entry=line) if isinstance(line, Entry) else replace(row, node=line)
            for line in row.node.below()
        ]
        if row.node.folded_steps:
            below.append(replace(row, is_fold_of_steps=True))
        if row.node.folded:
            below.append(replace(row, is_fold=True))
        for from_last, child in enumerate(reversed(below)):
            guide = "end" if from_last == 0 else "tee"
            stack.append(replace(child, depth=row.depth + 1, guides=[*inherited, guide]))


def ticks(chart: Timeline) -> list[tuple[float, str]]:
    """The ticks of the axis, at round times since the start: each tick's place in percent, and its label."""
    fitting = (interval for interval in _TICK_INTERVALS if chart.seconds / interval <= _MOST_TICKS)
    interval = next(fitting, chart.seconds / _MOST_TICKS)
    found = []
    for index in range(_MOST_TICKS + 1):
        seconds = index * interval
        if seconds < chart.seconds * 0.93:
            label = _TRAILING_ZEROS.sub("", phrases.span(seconds)) if seconds else "0"
            found.append((round(100 * seconds / chart.seconds, 2), label))
    return found
