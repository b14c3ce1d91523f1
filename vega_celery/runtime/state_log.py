"""What a body would have told Celery's result backend on its way: its custom states, and why it retries."""

import json
import threading
from collections import deque
from typing import Any, NamedTuple

from kombu.utils import json as kombu_json
from kombu.utils.encoding import safe_repr

from vega_celery.runtime import codec, time_limits

_MOST_ENTRIES, _MOST_BYTES = 100, 128 << 10


class Entry(NamedTuple):
    number: int
    attempt: int
    state: str
    meta: str | None  # JSON
    error: str | None  # as `codec` stores it

    def celery_meta(self, accept: codec.Accept) -> dict[str, Any]:
        if self.error is None:
            return {"status": self.state, "result": self.meta and kombu_json.loads(self.meta), "traceback": None}
        stored = self.error.encode()
        return {
            "status": self.state,
            "result": codec.decode_error(stored, accept),
            "traceback": codec.traceback_of(stored),
        }


def load(stored: bytes | None) -> list[Entry]:
    return [Entry(*entry[: len(Entry._fields)]) for entry in json.loads(stored or b"[]")]


class StateLog:
    """Keeps the latest entries. The body adds to it, and the background thread writes it."""

    def __init__(self, stored: bytes | None) -> None:
        self._entries = deque(load(stored), _MOST_ENTRIES)
        self._lock = threading.Lock()

    def add(self, attempt: int, state: str, meta: Any, serializer: str, raised: BaseException | None = None) -> None:
        is_error = isinstance(meta, BaseException)
        error = codec.encode_error(meta, serializer, raised).decode() if is_error else None
        text = None if is_error else _as_json(meta)
        with self._lock:
            number = self._entries[-1].number + 1 if self._entries else 1
            self._entries.append(Entry(number, attempt, state, text, error))

    def stored(self) -> bytes:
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
