"""Converts Python values and exceptions to their stored form and back, through kombu's serialisers."""

import base64
import copyreg
import json
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from kombu import serialization
from kombu.exceptions import EncodeError, SerializationError
from kombu.utils.encoding import safe_repr
from kombu.utils.json import register_type

from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import Failure, JoinFailed
from vega_celery.lifecycle.states import CancelReason
from vega_celery.runtime import error_classes, error_parts, time_limits
from vega_celery.runtime.error_classes import MAX_TEXT
from vega_celery.runtime.error_classes import RemoteError as RemoteError
from vega_celery.settle.joins import failures
from vega_celery.store import database

Accept = Collection[str] | None
"""The content types that may be decoded, as kombu's `loads` takes them."""

_FAILURE_KEY = "__vega_failure__"
_MAX_STATE = 1 << 20
_MAX_MEMBERS = 1000
# A plain value is stored as the shape byte, two flag bytes, "CONTENT_TYPE ENCODING", a newline, and the data.
# The first flag says whether the serialiser gave text or bytes.
_TEXT = b"t"
_BYTES = b"b"
# The second flag says whether `mark_failures` replaced failures in the value.
_MARKED = b"!"
_UNMARKED = b"."

_just_encoded: ContextVar[tuple[bytes | None, ...]] = ContextVar("vega_just_encoded", default=())


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was raised in a worker."""


@dataclass
class _Referred:
    """Reads a join's failures from the store that its error refers to.

    A process that has not opened that store gets only the failures that the stored error itself holds.
    """

    record: values.Record
    accept: Accept

    def __call__(self) -> list[Failure]:
        store = database.opened(self.record["refers"]["store"])
        found = self.record["failures"] if store is None else failures.referred_to(store.by_index, self.record)
        return [_rebuild_failure(failure, self.accept) for failure in found]


def serialise(dumps_or_loads: Callable[..., Any], *arguments: Any) -> Any:
    """Calls kombu's `dumps` or `loads`. A soft time limit that kombu has wrapped is raised as itself."""
    try:
        return dumps_or_loads(*arguments)
    except SerializationError as error:
        time_limits.reraise(error)
        raise


def encode(value: Any, serializer: str) -> bytes:
    """The stored form of a value. If the serialiser refuses the value, it is tried again with its failures marked."""
    marks = _UNMARKED
    try:
        content_type, encoding, body = serialise(serialization.dumps, value, serializer)
    except EncodeError:
        marked = mark_failures(value)
        if marked is value:
            raise
        marks = _MARKED
        content_type, encoding, body = serialise(serialization.dumps, marked, serializer)
    shape = values.PLAIN_DICT if isinstance(value, dict) else values.PLAIN
    if isinstance(body, str):
        form, data = _TEXT, body.encode("utf-8", "surrogatepass")
    else:
        form, data = _BYTES, body
    return b"%b%b%b%b %b\n%b" % (shape, form, marks, content_type.encode(), encoding.encode(), data)


def decode(stored: bytes | None, accept: Accept, revive: bool = True) -> Any:
    """The value of a stored form. Without `revive`, marked failures stay plain dicts."""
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
        return _rebuild_failure(json.loads(stored[1:]), accept)
    return _decode_merged(stored, accept)


def _decode_merged(stored: bytes, accept: Accept) -> Any:
    """Decodes a join's merged value without recursion, since joins nest to any depth.

    A nested value is added to its container only once it is complete, since a flat merge copies its items.
    """
    top: list[Any] = []
    # Each entry is a value that is being filled: its shape, the value, its remaining parts, its name in its container.
    stack: list[tuple[bytes, Any, Iterator[tuple[bytes, bytes]], bytes]] = [
        (values.LIST, top, iter([(b"", stored)]), b"")
    ]
    while True:
        shape, merged, parts, own_name = stack[-1]
        for name, part in parts:
            if (inner := values.shape(part)) in values.MERGED:
                stack.append((inner, [] if inner == values.LIST else {}, values.unpack(part), name))
                break
            _add_part(shape, merged, name, decode(part, accept))
        else:
            stack.pop()
            if not stack:
                return top[0]
            outer_shape, outer_merged, _, _ = stack[-1]
            _add_part(outer_shape, outer_merged, own_name, merged)


def _add_part(shape: bytes, merged: Any, name: bytes, value: Any) -> None:
    if shape == values.LIST:
        merged.append(value)
    elif shape == values.DICT:
        merged[json.loads(name)] = value
    else:
        merged.update(value)


@contextmanager
def trusting(*just_encoded: bytes | None) -> Iterator[None]:
    """Inside the block, these bytes are decoded whatever `accept` says.

    A process may decode the very bytes that it has encoded, to send them, whatever it accepts from others.
    """
    token = _just_encoded.set(just_encoded)
    try:
        yield
    finally:
        _just_encoded.reset(token)


def is_encoded_as(stored: bytes, serializer: str) -> bool:
    """Whether a plain stored value has the content type of this serialiser."""
    content_type = serialization.registry.name_to_type.get(serializer)  # type: ignore[attr-defined]
    return stored.startswith(f"{content_type} ".encode(), 3)


def has_marks(stored: bytes) -> bool:
    """Whether a plain stored value holds failures that `mark_failures` made into dicts."""
    return stored[2:3] == _MARKED


def mark_failures(value: Any) -> Any:
    """The value with each `Failure` as a plain dict, or the same object if it holds none."""
    with suppress(RecursionError):
        return _map_nested(value, _mark_if_failure)
    return value


def _mark_if_failure(item: Any) -> Any:
    return {_FAILURE_KEY: _dump_failure(item)} if isinstance(item, Failure) else item


