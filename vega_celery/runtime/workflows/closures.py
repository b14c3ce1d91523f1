"""What a step takes beyond the arguments that its digest shows: its function's variables, and what objects hold."""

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

from vega_celery.runtime import time_limits
from vega_celery.runtime.workflows.digests import Digests, identity_of

_MOST_HELD = 1000
_SCALARS = (str, bytes, int, float, Decimal, UUID, date, Enum, type(None))
_CONTAINERS = (dict, list, tuple, set, frozenset)
_HOLD_NO_DATA = {"vega_celery", "celery", "kombu", "logging", "unittest"}


class Closures:
    def __init__(self, digests: Digests, body: Callable[..., Any] | None) -> None:
        self._digests = digests
        self._body = body
        self._outliving: set[int] | None = None

    def of(self, function: Callable[..., Any], given: list[Any]) -> tuple[str | None, list[Any]]:
        """The `Call.closure` of a step, and the values that went into it. `given` has the parts of its arguments."""
        variables = variables_of(function)
        objects = [it for it in variables if not is_a(it, _SCALARS)]
        objects += [it for it in given if not is_a(it, _SCALARS + _CONTAINERS)]
        held = list(islice(self.held_by(objects), _MOST_HELD))
        plain = [it for it in (*variables, *_constants(function)) if is_a(it, _SCALARS)]
        if not plain and not held:
            return None, variables
        deep = sorted(repr(it if is_a(it, _SCALARS) else identity_of(it)) for it in held)
        return f"{self._digests.of(plain)}.{self._digests.of(deep)}", [*variables, *held]

    def held_by(self, objects: list[Any]) -> Iterator[Any]:
        """The objects and what they hold, the nearest first."""
        queue, seen = deque(objects), set()
        while queue:
            value = queue.popleft()
            if is_a(value, _SCALARS):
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
            self._outliving = set(map(id, [*variables_of(body), *getattr(body, "__globals__", {}).values()]))
        if id(value) in self._outliving or is_a(value, _CONTAINERS):
            return id(value) in self._outliving
        if is_a(value, (type, ModuleType, FunctionType, MethodType)):
            return True
        if any(str(kind.__module__).partition(".")[0] in _HOLD_NO_DATA for kind in type(value).__mro__):
            return True
        return id(value) in map(id, list(getattr(sys.modules.get(type(value).__module__), "__dict__", {}).values()))


def parts(values: Iterable[Any], is_opened: Callable[[Any], bool]) -> Iterator[Any]:
    """The values, and all that their dicts, lists and sets hold."""
    stack, seen = list(values), set()
    while stack:
        value = stack.pop()
        yield value
        if is_a(value, _CONTAINERS) and id(value) not in seen and is_opened(value):
            seen.add(id(value))
            stack.extend(_members(value))


def _members(value: Any) -> Iterable[Any]:
    """A row counts by its key, a model by the fields that were set, and a private attribute only if it is plain."""
    if is_a(value, _CONTAINERS):
        return value.values() if is_a(value, dict) else value  # type: ignore[no-any-return]
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        slots = (name for name, slot in vars(type(value)).items() if is_a(slot, MemberDescriptorType))
        attributes = {name: getattr(value, name, None) for name in slots}
    if not attributes or identity_of(value) is not None:
        return ()
    names = value.model_fields_set if hasattr(type(value), "model_fields_set") else attributes
    return [it for name, it in attributes.items() if name in names and (is_a(it, _SCALARS) or not name.startswith("_"))]


def variables_of(function: Any) -> list[Any]:
    """The object of a method, or what a lambda or an inner function takes from around it."""
    if is_a(function, MethodType):
        return [function.__self__]
    if not is_a(function, FunctionType):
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
    is_lambda = is_a(function, FunctionType) and function.__name__ == "<lambda>"
    return [it for it in function.__code__.co_consts if isinstance(it, str)] if is_lambda else []


def is_a(value: Any, kind: Any) -> bool:
    """`isinstance` would make a lazy object load itself."""
    return issubclass(type(value), kind)
