"""The stored form of values and errors.

A value is one shape byte and a body. Joins merge values by framing them, so the settle step never runs a
deserialiser, and works in a process that has none of the app's code.
"""

import json
import struct
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

NONE = b""
PLAIN, PLAIN_DICT = b"v", b"d"
MERGED = LIST, DICT, FLAT = b"L", b"D", b"F"
FAILURE = b"X"
# Both read as None. The first is a result that only Celery has; after the second, a chain does not go on.
DROPPED, IGNORED = b"?", b"!"
FORGOTTEN = DROPPED + b"forgotten"
UNKEPT = IGNORED + b"unkept"  # reads as None too: there was a value, and `ignore_result` threw it away

Record = dict[str, Any]
"""An error: `module`, `type`, `message`, and maybe `traceback`, `state`, `members`, and what joins/failures.py adds."""

_FRAME = struct.Struct("!II")


def shape(value: bytes | None) -> bytes:
    return (value or NONE)[:1]


def is_plain(value: bytes | None) -> bool:
    """Whether it is one serialiser's output."""
    return shape(value) in (PLAIN, PLAIN_DICT)


def is_dict(value: bytes | None) -> bool:
    return shape(value) in (PLAIN_DICT, DICT, FLAT)


def is_missing(value: bytes | None) -> bool:
    """Whether the None that it reads as is not what the task returned."""
    return value == UNKEPT or shape(value) == DROPPED


def pack(container: bytes, parts: Iterable[tuple[str | None, bytes | None]]) -> bytes:
    """One value out of (name as JSON, value) pairs."""
    packed = bytearray(container)
    for name, value in parts:
        label, body = (name or "").encode(), value or NONE
        packed += _FRAME.pack(len(label), len(body)) + label + body
    return bytes(packed)


def unpack(value: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 1
    while at < len(value):
        label_size, body_size = _FRAME.unpack_from(value, at)
        body_at = at + _FRAME.size + label_size
        at = body_at + body_size
        yield value[body_at - label_size : body_at], value[body_at:at]


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def error_record(kind: type[BaseException], message: str, **more: Any) -> Record:
    return {"module": kind.__module__, "type": kind.__qualname__, "message": message, **more}


def stored_error(kind: type[BaseException], message: str, **more: Any) -> bytes:
    return to_json(error_record(kind, message, **more))


def without_expiry(options: bytes | None, before: float = float("inf")) -> bytes | None:
    """A message's stored options. Schema 0001 has `expires` among them, and not in the headers."""
    if options is None or b'"expir' not in options:
        return options
    stored = json.loads(options)
    holders = (stored, stored.get("headers") or {})
    if any(datetime.fromisoformat(it["expires"]).timestamp() > before for it in holders if it.get("expires")):
        return options
    stored.pop("expiration", None)
    for holder in holders:
        holder.pop("expires", None)
    return to_json(stored)


def from_text(text: str | None) -> bytes | None:
    """Users' text is stored as bytes, since NUL and lone surrogates break text columns."""
    return None if text is None else text.encode("utf-8", "surrogatepass")


def to_text(stored: bytes | None) -> str | None:
    return None if stored is None else stored.decode("utf-8", "surrogatepass")