def revive_failures(value: Any, accept: Accept) -> Any:
    """Undoes `mark_failures`."""

    def revive_if_marked(item: Any) -> Any:
        if isinstance(item, dict) and _FAILURE_KEY in item:
            return _rebuild_failure(json.loads(item[_FAILURE_KEY]), accept)
        return item

    return _map_nested(value, revive_if_marked)


def _map_nested(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` throughout nested dicts, lists and tuples. A container is copied only if an item changes."""
    changed = change(value)
    if changed is not value or not isinstance(value, dict | list | tuple):
        return changed
    old = list(value.values() if isinstance(value, dict) else value)
    new = [_map_nested(item, change) for item in old]
    if all(old_item is new_item for old_item, new_item in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else new


def encode_error(error: BaseException, serializer: str, raised: BaseException | None = None) -> bytes:
    """The stored form of an exception, with the traceback of `raised` if that is given.

    It never fails: whatever the serialiser refuses is stored as its `repr`.
    """
    remote = "".join(traceback.format_exception(raised or error))
    return values.to_json({**_error_record(error, serializer), "traceback": remote[-MAX_TEXT:]})


def decode_error(stored: bytes, accept: Accept) -> BaseException:
    return _rebuild_error(json.loads(stored), accept)


def traceback_of(stored: bytes | None) -> str | None:
    return None if stored is None else json.loads(stored).get("traceback")


def _error_record(error: BaseException, serializer: str, max_members: int = _MAX_MEMBERS) -> values.Record:
    """The exception as a dict for JSON. `max_members` limits an exception group, and nested groups share it."""
    record = error_parts.header(error, error_classes.message_of(error))
    if isinstance(error, JoinFailed):
        if isinstance(read := getattr(error, "read_failures", None), _Referred):
            referred = read.record
            return {**record, "failures": referred["failures"], "refers": referred["refers"]}
        return {**record, "failures": [json.loads(_dump_failure(failure)) for failure in error.failures]}
    if members := _group_members(error)[:max_members]:
        max_each = max_members // max(len(members), 2)
        record["members"] = [_error_record(member, serializer, max_each) for member in members]

    refused: dict[int | str, Any] = {}

    def storable(key: int | str, value: Any) -> Any:
        with suppress(Exception):
            if len(encode(value, serializer)) <= _MAX_STATE:
                with suppress(RecursionError):
                    if error_parts.holds_remnant(value):
                        refused[key] = value
                return value
        if not (isinstance(key, int) and issubclass(type(value), BaseException)):  # that stays text, as in Celery
            refused[key] = value
        return safe_repr(value)[:MAX_TEXT]

    with suppress(Exception):
        arguments = [error.message] if members else error_parts.arguments_of(error)  # type: ignore[attr-defined]
        arguments = [storable(index, argument) for index, argument in enumerate(arguments)]
        attributes = {name: storable(name, value) for name, value in vars(error).items()}
        record["state"] = base64.b64encode(encode([arguments, attributes], serializer)).decode()
        if (parts := error_parts.describe(error, refused, record["message"])) and len(parts) <= _MAX_STATE:
            record["parts"] = parts
    return record


def _group_members(error: BaseException) -> list[BaseException]:
    """The members of an exception group, or none. The class is matched by name, since 3.10 has only a backport."""
    is_group = any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__)
    return list(error.exceptions) if is_group else []  # type: ignore[attr-defined]


def _rebuild_error(record: values.Record, accept: Accept) -> BaseException:
    kind = error_parts.class_of(record)
    arguments = record.get("arguments") or [record["message"]]
    attributes: dict[str, Any] = {}
    if "state" in record and (kind is not None or "lineage" in record):
        with suppress(Exception):
            arguments, attributes = decode(base64.b64decode(record["state"]), accept)
    if "members" in record:
        arguments = [str(arguments[0]), [_rebuild_error(member, accept) for member in record["members"]]]
    error = error_parts.rebuild(record, kind, arguments, attributes)
    # A group whose own class cannot be made is still a group, so that `except*` finds its members.
    if "members" in record and not _group_members(error):
        error = error_parts.rebuild(
            record, error_classes.loaded("builtins", "BaseExceptionGroup"), arguments, attributes
        )
    if isinstance(error, JoinFailed) and "refers" in record:
        error.read_failures = _Referred(record, accept)
    elif isinstance(error, JoinFailed):
        error.failures = [_rebuild_failure(failure, accept) for failure in record.get("failures", ())]
    if record.get("traceback"):
        object.__setattr__(error, "__cause__", RemoteTraceback(f"\n{record['traceback']}".rstrip()))
    return error


def _dump_failure(failure: Failure) -> str:
    error = None if failure.error is None else _error_record(failure.error, "json")
    return json.dumps({"branch": failure.branch, "task_id": failure.task_id, "error": error, "reason": failure.reason})


def _rebuild_failure(record: values.Record, accept: Accept) -> Failure:
    error = None if record["error"] is None else _rebuild_error(record["error"], accept)
    reason = CancelReason(record["reason"]) if record["reason"] else record["reason"]
    return Failure(record["branch"], record["task_id"], error, reason)


def _load_failure(dumped: str) -> Failure:
    """Stored pickles name this function, so it must keep its name and its module."""
    return _rebuild_failure(json.loads(dumped), ["application/json"])


register_type(Failure, "vega.failure", _dump_failure, _load_failure)
# A `Failure` is pickled as its JSON, since the pickle of the exception in it often cannot be loaded again.
copyreg.pickle(Failure, lambda failure: (_load_failure, (_dump_failure(failure),)))
