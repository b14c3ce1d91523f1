"""A tracked message in the worker's main process, where Celery learns of everything that ends it without its body.

Nothing here touches the database, which would hold up the consumer: that is left to errands.
"""

import logging
import os
import time
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from billiard.einfo import ExceptionWithTraceback  # type: ignore[attr-defined]
from celery.exceptions import InvalidTaskError, Terminated, TimeLimitExceeded, WorkerLostError
from celery.utils.imports import symbol_by_name
from celery.worker import state
from kombu.serialization import registry  # type: ignore[attr-defined]

from vega_celery.runtime import celery_private, routing
from vega_celery.runtime.messages import BROADCAST, CALL_HEADER, HEADER, SERIALIZER, Stamp
from vega_celery.store.claims import Claimant
from vega_celery.worker import claiming, node

if TYPE_CHECKING:
    _Request: Any
else:
    from celery.worker.request import Request as _Request

logger = logging.getLogger("vega_celery")


class TrackedRequest(celery_private.Request, _Request):  # type: ignore[misc]
    _is_quiet = False
    stamp: Stamp | None = None

    def __init__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(message, *args, **kwargs)
        self.node = node.of(self.app)
        self.stamp = Stamp.of(self.request_dict)
        self.token, self.received_at = os.urandom(8).hex(), time.monotonic()
        self.has_row = self.stamp is not None or not self._is_broadcast()
        if self.has_row:
            self.request_dict["properties"] = {
                **self.request_dict["properties"],
                claiming.CLAIMANT: tuple(Claimant(self.token, self.node.id, self.hostname)),
                SERIALIZER: registry.type_to_name.get(message.content_type),
            }
        self.node.deliveries.receive(self)
        # Celery replaces `on_success` in a subclass of its own, which an instance's attribute outranks.
        self.on_success = self._on_returned

    def _is_broadcast(self) -> bool:
        exchange, driver = self.delivery_info.get("exchange"), self.node.runtime.publisher.driver
        return self.request_dict.get(CALL_HEADER) == BROADCAST or routing.is_broadcast(self.app, exchange, driver)

    @property
    def eta(self) -> Any:
        """A stamped message was sent when the database's clock said so, and this worker's has no say."""
        return None if self.stamp is not None else super().eta

    @property
    def store_errors(self) -> bool:
        return not self._is_quiet and super().store_errors

    def revoked(self) -> Any:
        if self.stamp is not None and self.stamp.is_rerun:
            state.revoked.discard(self.id)  # that may be an earlier run's. A revoke of this one is in its row.
        return super().revoked()

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self.node.deliveries.begin(self)
        super().on_accepted(pid, time_accepted)

    def reject(self, requeue: bool = False) -> None:
        if self.time_start is None and not requeue and not self.acknowledged:
            self.node.errands.end(self, ValueError("the worker rejected its message before it could run"))
        super().reject(requeue)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self.node.errands.end(self, TimeLimitExceeded(timeout), celery_reports=True)
        super().on_timeout(soft, timeout)

    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> Any:
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        was_cut_off = isinstance(error, Terminated) and self.was_cancelled
        is_lost = isinstance(error, WorkerLostError | SystemExit | KeyboardInterrupt) and not return_ok
        if self.has_row and return_ok and isinstance(error, WorkerLostError):
            # The body's own error, which its process has reported. Celery would do so again.
            self.node.deliveries.finish(self)
            state.task_ready(self)
            self.send_event("task-failed", exception=repr(error), traceback=exc_info.traceback)
            return self.acknowledge()
        if self.has_row and (was_cut_off or is_lost) and not self.was_revoked:
            # Celery would call the task failed. Whether it is, the row decides.
            logger.error("Task %s[%s] lost its process: %r", self.name, self.id, error)
            self.node.errands.recover(self, error, self.was_cancelled)
            state.task_ready(self)
            return self.acknowledge()
        if not return_ok and not isinstance(error, Terminated):
            self.node.errands.end(self, error, celery_reports=True)
        self.node.deliveries.finish(self)
        return super().on_failure(exc_info, send_failed_event, return_ok)

    def _on_returned(self, *args: Any, **kwargs: Any) -> Any:
        del self.on_success
        self.node.hear_of_reports()
        self.node.deliveries.finish(self)
        return self.on_success(*args, **kwargs)

    def before_revoked(self, terminated: bool) -> None:
        if self.stamp is not None or (terminated and self.has_row):
            # The row's report tells the backend and the chord, once. This message may be a duplicate.
            self._is_quiet, self.context.chord = True, None
        self.node.errands.end(self, None)

    def before_cancelled(self) -> None:
        if self.has_row:
            lost = WorkerLostError("the worker cancelled it on losing its broker or shutting down")
            self.node.errands.recover(self, lost, was_cancelled=True)


def leaving_stamped(handle: Callable[..., Any], app: Any) -> Callable[..., Any]:
    """For a task that this worker does not track. A worker that does will send the message again."""

    def checked(message: Any, body: Any, ack: Any, *rest: Any) -> Any:
        # While sends are plain, a worker that does not track is meant to run the retry of one that does.
        if HEADER not in (message.headers or ()) or not node.of(app).runtime.settings.track_sends:
            return handle(message, body, ack, *rest)
        logger.error(
            "Task %s[%s] is not run: its sender tracks it, and this worker does not. Give both the same vega_track.",
            *(message.headers.get(name) for name in ("task", "id")),
        )
        return ack(logger, ())

    return checked


def rejecting_malformed(handle: Callable[..., Any]) -> Callable[..., Any]:
    """A body that decodes to the wrong shape would kill the consumer, and each next one that it is sent to."""

    def checked(message: Any, body: Any, *callbacks: Any) -> Any:
        if body is None and HEADER in (message.headers or ()):
            parts = message.payload
            kinds = (list | tuple, dict, dict | None)
            if not isinstance(parts, list | tuple) or len(parts) != 3 or not all(map(isinstance, parts, kinds)):
                raise InvalidTaskError("the message's body is not [args, kwargs, options]")
        return handle(message, body, *callbacks)

    return checked


@cache
def tracked(given: Any) -> type:
    base = symbol_by_name(given)
    if issubclass(base, TrackedRequest):
        return base  # type: ignore[no-any-return]
    return TrackedRequest if base is _Request else type(base.__name__, (base, TrackedRequest), {})
