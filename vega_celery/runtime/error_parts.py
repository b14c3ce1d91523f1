"""Keeps what it can of the state of an exception that a serialiser refuses or does not see.

Such state may hold secrets. So a value is kept only if the stored message or `repr` shows it anyway, or it is a code.
"""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any, NoReturn

from kombu.utils import json
from kombu.utils.encoding import safe_repr

from vega_celery.lifecycle import values
from vega_celery.runtime import error_classes
from vega_celery.runtime.error_classes import MAX_TEXT, Kind, message_of, refuse

Part = list[Any]
"""A tag, and then what `_Reader.read` needs for it."""

_MOST_PARTS = 2000
_STATUSES = ("status", "status_code")
_CODES = (*_STATUSES, "code", "errno", "message", "pgcode", "sqlstate", "sqlite_errorcode", "sqlite_errorname")
_PYDANTIC = "pydantic_core._pydantic_core"


class Remnant(str):
    """The `repr` of an object that could not be stored, with the object's HTTP status if it had one."""

    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"{name!r} of {self[:80]}")

    def __bool__(self) -> bool:
        return bool(vars(self).get("ok", len(self)))

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class _Withheld(Remnant):
    """Stands for a value that may be a secret. A test of it raises, since any answer could be wrong."""

    def _refuse(self, *_: object) -> NoReturn:
        refuse("this value")

    __eq__ = __ne__ = __bool__ = __contains__ = _refuse
    __hash__ = Remnant.__hash__


def arguments_of(error: BaseException) -> Sequence[Any]:
    """OSError keeps its file name outside `args`, and gives the name only through `__reduce__`."""
    return error.__reduce__()[1] if isinstance(error, OSError) else error.args


