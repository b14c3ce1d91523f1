"""From a call of a task to its draft. Whatever is wrong with the call raises here, before anything is written."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from uuid import UUID

from celery import Task
from celery.app.routes import MapRoute
from celery.backends.base import DisabledBackend
from celery.result import AsyncResult
from celery.utils.functional import maybe_list
from celery.utils.saferepr import saferepr
from kombu.exceptions import EncodeError
from kombu.utils import json

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Draft
from vega_celery.lifecycle.errors import PayloadTooLarge
from vega_celery.runtime import checks, codec, keying, routing, tracing
from vega_celery.runtime.messages import CONTINUATIONS, HEADER

if TYPE_CHECKING:
    from vega_celery.runtime.core import Runtime

_TAKE_THE_RESULT = ("link", "chain", "chord")
_FOR_THE_REPORT = ("group_id", "group_index", "reply_to", "root_id")
_NODE = ("task_id", "label", "meta", "after", "countdown", "eta", "key", "on_conflict", "key_limit")
OWN_OPTIONS = (*_NODE, *CONTINUATIONS, *_FOR_THE_REPORT, "parent_id", "chord_size")
"""Options that belong to one node, so a join does not hand them down to its branches."""

# How one send is made, and what a retry copies from a delivery.
_NOT_STORED = (
    *(
        "producer",
        "publisher",
        "connection",
        "add_to_parent",
        "result_cls",
        "task_type",
        "retry",
        "retry_policy",
    ),
    *("redelivered", "is_eager", "throw", "loglevel", "logfile"),
)


@dataclass(frozen=True)
class TaskOptions:
    """What the decorator adds to Celery's options."""

    key: keying.Key = None
    on_conflict: str | None = None
    key_limit: int | None = None
    max_recoveries: int | None = None
    cascade_errors: bool = True
    by_name: bool = False  # tracked through `vega_track`, so it must behave as it did before


def is_tracked(task: Any) -> bool:
    return hasattr(task, "vega_options")


def task_id_of(name: str, value: Any) -> str:
    if isinstance(value, AsyncResult):
        return str(value.id)
    if not isinstance(value, str):
        raise TypeError(f"{name} takes a handle or an id, not {checks.brief(value)}")
    return checks.identifier(name, value)


def node_columns(runtime: "Runtime", options: Mapping[str, Any], serializer: str) -> dict[str, Any]:
    """What tasks and joins have in common, but for the key."""
    columns: dict[str, Any] = {}
    if (task_id := options.get("task_id")) is not None:
        columns["id"] = checks.identifier("task_id", str(task_id) if isinstance(task_id, UUID) else task_id)
    if (label := options.get("label")) is not None:
        if not isinstance(label, str):
            raise TypeError(f"label must be a string, not {checks.brief(label)}")
        columns["label"] = within_limit(runtime, "the label", values.from_text(label) or b"")
    if (meta := options.get("meta")) is not None:
        try:
            stored = json.dumps(meta).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(f"meta must be a JSON value: {error}") from None
        columns["meta"] = within_limit(runtime, "meta", stored)
    if (after := options.get("after")) is not None:
        many = after if isinstance(after, Iterable) and not isinstance(after, str | bytes | Mapping) else [after]
        columns["after"] = tuple(dict.fromkeys(task_id_of("after", one) for one in many))
    if options.get("countdown"):
        columns["delay"] = max(0.0, checks.seconds("countdown", options["countdown"], signed=True))
    elif options.get("eta") is not None:
        columns["due_at"] = routing.moment(runtime.app, "eta", options["eta"]).timestamp()
    return columns | _canvas_columns(runtime, options, serializer, columns.get("id"))


def _canvas_columns(
    runtime: "Runtime", options: Mapping[str, Any], serializer: str, task_id: str | None
) -> dict[str, Any]:
    canvas = {name: options[name] for name in CONTINUATIONS if options.get(name)}
    continues = bool(canvas)
    canvas |= {name: maybe_list(canvas[name]) for name in ("link", "link_error") if name in canvas}
    for name in ("link", "link_error"):
        if not all(isinstance(link, dict) for link in canvas.get(name, ())):
            raise TypeError(f"{name} takes a signature or a list of them, not {checks.brief(options[name])}")
    if runtime.replies_by_message:
        canvas["reply_to"] = options.get("reply_to") or runtime.app.thread_oid
    if not canvas:
        return {}
    canvas |= {name: options[name] for name in _FOR_THE_REPORT if options.get(name) is not None}
    canvas["ignore_result"] = bool(options.get("ignore_result"))
    stored = within_limit(runtime, "the chain and links", codec.encode({**canvas, "task_id": task_id}, serializer))
    return {"canvas": stored, "continues": continues, "reports": True}


def within_limit(runtime: "Runtime", what: str, stored: bytes) -> bytes:
    limit = runtime.settings.max_payload_bytes
    if len(stored) > limit:
        raise PayloadTooLarge(f"{what} came to {len(stored)} bytes, and vega_max_payload_bytes is {limit}")
    return stored


