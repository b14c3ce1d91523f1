"""Python values and exceptions to their stored form and back, through kombu's serialisers."""

import base64
import copyreg
import json
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, cast

from kombu import serialization
from kombu.exceptions import EncodeError, SerializationError
from kombu.utils.encoding import safe_repr
from kombu.utils.json import register_type

from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import Failure, JoinFailed
from vega_celery.lifecycle.states import CancelReason
from vega_celery.runtime import time_limits
from vega_celery.settle.joins import failures
from vega_celery.store import database

Accept = Collection[str] | None

_MARK = "__vega_failure__"
_MAX_TEXT = 64 << 10
_MAX_STATE = 1 << 20
_MAX_MEMBERS = 1000
# After the shape come two flags (text or bytes; marked failures or none), the content type, and a newline.
_TEXT, _BYTES, _MARKED, _UNMARKED = b"t", b"b", b"!", b"."

_just_encoded: ContextVar[tuple[bytes | None, ...]] = ContextVar("vega_just_encoded", default=())


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was raised in a worker."""


class RemoteError(Exception):
    """The base of stand-ins for exception classes that this process has not loaded."""


@dataclass
class _Referred:
    """Reads a join's failures from its store. A process that has not opened that gets those that the error holds."""

    record: values.Record
    accept: Accept

    def __call__(self) -> list[Failure]:
        store = database.opened(self.record["refers"]["store"])
        found = self.record["failures"] if store is None else failures.referred_to(store.by_index, self.record)
        return [_failure(failure, self.accept) for failure in found]


def serialise(dumps_or_loads: Any, *arguments: Any) -> Any:
    try:
        return dumps_or_loads(*arguments)
    except SerializationError as error:
        time_limits.reraise(error)
        raise


def encode(value: Any, serializer: str) -> bytes:
    marks = _UNMARKED
    try:
        content_type, encoding, body = serialise(serialization.dumps, value, serializer)
    except EncodeError:
        marked = mark_failures(value)
        if marked is value:
            raise
        marks, (content_type, encoding, body) = _MARKED, serialise(serialization.dumps, marked, serializer)
    shape = values.PLAIN_DICT if isinstance(value, dict) else values.PLAIN
    form, data = (_TEXT, body.encode("utf-8", "surrogatepass")) if isinstance(body, str) else (_BYTES, body)
    return b"%b%b%b%b %b\n%b" % (shape, form, marks, content_type.encode(), encoding.encode(), data)


def decode(stored: bytes | None, accept: Accept, revive: bool = True) -> Any:
    shape = values.shape(stored)
    if stored is None or shape in (values.NONE, values.DROPPED, values.IGNORED):
        return None
    if values.is_plain(stored):
        head, _, data = stored.partition(b"\n")
        content_type, _, encoding = head[3:].decode().rpartition(" ")
        body = data.decode("utf-8", "surrogatepass") if head[1:2] == _TEXT else data
        if accept is not None and content_type not in accept and stored in _just_encoded.get():
            accept = [content_type]
        value = serialise(partial(serialization.loads, accept=accept), body, content_type, encoding)
        return revive_failures(value, accept) if revive and has_marks(stored) else value
    if shape == values.FAILURE:
        return _failure(json.loads(stored[1:]), accept)
    return _decode_merged(stored, accept)


def _decode_merged(stored: bytes, accept: Accept) -> Any:
    """Without recursion, since joins nest to any depth. A flat merge is filled once its parts are."""
    top: list[Any] = []
    stack: list[tuple[bytes, Any, Iterator[tuple[bytes, bytes]], bytes]] = [
        (values.LIST, top, iter([(b"", stored)]), b"")
    ]
    while True:
        shape, merged, parts, own_name = stack[-1]
        for name, part in parts:
            if (inner := values.shape(part)) in values.MERGED:
                stack.append((inner, [] if inner == values.LIST else {}, values.unpack(part), name))
                break
            _put(shape, merged, name, decode(part, accept))
        else:
            stack.pop()
            if not stack:
                return top[0]
            _put(*stack[-1][:2], own_name, merged)


def _put(shape: bytes, merged: Any, name: bytes, value: Any) -> None:
    if shape == values.LIST:
        merged.append(value)
    else:
        merged.update({json.loads(name): value} if shape == values.DICT else value)


@contextmanager
def trusting(*just_encoded: bytes | None) -> Iterator[None]:
    """A process may decode the very bytes that it has encoded, to send them, whatever it accepts from others."""
    token = _just_encoded.set(just_encoded)
    try:
        yield
    finally:
        _just_encoded.reset(token)


def is_encoded_as(stored: bytes, serializer: str) -> bool:
    return stored.startswith(f"{serialization.registry.name_to_type.get(serializer)} ".encode(), 3)  # type: ignore[attr-defined]


def has_marks(stored: bytes) -> bool:
    return stored[2:3] == _MARKED


def mark_failures(value: Any) -> Any:
    """The value with each `Failure` as a plain dict, or the same object if it holds none."""
    with suppress(RecursionError):
        return _replace(value, lambda it: {_MARK: _dump_failure(it)} if isinstance(it, Failure) else it)
    return value


def revive_failures(value: Any, accept: Accept) -> Any:
    return _replace(
        value,
        lambda it: _failure(json.loads(it[_MARK]), accept) if isinstance(it, dict) and _MARK in it else it,
    )


def _replace(value: Any, change: Any) -> Any:
    changed = change(value)
    if changed is not value or not isinstance(value, dict | list | tuple):
        return changed
    old = list(value.values() if isinstance(value, dict) else value)
    new = [_replace(item, change) for item in old]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else new