def holds_remnant(value: Any) -> bool:
    """A serialiser takes a remnant as plain text, so an error that is stored again needs its parts again."""
    if isinstance(value, dict | list | tuple):
        return any(map(holds_remnant, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Remnant)


def describe(error: BaseException, refused: Mapping[int | str, Any], message: str) -> str | None:
    """The stored form of the refused arguments (by index) and attributes (by name), and of the unseen state."""
    unseen = _unseen(error)
    if not (refused or unseen or _is_pydantic(type(error))):
        return None
    shown = [message, *(safe_repr(value)[:MAX_TEXT] for value in (error.args, *refused.values()))]
    writer = _Writer(error, "\n".join(shown))
    fields = [[key, writer.write(value, key)] for key, value in (*refused.items(), *unseen.items())]
    return str(json.dumps({"fields": fields, "lines": writer.lines(error)}))


def rebuild(
    record: values.Record, kind: Kind | None, arguments: Sequence[Any], attributes: Mapping[str, Any]
) -> BaseException:
    """The exception of a record, given its class and the arguments and attributes that its serialiser kept."""
    if "parts" in record:
        with suppress(Exception):
            return _Reader().error(record, kind, json.loads(record["parts"]), arguments, attributes)
    return _build(record, kind, arguments, attributes)


def _build(
    record: values.Record, kind: Kind | None, arguments: Sequence[Any], attributes: Mapping[str, Any]
) -> BaseException:
    error = None if kind is None else error_classes.instantiate(kind, arguments, record["message"])
    if error is None:
        labels = record.get("lineage") or (error_classes.lineage(kind) if kind else [])
        if not arguments and record["message"]:
            arguments = [record["message"]]
        error = error_classes.substitute(record["module"], record["type"], labels, arguments, record["message"])
    vars(error).update(attributes)
    return error


def class_of(record: values.Record) -> Kind | None:
    labels = record.get("lineage")
    return error_classes.by_label(labels[0]) if labels else error_classes.loaded(record["module"], record["type"])


def header(error: BaseException, message: str) -> values.Record:
    """The part of a record that names the class. Every process has the built-in classes, so they need no lineage."""
    kind = type(error)
    record = values.error_record(kind, message)
    with suppress(Exception):
        if error_classes.loaded("builtins", kind.__name__) is not kind:
            record["lineage"] = error_classes.lineage(kind)
    return record


def _unseen(error: BaseException) -> dict[str, Any]:
    """The attributes that a serialiser would miss, or get wrong."""
    unseen = _slots(error)
    message, params = vars(error).get("message", ""), vars(error).get("params")
    with suppress(Exception):
        # Django's lazy plural has no text until it is formatted, and the error formats its message again.
        if not isinstance(message, str) and params and not str(message):
            unseen["message"] = (message % params).replace("%", "%%")
    return unseen


def _slots(error: BaseException) -> dict[str, Any]:
    """The attributes outside `__dict__`. Built-in classes fill theirs from `args`, but for an import's `name`."""
    names = ["name"] if isinstance(error, ImportError) else []
    for kind in type(error).__mro__:
        if kind.__module__ != "builtins":
            names += [name for name, it in vars(kind).items() if isinstance(it, MemberDescriptorType)]
    return {name: getattr(error, name) for name in names if not name.startswith("__") and hasattr(error, name)}


def _is_pydantic(kind: Kind | None) -> bool:
    """Pydantic's error has all its state in Rust, and only `from_exception_data` makes one."""
    return kind is not None and kind is error_classes.loaded(_PYDANTIC, "ValidationError")


class _Writer:
    def __init__(self, error: BaseException, shown: str) -> None:
        self._shown = shown
        self._enclosing: list[object] = [error]
        self._left = _MOST_PARTS

    def write(self, value: Any, name: object = None) -> Part:
        self._left -= 1
        with suppress(Exception):
            if part := self._whole(value, name):
                return part
        text = safe_repr(value)[:MAX_TEXT]
        statuses = {it: inspect.getattr_static(value, it, None) for it in _STATUSES}
        statuses = {it: int(status) for it, status in statuses.items() if isinstance(status, int)}
        if statuses and not value:  # requests makes a response false for an error's status
            statuses["ok"] = False
        if text in self._shown and type(value) is not _Withheld:
            return ["remnant", text, statuses]
        return ["remnant", f"<{type(value).__name__}>", statuses] if statuses else ["withheld"]

    def lines(self, error: Any) -> Part | None:
        """The title, input mode and `errors()` of pydantic's error. Its message cuts long inputs, or hides all."""
        if not _is_pydantic(type(error)):
            return None
        lines = error.errors(include_url=False)[:_MOST_PARTS]
        for line in lines:
            is_shown = f"input_value={safe_repr(line['input'])}," in self._shown
            line["input"] = self.write(line["input"]) if is_shown else ["withheld"]
            line["ctx"] = self.write(line.get("ctx"))
        return [error.title, "json" if "json" in error.__reduce__()[1][2:] else "python", lines]

    def _whole(self, value: Any, name: object) -> Part | None:
        if value is None or isinstance(value, bool):
            return ["value", value]
        if isinstance(value, Remnant):
            return None
        if not isinstance(value, BaseException | dict | list | tuple):
            is_kept = len(json.dumps(value)) <= MAX_TEXT and (name in _CODES or self._shows(value))
            return ["value", value] if is_kept else None
        if any(value is outer for outer in self._enclosing):
            errors = [outer for outer in self._enclosing if isinstance(outer, BaseException)]
            return ["self"] if value is errors[-1] else None
        if self._left < (1 if isinstance(value, BaseException) else len(value)):
            return None
        self._enclosing.append(value)
        try:
            return self._container(value)
        finally:
            self._enclosing.pop()

    def _container(self, value: Any) -> Part | None:
        if isinstance(value, BaseException):
            message = message_of(value)
            state = (*enumerate(arguments_of(value)), *(vars(value) | _unseen(value)).items())
            parts = {"fields": [[key, self.write(it, key)] for key, it in state], "lines": self.lines(value)}
            return ["error", header(value, message if self._shows(message) else type(value).__name__), parts]
        if not isinstance(value, dict):
            return ["list", [self.write(item) for item in value]]
        if all(isinstance(key, str) and (key.isidentifier() or self._shows(key)) for key in value):
            return ["dict", [[key, self.write(item)] for key, item in value.items()]]
        return None

    def _shows(self, value: Any) -> bool:
        return str(value) in self._shown or repr(value) in self._shown


class _Reader:
    def __init__(self) -> None:
        self._error: BaseException | None = None

    def error(
        self,
        record: values.Record,
        kind: Kind | None,
        parts: values.Record,
        arguments: Sequence[Any],
        attributes: Mapping[str, Any],
    ) -> BaseException:
        numbered = {key: self.read(part) for key, part in parts["fields"] if isinstance(key, int)}
        error = None
        if parts["lines"] and _is_pydantic(kind):
            with suppress(Exception):
                error = self._pydantic(kind, *parts["lines"])
        if error is None:
            error = _build(record, kind, list({**dict(enumerate(arguments)), **numbered}.values()), attributes)
        self._error = error
        for key, part in parts["fields"]:
            if isinstance(key, str):
                _restore(error, key, self.read(part))
        return error

    def read(self, part: Part) -> Any:
        match part:
            case ["value", value]:
                return value
            case ["list", items]:
                return [self.read(item) for item in items]
            case ["dict", items]:
                return {key: self.read(item) for key, item in items}
            case ["error", record, parts]:
                return _Reader().error(record, class_of(record), parts, (), {})
            case ["self"] if self._error is not None:
                return self._error
            case ["remnant", text, statuses]:
                remnant = Remnant(text)
                vars(remnant).update(statuses)
                return remnant
        return _Withheld("<not kept>")

    def _pydantic(self, kind: Any, title: str, mode: str, lines: list[values.Record]) -> Any:
        custom: Any = error_classes.loaded(_PYDANTIC, "PydanticCustomError")
        details = []
        for line in lines:
            context = self.read(line["ctx"])
            context = context if isinstance(context, dict) else None
            detail = {"type": line["type"], "loc": tuple(line["loc"]), "input": self.read(line["input"])}
            known = {**detail, "ctx": context} if context else detail
            with suppress(Exception):
                if kind.from_exception_data(title, [known], mode).errors()[0]["msg"] == line["msg"]:
                    details.append(known)
                    continue
            details.append({**detail, "type": custom(line["type"], line["msg"], context)})
        hides_input = any(isinstance(detail["input"], Remnant) for detail in details)
        return kind.from_exception_data(title, details, mode, hide_input=hides_input)


def _restore(error: BaseException, name: str, value: Any) -> None:
    """Sets a slot or an entry of `__dict__`, and runs no setter."""
    slot = inspect.getattr_static(type(error), name, None)
    if not isinstance(slot, MemberDescriptorType):
        vars(error)[name] = value
        return
    with suppress(AttributeError, TypeError):  # a class in C may have read-only slots
        slot.__set__(error, value)
