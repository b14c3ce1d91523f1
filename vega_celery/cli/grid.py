"""Columns that fit any width: the least useful are dropped first, then the long ones are cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.text import Text

from vega_celery.cli.screen import Screen

_GAP = 2
_LAST_RESORT_WIDTH = 8


@dataclass(frozen=True)
class Column:
    title: str = ""
    min_width: int | None = None
    """The column may be cut to this width. With None it is never cut."""
    drop_rank: int = 0
    """Columns are dropped from the highest rank down. With 0 the column is never dropped."""
    align_right: bool = False


def lay_out(screen: Screen, columns: Sequence[Column], rows: Sequence[Sequence[Text]]) -> Iterator[Text]:
    """One line for each row. A row of one cell spans the columns, and a column that is empty takes no space."""
    widths = {}
    for index, column in enumerate(columns):
        if widest := max((row[index].cell_len for row in rows if len(row) > 1), default=0):
            widths[index] = max(widest, len(column.title))
    screen_width = screen.width
    if screen_width is not None:
        _fit(columns, widths, screen_width)
    heading = [[Text(column.title, "bold") for column in columns]] if columns[0].title else []
    for row in (*heading, *rows):
        line = _aligned(screen, columns, widths, row) if len(row) > 1 else row[0]
        line.rstrip()
        yield screen.cut(line, screen_width)


def _aligned(screen: Screen, columns: Sequence[Column], widths: dict[int, int], row: Sequence[Text]) -> Text:
    """The row's cells in one line, each cut or padded to the width of its column."""
    last = max(widths, default=0)
    line = Text()
    for index, width in widths.items():
        cell = screen.cut(row[index], width)
        padding = " " * (width - cell.cell_len)
        before, after = (padding, "") if columns[index].align_right else ("", padding)
        line.append(before).append_text(cell)
        if index != last:
            line.append(after + " " * _GAP)
    return line


def _fit(columns: Sequence[Column], widths: dict[int, int], screen_width: int) -> None:
    """Drops and narrows columns in `widths`, which is keyed by a column's index, until they fit the screen."""

    def min_width(index: int) -> int:
        return min(widths[index], columns[index].min_width or widths[index])

    def last_resort_width(index: int) -> int:
        return min(widths[index], _LAST_RESORT_WIDTH) if columns[index].min_width else widths[index]

    def gaps() -> int:
        return _GAP * (len(widths) - 1)

    for index in sorted(widths, key=lambda index: -columns[index].drop_rank):
        if columns[index].drop_rank and sum(map(min_width, widths)) + gaps() > screen_width:
            del widths[index]
    excess = sum(widths.values()) + gaps() - screen_width
    # Columns are cut from the right. The second round goes below `min_width`, for a terminal too narrow even for that.
    for floor in (min_width, last_resort_width):
        for index in reversed(widths):
            cut = min(max(excess, 0), widths[index] - floor(index))
            widths[index] -= cut
            excess -= cut