def encode_error(error: BaseException, serializer: str, raised: BaseException | None = None) -> bytes:
    """Never fails: what the serialiser refuses is stored as its `repr`. The traceback may be that of `raised`."""
    remote = "".join(traceback.format_exception(raised or error))
    return values.to_json({**_record(error, serializer), "traceback": remote[-_MAX_TEXT:]})


def decode_error(stored: bytes, accept: Accept) -> BaseException:
    return _rebuild(json.loads(stored), accept)


def traceback_of(stored: bytes | None) -> str | None:
    return None if stored is None else json.loads(stored).get("traceback")


def _message(error: BaseException) -> str:
    try:
        return str(error)[:_MAX_TEXT]
    except Exception:
        return safe_repr(error.args)[:_MAX_TEXT]


def _record(error: BaseException, serializer: str, room: int = _MAX_MEMBERS) -> values.Record:
    record = values.error_record(type(error), _message(error))
    if isinstance(error, JoinFailed):
        if isinstance(error.read_failures, _Referred):
            return {**record, **{name: error.read_failures.record[name] for name in ("failures", "refers")}}
        return {**record, "failures": [json.loads(_dump_failure(failure)) for failure in error.failures]}
    if members := _members(error)[:room]:
        each = room // max(len(members), 2)
        record["members"] = [_record(member, serializer, each) for member in members]

    def storable(value: Any) -> Any:
        with suppress(Exception):
            if len(encode(value, serializer)) <= _MAX_STATE:
                return value
        return safe_repr(value)[:_MAX_TEXT]

    with suppress(Exception):
        # OSError keeps its file name outside `args`, and shows it only here.
        arguments = error.__reduce__()[1] if isinstance(error, OSError) else error.args
        arguments = [error.message] if members else arguments  # type: ignore[attr-defined]
        attributes = {name: storable(value) for name, value in vars(error).items()}
        state = encode([[storable(argument) for argument in arguments], attributes], serializer)
        record["state"] = base64.b64encode(state).decode()
    return record


def _members(error: BaseException) -> list[BaseException]:
    """By name, since on Python 3.10 exception groups come from a backport."""
    is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)
    return list(error.exceptions) if is_group else []  # type: ignore[attr-defined]


def _rebuild(record: values.Record, accept: Accept) -> BaseException:
    kind = _loaded_class(record["module"], record["type"])
    arguments, attributes = [record["message"]], {}
    if kind is not None and "state" in record:
        with suppress(Exception):
            arguments, attributes = decode(base64.b64decode(record["state"]), accept)
    if "members" in record:
        error = _group(kind, str(arguments[0]), [_rebuild(member, accept) for member in record["members"]])
    else:
        error = None if kind is None else _instance(kind, arguments)
    if error is None:
        error = _stand_in(record, kind)
    vars(error).update(attributes)
    if isinstance(error, JoinFailed) and "refers" in record:
        error.read_failures = _Referred(record, accept)
    elif isinstance(error, JoinFailed):
        error.failures = [_failure(failure, accept) for failure in record.get("failures", ())]
    if record.get("traceback"):
        error.__cause__ = RemoteTraceback(f"\n{record['traceback']}".rstrip())
    return error


def _stand_in(record: values.Record, kind: type[BaseException] | None) -> BaseException:
    """For a class that is not loaded, or cannot be made from Python. It keeps the name, and any built-in base."""
    name, names = record["type"].rpartition(".")[2], {"__module__": record["module"], "__qualname__": record["type"]}
    for base in kind.__mro__ if kind else ():
        if base.__module__ == "builtins":
            with suppress(Exception):
                return cast(BaseException, type(name, (RemoteError, base), names)(record["message"]))
    return cast(BaseException, type(name, (RemoteError,), names)(record["message"]))


def _group(kind: type[BaseException] | None, message: str, members: list[BaseException]) -> BaseException | None:
    """A group whose own class cannot be made is still a group, so that `except*` finds its members."""
    for candidate in filter(None, (kind, _loaded_class("builtins", "BaseExceptionGroup"))):
        if (group := _instance(candidate, [message, members])) is not None:
            return group
    return None


def _instance(kind: type[BaseException], arguments: list[Any]) -> BaseException | None:
    """An `__init__` need not take the `args` that it leaves, so they are set again, or it is passed by."""
    try:
        error = kind(*arguments)
    except Exception:
        try:
            error = kind.__new__(kind)
        except Exception:
            return None
    if not isinstance(error, OSError) or error.errno is None:
        error.args = tuple(arguments)
    return error


def _loaded_class(module: str, name: str) -> type[BaseException] | None:
    """Stored names never cause an import, and only ever give an exception class."""
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    return found if isinstance(found, type) and issubclass(found, BaseException) else None


def _dump_failure(failure: Failure) -> str:
    error = None if failure.error is None else _record(failure.error, "json")
    return json.dumps({"branch": failure.branch, "task_id": failure.task_id, "error": error, "reason": failure.reason})


def _failure(record: values.Record, accept: Accept) -> Failure:
    error = None if record["error"] is None else _rebuild(record["error"], accept)
    return Failure(record["branch"], record["task_id"], error, record["reason"] and CancelReason(record["reason"]))


def _load_failure(dumped: str) -> Failure:
    return _failure(json.loads(dumped), ["application/json"])


register_type(Failure, "vega.failure", _dump_failure, _load_failure)
# An exception's own pickle often cannot be loaded again.
copyreg.pickle(Failure, lambda failure: (_load_failure, (_dump_failure(failure),)))
