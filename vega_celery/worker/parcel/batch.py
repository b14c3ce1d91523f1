"""Branches that one process has claimed together, each run as if it had come in a message of its own."""

import time
from collections import deque
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from billiard.einfo import ExceptionInfo
from celery.exceptions import WorkerLostError

from vega_celery.runtime import background, codec
from vega_celery.runtime.broker import messages
from vega_celery.runtime.broker.messages import PARCEL_SECONDS, VegaHeader
from vega_celery.runtime.cancel_signal import CancelWatch
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.outages import through_outage
from vega_celery.settle import recovery
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import parcels, stopwatch
from vega_celery.store.claims import Claim, Claimant
from vega_celery.store.parcels import Parcel
from vega_celery.store.unit_of_work import UnitOfWork
from vega_celery.worker import running
from vega_celery.worker.parcel import request as parcel_requests
from vega_celery.worker.parcel import successes
from vega_celery.worker.parcel.events import Events
from vega_celery.worker.parcel.request import HANDLING, Handling
from vega_celery.worker.parcel.status import ParcelStatus
from vega_celery.worker.pool.recycling import allowance


class Batch:
    """Whatever a slow branch holds up is written, or given back, beside it."""

    def __init__(self, runtime: Runtime, task: Any, request: dict[str, Any], header: VegaHeader, by: Claimant) -> None:
        """Make it before the claim, so that no ring of the bell is missed. `request` is the parcel's."""
        self._runtime, self._task, self._request, self._header = runtime, task, request, header
        self._board, self._watch = ParcelStatus(by.worker_id, by.token), CancelWatch(runtime.database, by.token)
        self._events = Events(runtime, by.hostname, Handling.of(request).sends_events)
        self._unstarted: deque[tuple[Claim, Any]] = deque()
        self._successes: deque[successes.ParcelAttempt] = deque()
        self._flushing = stopwatch.Lock()
        self._loaded: tuple[bytes | None, messages.Message, list[str]] | None = None
        self.given_back: list[Parcel] = []
        self.ran, self.seconds = 0, 0.0

    def run(self, claimed: list[tuple[Claim, Any]], may_go_on: Callable[[], bool], **links: Any) -> None:
        """Runs the first at least."""
        self._watch.claims = [claim for claim, _ in claimed]
        self._unstarted.extend(claimed[1:])
        together = len(claimed) > 1 and not successes.is_watched(self._task)
        if len(claimed) > 1:
            background.call_later(PARCEL_SECONDS, self._flush)
        branch: tuple[Claim, Any] | None = claimed[0]
        began = time.monotonic()
        try:
            while branch:
                self._run(*branch, together, links)
                self.ran, self.seconds = self.ran + 1, time.monotonic() - began
                branch = _take(self._unstarted) if self.seconds < PARCEL_SECONDS and may_go_on() else None
        except Exception:
            self._flush()
            raise
        self._flush()

    def _run(self, claim: Claim, row: Any, together: bool, links: dict[str, Any]) -> None:
        runtime, task, events = self._runtime, self._task, self._events
        if self._watch.reason(claim.id) is not None:
            running.commit(runtime, claim, Ending(How.HALTED))
            return
        try:
            args, kwargs = codec.decode(row.payload, runtime.accept)
        except Exception as error:
            running.commit(runtime, claim, Ending(How.RAISED, codec.encode_error(error, "json")))
            return
        message, request = self._message_for(claim, row.options, args, kwargs)
        args, request = type(message.body[0])(args), request | links
        events.begin(request, message, self._header.queue)
        if not together:
            self._send_events()
        rider = successes.ParcelAttempt(runtime, task, claim, self._watch)
        rider.may_wait = together
        allowance.tasks += 1
        self._board.show_running(claim.id)
        try:
            traced = rider.trace(task.tracer.unclaimed, args, kwargs, request)
        except BaseException as error:
            if not rider.is_over or isinstance(error, SystemExit | KeyboardInterrupt):
                raise
            # It has its outcome, and the tracer lets this kind of error through to the pool.
            parcel_requests.as_celerys(task, request, args, kwargs, events).on_failure(ExceptionInfo())
        else:
            self._announce(rider, traced, request, args, kwargs)
        self._board.show_running("")
        if rider.success is not None:
            self._successes.append(rider)
        else:
            self._send_events()

    def _announce(
        self, rider: successes.ParcelAttempt, traced: Any, request: dict[str, Any], args: Any, kwargs: Any
    ) -> None:
        """What a worker's main process does with the tracer's answer."""
        events = self._events
        if traced.info is None:
            fields = {"result": traced.retstr, "runtime": traced.runtime}
            if rider.success is None:
                events.send("task-succeeded", uuid=rider.id, **fields)
            elif events.enabled:
                rider.for_event = fields
        elif isinstance(error := traced.info.retval, WorkerLostError):
            # The body's own error, which Celery would take for the loss of its process.
            events.send("task-failed", uuid=rider.id, exception=repr(error), traceback=traced.retval.traceback)
        elif not isinstance(error, MemoryError):
            own = parcel_requests.as_celerys(self._task, request, args, kwargs, events)
            own.on_failure(traced.retval, return_ok=True)

    def _message_for(
        self, claim: Claim, options: bytes | None, args: Any, kwargs: Any
    ) -> tuple[messages.Message, dict[str, Any]]:
        """The message that the branch would have had, with no body or id, and its request."""
        app, parcels_own = self._runtime.app, self._request
        if self._loaded is None or self._loaded[0] != options:
            own = {"task": self._task.name, "parent_id": claim.parent_id, "root_id": claim.root_id}
            message = messages.load(app, options, **own)
            nested = [name for name, value in message.headers.items() if isinstance(value, dict | list)]
            self._loaded = options, message, nested
        _, message, nested = self._loaded
        headers = message.headers
        properties = {**parcels_own["properties"], "correlation_id": claim.id}
        properties[messages.SERIALIZER] = message.options.get("serializer")
        properties.pop(HANDLING, None)
        return message, {
            **messages.reprs(app, type(message.body[0])(args), kwargs),
            **headers,
            # A body may change what it is given, and the next must not see that.
            **{name: _copy(headers[name]) for name in nested},
            "delivery_info": dict(parcels_own["delivery_info"]),
            "properties": properties,
            "hostname": parcels_own.get("hostname"),
            "reply_to": parcels_own.get("reply_to"),
            "id": claim.id,
            "correlation_id": claim.id,
            "retries": claim.retries,
            "is_eager": False,
        }

    def _send_events(self) -> None:
        if self._events.enabled:
            with self._flushing:
                self._events.flush()

    def _flush(self) -> None:
        runtime, header = self._runtime, self._header

        def give_back(work: UnitOfWork) -> list[Parcel]:
            route = parcels.Address(header.carries, header.queue, header.priority or None, unstarted[0][1].options)
            recovery.give_back(work, [claim for claim, _ in unstarted], route)
            return list(work.effects.parcels)

        with self._flushing:
            unstarted = list(iter(lambda: _take(self._unstarted), None))
            unwritten = list(iter(lambda: _take(self._successes), None))
            if unstarted:
                self.given_back += through_outage(lambda: runtime.apply(give_back, [header.stripe]))
            if unwritten:
                successes.write_together(runtime, unwritten, self._events)
            self._events.flush()


def _copy(value: Any) -> Any:
    is_flat = not any(isinstance(it, dict | list) for it in (value.values() if isinstance(value, dict) else value))
    return value.copy() if is_flat else deepcopy(value)


def _take(queue: deque[Any]) -> Any:
    """Two threads take from these queues."""
    try:
        return queue.popleft()
    except IndexError:
        return None
