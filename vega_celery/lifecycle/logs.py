"""The stored form of what a body has logged, and which lines of an attempt are kept."""

import json
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

MOST_LINES = 1000
MOST_BYTES = 256 << 10
# A character takes at most 7 bytes in a record, so any line fits in half of `MOST_BYTES`.
_LONGEST_MESSAGE = 16_000
_LONGEST_NAME = 200
_FRAMING_BYTES = 8

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Line(NamedTuple):
    record: bytes  # JSON: the time, the level's name, the logger's name and the message
    left_out: int = 0  # the lines just before it that were not kept

    @classmethod
    def of(cls, at: float, level: str, logger: str, message: str) -> "Line":
        texts = _cut(level, _LONGEST_NAME), _cut(logger, _LONGEST_NAME), _cut(message, _LONGEST_MESSAGE)
        return cls(_to_json([at, *texts]).encode())

    @property
    def size(self) -> int:
        return len(self.record) + _FRAMING_BYTES

    def fields(self) -> tuple[float, str, str, str]:
        at, level, logger, message, *_ = json.loads(self.record)
        return at, level, logger, message

    def after(self, left_out: int) -> "Line":
        """The line, with that many more left out before it."""
        return Line(self.record, self.left_out + left_out)


def _cut(text: str, most: int) -> str:
    """A long text loses its middle, and a lone surrogate becomes its escape."""
    if (extra := len(text) - most) > 0:
        text = f"{text[: most // 2]}[{extra:,} characters left out]{text[-(most // 2) :]}"
    return text.encode(errors="backslashreplace").decode()


def dump(lines: Iterable[Line]) -> bytes:
    return b"".join(b"%d %b\n" % (line.left_out, line.record) for line in lines)


def load(stored: bytes) -> list[Line]:
    pieces = (piece.partition(b" ") for piece in stored.splitlines())
    return [Line(record, int(left_out)) for left_out, _, record in pieces]


def count(lines: Iterable[Line]) -> int:
    """How many lines were logged: these, and those that were left out before them."""
    return sum(1 + line.left_out for line in lines)


def is_within_limits(lines: int, size: int) -> bool:
    return lines <= MOST_LINES and size <= MOST_BYTES


class Excerpt:
    """The first lines, up to half of each limit, and the last lines, up to the rest. It has one gap at most."""

    def __init__(self, lines: Iterable[Line] = ()) -> None:
        self.head: list[Line] = []
        self._tail: deque[Line] = deque()
        self._gap = 0
        self.size = 0
        for line in lines:
            self.add(line)

    def __len__(self) -> int:
        return len(self.head) + len(self._tail)

    @property
    def tail(self) -> list[Line]:
        return [line if number else line.after(self._gap) for number, line in enumerate(self._tail)]

    def add(self, line: Line) -> None:
        if line.left_out:
            while self._tail:
                self._leave_one_out()
            self._gap += line.left_out
            line = Line(line.record)
        self.size += line.size
        if not (self._tail or self._gap) and is_within_limits(2 * (len(self.head) + 1), 2 * self.size):
            self.head.append(line)
            return
        self._tail.append(line)
        while len(self._tail) > 1 and not is_within_limits(len(self), self.size):
            self._leave_one_out()

    def _leave_one_out(self) -> None:
        self.size -= self._tail.popleft().size
        self._gap += 1


def trimmed(parts: list[list[Line]]) -> list[list[Line]]:
    """What each of an attempt's parts keeps, so that together they are an `Excerpt`."""
    lines = [line for part in parts for line in part]
    excerpt = Excerpt(lines)
    gap: list[Line | None] = [None] * (len(lines) - len(excerpt))
    in_place = iter([*excerpt.head, *gap, *excerpt.tail])
    return [[kept for _ in part if (kept := next(in_place)) is not None] for part in parts]
