"""The digests by which a workflow's calls are matched with its record.

Parked runs outlive deploys. So what goes into a digest, and how, must never change from one release to the next.
"""

import hashlib
from collections.abc import Mapping
from enum import Enum
from functools import partial
from typing import Any

from celery.result import AsyncResult
from kombu.utils.json import JSONEncoder

from vega_celery.lifecycle.workflows import Call
from vega_celery.runtime import codec, time_limits
from vega_celery.runtime.spellings import TODAY, Spelled, Spelling, Text


class Digests:
    """Arguments count as JSON with sorted keys, so that the order in which a dict or a set was filled does not."""

    def __init__(self, serializer: str) -> None:
        self._serializer = serializer
        self._identities: dict[str, str] = {}
        self._kombu = JSONEncoder()
        self._sorted = JSONEncoder(sort_keys=True, default=self._plain)
        self._spelling = TODAY
        self._renamed: dict[str, tuple[str, ...]] = {}  # the tasks whose names `_plain` has met

    def note_start(self, call: Call) -> None:
        """From now on the task counts by the call that started it, since a resumed run has other ids."""
        if call.target is not None:
            self._identities.setdefault(call.target, call.identity)

    def of_task(self, task_id: str) -> str:
        return self._identities.get(task_id, task_id)

    def of(self, *parts: Any) -> str:
        return hashlib.blake2b(self._text(parts).encode(), digest_size=12).hexdigest()

    def spelled(self, *parts: Any) -> Text:
        """`of`, for parts that may hold the names of renamed tasks."""
        self._renamed = {}
        digest = self.of(*parts)
        return Spelled(dict(self._renamed), partial(self._under, parts)) if self._renamed else digest

    def _under(self, parts: tuple[Any, ...], spelling: Spelling) -> str:
        outer, self._spelling = self._spelling, spelling  # a part may be made of other digests
        try:
            return self.of(*parts)
        finally:
            self._spelling = outer

    def _text(self, value: Any, depth: int = 8) -> str:
        if type(value) is Spelled:
            value = self._plain(value)
        try:
            return self._sorted.encode(value)
        except (TypeError, ValueError, RecursionError):
            # Keys that cannot be sorted or be JSON, or a circle. What is beside them still counts.
            if depth and isinstance(value, Mapping):
                return str(sorted(self._text(item, depth - 1) for item in value.items()))
            if depth and isinstance(value, list | tuple):
                return str([self._text(item, depth - 1) for item in value])
            return "?"

    def _plain(self, value: Any) -> Any:
        """The value in a form that JSON has. None if the workflow's serialiser does not take it either."""
        if type(value) is Spelled:
            self._renamed.update(value.renamed)
            return value.under(self._spelling)
        if isinstance(value, AsyncResult):
            return self.of_task(str(value.id))
        if isinstance(value, set | frozenset):
            return sorted(map(self._text, value))
        try:
            if hasattr(type(value), "model_dump"):
                return value.model_dump(mode="json", exclude_unset=True)  # a default may be made anew in each replay
            if (identity := identity_of(value)) is not None:
                return [type(value).__name__, identity]
            try:
                return self._kombu.default(value)
            except TypeError:
                return hashlib.blake2b(codec.encode(value, self._serializer)).hexdigest()
        except Exception as error:
            time_limits.reraise(error)
            return None


def identity_of(value: Any) -> Any:
    """What tells a row of Django or SQLAlchemy, or an enum's member, from the others of its class."""
    if issubclass(type(value), Enum):
        return value.name
    if hasattr(type(value), "_meta") and hasattr(type(value), "pk"):
        return value.pk
    return value._sa_instance_state.identity if hasattr(type(value), "_sa_class_manager") else None
