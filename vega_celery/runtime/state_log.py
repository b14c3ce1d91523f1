"""The log of what a running body would have told Celery's result backend: its custom states and its retries."""

import json
import threading
from collections import deque
from typing import Any, NamedTuple

from kombu.utils import json as kombu_json
from kombu.utils.encoding import safe_repr

from vega_celery.runtime import codec, time_limits

_MOST_ENTRIES = 100
_MOST_BYTES = 128 << 10


class Entry(NamedTuple):
    number: int
    attempt: int
    state: str
    meta: str | None  # JSON
    error: str | None  # as `codec` stores it

    def celery_meta(self, accept: codec.Accept) -> dict[str, Any]:
        """The entry as a result backend would return it."""
        if self.error is None:
            result = kombu_json.loads(self.meta) if self.meta else self.meta
            return {"status": self.state, "result": result, "traceback": None}
        stored = self.error.encode()
        return {
            "status": self.state,
            "result": codec.decode_error(stored, accept),
            "traceback": codec.traceback_of(stored),
        }


def load(stored: bytes | None) -> list[Entry]:
    """The entries of a stored log. Fields that this release does not know are ignored."""
    return [Entry(*entry[: len(Entry._fields)]) for entry in json.loads(stored or b"[]")]


class StateLog:
    """Keeps the latest entries. The body adds entries, and the background thread writes the log to the row."""

    def __init__(self, stored: bytes | None) -> None:
        self._entries = deque(load(stored), _MOST_ENTRIES)
        self._lock = threading.Lock()

    def add(self, attempt: int, state: str, meta: Any, serializer: str, raised: BaseException | None = None) -> None:
        if isinstance(meta, BaseException):
            text = None
            error = codec.encode_error(meta, serializer, raised).decode()
        else:
            text = _as_json(meta)
            error = None
        with self._lock:
            number = self._entries[-1].number + 1 if self._entries else 1
            self._entries.append(Entry(number, attempt, state, meta=text, error=error))

    def stored(self) -> bytes:
        """The log as JSON, without its oldest entries if it is too large."""
        with self._lock:
            entries = list(self._entries)
        size = sum(map(_size, entries))
        while size > _MOST_BYTES and len(entries) > 1:
            size -= _size(entries.pop(0))
        return json.dumps(entries, separators=(",", ":")).encode()


def _size(entry: Entry) -> int:
    return len(entry.meta or entry.error or "")


def _as_json(meta: Any) -> str:
    try:
        text: str = kombu_json.dumps(meta)
    except Exception as error:
        time_limits.reraise(error)
        text = json.dumps(safe_repr(meta))
    return text if len(text) <= _MOST_BYTES else "null"
