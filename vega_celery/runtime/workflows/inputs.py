"""What a call is given beyond what its digest shows: earlier calls' very values, and a step's variables and objects."""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date
from decimal import Decimal
from enum import Enum
from itertools import islice
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any
from uuid import UUID

from vega_celery.lifecycle import values
from vega_celery.lifecycle.workflows import Call, CallKind
from vega_celery.runtime import time_limits
from vega_celery.runtime.workflows.digests import Digests, identity_of
from vega_celery.runtime.workflows.record import Asked

_MOST_HELD = 1000
_SCALARS = (str, bytes, int, float, Decimal, UUID, date, Enum, type(None))
_CONTAINERS = (dict, list, tuple, set, frozenset)
_HOLD_NO_DATA = {"vega_celery", "celery", "kombu", "logging", "unittest"}


class Inputs:
    """Answers are taken apart only when a new call needs that, so a replay pays for a list alone."""

    def __init__(self, digests: Digests, body: Callable[..., Any] | None = None) -> None:
        self._digests = digests
        self._body = body
        self._starts: dict[str | None, int] = {}  # by a task's id, the number of its start
        self._answers: list[tuple[Any, int]] = []
        self._sources: dict[int, tuple[Any, int]] = {}  # by `id`: an answer or a part of one, and its call's number
        self._once_undone: set[int] = set()  # the numbers of the calls that an earlier run has undone
        self._outliving: set[int] | None = None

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

    def is_from_undone_call(self, arguments: Any) -> bool:
        sources = self._traced()
        parts = _parts([arguments], lambda value: id(value) not in sources)
        return any(id(it) in sources and sources[id(it)][1] in self._once_undone for it in parts)

    def described(self, call: Call, asked: Asked) -> Call:
        """The call with its `inputs` and its `closure`."""
        sources = self._traced()
        given = list(_parts(asked.arguments, lambda value: id(value) not in sources))
        if asked.function is not None:
            variables = _variables(asked.function)
            objects = [it for it in (*variables, *given) if not _is(it, _SCALARS)]
            objects = [it for it in objects if not _is(it, _CONTAINERS) or any(it is each for each in variables)]
            held = list(islice(self._held_by(objects), _MOST_HELD))
            plain = [it for it in (*variables, *_constants(asked.function)) if _is(it, _SCALARS)]
            if plain or held:
                deep = sorted(repr(it if _is(it, _SCALARS) else identity_of(it)) for it in held)
                call = call._replace(closure=f"{self._digests.of(plain)}.{self._digests.of(deep)}")
            given += (*variables, *held)
        numbers = {sources[id(it)][1] for it in given if id(it) in sources}
        return call._replace(inputs=values.to_json(sorted(numbers))) if numbers else call

    def _traced(self) -> dict[int, tuple[Any, int]]:
        for value, number in self._answers:
            for part in _parts([value], lambda _: True):
                if not _is_shared(part):
                    self._sources.setdefault(id(part), (part, number))
        self._answers = []
        return self._sources

    def _held_by(self, objects: list[Any]) -> Iterator[Any]:
        """The objects and what they hold, the nearest first."""
        queue, seen = deque(objects), set()
        while queue:
            value = queue.popleft()
            if _is(value, _SCALARS):
                yield value
            elif id(value) not in seen and not self._outlives_the_stretch(value):
                seen.add(id(value))
                try:
                    queue.extend(islice(_members(value), max(0, _MOST_HELD - len(queue))))
                except Exception as error:  # a proxy with nothing behind it, say
                    time_limits.reraise(error)
                else:
                    yield value

    def _outlives_the_stretch(self, value: Any) -> bool:
        """A client, or a test's fake, keeps what earlier steps gave it, so it differs in each attempt."""
        if self._outliving is None:
            body = inspect.unwrap(self._body) if self._body else None
            body = getattr(body, "__func__", body)
            self._outliving = set(map(id, [*_variables(body), *getattr(body, "__globals__", {}).values()]))
        if id(value) in self._outliving or _is(value, _CONTAINERS):
            return id(value) in self._outliving
        if _is(value, (type, ModuleType, FunctionType, MethodType)):
            return True
        if any(str(kind.__module__).partition(".")[0] in _HOLD_NO_DATA for kind in type(value).__mro__):
            return True
        return id(value) in map(id, list(getattr(sys.modules.get(type(value).__module__), "__dict__", {}).values()))


def _parts(values: Iterable[Any], is_opened: Callable[[Any], bool]) -> Iterator[Any]:
    """The values, and all that their dicts, lists and sets hold."""
    stack, seen = list(values), set()
    while stack:
        value = stack.pop()
        yield value
        if _is(value, _CONTAINERS) and id(value) not in seen and is_opened(value):
            seen.add(id(value))
            stack.extend(_members(value))


def _members(value: Any) -> Iterable[Any]:
    """A row counts by its key, a model by the fields that were set, and a private attribute only if it is plain."""
    if _is(value, _CONTAINERS):
        return value.values() if _is(value, dict) else value  # type: ignore[no-any-return]
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        slots = (name for name, slot in vars(type(value)).items() if _is(slot, MemberDescriptorType))
        attributes = {name: getattr(value, name, None) for name in slots}
    if not attributes or identity_of(value) is not None:
        return ()
    names = value.model_fields_set if hasattr(type(value), "model_fields_set") else attributes
    return [it for name, it in attributes.items() if name in names and (_is(it, _SCALARS) or not name.startswith("_"))]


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


def _constants(function: Any) -> list[str]:
    """The texts in a lambda, which may be all that tells it from the next."""
    is_lambda = _is(function, FunctionType) and function.__name__ == "<lambda>"
    return [it for it in function.__code__.co_consts if isinstance(it, str)] if is_lambda else []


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
