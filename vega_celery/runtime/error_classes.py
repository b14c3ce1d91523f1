"""Finds the class of a stored exception, or makes a substitute that the same `except` clauses match.

A stored name never causes an import, and gives only exception classes.
"""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn
from weakref import WeakSet

from kombu.utils.encoding import safe_repr

Kind = type[BaseException]

MAX_TEXT = 64 << 10
_MOST_NAMESAKES = 32
# A label is "MODULE:PATH" if that path leads to the class, and otherwise "MODULE~QUALNAME".
_NAMED = ":"
_UNNAMED = "~"

_watched: WeakSet[Kind] = WeakSet()


class RemoteError(Exception):
    """The base of the substitutes for exception classes that this process cannot find by name."""

    __module__ = "vega_celery.runtime.codec"  # stored errors and pickles name it so


class _Substitute(RemoteError):
    _vega_lineage: Sequence[str]
    _vega_message: str

    def __init_subclass__(cls) -> None:
        """Keeps substitutes from the hooks of their other bases, which may register each subclass."""

    def __str__(self) -> str:
        return self._vega_message

    def __getattr__(self, name: str) -> Any:
        inherited = getattr(super(), "__getattr__", None)
        return inherited(name) if inherited else refuse(f"{name!r} of {type(self).__name__}")


def refuse(what: str) -> NoReturn:
    raise AttributeError(
        f"{what} was not kept when the exception was stored, and this is its stored copy: "
        "catch the exception inside the step or task that raises it, and return what you need"
    )


def message_of(error: BaseException) -> str:
    try:
        return str(error)[:MAX_TEXT]
    except Exception:
        return safe_repr(error.args)[:MAX_TEXT]


def loaded(module: str, path: str) -> Kind | None:
    """The exception class with this name, if it is loaded. A module's `__getattr__` may import, so it is not asked."""
    found: object = sys.modules.get(module)
    for part in path.split("."):
        found = found.__dict__.get(part) if isinstance(found, ModuleType) else getattr(found, part, None)
    return found if isinstance(found, type) and issubclass(found, BaseException) else None


def lineage(kind: Kind) -> list[str]:
    """The labels of the class and of its bases, nearest first. A substitute has those of its original."""
    if issubclass(kind, _Substitute):
        return list(kind._vega_lineage)
    bases = (base for base in kind.__mro__ if issubclass(base, BaseException))
    return [_label(base) for base in bases if base not in (Exception, BaseException)]


def _label(kind: Kind) -> str:
    module = kind.__module__
    if loaded(module, kind.__qualname__) is kind:
        return f"{module}{_NAMED}{kind.__qualname__}"
    for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
        if value is kind:
            return f"{module}{_NAMED}{name}"
    return _unnamed_label(kind)


def _unnamed_label(kind: type) -> str:
    return f"{kind.__module__}{_UNNAMED}{kind.__qualname__}"


def by_label(label: str) -> Kind | None:
    module, is_named, path = label.partition(_NAMED)
    return loaded(module, path) if is_named else None


def instantiate(kind: Kind, arguments: Sequence[Any], message: str) -> BaseException | None:
    """An instance of the exception class with these `args`, or None if none can be made.

    A constructor need not accept the `args` that it leaves on the instance. So `args` is set again afterwards, and a
    constructor that raises is bypassed.
    """
    try:
        error = kind(*arguments)
    except Exception:
        try:
            error = kind.__new__(kind)
        except Exception:
            return _allocate(kind, arguments)
    # An OSError's arguments come from its `__reduce__`, and may be more than its `args`.
    if not isinstance(error, OSError) or (error.errno is None and error.args != (message,)):
        object.__setattr__(error, "args", tuple(arguments))  # the class may be frozen
    return error


def _allocate(kind: Kind, arguments: Sequence[Any]) -> BaseException | None:
    """An instance for which only built-in code has run. None if a base in C has a state of its own."""
    for base in kind.__mro__:
        if base.__module__ == "builtins" and issubclass(base, BaseException):
            with suppress(Exception):
                error = base.__new__(kind, *arguments)
                with suppress(Exception):
                    base.__init__(error, *arguments)
                return error
    return None


def substitute(module: str, qualname: str, labels: Sequence[str], arguments: Sequence[Any], text: str) -> BaseException:
    """An exception with the original's name and text, which derives from each class in `labels` that it can."""
    namespace = {"__module__": module, "__qualname__": qualname, "_vega_lineage": labels, "_vega_message": text}

    def derive(bases: Sequence[Kind]) -> BaseException | None:
        with suppress(Exception):
            return _allocate(type(qualname.rpartition(".")[2], (_Substitute, *bases), namespace), arguments)
        return None

    classes = _classes(labels)
    error = derive(classes)
    if error is None:
        usable: list[Kind] = []
        for kind in classes:
            if derive([*usable, kind]) is not None:
                usable.append(kind)
        error = derive(usable)
    return RemoteError(text) if error is None else error


def _classes(labels: Sequence[str]) -> list[Kind]:
    """The classes of this process that have these labels, each before its bases."""
    found: list[Kind] = []
    nearest: Kind = BaseException
    for label in reversed(labels):
        if _NAMED not in label:
            if "<locals>" not in label:
                _watch(nearest)
            found[:0] = _namesakes(label, nearest)
        elif (kind := by_label(label)) is not None and kind not in (RemoteError, *found):
            found.insert(0, nearest := kind)
    return found


def _namesakes(label: str, base: Kind) -> list[Kind]:
    """The classes with this label. Each call of a function defines its classes anew, and an `except` may name any.

    A substitute keeps its bases alive for the next to find, so it takes few: those on this stack, then the latest.
    """
    found = list(dict.fromkeys(kind for kind in _descendants(base) if _unnamed_label(kind) == label))
    if len(found) < 2:
        return found
    frames = traceback.walk_stack(sys._getframe(1))
    held = {id(value) for frame, _ in frames for value in list(frame.f_locals.values())}
    return sorted(found, key=lambda kind: id(kind) in held)[::-1][:_MOST_NAMESAKES]


def _watch(base: Any) -> None:
    """Makes each later subclass of `base` a base of the substitutes that stand for it.

    A library may make a class on first use, as botocore does. In a replay by a fresh process, that is in the `except`
    clause itself, after the substitute was raised. The clause must match there as it did in the first run.
    """
    if base in _watched:
        return
    own = vars(base).get("__init_subclass__")

    def init_subclass(kind: Any, /, **options: Any) -> None:
        (own.__get__(None, kind) if own else super(base, kind).__init_subclass__)(**options)
        label = _unnamed_label(kind)
        for waiting in _Substitute.__subclasses__():
            if label in waiting._vega_lineage and len(waiting.__bases__) < 2 * _MOST_NAMESAKES:
                with suppress(TypeError):
                    waiting.__bases__ = (_Substitute, kind, *waiting.__bases__[1:])

    with suppress(TypeError, AttributeError):  # a built-in class cannot be changed
        base.__init_subclass__ = classmethod(init_subclass)
    _watched.add(base)


def _descendants(base: Kind) -> Iterator[Kind]:
    for kind in type.__subclasses__(base):
        if _Substitute not in kind.__mro__:
            yield kind
            yield from _descendants(kind)
