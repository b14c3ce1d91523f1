"""The stored form of values and errors.

A value is one shape byte and a body. Joins merge values by framing them, so the settle step never runs a
deserialiser, and works in a process that has none of the app's code.
"""

import base64
import json
import re
import struct
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

NONE = b""
PLAIN = b"v"  # a serialiser's output
PLAIN_DICT = b"d"  # a serialiser's output for a dict
LIST = b"L"
DICT = b"D"
FLAT = b"F"
MERGED = (LIST, DICT, FLAT)  # the shapes that `pack` makes
FAILURE = b"X"  # holds the place of a branch that did not succeed

# These four all read as None.
DROPPED = b"?"  # a result that only Celery has
IGNORED = b"!"  # a chain does not go on after this value
FORGOTTEN = DROPPED + b"forgotten"
UNKEPT = IGNORED + b"unkept"  # there was a value, and `ignore_result` threw it away

UNLOCKED_HEADER = "vega_unlocked"
"""True if the call has taken no lock of an add-on. See `calls.addon_locks`."""

LACKS_DECORATOR = "lacks_decorator"
"""A flag in the stored options of a task that was written by a worker which did not know the task."""

Record = dict[str, Any]
"""An error: `module`, `type`, `message`, maybe `traceback`, `state`, `arguments` or `members`, and a join's fields."""

_FRAME = struct.Struct("!II")  # the sizes of a part's name and of its body
# A JSON string's body. It matches whole escapes only, so that a string that was cut short still parses.
_STRING = rb'((?:[^"\\]|\\u[0-9a-f]{4}|\\[^u])*)'
_ERROR_START = re.compile(rb'\{"module":"%b","type":"%b(?:","message":"%b)?' % (_STRING, _STRING, _STRING))


def shape(value: bytes | None) -> bytes:
    return (value or NONE)[:1]


def is_plain(value: bytes | None) -> bool:
    """Whether the value is one serialiser's output."""
    return shape(value) in (PLAIN, PLAIN_DICT)


def is_dict(value: bytes | None) -> bool:
    return shape(value) in (PLAIN_DICT, DICT, FLAT)


def is_missing(value: bytes | None) -> bool:
    """Whether the value reads as None only because the task's real result was not kept."""
    return value == UNKEPT or shape(value) == DROPPED


def pack(container: bytes, parts: Iterable[tuple[str | None, bytes | None]]) -> bytes:
    """One value out of (name as JSON, value) pairs."""
    packed = bytearray(container)
    for name, value in parts:
        label = (name or "").encode()
        body = value or NONE
        packed += _FRAME.pack(len(label), len(body)) + label + body
    return bytes(packed)


def unpack(value: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The (name as JSON, value) pairs that `pack` was given."""
    offset = 1  # past the shape byte
    while offset < len(value):
        label_size, body_size = _FRAME.unpack_from(value, offset)
        body_offset = offset + _FRAME.size + label_size
        offset = body_offset + body_size
        yield value[body_offset - label_size : body_offset], value[body_offset:offset]


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def to_json_field(value: object) -> object:
    """A column's value as JSON can hold it: bytes become a list of their base64."""
    return [base64.b64encode(value).decode()] if isinstance(value, bytes) else value


def from_json_field(value: Any) -> Any:
    return base64.b64decode(value[0]) if isinstance(value, list) else value


def error_record(kind: type[BaseException], message: str, **more: Any) -> Record:
    return {"module": kind.__module__, "type": kind.__qualname__, "message": message, **more}


def stored_error(kind: type[BaseException], message: str, **more: Any) -> bytes:
    return to_json(error_record(kind, message, **more))


def error_start(stored: bytes) -> tuple[str, str]:
    """The type's name and the message, from as much of a stored error as was read."""
    start = _ERROR_START.match(stored)
    if start is None:
        return "Exception", ""
    _, type_name, message = (json.loads(b'"%b"' % part) for part in start.groups(b""))
    return type_name, message


def without_expiry(options: bytes | None, before: float = float("inf")) -> bytes | None:
    """A message's stored options without their expiry, unless the expiry is later than `before`.

    Schema 0001 has `expires` among the options, and not in the headers.
    """
    if options is None or b'"expir' not in options:
        return options
    stored = json.loads(options)
    holders = (stored, stored.get("headers") or {})
    expiries = (holder["expires"] for holder in holders if holder.get("expires"))
    if any(datetime.fromisoformat(expiry).timestamp() > before for expiry in expiries):
        return options
    stored.pop("expiration", None)
    for holder in holders:
        holder.pop("expires", None)
    return to_json(stored)


def without_lock(options: bytes | None) -> bytes | None:
    """A message's stored options, for a run that has taken no lock of an add-on, and so must free none."""
    if options is None or UNLOCKED_HEADER.encode() not in options:
        return options
    stored = json.loads(options)
    stored["headers"][UNLOCKED_HEADER] = True
    return to_json(stored)


def lacks_decorator(options: bytes | None) -> bool:
    return LACKS_DECORATOR in json.loads(options or b"{}")


def with_decorator_flag(options: bytes | None, is_lacking: bool) -> bytes:
    stored = json.loads(options or b"{}")
    stored.pop(LACKS_DECORATOR, None)
    return to_json({**stored, LACKS_DECORATOR: 1} if is_lacking else stored)


def from_text(text: str | None) -> bytes | None:
    """Users' text is stored as bytes, since NUL and lone surrogates break text columns."""
    return None if text is None else text.encode("utf-8", "surrogatepass")


def to_text(stored: bytes | None) -> str | None:
    return None if stored is None else stored.decode("utf-8", "surrogatepass")
