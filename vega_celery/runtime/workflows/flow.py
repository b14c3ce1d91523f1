"""Follows the values that calls give the body into the arguments of its later calls."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from datetime import date
from decimal import Decimal
from enum import Enum
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from celery.result import AsyncResult

from vega_celery.lifecycle.workflows import Call, CallKind

_SCALARS = (str, bytes, int, float, Decimal, UUID, date, Enum)
_COLLECTIONS = (list, tuple, set, frozenset)
_WORD = re.compile(r"\w+")

Words = tuple[str, ...]


class Flow:
    """Values are taken apart only when a new call needs that, so a replay pays for a list alone."""

    def __init__(self, earlier_values: Callable[[], Iterable[tuple[str, Any]]]) -> None:
        """`earlier_values` gives what the calls of earlier runs answered, each with its call's name."""
        self._earlier_values = earlier_values
        self._starts: dict[str | None, Call] = {}  # by their tasks' ids
        self._untraced: list[tuple[Any, int]] = []
        self._sources: dict[int, tuple[Any, int]] = {}  # by `id`: a value or a part of one, and its call's number
        self._unread: list[tuple[str, Any]] = []  # answers that were not taken over, each with its call's name
        self._earlier: set[tuple[str, Words]] | None = None
        self._new: dict[str, set[Words]] = defaultdict(set)  # by the longest word

    def note_start(self, call: Call) -> None:
        self._starts.setdefault(call.target, call)
        if not call.is_reused:
            self._unread.append((call.name, call.target))

    def note_value(self, call: Call, value: Any) -> None:
        """The value of a wait counts as that of the start of its task."""
        source = self._starts.get(call.target) if call.kind == CallKind.WAIT else call
        if source is not None:
            self._untraced.append((value, source.number))
        if not call.is_reused and not (source and source.is_reused):
            self._unread.append((call.name, value))

    def inputs(self, arguments: Any, function: Callable[..., Any] | None) -> tuple[list[int], list[Any]]:
        """The numbers of the calls whose very values a call is given, and what it is given that no serialiser sees.

        The second has the plain variables that its function closes over, and calls' values that its objects hold.
        """
        self._trace()
        variables = _variables(function)
        parts = list(_parts([arguments], stop_at=self._sources))
        held = [*variables, *(it for part in (*parts, *variables) for it in _attributes(part))]
        unseen = [it for it in variables if _is(it, _SCALARS)] + [it for it in held if id(it) in self._sources]
        return sorted({self._sources[id(it)][1] for it in (*parts, *held) if id(it) in self._sources}), unseen

    def has_new_value(self, arguments: Any) -> bool:
        """Whether the arguments hold, also inside a text, a part of an answer that its call has not given before."""
        if self._earlier is None:
            self._earlier = set(_named_words(self._earlier_values()))
        for _, words in set(_named_words(self._unread)) - self._earlier:
            self._new[max(words, key=len)].add(words)
        self._unread = []
        texts = map(set, _words(arguments))
        return any(text.issuperset(new) for text in texts for word in text for new in self._new.get(word, ()))

    def _trace(self) -> None:
        for value, number in self._untraced:
            for part in _parts([value]):
                if not _is_shared(part):
                    self._sources.setdefault(id(part), (part, number))
        self._untraced = []


def _parts(values: Iterable[Any], stop_at: Container[int] = ()) -> Iterator[Any]:
    """The values, and all that their dicts, lists and sets hold."""
    seen = set()
    stack = list(values)
    while stack:
        value = stack.pop()
        yield value
        if _is(value, (dict, *_COLLECTIONS)) and id(value) not in seen and id(value) not in stop_at:
            seen.add(id(value))
            stack.extend(value.values() if _is(value, dict) else value)


def _words(value: Any) -> Iterator[Words]:
    """Those of each number, text and handle in the value. A dict's key counts unless it may be a field's name."""
    for part in _parts([value]):
        if _is(part, dict):
            found = [key for key in part if not (_is(key, str) and key.isidentifier())]
        else:
            found = [part.id] if _is(part, AsyncResult) else [part, *_attributes(part)]
        texts = (str(it) for it in found if _is(it, _SCALARS) and not _is(it, bool))
        yield from filter(None, map(tuple, map(_WORD.findall, texts)))


def _named_words(values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Words]]:
    return ((name, words) for name, value in values for words in _words(value))


def _attributes(value: Any) -> Iterable[Any]:
    """Only an object's own. Deeper down, a client keeps what earlier steps were given."""
    if value is None or _is(value, (*_SCALARS, dict, *_COLLECTIONS, AsyncResult, type, ModuleType)):
        return ()
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        slots = (slot for slot in vars(type(value)).values() if _is(slot, MemberDescriptorType))
        return [getattr(value, slot.__name__, None) for slot in slots]


def _variables(function: Any) -> list[Any]:
    """The object of a method, or what a lambda or an inner function takes from around it."""
    if _is(function, MethodType):
        return [function.__self__]
    if not _is(function, FunctionType):
        return [function]
    if "<locals>" not in function.__qualname__:
        return []
    variables = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            variables.append(cell.cell_contents)
    return variables


def _is(value: Any, kind: Any) -> bool:
    """`isinstance` would make a lazy object load itself."""
    return issubclass(type(value), kind)


def _is_shared(value: Any) -> bool:
    """Whether Python has one object for all such values, so that its identity says nothing of where it came from."""
    if _is(value, int):
        return bool(-5 <= value <= 256)
    if _is(value, str | bytes):
        return len(value) <= 1
    return value is None or (_is(value, tuple) and not value) or _is(value, Enum | type)
