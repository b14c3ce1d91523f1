"""Lays a timeline out as the rows and ticks of the task page."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from vega_celery.inspection import phrases
from vega_celery.inspection.folding import FoldedNode
from vega_celery.inspection.timeline import Timeline

_MOST_INDENTS = 8
_MOST_TICKS = 6
_ZEROS = re.compile(r"\.0(?=s)|(?<=[mhd])00[smh]")
_STEPS = [
    *(digit * unit for unit in (0.001, 0.01, 0.1, 1) for digit in (1, 2, 5)),
    *(10, 15, 30, 60, 120, 300, 600, 900, 1800),
    *(hours * 3600 for hours in (1, 2, 3, 6, 12)),
    *(days * 86400 for days in (1, 2, 7, 14, 30, 90, 365)),
]


@dataclass(frozen=True)
class Row:
    node: FoldedNode
    depth: int
    guides: list[str]
    """For each indent: `line`, `gap`, `tee` or `end`."""
    is_fold: bool = False
    """It counts the children of `node` that are left out."""


def rows(top: FoldedNode) -> Iterator[Row]:
    stack = [Row(top, 0, [])]
    while stack:
        row = stack.pop()
        yield row
        if not row.is_fold:
            above = [{"tee": "line", "end": "gap"}.get(it, it) for it in row.guides[: _MOST_INDENTS - 1]]
            below = [(child, False) for child in row.node.children] + [(row.node, True)] * bool(row.node.folded)
            for at, (node, is_fold) in enumerate(reversed(below)):
                stack.append(Row(node, row.depth + 1, [*above, "tee" if at else "end"], is_fold))


def ticks(chart: Timeline) -> list[tuple[float, str]]:
    """Round times since the start, each with its place in percent."""
    step = next((it for it in _STEPS if chart.seconds / it <= _MOST_TICKS), chart.seconds / _MOST_TICKS)
    times = (at * step for at in range(_MOST_TICKS + 1) if at * step < chart.seconds * 0.93)
    return [(round(100 * at / chart.seconds, 2), _ZEROS.sub("", phrases.span(at)) if at else "0") for at in times]
