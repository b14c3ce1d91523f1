"""Makes the draft of a task from its call, and from the message that Celery composed for that call."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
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
from vega_celery.calls.flow import FlowOptions
from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Draft, Policy, new_id
from vega_celery.lifecycle.errors import PayloadTooLarge
from vega_celery.runtime import aliases, celery_private, checks, codec
from vega_celery.runtime.broker import messages, routing
from vega_celery.runtime.broker.messages import CONTINUATIONS, Message
from vega_celery.runtime.celery_results import reporter, signatures
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.tracked import Arguments, Key, TaskOptions, Tracked

_MARKER_PREFIX = "<the previous result"
"""Begins the marker, which a message is composed with in place of a first argument that a join or chain gives later."""

TAKE_THE_RESULT = ("link", "chain", "chord")
"""The options whose signatures are called with the task's result."""

_FOR_THE_REPORT = ("group_id", "group_index", "reply_to", "root_id")
_OF_A_NODE = ("task_id", "countdown", "eta", "parent_id", "chord_size")
_OF_OURS = tuple(name for name in options.OF_A_CALL if name not in options.OF_A_THROTTLE)
OWN_OPTIONS = (*_OF_OURS, *options.OF_ONE_SEND, *_OF_A_NODE, *CONTINUATIONS, *_FOR_THE_REPORT)
"""Options that belong to one task or join, so a join does not hand them down to its branches."""


def task_id_of(name: str, value: Any) -> str:
    """The id in `value`, which is a handle or an id. `name` is the option to name in an error."""
    if isinstance(value, AsyncResult):
        return str(value.id)
    if not isinstance(value, str):
        raise TypeError(f"{name} takes a handle or an id, not {checks.brief(value)}")
    return checks.identifier(name, value)


