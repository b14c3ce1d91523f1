"""A tracked message in the worker's main process, where Celery learns of everything that ends it without its body.

Nothing here touches the database, which would hold up the consumer: that is left to errands.
"""

import logging
import os
import time
from functools import cache
from typing import TYPE_CHECKING, Any

from billiard.einfo import ExceptionWithTraceback  # type: ignore[attr-defined]
from celery.exceptions import Terminated, TimeLimitExceeded, WorkerLostError
from celery.utils.imports import symbol_by_name
from celery.worker import state
from kombu.serialization import registry  # type: ignore[attr-defined]

from vega_celery.runtime import celery_private
from vega_celery.runtime.broker import routing
from vega_celery.runtime.broker.messages import BROADCAST, CALL_HEADER, SERIALIZER, VegaHeader
from vega_celery.store.claims import Claimant
from vega_celery.worker import claiming, main_process

if TYPE_CHECKING:
    _Request: Any
else:
    from celery.worker.request import Request as _Request

logger = logging.getLogger("vega_celery")


class TrackedRequest(celery_private.Request, _Request):  # type: ignore[misc]
    _is_quiet = False
    header: VegaHeader | None = None

    def __init__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(message, *args, **kwargs)
        self.main = main_process.of(self.app)
        self.header = VegaHeader.of(self.request_dict)
        self.token, self.received_at = os.urandom(8).hex(), time.monotonic()
        self.has_row = self.header is not None or not self._is_broadcast()
        if self.has_row:
            self.request_dict["properties"] = {
                **self.request_dict["properties"],
                claiming.CLAIMANT: tuple(Claimant(self.token, self.main.id, self.hostname)),
                SERIALIZER: registry.type_to_name.get(message.content_type),
            }
        self.main.deliveries.receive(self)
        # Celery replaces `on_success` in a subclass of its own, which an instance's attribute outranks.
        self.on_success = self._on_returned

    def _is_broadcast(self) -> bool:
        exchange, driver = self.delivery_info.get("exchange"), self.main.runtime.broker.driver
        return self.request_dict.get(CALL_HEADER) == BROADCAST or routing.is_broadcast(self.app, exchange, driver)

    @property
    def eta(self) -> Any:
        """A stamped message was sent when the database's clock said so, and this worker's has no say."""
        return None if self.header is not None else super().eta

    @property
    def store_errors(self) -> bool:
        return not self._is_quiet and super().store_errors

    def revoked(self) -> Any:
        if self.header is not None and self.header.is_rerun:
            state.revoked.discard(self.id)  # that may be an earlier run's. A revoke of this one is in its row.
        return super().revoked()

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self.main.deliveries.begin(self)
        super().on_accepted(pid, time_accepted)

    def reject(self, requeue: bool = False) -> None:
        if self.time_start is None and not requeue and not self.acknowledged:
            self.main.deferred_writes.end(self, ValueError("the worker rejected its message before it could run"))
        super().reject(requeue)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self.main.deferred_writes.end(self, TimeLimitExceeded(timeout), celery_reports=True)
        super().on_timeout(soft, timeout)

    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> Any:
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        was_cut_off = isinstance(error, Terminated) and self.was_cancelled
        is_lost = isinstance(error, WorkerLostError | SystemExit | KeyboardInterrupt) and not return_ok
        if self.has_row and return_ok and isinstance(error, WorkerLostError):
            # The body's own error, which its process has reported. Celery would do so again.
            self.main.deliveries.finish(self)
            state.task_ready(self)
            self.send_event("task-failed", exception=repr(error), traceback=exc_info.traceback)
            return self.acknowledge()
        if self.has_row and (was_cut_off or is_lost) and not self.was_revoked:
            # Celery would call the task failed. Whether it is, the row decides.
            logger.error("Task %s[%s] lost its process: %r", self.name, self.id, error)
            self.main.deferred_writes.recover(self, error, self.was_cancelled)
            state.task_ready(self)
            return self.acknowledge()
        if not return_ok and not isinstance(error, Terminated):
            self.main.deferred_writes.end(self, error, celery_reports=True)
        self.main.deliveries.finish(self)
        return super().on_failure(exc_info, send_failed_event, return_ok)

    def _on_returned(self, *args: Any, **kwargs: Any) -> Any:
        del self.on_success
        self.main.hear_of_reports()
        self.main.deliveries.finish(self)
        return self.on_success(*args, **kwargs)

    def before_revoked(self, terminated: bool) -> None:
        if self.header is not None or (terminated and self.has_row):
            # The row's report tells the backend and the chord, once. This message may be a duplicate.
            self._is_quiet, self.context.chord = True, None
        self.main.deferred_writes.end(self, None)

    def before_cancelled(self) -> None:
        if self.has_row:
            lost = WorkerLostError("the worker cancelled it on losing its broker or shutting down")
            self.main.deferred_writes.recover(self, lost, was_cancelled=True)


@cache
def tracked(given: Any) -> type:
    base = symbol_by_name(given)
    if issubclass(base, TrackedRequest):
        return base  # type: ignore[no-any-return]
    return TrackedRequest if base is _Request else type(base.__name__, (base, TrackedRequest), {})
