"""What changes in Celery's own classes, for apps that have a Vega. Celery has no signal or setting for any of it."""

import logging
from collections.abc import Callable
from functools import cache, partial, wraps
from inspect import getattr_static
from typing import Any

import celery
from celery import chord, group
from celery.app.control import Control
from celery.utils.functional import maybe_list

from vega_celery.calls import revoking
from vega_celery.calls.composing import Recorder
from vega_celery.lifecycle.drafts import new_id
from vega_celery.runtime import ambient, celery_private, time_limits
from vega_celery.runtime.broker import messages
from vega_celery.runtime.celery_results import inheriting, signatures
from vega_celery.runtime.settings import is_tracked_by_name

logger = logging.getLogger("vega_celery")


def install(app: Any) -> None:
    _patch_classes()
    amqp = vars(app).get("amqp")
    if amqp is not None and "send_task_message" in vars(amqp):
        amqp.send_task_message = _sender(app, amqp.send_task_message)


@cache
def _patch_classes() -> None:
    celery_private.wrap_task_senders(_sender)
    _send_copies()
    _store_revokes()


class _Finishing:
    """Around a producer, where it sees the headers after every override and receiver."""

    def __init__(self, producer: Any, finish: Callable[[dict[str, Any]], None]) -> None:
        self._producer, self._finish = producer, finish

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        if "task" in (options.get("headers") or ()):
            self._finish(options["headers"])
        return self._producer.publish(body, **options)


def _sender(app: Any, celerys: Any) -> Any:
    if hasattr(celerys, "celerys"):
        return celerys

    def send_task_message(producer: Any, name: str, message: Any, *args: Any, **options: Any) -> Any:
        if isinstance(producer, Recorder):
            producer.routed_to = options.get("queue")
        if hasattr(app, "vega"):
            is_named = not isinstance(producer, Recorder) and is_tracked_by_name(app, name)
            if is_named or inheriting.has_a_say(options.get("headers")):
                producer = _Finishing(producer, partial(_finish, is_named))
        return celerys(producer, name, message, *args, **options)

    send_task_message.celerys = celerys  # type: ignore[attr-defined]
    return send_task_message


def _finish(is_named: bool, headers: dict[str, Any]) -> None:
    inheriting.rewrite(headers)
    if is_named:
        predecessor = ambient.current().predecessor
        headers[messages.CALL_HEADER] = new_id() if predecessor is None else predecessor.call


def _send_copies() -> None:
    """Celery leaves ids on a canvas that it sends, and the next send would be taken for a repeat.

    5.7 leaves the last step's on a chain, and 5.6 the members' on a chord. So a copy is sent, which also keeps threads
    apart. A chain's `id` still shows the latest.
    """
    chain = celery_private.Chain
    kinds = [(chain, "run")] + [(chord, "apply_async"), (group, "apply_async")] * (celery.VERSION < (5, 7))
    for kind, name in kinds:
        setattr(kind, name, _on_a_copy(getattr(kind, name)))
    chain.id = property(
        lambda self: self.options.get("task_id") or vars(self).get("last_sent_as"), getattr_static(chain, "id").__set__
    )


def _on_a_copy(celerys: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(celerys)
    def send(self: Any, *args: Any, **options: Any) -> Any:
        if not hasattr(options.get("app") or self.app, "vega"):
            return celerys(self, *args, **options)
        copy = signatures.copy_of_structure(self)
        try:
            return celerys(copy, *args, **options)
        finally:
            self.last_sent_as = copy.options.get("task_id")

    return send


def _store_revokes() -> None:
    """Celery's revoke is a message to the workers that are up. It also cancels the rows, so that none need be."""
    celerys = Control.broadcast

    @wraps(celerys)
    def broadcast(control: Any, command: str, arguments: Any = None, *args: Any, **options: Any) -> Any:
        if command in ("revoke", "terminate") and hasattr(control.app, "vega"):
            ids = maybe_list({**(arguments or {}), **options}.get("task_id"))
            try:
                revoking.cancel(control.app.vega.runtime, ids, keeps_unknown=True)
            except Exception as error:
                time_limits.reraise(error)
                logger.warning("The revoke could not be stored, so only workers that are up will hear it: %r", error)
        return celerys(control, command, arguments, *args, **options)

    Control.broadcast = broadcast  # type: ignore[method-assign,assignment]
