"""The columns by which tasks are searched and failures are grouped. They are made from a row's other columns."""

import hashlib
import json
import re
import unicodedata
from typing import Any, NamedTuple

from vega_celery.lifecycle import values

BEFORE_LABEL = b"\x1f"
"""In the column `search`, this byte is found only before the label, which comes last."""
GROUP_ID_LENGTH = 10
ERROR_COLUMNS = ("error_text", "error_group", "error_source", "failed_at")

_LONGEST_MESSAGE = 1000  # characters
# Accents of Latin, Greek and Cyrillic, and the points of Hebrew and Arabic. Other scripts' marks are letters.
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f]")
_PLAIN_LETTERS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe", "\x1f": " ", "\0": " "}
)
_FRAME = re.compile(r'^[ |]+File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_PASSES_ERRORS_ON = re.compile(r"(^|/)(vega_celery/|celery/(app|utils|result\.py))")


class Group(NamedTuple):
    """What alike failures have in common."""

    name: str
    type: str
    place: str | None
    is_held: bool

    def dump(self) -> bytes:
        """The stored form, which begins with the group's id."""
        stored = values.to_json(self)
        return hashlib.sha256(stored).hexdigest()[:GROUP_ID_LENGTH].encode() + stored

    @classmethod
    def load(cls, stored: bytes) -> "Group":
        return cls(*json.loads(stored[GROUP_ID_LENGTH:])[: len(cls._fields)])


class Source(NamedTuple):
    """The task that raised an error, its stored `Group`, and the `error_text` of the task that passed it on."""

    id: str
    group: bytes
    text: bytes


def fold(text: str) -> bytes:
    """The text with no case, no accents and one Unicode form."""
    if not text.isascii():
        text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", text))
    return values.from_text(text.lower().translate(_PLAIN_LETTERS)) or b""


def text_of(name: str, task_id: str | None, key: str | None, label: bytes | None) -> bytes | None:
    """The column `search`. It leaves out a name, id or key in ASCII, whose case the database can ignore by itself."""
    others = [fold(text) for text in (name, task_id, key) if text and not text.isascii()]
    if label is None and key is None and not others:
        return None
    return b"\n".join(others) + (b"" if label is None else BEFORE_LABEL + fold(values.to_text(label) or ""))


def error_columns(name: str, error: bytes, at: float, source: Source | None, is_held: bool = False) -> dict[str, Any]:
    """The `ERROR_COLUMNS` of a task. With a `source`, it has failed because that task did."""
    type_name, message = brief(error)
    group = source.group if source else Group(name, type_name, place(error), is_held).dump()
    text = fold(f"{type_name}: {message}")
    return dict(zip(ERROR_COLUMNS, (text, group, source and source.id, at), strict=True))


def brief(error: bytes) -> tuple[str, str]:
    """A stored error's type, and the start of its message."""
    type_name, message = values.error_start(error[: 16 * _LONGEST_MESSAGE])
    return type_name, message[:_LONGEST_MESSAGE]


def place(error: bytes) -> str | None:
    """Where a stored error was raised. The path is cut short, since its start may change with each deploy."""
    traceback = json.loads(error).get("traceback") if b'"traceback":' in error else None
    for path, line, function in reversed(_FRAME.findall(traceback or "")):
        parts = re.split(r"[/\\]+", path)
        if not _PASSES_ERRORS_ON.search("/".join(parts)):
            return f"{'/'.join(parts[-2:])}:{line} in {function}"
    return None
