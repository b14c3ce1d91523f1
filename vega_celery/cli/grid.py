"""Columns that fit any width: the least useful are dropped first, then the long ones are cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.text import Text

from vega_celery.cli.screen import Screen

_GAP = 2


@dataclass(frozen=True)
class Column:
    title: str = ""
    least: int | None = None
    """It may be cut to this width. None keeps it whole."""
    spare: int = 0
    """It may be left out, the highest number first."""
    right: bool = False


def lay_out(screen: Screen, columns: Sequence[Column], rows: Sequence[Sequence[Text]]) -> Iterator[Text]:
    """One line for each row. A row of one cell spans the columns, and a column that is empty takes no room."""
    widths = {}
    for at, column in enumerate(columns):
        if widest := max((row[at].cell_len for row in rows if len(row) > 1), default=0):
            widths[at] = max(widest, len(column.title))
    room = screen.width
    if room is not None:
        _fit(columns, widths, room)
    heading = [[Text(column.title, "bold") for column in columns]] if columns[0].title else []
    last = max(widths, default=0)
    for row in (*heading, *rows):
        line = Text()
        for at, width in widths.items() if len(row) > 1 else ():
            cell = screen.cut(row[at], width)
            padding = " " * (width - cell.cell_len)
            line.append(padding * columns[at].right).append_text(cell)
            if at != last:
                line.append(padding * (not columns[at].right) + " " * _GAP)
        line = line if len(row) > 1 else row[0]
        line.rstrip()
        yield screen.cut(line, room)


def _fit(columns: Sequence[Column], widths: dict[int, int], room: int) -> None:
    def least(at: int) -> int:
        return min(widths[at], columns[at].least or widths[at])

    def gaps() -> int:
        return _GAP * (len(widths) - 1)

    for at in sorted(widths, key=lambda at: -columns[at].spare):
        if columns[at].spare and sum(map(least, widths)) + gaps() > room:
            del widths[at]
    excess = sum(widths.values()) + gaps() - room
    # From the right. A second round goes below the least, for a terminal too narrow even for that.
    for floor in (least, lambda at: min(widths[at], 8) if columns[at].least else widths[at]):
        for at in reversed(widths):
            cut = min(max(excess, 0), widths[at] - floor(at))
            widths[at] -= cut
            excess -= cut
