"""From a call of a task, and the message that Celery composed for it, to its draft."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any
from uuid import UUID

from celery import Task
from celery.app.routes import MapRoute
from celery.result import AsyncResult
from celery.utils.functional import maybe_list
from celery.utils.saferepr import saferepr
from kombu.exceptions import EncodeError
from kombu.utils import json
from kombu.utils.encoding import safe_repr

from vega_celery.calls import keys, options
from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Draft, new_id
from vega_celery.lifecycle.errors import PayloadTooLarge
from vega_celery.runtime import celery_private, checks, codec
from vega_celery.runtime.broker import messages, routing
from vega_celery.runtime.broker.messages import CONTINUATIONS, Message
from vega_celery.runtime.celery_results import reporter, signatures
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.tracked import Arguments, TaskOptions

_LATER = "<the previous result"
"""Begins the first argument while a message is composed, if a join or a chain gives it later."""

TAKE_THE_RESULT = ("link", "chain", "chord")
_FOR_THE_REPORT = ("group_id", "group_index", "reply_to", "root_id")
_OF_A_NODE = ("task_id", "countdown", "eta", "parent_id", "chord_size")
OWN_OPTIONS = (*options.OF_A_CALL, *options.OF_ONE_SEND, *_OF_A_NODE, *CONTINUATIONS, *_FOR_THE_REPORT)
"""Options that belong to one node, so a join does not hand them down to its branches."""


def task_id_of(name: str, value: Any) -> str:
    if isinstance(value, AsyncResult):
        return str(value.id)
    if not isinstance(value, str):
        raise TypeError(f"{name} takes a handle or an id, not {checks.brief(value)}")
    return checks.identifier(name, value)


def node_columns(runtime: Runtime, given: Mapping[str, Any]) -> dict[str, Any]:
    """What tasks and joins have in common, but for the key and the canvas."""
    columns: dict[str, Any] = {}
    if (task_id := given.get("task_id")) is not None:
        columns["id"] = checks.identifier("task_id", str(task_id) if isinstance(task_id, UUID) else task_id)
    if (label := given.get("label")) is not None:
        if not isinstance(label, str):
            raise TypeError(f"label must be a string, not {checks.brief(label)}")
        columns["label"] = within_limit(runtime, "the label", values.from_text(label) or b"")
    if (meta := given.get("meta")) is not None:
        try:
            stored = json.dumps(meta).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(f"meta must be a JSON value: {error}") from None
        columns["meta"] = within_limit(runtime, "meta", stored)
    if (after := given.get("after")) is not None:
        many = after if isinstance(after, Iterable) and not isinstance(after, str | bytes | Mapping) else [after]
        columns["after"] = tuple(dict.fromkeys(task_id_of("after", one) for one in many))
    if given.get("countdown"):
        columns["delay"] = max(0.0, checks.seconds("countdown", given["countdown"], signed=True))
    elif given.get("eta") is not None:
        columns["due_at"] = routing.moment(runtime.app, "eta", given["eta"]).timestamp()
    options.check_links(given)
    return columns


def canvas_columns(runtime: Runtime, given: Mapping[str, Any], serializer: str, task_id: str | None) -> dict[str, Any]:
    """What Celery is owed when the task ends. It outlasts the arguments, and so has a copy of the custom headers."""
    canvas = {name: given[name] for name in CONTINUATIONS if given.get(name)}
    canvas |= {name: maybe_list(canvas[name]) for name in ("link", "link_error") if name in canvas}
    columns: dict[str, Any] = {}
    if canvas:
        # A chord counts its members by their group, so one that is sent under a new group is another call.
        sequel = signatures.digest(canvas, [given.get("group_index"), "chord" in canvas and given.get("group_id")])
        columns = {"continues": True, "has_next_step": "chain" in canvas or "chord" in canvas, "sequel": sequel}
        canvas["custom_headers"] = json.dumps(given.get("headers") or {})
    if given.get("embedded"):
        canvas["embedded"] = given["embedded"]
    if runtime.replies_by_message:
        canvas["reply_to"] = given.get("reply_to") or runtime.app.thread_oid
    if not canvas:
        return {}
    canvas |= {name: given[name] for name in _FOR_THE_REPORT if given.get(name) not in (None, "")}
    canvas["ignore_result"] = bool(given.get("ignore_result"))
    stored = within_limit(runtime, "the chain and links", codec.encode({**canvas, "task_id": task_id}, serializer))
    return {**columns, "canvas": stored, "reports": True}


def within_limit(runtime: Runtime, what: str, stored: bytes) -> bytes:
    limit = runtime.settings.max_payload_bytes
    if len(stored) > limit:
        raise PayloadTooLarge(f"{what} came to {len(stored)} bytes, and vega_max_payload_bytes is {limit}")
    return stored


class Drafter:
    """Drafts calls of one task with one set of options. Wrong options raise here, before anything is composed."""

    def __init__(
        self, runtime: Runtime, task: Any, given: dict[str, Any], is_branch: bool = False, is_fed: bool = False
    ) -> None:
        self.runtime, self.task, self.given, self.is_fed = runtime, task, given, is_fed
        self.is_branch = is_branch
        # No two joins have the same, or an override that locks on the arguments would take one for the other.
        self._later = f"{_LATER} {new_id()[:13]}>" if is_fed else None
        self._own: TaskOptions = task.vega_options
        self._serializer = given.get("serializer") or task.serializer
        self._node = node_columns(runtime, given)
        self.given_id: str | None = self._node.pop("id", None)
        if "key" not in given and self._own.key is None and (given.get("on_conflict") or given.get("key_limit")):
            raise ValueError(f"on_conflict and key_limit need a key, and {task.name} was given none")

    @property
    def has_key(self) -> bool:
        return self.given.get("key", self._own.key) is not None

    @property
    def stands_alone(self) -> bool:
        """Whether it has no id, key, dependency or canvas of its own, and no time but a countdown."""
        has_gate = self.has_key or self._node.get("after") or "due_at" in self._node
        return not (has_gate or self.given_id or any(self.given.get(name) for name in CONTINUATIONS))

    @property
    def is_uniform(self) -> bool:
        """Whether its calls can be written together, and are all routed alike."""
        routes_by_name = all(isinstance(route, MapRoute) for route in self.runtime.app.amqp.routes)
        is_by_arguments = type(self.task).shadow_name is not Task.shadow_name or self._own.key is not None
        is_plain = self.stands_alone and "delay" not in self._node and "router" not in self.given
        return is_plain and routes_by_name and not is_by_arguments

    def whole(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        args, kwargs = args or (), kwargs or {}
        if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping):
            raise TypeError(f"{self.task.name} needs its args as a list or tuple, and its kwargs as a dict")
        return ((self._later, *args) if self.is_fed else args), kwargs

    def without_later(self, args: Any) -> Any:
        if self.is_fed and not (args and isinstance(args[0], str) and args[0].startswith(_LATER)):
            raise ValueError(f"{self.task.name} gets its first argument later, so an override cannot move or change it")
        return args[1:] if self.is_fed else args

    def payload(self, args: Any, kwargs: Any) -> bytes:
        """For a call that is not composed."""
        args, kwargs = celery_private.prepared_arguments(self.task, *self.whole(args, kwargs), self._serializer)
        return self._limited(self._encode(self.without_later(args), kwargs, self._serializer))

    def digest(self, args: Any, kwargs: Any) -> bytes:
        """Stands for the arguments when a body runs again. Whatever an override adds to them may differ by then."""
        try:
            return self.payload(args, kwargs)
        except (EncodeError, TypeError, PayloadTooLarge):
            # An override may yet make them fit. If none does, the call raises.
            return hashlib.sha256(safe_repr((args, kwargs)).encode("utf-8", "surrogatepass")).digest()

    def draft(self, message: Message, called_with: tuple[Any, Any], limited: bool = True) -> Draft:
        runtime, task, headers = self.runtime, self.task, message.headers
        args, kwargs = self.without_later(message.body[0]), message.body[1]
        serializer = message.options.get("serializer") or self._serializer
        payload = self._encode(args, kwargs, serializer)
        with codec.trusting(payload):
            # Pickle gives back what it was given, and loading it can run any code.
            stored = (args, kwargs) if serializer == "pickle" else codec.decode(payload, runtime.accept, revive=False)
        canvas, priority = messages.canvas_of(message), message.options.get("priority")
        ignores_result = bool(headers.get("ignore_result"))
        columns = {
            "reports": reporter.is_needed(runtime, task, ignores_result),
            **{name: value for name, value in self._node.items() if name not in ("delay", "due_at")},
            **self._timing(headers.get("eta")),
            **canvas_columns(runtime, canvas, serializer, self.given_id),
            **self._key([stored, called_with]),
        }
        return Draft(
            headers["task"],
            headers["id"],
            payload=self._limited(payload) if limited else payload,
            options=messages.store(runtime.app, message, self.whole(*stored)),
            queue=routing.destination(runtime.app, message.options),
            priority=None if priority is None else min(checks.count("priority", priority), 255),
            shown=self.shown(args, kwargs),
            retries=headers.get("retries") or 0,
            max_recoveries=self._max_recoveries(),
            cascades=self._own.cascade_errors,
            keeps_result=self.is_branch or not ignores_result or any(canvas[it] for it in TAKE_THE_RESULT),
            takes_input=self.is_fed,
            ignores_result=ignores_result,
            **columns,
        )

    def shown(self, args: Any, kwargs: Any) -> bytes | None:
        if not self.runtime.settings.show_arguments:
            return None
        positional = self.given.get("argsrepr") or saferepr(tuple(args), 1024)
        return values.from_text(f"{positional} {self.given.get('kwargsrepr') or saferepr(kwargs, 1024)}")

    def _encode(self, args: Any, kwargs: Any, serializer: str) -> bytes:
        try:
            return codec.encode((args, kwargs), serializer)
        except EncodeError as error:
            raise EncodeError(
                f"the arguments of {self.task.name} cannot be serialised as {serializer}: {error}"
            ) from None

    def _limited(self, payload: bytes) -> bytes:
        return within_limit(self.runtime, f"the arguments of {self.task.name}", payload)

    def _timing(self, eta: str | None) -> dict[str, float]:
        """A countdown stays a span of time, for the database's clock to count. An override may have changed it."""
        if not eta:
            return {}
        due_at, delay = routing.moment(self.runtime.app, "eta", eta).timestamp(), self._node.get("delay")
        if delay is None:
            return {"due_at": due_at}
        left = max(0.0, due_at - self.runtime.app.now().timestamp())
        return {"delay": delay if abs(left - delay) < 1 else left}

    def _key(self, forms: list[Arguments]) -> dict[str, Any]:
        own, given = self._own, self.given
        key = given.get("key")
        if "key" not in given and own.key is not None:
            forms = [((keys.Pending(), *args) if self.is_fed else args, kwargs) for args, kwargs in forms]
            key = keys.from_arguments(own.key, self.task, forms, own.as_models)
        policy, limit = given.get("on_conflict"), given.get("key_limit")
        if limit is None and policy in (None, own.on_conflict, "queue"):
            limit = own.key_limit
        return keys.columns(key, policy or own.on_conflict, limit)

    def _max_recoveries(self) -> int:
        own, task, default = self._own, self.task, self.runtime.settings.max_recoveries
        if not own.by_name:
            return default if own.max_recoveries is None else own.max_recoveries
        if getattr(task, "retry_on_worker_lost", False) and task.max_retries is not None:
            return int(task.max_retries)
        return default if task.acks_late or getattr(task, "retry_on_worker_lost", False) else 0
