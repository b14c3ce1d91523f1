"""Traces which earlier calls' very values a call is given."""

import json
from collections.abc import Iterable
from enum import Enum
from typing import Any

from vega_celery.lifecycle import values
from vega_celery.lifecycle.workflows import Call, CallKind
from vega_celery.runtime.workflows.closures import is_a, parts


class Inputs:
    """Answers are taken apart only when a new call needs that, so a replay pays for a list alone."""

    def __init__(self) -> None:
        self._starts: dict[str | None, int] = {}  # by a task's id, the number of its start
        self._answers: list[tuple[Any, int]] = []
        self._sources: dict[int, tuple[Any, int]] = {}  # by `id`: an answer or a part of one, and its call's number
        self._once_undone: set[int] = set()  # the numbers of the calls that an earlier run has undone
        self._reused_keys: set[int] = set()  # the numbers of the steps that gave a key of an earlier attempt

    def note_start(self, call: Call) -> None:
        self._starts.setdefault(call.target, call.number)
        if call.generation:
            self._once_undone.add(call.number)

    def note_answer(self, call: Call, value: Any) -> None:
        """The value of a wait counts as that of the start of its task."""
        number = self._starts.get(call.target) if call.kind == CallKind.WAIT else call.number
        if number is not None and value is not None:
            self._answers.append((value, number))
        if call.generation:
            self._once_undone.add(call.number)

    def note_reused_key(self, call: Call) -> None:
        self._reused_keys.add(call.number)

    def has_reused_key(self, call: Call) -> bool:
        """Whether one is among the call's inputs."""
        return call.inputs is not None and not self._reused_keys.isdisjoint(json.loads(call.inputs))

    def parts_of(self, arguments: Iterable[Any]) -> list[Any]:
        """The arguments and their parts. An earlier call's value is left whole."""
        return list(parts(arguments, lambda value: id(value) not in self._traced()))

    def of(self, given: list[Any]) -> bytes | None:
        """The `Call.inputs` of a call that is given these values."""
        numbers = self._numbers(given)
        return values.to_json(sorted(numbers)) if numbers else None

    def is_from_undone_call(self, arguments: Iterable[Any]) -> bool:
        return not self._once_undone.isdisjoint(self._numbers(self.parts_of(arguments)))

    def _numbers(self, given: list[Any]) -> set[int]:
        sources = self._traced() if given else {}
        return {sources[id(it)][1] for it in given if id(it) in sources}

    def _traced(self) -> dict[int, tuple[Any, int]]:
        for value, number in self._answers:
            for part in parts([value], lambda _: True):
                if not _is_shared(part):
                    self._sources.setdefault(id(part), (part, number))
        self._answers = []
        return self._sources


def _is_shared(value: Any) -> bool:
    """Whether Python has one object for all such values, so that its identity says nothing of where it came from."""
    if is_a(value, int):
        return bool(-5 <= value <= 256)
    if is_a(value, str | bytes):
        return len(value) <= 1
    return value is None or (is_a(value, tuple) and not value) or is_a(value, Enum | type)
