"""Writes to a terminal or a pipe. Users' text goes through `text`, so it never acts as markup or a control code."""

import io
import json
import os
import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.text import Text

from vega_celery.inspection.plain import escaped, plain

_ASCII = str.maketrans("├└│─━╌…✓✗⊘●◐○◌█▓▒·░", "|`|-#.~+x-*~o.#=~.?")


def text(raw: object, style: str = "") -> Text:
    """A value as styled text, with its control codes escaped."""
    return Text(escaped(str(raw)), style)


class Screen:
    def __init__(self, no_color: bool = False) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        is_plain = no_color or bool(os.environ.get("NO_COLOR"))
        self.console = Console(color_system=None if is_plain else "auto", markup=False, emoji=False, highlight=False)
        self.is_live = self.console.is_terminal and not self.console.is_dumb_terminal
        self.is_ascii = self.console.options.ascii_only
        # A pipe gets whole lines and whole ids, for grep and xargs.
        self._has_width = self.console.is_terminal or os.environ.get("COLUMNS", "").isdigit()

    @property
    def width(self) -> int | None:
        """The width that lines must fit, or None if they are not to be cut."""
        return self.console.width if self._has_width else None

    def drawn(self, glyphs: str) -> str:
        """The glyphs, or their ASCII substitutes if the output's encoding needs those."""
        return glyphs.translate(_ASCII) if self.is_ascii else glyphs

    def id(self, task_id: str, short_id: str) -> Text:
        return text(short_id if self._has_width else task_id, "dim")

    def cut(self, line: Text, width: int | None) -> Text:
        if width is not None and line.cell_len > width:
            line = line.copy()
            line.truncate(max(width - 1, 0), overflow="crop")
            line.append(self.drawn("…"))
        return line

    def lines(self, lines: Iterable[Text]) -> None:
        """Prints lines as they are, with no wrapping or cutting."""
        if self.console.color_system is None:
            self.write(line.plain + "\n" for line in lines)
        else:
            for line in lines:
                self.console.print(line, soft_wrap=True)

    def say(self, sentence: str = "", style: str = "") -> None:
        """Prints a sentence, escaped, and wrapped if there is a width to fit."""
        self.console.print(text(sentence, style), soft_wrap=not self._has_width)

    def note(self, sentence: str) -> None:
        """Prints a remark that is no part of the output. It goes to stderr, so a pipe does not get it."""
        console = Console(stderr=True, color_system="auto" if self.console.color_system else None)
        console.print(text(sentence, "dim"), soft_wrap=not console.is_terminal)

    def json(self, value: Any, indent: int | None = 2) -> None:
        self.write([json.dumps(plain(value), indent=indent), "\n"])

    def write(self, pieces: Iterable[str]) -> None:
        sys.stdout.writelines(pieces)
        sys.stdout.flush()
