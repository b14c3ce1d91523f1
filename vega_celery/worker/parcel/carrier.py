"""Runs a parcel: branches that travel in one message, or the backup of a slow one."""

import logging
import time
from collections import OrderedDict, deque
from datetime import datetime, timezone
from functools import partial
from typing import TYPE_CHECKING, Any

from celery import Task
from celery.app.trace import trace_ok_t
from celery.exceptions import NotRegistered

from vega_celery.lifecycle import values
from vega_celery.runtime import celery_private
from vega_celery.runtime.broker import messages, routing
from vega_celery.runtime.broker.messages import VegaHeader
from vega_celery.runtime.core import Runtime, runtime_of
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.tracked import is_tracked
from vega_celery.settle import attempts, cancelling
from vega_celery.store import outbox, parcels
from vega_celery.store.claims import Claimant
from vega_celery.store.parcels import Parcel
from vega_celery.store.unit_of_work import Effects
from vega_celery.worker import claiming, leases
from vega_celery.worker.parcel import request as parcel_requests
from vega_celery.worker.parcel.batch import Batch
from vega_celery.worker.parcel.request import Handling
from vega_celery.worker.parcel.status import ParcelStatus
from vega_celery.worker.pool.recycling import allowance

if TYPE_CHECKING:
    _Task: Any
else:
    _Task = Task

logger = logging.getLogger("vega_celery")

_AIMED_SECONDS = 0.05
_TURN_SECONDS = 5.0
_GROWTH, _LARGEST = 8, 1000
_sizes: OrderedDict[str, int] = OrderedDict()  # by join: how many of its branches this process claims at once


class Carrier(celery_private.Traced, _Task):  # type: ignore[misc]
    """It is not traced, so hooks and signals see each branch and never the message that brought it."""

    def around_tracer(self, _: Any) -> Any:
        def trace(task_id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
            allowance.tasks -= 1  # its branches are counted in its place
            try:
                self.run(request)
            except Exception:
                logger.exception("Parcel %s was cut short, and its branches are left to upkeep", task_id)
            return trace_ok_t(None, None, 0.0, None)

        return trace

    def start_strategy(self, app: Any, consumer: Any, **given: Any) -> Any:
        self.__dict__["Request"] = parcel_requests.ParcelRequest
        parcel_requests.hear_of_changes(consumer)
        return super().start_strategy(app, consumer, **given)


def carry(carrier: Any, request: dict[str, Any]) -> None:
    """The body of the task `vega.carry`."""
    runtime = runtime_of(carrier.app)
    header, by = VegaHeader.of(request), claiming.claimant_of(request)
    if header is None or by is None or not claiming.is_ours(runtime, header, request["id"]):
        return
    task = runtime.app.tasks.get(header.carries)
    if not is_tracked(task):
        error = values.stored_error(NotRegistered, header.carries)
        through_outage(
            lambda: runtime.apply(lambda work: cancelling.drop_parcel(work, request["id"], error), [header.stripe])
        )
        return
    if not header.join:
        _run_backup(runtime, task, request, header, by)
    elif Handling.of(request).unpacks:
        through_outage(lambda: runtime.apply(lambda work: parcels.unpack(work, request["id"]), [header.stripe]))
    else:
        Turn(runtime, task, request, header, by).run()


class Turn:
    """A process's work on one delivered parcel.

    What it does not claim at once is sent on, for any idle process to take. Those messages join the back of the queue,
    so this process does not wait for them: it goes on claiming from the same parcels, until another has them. The
    turn is bounded, since other queues and priorities wait for it.
    """

    def __init__(self, runtime: Runtime, task: Any, request: dict[str, Any], header: VegaHeader, by: Claimant) -> None:
        self._runtime, self._request, self._header, self._by = runtime, request, header, by
        self._new_batch = partial(Batch, runtime, task, request, header, by)
        self._board, self._rules = ParcelStatus(by.worker_id), Handling.of(request).rules
        self._ends_at = time.monotonic() + _TURN_SECONDS
        self._expires = request.get("expires") and routing.moment(runtime.app, "expires", request["expires"])
        self._size = _sizes.get(header.join, 1)
        self._each = _AIMED_SECONDS / self._size  # the seconds that a branch takes
        self._rest: deque[Parcel] = deque()

    def run(self) -> None:
        self._run_batch(self._request["id"], is_delivered=True)
        while self._rest and self._may_go_on():
            self._run_batch(self._rest.popleft().id, is_delivered=False)
        self._scatter_rest()

    def _may_go_on(self) -> bool:
        """What the worker would ask before it began a branch's own message."""
        if self._expires and datetime.now(timezone.utc) > self._expires:
            return False
        if self._board.is_stopping or self._board.rules != self._rules:
            return False
        return time.monotonic() < self._ends_at and not allowance.is_used_up

    def _run_batch(self, parcel_id: str, is_delivered: bool) -> None:
        runtime, header, batch = self._runtime, self._header, self._new_batch()
        most = min(self._size, allowance.tasks_left)
        # A few more quick branches cost less than a claim and a message of their own.
        whole = min(2 * most, allowance.tasks_left) if most > _GROWTH else 0
        claimed, rest = leases.claim(
            self._by,
            lambda: parcels.claim(runtime.database, parcel_id, header.stripe, most, self._by, is_delivered, whole),
        )
        if is_delivered:
            runtime.follow_up(Effects(parcels=rest))
        if claimed:
            batch.run(claimed, self._may_go_on)
            self._each = max(batch.seconds / batch.ran, 1e-6)
            grown = max(self._size, batch.ran * _GROWTH)
            self._size = _sizes[header.join] = max(1, min(_LARGEST, grown, int(_AIMED_SECONDS / self._each)))
            while len(_sizes) > 256:
                _sizes.popitem(last=False)
        self._rest.extendleft(reversed([*batch.given_back, *rest]))

    def _scatter_rest(self) -> None:
        """Cuts what is left into parcels that one turn can finish, so that it goes through the queue only once more."""
        runtime, stripe = self._runtime, self._header.stripe
        most = max(1, min(int(_TURN_SECONDS / self._each / 4), allowance.most_tasks // 16))
        for parcel in self._rest:
            if (parcel.high or 0) - (parcel.low or 0) > most:
                pieces = through_outage(partial(parcels.scatter, runtime.database, parcel.id, stripe, most))
                runtime.follow_up(Effects(parcels=pieces))


def _run_backup(runtime: Runtime, task: Any, request: dict[str, Any], header: VegaHeader, by: Claimant) -> None:
    batch = Batch(runtime, task, request, header, by)
    claim = leases.claim(
        by, lambda: runtime.apply(lambda work: attempts.claim_backup(work, request["id"], by), [header.stripe])
    )
    letter = claim and through_outage(lambda: outbox.message_of(runtime.database, claim.id))
    if claim and letter and letter.payload is not None:
        canvas = messages.load_canvas(claim.id, letter.canvas, runtime.accept)
        batch.run([(claim, letter)], lambda: False, callbacks=canvas.get("link"), errbacks=canvas.get("link_error"))
