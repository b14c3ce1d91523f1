"""Celery's `Request` for a tracked task, in the worker's main process.

This is where Celery learns of every ending that does not come from the body: a revoke, a time limit, a lost process.
Nothing here touches the database, which would hold up the consumer. Each write is queued as a deferred write.
"""

from __future__ import annotations

import logging
import math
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
from vega_celery.worker import claiming, main_process, sources

if TYPE_CHECKING:
    from datetime import datetime

    from billiard.einfo import ExceptionInfo
    from kombu import Message

    _Request: Any
else:
    from celery.worker.request import Request as _Request

logger = logging.getLogger("vega_celery")

_HOOK_SECONDS = 30  # at a hard time limit, Celery runs the task's hooks before it kills the process


class TrackedRequest(celery_private.Request, _Request):  # type: ignore[misc]
    _skips_backend = False
    _lingers_until = 0.0
    header: VegaHeader | None = None

    def __init__(self, message: Message, *args: Any, **kwargs: Any) -> None:
        super().__init__(message, *args, **kwargs)
        self.main = main_process.of(self.app)
        self.header = VegaHeader.of(self.request_dict)
        self.token = os.urandom(8).hex()  # names this delivery of the message
        self.received_at = time.monotonic()
        # A message with no vega header gets its row when the pool adopts it, unless it is a broadcast.
        self.has_row = self.header is not None or not self._is_broadcast()
        if self.has_row:
            claimant = Claimant(
                self.token, self.main.id, self.hostname, self._is_monitored(), sources.queue_of(message)
            )
            self.request_dict["properties"] = {
                **self.request_dict["properties"],
                claiming.CLAIMANT: tuple(claimant),
                SERIALIZER: registry.type_to_name.get(message.content_type),
            }
        self.main.deliveries.receive(self)
        # Celery replaces `on_success` in a subclass of its own, so only an instance attribute can override it.
        self.on_success = self._on_returned

    def _is_monitored(self) -> bool:
        """Whether this worker sends events for the task, or a parcel's branches. Flower turns them on at run time."""
        task = self.app.tasks.get(self.header.carries) if self.header and self.header.carries else self.task
        eventer = self.eventer
        sends_task_events = eventer and eventer.enabled and (not eventer.groups or "task" in eventer.groups)
        return bool(sends_task_events and task is not None and task.send_events)

    def _is_broadcast(self) -> bool:
        exchange = self.delivery_info.get("exchange")
        driver = self.main.runtime.broker.driver
        return self.request_dict.get(CALL_HEADER) == BROADCAST or routing.is_broadcast(self.app, exchange, driver)

    @property
    def eta(self) -> datetime | None:
        """None for a tracked message: it was sent when due by the database's clock, whatever this worker's says."""
        return None if self.header is not None else super().eta

    @property
    def store_errors(self) -> bool:
        return not self._skips_backend and super().store_errors

    @property
    def may_linger(self) -> bool:
        """Whether the body was told to stop and the pool has not seen it end: it may clean up, or miss the signal."""
        return time.monotonic() < self._lingers_until

    def _note_signal(self) -> None:
        if self.main.deliveries.request(self.token) is not None:  # a green pool may have seen the end already
            self._lingers_until = math.inf

    def revoked(self) -> Any:
        if self.header is not None and self.header.is_rerun:
            # The entry may be for an earlier run under this id. A revoke of this run is stored in its row.
            state.revoked.discard(self.id)
        was_revoked = self.id in state.revoked
        is_dropped = super().revoked()
        if self.header is not None and not was_revoked:
            # Celery notes an expiry as a revoke of the id. This message may be a late copy of an earlier one, and
            # then a workflow's next message, or a retry's, must still run.
            state.revoked.discard(self.id)
        return is_dropped

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self.main.deliveries.begin(self)
        if self.header is not None and self.header.has_fair_key:
            self.main.free_place()
        super().on_accepted(pid, time_accepted)

    def reject(self, requeue: bool = False) -> None:
        if self.time_start is None and not requeue and not self.acknowledged:
            self.main.deferred_writes.end(self, ValueError("the worker rejected its message before it could run"))
        super().reject(requeue)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self.main.deferred_writes.end(self, TimeLimitExceeded(timeout), celery_reports=True)
        super().on_timeout(soft, timeout)

    def on_failure(self, exc_info: ExceptionInfo, send_failed_event: bool = True, return_ok: bool = False) -> Any:
        error = error_of(exc_info)
        is_out_of_time = isinstance(error, TimeLimitExceeded) and not return_ok  # the pool says no more of such a task
        self._lingers_until = time.monotonic() + _HOOK_SECONDS if is_out_of_time else 0.0
        was_cut_off = isinstance(error, Terminated) and self.was_cancelled
        is_lost = isinstance(error, WorkerLostError | SystemExit | KeyboardInterrupt) and not return_ok
        if self.has_row and return_ok and isinstance(error, WorkerLostError):
            # The body raised this error, and its process has reported the failure. Celery would report it again.
            self.main.deliveries.finish(self)
            state.task_ready(self)
            self.send_event("task-failed", exception=repr(error), traceback=exc_info.traceback)
            return self.acknowledge()
        if self.has_row and (was_cut_off or is_lost) and not self.was_revoked:
            # Celery would call the task failed. The row decides whether the task fails or runs again.
            logger.error("Task %s[%s] lost its process: %r", self.name, self.id, error)
            self.main.deferred_writes.recover(self, error, was_cancelled=self.was_cancelled)
            state.task_ready(self)
            return self.acknowledge()
        if not return_ok and not isinstance(error, Terminated):
            self.main.deferred_writes.end(self, error, celery_reports=True)
        self.main.deliveries.finish(self)
        return super().on_failure(exc_info, send_failed_event, return_ok)

    def _on_returned(self, *args: Any, **kwargs: Any) -> Any:
        """Runs as `on_success`, and then calls the class's own method of that name."""
        del self.on_success
        self._lingers_until = 0.0
        self.main.hear_of_reports()
        self.main.deliveries.finish(self)
        return self.on_success(*args, **kwargs)

    def before_revoked(self, terminated: bool) -> None:
        if self.header is not None or (terminated and self.has_row):
            # The row's report tells the backend and the chord, once. This message may be a duplicate.
            self._skips_backend = True
            self.context.chord = None
        if terminated:
            self._note_signal()
        self.main.deferred_writes.end(self, error=None)

    def before_cancelled(self) -> None:
        if self.has_row:
            self._note_signal()
            lost = WorkerLostError("the worker cancelled it on losing its broker or shutting down")
            self.main.deferred_writes.recover(self, lost, was_cancelled=True)


def error_of(exc_info: ExceptionInfo) -> Any:
    """The exception in `exc_info`, without the wrapper that billiard puts around it."""
    error = exc_info.exception
    return error.exc if isinstance(error, ExceptionWithTraceback) else error


@cache
def tracked_request_class(given: type | str) -> type:
    """A task's `Request` class, given as a class or by name, with `TrackedRequest` mixed in."""
    base = symbol_by_name(given)  # type: ignore[arg-type]
    if issubclass(base, TrackedRequest):
        return base  # type: ignore[no-any-return]
    return TrackedRequest if base is _Request else type(base.__name__, (base, TrackedRequest), {})