def node_columns(runtime: Runtime, given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a draft that tasks and joins have in common, except for the key and the canvas."""
    if given.get("undo") is not None:
        raise TypeError(
            "undo= is for a step or a start that the body of a running @vega.workflow, started with delay(), makes "
            "itself. For the branches of a join, give the join compensate="
        )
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
        is_collection = isinstance(after, Iterable) and not isinstance(after, str | bytes | Mapping)
        dependencies = after if is_collection else [after]
        columns["after"] = tuple(dict.fromkeys(task_id_of("after", dependency) for dependency in dependencies))
    if given.get("countdown"):
        columns["delay"] = max(0.0, checks.seconds("countdown", given["countdown"], signed=True))
    elif given.get("eta") is not None:
        columns["due_at"] = routing.moment(runtime.app, "eta", given["eta"]).timestamp()
    options.check_links(given)
    return columns


def canvas_columns(runtime: Runtime, given: Mapping[str, Any], serializer: str, task_id: str | None) -> dict[str, Any]:
    """The fields of a draft that say what Celery must do when the task ends: links, chain, chord and reply.

    The canvas is kept for longer than the arguments, and so has its own copy of the custom headers.
    """
    canvas = {name: given[name] for name in CONTINUATIONS if given.get(name)}
    canvas |= {name: maybe_list(canvas[name]) for name in ("link", "link_error") if name in canvas}
    columns: dict[str, Any] = {}
    if canvas:
        # A chord counts its members by their group, so a member that is sent under a new group is another call.
        place = [given.get("group_index"), given.get("group_id") if "chord" in canvas else False]
        columns = {
            "continues": True,
            "has_next_step": "chain" in canvas or "chord" in canvas,
            "successors": signatures.successors(canvas),
            "sequel": signatures.digest(canvas, place),
            "former_sequels": () if task_id is None else signatures.former_digests(runtime.app, canvas, place),
        }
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
    return checks.size(what, stored, runtime.settings.max_payload_bytes)


class Drafter:
    """Drafts calls of one task with one set of options. Wrong options raise here, before anything is composed."""

    def __init__(
        self, runtime: Runtime, task: Tracked, given: dict[str, Any], is_part: bool = False, is_fed: bool = False
    ) -> None:
        """`is_part`: the task is part of a join. `is_fed`: a join or a chain gives its first argument later."""
        self.runtime = runtime
        self.task = task
        self.given = given
        self.is_fed = is_fed
        self.is_part = is_part
        # The marker is unique, or an override that locks on the arguments would confuse the calls of two joins.
        self._marker = f"{_MARKER_PREFIX} {new_id()[:13]}>" if is_fed else None
        self._task_options: TaskOptions = task.vega_options
        self._serializer = given.get("serializer") or task.serializer
        self._node_columns = node_columns(runtime, given)
        self.given_id: str | None = self._node_columns.pop("id", None)
        self.flow = FlowOptions(self._task_options, given)
        lacks_key = "key" not in given and self._task_options.key is None
        if lacks_key and (given.get("on_conflict") or given.get("key_limit")):
            raise ValueError(f"on_conflict and key_limit need a key, and {task.name} was given none")

    @property
    def has_key(self) -> bool:
        return self.given.get("key", self._task_options.key) is not None

    @property
    def stands_alone(self) -> bool:
        """Whether the call has no id, key, dependency, eta or canvas of its own. It may have a countdown."""
        return not self.has_key and self._stands_alone_but_for_key

    @property
    def _stands_alone_but_for_key(self) -> bool:
        has_gate = self._node_columns.get("after") or "due_at" in self._node_columns
        return not (has_gate or self.given_id or any(self.given.get(name) for name in CONTINUATIONS))

    @property
    def is_workflow(self) -> bool:
        return self._task_options.is_workflow

    @property
    def is_uniform(self) -> bool:
        """Whether calls with these options are all routed alike, and differ only in their arguments and keys."""
        routes_by_name = all(isinstance(route, MapRoute) for route in self.runtime.app.amqp.routes)
        has_own_shadow_name = type(self.task).shadow_name is not Task.shadow_name
        is_plain = self._stands_alone_but_for_key and "delay" not in self._node_columns and "router" not in self.given
        return is_plain and routes_by_name and not has_own_shadow_name

    @property
    def may_have_key(self) -> bool:
        return self.has_key or self._task_options.key is not None

    def with_marker(self, args: Any, kwargs: Any) -> Arguments:
        """Checks the types of the arguments. If the call is fed, puts the marker in front."""
        args = args or ()
        kwargs = kwargs or {}
        if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping):
            raise TypeError(f"{self.task.name} needs its args as a list or tuple, and its kwargs as a dict")
        if self.is_fed:
            args = (self._marker, *args)
        return args, kwargs

    def without_marker(self, args: Any) -> Any:
        if not self.is_fed:
            return args
        if not (args and isinstance(args[0], str) and args[0].startswith(_MARKER_PREFIX)):
            raise ValueError(f"{self.task.name} gets its first argument later, so an override cannot move or change it")
        return args[1:]

    def payload(self, args: Any, kwargs: Any) -> bytes:
        """The arguments as they are stored, made without composing a message."""
        args, kwargs = celery_private.prepared_arguments(self.task, *self.with_marker(args, kwargs), self._serializer)
        return self._limited(self._encode(self.without_marker(args), kwargs, self._serializer))

    def digest(self, args: Any, kwargs: Any) -> bytes:
        """The bytes that identify the arguments when a body runs again and repeats the call.

        They are made before any override sees the call, since what an override adds may differ between attempts.
        """
        try:
            return self.payload(args, kwargs)
        except (EncodeError, TypeError, PayloadTooLarge):
            # An override may yet make the arguments fit. If none does, the call raises later.
            return hashlib.sha256(safe_repr((args, kwargs)).encode("utf-8", "surrogatepass")).digest()

    def draft(self, message: Message, called_with: Arguments, enforce_size_limit: bool = True) -> Draft:
        """`called_with` has the arguments before they were serialised. `limited` enforces the limit on their size."""
        runtime = self.runtime
        headers = message.headers
        args = self.without_marker(message.body[0])
        kwargs = message.body[1]
        serializer = message.options.get("serializer") or self._serializer
        payload = self._encode(args, kwargs, serializer)
        stored = self._as_stored(payload, args, kwargs, serializer)
        canvas = messages.canvas_of(message)
        priority = message.options.get("priority")
        ignores_result = bool(headers.get("ignore_result"))
        from_arguments = partial(self._from_arguments, [stored, called_with])
        flow_columns = self.flow.columns(aliases.first_name(self.task), from_arguments)
        is_controlled = any(flow_columns.values()) and runtime.mode.controls_flow  # the mode is slow to look up
        columns = {
            "reports": reporter.is_needed(runtime, self.task, ignores_result),
            **{name: value for name, value in self._node_columns.items() if name not in ("delay", "due_at")},
            **self._timing(headers.get("eta")),
            **canvas_columns(runtime, canvas, serializer, self.given_id),
            **self._key(from_arguments),
            **(flow_columns if is_controlled else {}),
        }
        return Draft(
            self.task.name if headers["task"] in self._task_options.aliases else headers["task"],
            headers["id"],
            payload=self._limited(payload) if enforce_size_limit else payload,
            options=messages.store(runtime.app, message, self.with_marker(*stored)),
            queue=routing.destination(runtime.app, message.options),
            priority=None if priority is None else min(checks.count("priority", priority), 255),
            shown=self.shown(args, kwargs),
            retries=headers.get("retries") or 0,
            max_recoveries=self._max_recoveries(),
            cascades=self._task_options.cascade_errors,
            keeps_result=self.is_part or not ignores_result or any(canvas[name] for name in TAKE_THE_RESULT),
            takes_input=self.is_fed,
            is_workflow=self.is_workflow or None,
            ignores_result=ignores_result,
            **columns,
        )

    def like(self, template: Draft, args: Any, kwargs: Any) -> Draft:
        """The draft of a call with a key, from the draft of another call, and without composing a message."""
        payload = self.payload(args, kwargs)
        stored = self._as_stored(payload, args, kwargs, self._serializer)
        key_columns = self._key(partial(self._from_arguments, [stored, (args, kwargs)]))
        columns = {"key": None, "key_policy": None, "key_limit": None, **key_columns}
        return template.but(id=new_id(), payload=payload, shown=self.shown(args, kwargs), **columns)

    def shown(self, args: Any, kwargs: Any) -> bytes | None:
        """The arguments as text, under `vega_show_arguments`."""
        if not self.runtime.settings.show_arguments:
            return None
        positional = self.given.get("argsrepr") or saferepr(tuple(args), 1024)
        keywords = self.given.get("kwargsrepr") or saferepr(kwargs, 1024)
        return values.from_text(f"{positional} {keywords}")

    def _as_stored(self, payload: bytes, args: Any, kwargs: Any, serializer: str) -> Any:
        """The arguments as a worker will get them. A pickle is not loaded, since loading can run any code."""
        if serializer == "pickle":
            return args, kwargs
        with codec.trusting(payload):
            return codec.decode(payload, self.runtime.accept, revive=False)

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
        """`due_at` for an eta. A countdown stays a span of time, `delay`, for the database's clock to count."""
        if not eta:
            return {}
        due_at = routing.moment(self.runtime.app, "eta", eta).timestamp()
        delay = self._node_columns.get("delay")
        if delay is None:
            return {"due_at": due_at}
        # If the message's eta is a second or more from the caller's countdown, an override has changed the time.
        left = max(0.0, due_at - self.runtime.app.now().timestamp())
        return {"delay": delay if abs(left - delay) < 1 else left}

    def _from_arguments(self, forms: list[Arguments], option: str, key: Key) -> str | None:
        if self.is_fed:
            forms = [((keys.Pending(f"the {option} of {self.task.name}"), *args), kwargs) for args, kwargs in forms]
        return keys.from_arguments(option, key, self.task, forms, self._task_options.as_models)

    def _key(self, from_arguments: Callable[[str, Key], str | None]) -> dict[str, Any]:
        """The key's columns. Each option of the call takes the place of the decorator's."""
        declared = self._task_options
        given = self.given
        key = given.get("key")
        if "key" not in given and declared.key is not None:
            key = from_arguments("key", declared.key)
        policy = given.get("on_conflict")
        limit = given.get("key_limit")
        if limit is None and policy in (None, declared.on_conflict, "queue"):
            limit = declared.key_limit
        columns = keys.columns(key, policy or declared.on_conflict, limit)
        return {**columns, "aliases": aliases.of(self.task)} if columns.get("key_policy") == Policy.SHARE else columns

    def _max_recoveries(self) -> int:
        declared = self._task_options
        task = self.task
        default = self.runtime.settings.max_recoveries
        if not declared.by_name:
            return default if declared.max_recoveries is None else declared.max_recoveries
        # A task that is tracked by name is recovered only if its Celery options allow a second execution.
        if getattr(task, "retry_on_worker_lost", False) and task.max_retries is not None:
            return int(task.max_retries)
        return default if task.acks_late or getattr(task, "retry_on_worker_lost", False) else 0