class Drafter:
    """Drafts calls of one task with one set of options."""

    def __init__(
        self,
        runtime: "Runtime",
        task: Any,
        options: Mapping[str, Any],
        is_branch: bool = False,
        is_fed: bool = False,
    ) -> None:
        self.task = task
        self._runtime, self._is_fed = runtime, is_fed
        self._own: TaskOptions = task.vega_options
        self._options = options = {"ignore_result": task.ignore_result, **task._get_exec_options(), **options}
        self._serializer = options.get("serializer") or runtime.app.conf.task_serializer
        self._message = _message_options(runtime, options)
        recoveries = 0 if self._own.by_name and not task.acks_late else self._own.max_recoveries
        ignores_result = bool(options["ignore_result"])
        reports = runtime.reports_events or (
            has_backend(task) and (not ignores_result or task.store_errors_even_if_ignored)
        )
        self._base = {
            "reports": bool(reports),
            **node_columns(runtime, options, self._serializer),
            "retries": checks.count("retries", options.get("retries") or 0),
            "max_recoveries": runtime.settings.max_recoveries if recoveries is None else recoveries,
            "cascades": self._own.cascade_errors,
            "keeps_result": is_branch or not ignores_result or any(options.get(it) for it in _TAKE_THE_RESULT),
            "takes_input": is_fed,
        }

    @property
    def is_uniform(self) -> bool:
        """Whether drafts differ in nothing but their arguments."""
        routes_by_name = all(isinstance(route, MapRoute) for route in self._runtime.app.amqp.routes)
        has_own_shadow = type(self.task).shadow_name is not Task.shadow_name
        return routes_by_name and not has_own_shadow and self._own.key is None and "router" not in self._options

    def draft(self, args: Any, kwargs: Any, limited: bool = True) -> Draft:
        task, options = self.task, self._options
        args, kwargs = args or (), kwargs or {}
        payload = self.payload(args, kwargs, limited)
        whole = (keying.Pending(), *args) if self._is_fed else args
        message = self._message
        if shadow := options.get("shadow") or (not self._is_fed and task.shadow_name(args, kwargs, options)):
            message = {**message, "shadow": shadow}
        stored, queue, priority = routing.route(self._runtime.app, task, args, kwargs, message)
        key = options["key"] if "key" in options else keying.from_arguments(self._own.key, task.run, whole, kwargs)
        policy, limit = options.get("on_conflict"), options.get("key_limit")
        if key is None and "key" not in options and self._own.key is None and (policy or limit):
            raise ValueError(f"on_conflict and key_limit need a key, and {task.name} was given none")
        if policy is None or policy == self._own.on_conflict or policy == "queue":
            limit = self._own.key_limit if limit is None else limit
        return Draft(
            task.name,
            payload=payload,
            options=stored,
            queue=queue,
            priority=priority,
            shown=self.shown(args, kwargs),
            **self._base,
            **keying.columns(key, policy or self._own.on_conflict, limit),
        )

    def payload(self, args: Any, kwargs: Any, limited: bool = True) -> bytes:
        task = self.task
        if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping):
            raise TypeError(f"{task.name} needs its args as a list or tuple, and its kwargs as a dict")
        if limited and task.typing and (check := getattr(task, "__header__", None)):
            check(*((None, *args) if self._is_fed else args), **kwargs)
        dump_models = getattr(task, "_dump_pydantic_arguments", None)
        if dump_models is not None and self._serializer != "pickle":
            args, kwargs = dump_models((None, *args) if self._is_fed else args, kwargs)
            args = args[self._is_fed :]
        try:
            stored = codec.encode((args, kwargs), self._serializer)
        except EncodeError as error:
            raise EncodeError(
                f"the arguments of {task.name} cannot be serialised as {self._serializer}: {error}"
            ) from None
        return within_limit(self._runtime, f"the arguments of {task.name}", stored) if limited else stored

    def shown(self, args: Any, kwargs: Any) -> bytes | None:
        if not self._runtime.settings.show_arguments:
            return None
        positional = self._options.get("argsrepr") or saferepr(tuple(args), 1024)
        return values.from_text(f"{positional} {self._options.get('kwargsrepr') or saferepr(kwargs, 1024)}")


def has_backend(owner: Any) -> bool:
    return not isinstance(owner.backend, DisabledBackend)


def _message_options(runtime: "Runtime", options: Mapping[str, Any]) -> dict[str, Any]:
    left_out = (*_NODE, *CONTINUATIONS, *_NOT_STORED, "retries")
    message = {name: value for name, value in options.items() if name not in left_out and value is not None}
    if isinstance(message.get("headers"), dict):
        message["headers"] = {name: value for name, value in message["headers"].items() if name != HEADER}
    if tracing.is_on() and isinstance(headers := message.get("headers", {}), dict):
        message["headers"] = {**headers, **tracing.current_headers()}
    if caller := runtime.app.current_worker_task:
        request = caller.request
        message.setdefault("parent_id", request.id)
        message.setdefault("root_id", request.root_id or request.id)
        if runtime.app.conf.task_inherit_parent_priority:
            message.setdefault("priority", (request.delivery_info or {}).get("priority"))
    return message
