"""Branches that one process has claimed together, each run as if it had come in a message of its own."""

import time
from collections import deque
from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeVar

from billiard.einfo import ExceptionInfo
from celery.exceptions import WorkerLostError

from vega_celery.runtime import background, codec
from vega_celery.runtime.broker import messages
from vega_celery.runtime.broker.messages import PARCEL_SECONDS, VegaHeader
from vega_celery.runtime.cancel_signal import CancelWatch
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.tracked import Tracked
from vega_celery.settle import recovery
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import parcels, stopwatch
from vega_celery.store.claims import Claim, Claimant
from vega_celery.store.parcels import Parcel
from vega_celery.store.unit_of_work import UnitOfWork
from vega_celery.worker import running
from vega_celery.worker.logs.writer import writer as log_writer
from vega_celery.worker.parcel import request as parcel_requests
from vega_celery.worker.parcel import successes
from vega_celery.worker.parcel.events import Events
from vega_celery.worker.parcel.request import HANDLING, Handling
from vega_celery.worker.parcel.status import ParcelStatus
from vega_celery.worker.pool.recycling import allowance

T = TypeVar("T")

_Claimed = tuple[Claim, Any]
"""A branch's claim, and a row that has the `payload` and `options` of its stored message."""


class Batch:
    """Runs the branches in order.

    A slow branch must not hold up the others. So after `PARCEL_SECONDS` a background thread writes the successes that
    are waiting, and gives back the branches that have not started.
    """

    def __init__(
        self, runtime: Runtime, task: Tracked, request: dict[str, Any], header: VegaHeader, by: Claimant
    ) -> None:
        """Create the batch before the claim, so that no wake-up is missed. `request` is the parcel's."""
        self._runtime = runtime
        self._task = task
        self._request = request
        self._header = header
        self._status = ParcelStatus(by.worker_id, Handling.of(request).slot)
        self._watch = CancelWatch(runtime.database, by.token)
        self._events = Events(runtime, by.hostname, by.is_monitored)
        self._unstarted: deque[_Claimed] = deque()
        self._successes: deque[successes.ParcelAttempt] = deque()
        self._flushing = stopwatch.Lock()
        # The options that were loaded last, their message, and the names of its headers that hold a dict or a list.
        self._loaded: tuple[bytes | None, messages.Message, list[str]] | None = None
        self.given_back: list[Parcel] = []
        self.ran = 0  # branches
        self.seconds = 0.0  # what those branches took

    def run(self, claimed: list[_Claimed], may_go_on: Callable[[], bool], **links: Any) -> None:
        """Runs the first branch, and more while time and `may_go_on` allow. Gives back the rest."""
        self._watch.claims = [claim for claim, _ in claimed]
        self._unstarted.extend(claimed[1:])
        together = len(claimed) > 1 and not successes.is_watched(self._task)
        if len(claimed) > 1:
            background.call_later(PARCEL_SECONDS, self._flush)
        branch: _Claimed | None = claimed[0]
        began = time.monotonic()
        try:
            while branch:
                claim, row = branch
                self._run_branch(claim, row, together, links)
                self.ran += 1
                self.seconds = time.monotonic() - began
                branch = _take(self._unstarted) if self.seconds < PARCEL_SECONDS and may_go_on() else None
        except Exception:
            self._flush()
            raise
        # Not in `_flush`, since the background thread must not wait for logs.
        log_writer.catch_up([attempt.log for attempt in self._successes.copy() if attempt.log is not None])
        self._flush()

    def _run_branch(self, claim: Claim, row: Any, together: bool, links: dict[str, Any]) -> None:
        """Runs one branch. With `together`, its success may wait to be written with those of other branches."""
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
        args = type(message.body[0])(args)  # a list or a tuple, as the branch's own message would give
        request = request | links
        events.begin(request, message, self._header.queue)
        if not together:
            self._send_events()
        attempt = successes.ParcelAttempt(runtime, task, claim, self._watch)
        attempt.may_wait = together
        allowance.tasks += 1
        self._status.show_running(claim.id)
        try:
            traced = attempt.trace(task.tracer.unclaimed, args, kwargs, request)  # type: ignore[attr-defined]
        except BaseException as error:
            if not attempt.is_over or isinstance(error, SystemExit | KeyboardInterrupt):
                raise
            # The branch has its outcome, and the tracer lets this kind of error through to the pool.
            parcel_requests.as_celery_request(task, request, args, kwargs, events).on_failure(ExceptionInfo())
        else:
            self._announce(attempt, traced, request, args, kwargs)
        self._status.show_running("")
        if attempt.success is not None:
            self._successes.append(attempt)
        else:
            self._send_events()

    def _announce(
        self, attempt: successes.ParcelAttempt, traced: Any, request: dict[str, Any], args: Any, kwargs: Any
    ) -> None:
        """Does for a branch what a worker's main process does with the tracer's answer: sends events and signals."""
        events = self._events
        if traced.info is None:
            fields = {"result": traced.retstr, "runtime": traced.runtime}
            if attempt.success is None:
                events.send("task-succeeded", uuid=attempt.id, **fields)
            elif events.enabled:
                attempt.event_fields = fields
        elif isinstance(error := traced.info.retval, WorkerLostError):
            # The body's own error, which Celery would take for the loss of its process.
            events.send("task-failed", uuid=attempt.id, exception=repr(error), traceback=traced.retval.traceback)
        elif not isinstance(error, MemoryError):
            celery_request = parcel_requests.as_celery_request(self._task, request, args, kwargs, events)
            celery_request.on_failure(traced.retval, return_ok=True)

    def _message_for(
        self, claim: Claim, options: bytes | None, args: Any, kwargs: Any
    ) -> tuple[messages.Message, dict[str, Any]]:
        """The message that the branch would have had, with no body or id, and its request."""
        app, parcel_request = self._runtime.app, self._request
        if self._loaded is None or self._loaded[0] != options:
            message = messages.load(
                app, options, task=self._task.name, parent_id=claim.parent_id, root_id=claim.root_id
            )
            nested = [name for name, value in message.headers.items() if isinstance(value, dict | list)]
            self._loaded = options, message, nested
        _, message, nested = self._loaded
        headers = message.headers
        properties = {**parcel_request["properties"], "correlation_id": claim.id}
        properties[messages.SERIALIZER] = message.options.get("serializer")
        properties.pop(HANDLING, None)
        return message, {
            **messages.reprs(app, type(message.body[0])(args), kwargs),
            **headers,
            # A body may change its headers, and the next branch must not see the change.
            **{name: _copy_header(headers[name]) for name in nested},
            "delivery_info": dict(parcel_request["delivery_info"]),
            "properties": properties,
            "hostname": parcel_request.get("hostname"),
            "reply_to": parcel_request.get("reply_to"),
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
        """Gives back the unstarted branches, and writes the waiting successes. Either of two threads may call it."""
        runtime, header = self._runtime, self._header

        def give_back(work: UnitOfWork) -> list[Parcel]:
            _, first_row = unstarted[0]
            route = parcels.Address(
                name=header.carries, queue=header.queue, priority=header.priority or None, options=first_row.options
            )
            recovery.give_back(work, [claim for claim, _ in unstarted], route)
            return list(work.effects.parcels)

        with self._flushing:
            unstarted = _take_all(self._unstarted)
            unwritten = _take_all(self._successes)
            if unstarted:
                self.given_back += through_outage(lambda: runtime.apply(give_back, [header.stripe]))
            if unwritten:
                successes.write_together(runtime, unwritten, self._events)
            self._events.flush()


def _copy_header(value: Any) -> Any:
    members = value.values() if isinstance(value, dict) else value
    is_flat = not any(isinstance(member, dict | list) for member in members)
    return value.copy() if is_flat else deepcopy(value)


def _take_all(queue: deque[T]) -> list[T]:
    taken = []
    while (item := _take(queue)) is not None:
        taken.append(item)
    return taken


def _take(queue: deque[T]) -> T | None:
    """The first item, or None. Two threads take from the queue, so checking its length first would be a race."""
    try:
        return queue.popleft()
    except IndexError:
        return None
