"""Patches to Celery's own classes, which act for apps that have a Vega. Celery has no signal or setting for these."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache, partial, wraps
from inspect import getattr_static
from typing import Any

import celery
from celery import Celery, Task, chord, group
from celery.app.control import Control
from celery.utils.functional import maybe_list
from kombu import Producer

from vega_celery.calls import flow, revoking
from vega_celery.calls.composing import Recorder
from vega_celery.lifecycle.drafts import new_id
from vega_celery.runtime import ambient, celery_private, time_limits
from vega_celery.runtime.broker import messages
from vega_celery.runtime.celery_results import inheriting, signatures
from vega_celery.runtime.settings import is_tracked_by_name

logger = logging.getLogger("vega_celery")

_TRACK_IT = "decorate the task with @vega.task and call its delay(), or send it inside ctx.step"


def install(app: Celery[Any]) -> None:
    _patch_classes()
    # A sender that the app has already made did not go through the patched class.
    amqp = vars(app).get("amqp")
    if amqp is not None and "send_task_message" in vars(amqp):
        amqp.send_task_message = _wrap_sender(app, amqp.send_task_message)


@cache
def _patch_classes() -> None:
    celery_private.wrap_task_senders(_wrap_sender)
    _send_copies()
    _store_revokes()
    _refuse_in_workflows()


class _FinishingProducer:
    """Wraps a producer, so that `finish` sees a task's headers after every override and signal receiver."""

    def __init__(self, producer: Producer, finish: Callable[[dict[str, Any]], None]) -> None:
        self._producer = producer
        self._finish = finish

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        if "task" in (options.get("headers") or ()):
            self._finish(options["headers"])
        return self._producer.publish(body, **options)


def _wrap_sender(app: Celery[Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the app's `amqp.send_task_message`, unless it is wrapped already."""
    if hasattr(original, "vega_original"):
        return original

    def send_task_message(producer: Any, name: str, message: Any, *args: Any, **options: Any) -> Any:
        if isinstance(producer, Recorder):
            producer.routed_to = options.get("queue")
        else:
            ambient.refuse_in_workflow(f"the untracked send of {name}", _TRACK_IT)
        if hasattr(app, "vega"):
            flow.refuse_with_no_row(name, options)
            is_by_name = not isinstance(producer, Recorder) and is_tracked_by_name(app, name)
            if is_by_name or inheriting.must_rewrite(options.get("headers")):
                producer = _FinishingProducer(producer, partial(_finish_headers, is_by_name))
        return original(producer, name, message, *args, **options)

    send_task_message.vega_original = original  # type: ignore[attr-defined]
    return send_task_message


def _finish_headers(is_by_name: bool, headers: dict[str, Any]) -> None:
    """Applies the inherited headers. For a task that is tracked by name, also adds the header that names the call."""
    inheriting.rewrite(headers)
    if is_by_name:
        predecessor = ambient.current().predecessor
        headers[messages.CALL_HEADER] = new_id() if predecessor is None else predecessor.call


def _send_copies() -> None:
    """Makes Celery send a copy of a canvas, since the ids that it leaves on one make the next send look like a repeat.

    5.7 leaves the last step's id on a chain, and 5.6 the members' ids on a chord. The copy also keeps threads apart.
    A chain's `id` still shows the id of its latest send.
    """
    chain = celery_private.Chain
    methods = [(chain, "run")]
    if celery.VERSION < (5, 7):
        methods += [(chord, "apply_async"), (group, "apply_async")]
    for canvas_class, name in methods:
        setattr(canvas_class, name, _on_a_copy(getattr(canvas_class, name)))
    chain.id = property(
        lambda self: self.options.get("task_id") or vars(self).get("last_sent_as"), getattr_static(chain, "id").__set__
    )


def _on_a_copy(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def send(self: Any, *args: Any, **options: Any) -> Any:
        if not hasattr(options.get("app") or self.app, "vega"):
            return original(self, *args, **options)
        copy = signatures.copy_of_structure(self)
        try:
            return original(copy, *args, **options)
        finally:
            self.last_sent_as = copy.options.get("task_id")

    return send


def _refuse_in_workflows() -> None:
    """Celery's own canvases make new ids at each send, and `apply` runs an untracked task in eager mode."""
    refused: list[tuple[type, str, str, str]] = [(Task, "apply", "an untracked task", _TRACK_IT)]
    for canvas_class, what, advice in (
        (celery_private.Chain, "a chain", "start each task and wait for it in turn, as in b.delay(a.delay().get())"),
        (group, "a group", "use vega.wait_all([...])"),
        (chord, "a chord", "use vega.wait_all([...], then=...)"),
    ):
        refused += [(canvas_class, name, what, advice) for name in ("apply_async", "apply")]
    for owner, name, what, advice in refused:
        setattr(owner, name, _refusing(getattr(owner, name), what, advice))


def _refusing(original: Callable[..., Any], what: str, advice: str) -> Callable[..., Any]:
    @wraps(original)
    def refusing(*args: Any, **options: Any) -> Any:
        ambient.refuse_in_workflow(what, advice)
        return original(*args, **options)

    return refusing


def _store_revokes() -> None:
    """Makes a revoke cancel the rows too. Celery's own is only a message, to the workers that are up."""
    original = Control.broadcast

    @wraps(original)
    def broadcast(control: Control, command: str, arguments: Any = None, *args: Any, **options: Any) -> Any:
        if command in ("revoke", "terminate") and hasattr(control.app, "vega"):
            ids = maybe_list({**(arguments or {}), **options}.get("task_id"))
            try:
                revoking.cancel(control.app.vega.runtime, ids, keeps_unknown=True)
            except Exception as error:
                time_limits.reraise(error)
                logger.warning("The revoke could not be stored, so only workers that are up will hear it: %r", error)
        return original(control, command, arguments, *args, **options)

    Control.broadcast = broadcast  # type: ignore[method-assign,assignment]
