"""The task `vega.carry`, which runs a parcel: a range of branches in one message, or the backup of a slow branch."""

from __future__ import annotations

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
from vega_celery.runtime.broker.messages import PARCEL_SECONDS, VegaHeader
from vega_celery.runtime.core import Runtime, runtime_of
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.tracked import is_tracked
from vega_celery.settle import attempts, cancelling
from vega_celery.store import outbox, parcels, shortcuts
from vega_celery.store.claims import Claim, Claimant
from vega_celery.store.parcels import Parcel
from vega_celery.store.unit_of_work import Effects
from vega_celery.worker import claiming, leases
from vega_celery.worker.parcel import request as parcel_requests
from vega_celery.worker.parcel.batch import Batch
from vega_celery.worker.parcel.request import Handling
from vega_celery.worker.parcel.status import ParcelStatus
from vega_celery.worker.pool.recycling import allowance

if TYPE_CHECKING:
    from celery import Celery
    from celery.worker.consumer import Consumer

    from vega_celery.runtime.tracked import Tracked

    _Task: Any
else:
    _Task = Task

logger = logging.getLogger("vega_celery")

_AIMED_SECONDS = 0.05  # how long one batch should take
# Slower branches still share a claim: up to this many, if the last of them should begin within this time.
_SLOW_BATCH, _SLOW_BATCH_SECONDS = 4, PARCEL_SECONDS * 0.6
_TURN_SECONDS = 5.0
_GROWTH = 8  # a batch grows to at most this many times the branches that the last batch ran
_LARGEST = 1000  # branches in a batch
_JOINS_REMEMBERED = 256
_sizes: OrderedDict[str, int] = OrderedDict()  # by join: how many of its branches this process claims at once


class Carrier(celery_private.Traced, _Task):  # type: ignore[misc]
    """The class of `vega.carry`. It is not traced, so hooks and signals see each branch and never the parcel."""

    def around_tracer(self, _: Any) -> Any:
        def trace(task_id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
            allowance.tasks -= 1  # the parcel's branches are counted in place of the parcel
            try:
                self.run(request)
            except Exception:
                logger.exception("Parcel %s was cut short, and its branches are left to upkeep", task_id)
            return trace_ok_t(None, None, 0.0, None)

        return trace

    def start_strategy(self, app: Celery[Any], consumer: Consumer, **given: Any) -> Any:
        self.__dict__["Request"] = parcel_requests.ParcelRequest
        parcel_requests.hear_of_changes(consumer)
        return super().start_strategy(app, consumer, **given)


def carry(carrier: Carrier, request: dict[str, Any]) -> None:
    """The body of the task `vega.carry`."""
    runtime = runtime_of(carrier.app)
    header = VegaHeader.of(request)
    by = claiming.claimant_of(request)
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

    The branches that the process does not claim at once are sent on as new parcels, for any idle process to take. Those
    messages join the back of the queue, so this process does not wait for them: it goes on claiming from the new
    parcels until another process has taken them. A turn is bounded, since other queues and priorities are waiting.
    """

    def __init__(
        self, runtime: Runtime, task: Tracked, request: dict[str, Any], header: VegaHeader, by: Claimant
    ) -> None:
        self._runtime = runtime
        self._request = request
        self._header = header
        self._by = by
        self._new_batch = partial(Batch, runtime, task, request, header, by)
        self._status = ParcelStatus(by.worker_id)
        self._rules = Handling.of(request).rules
        self._ends_at = time.monotonic() + _TURN_SECONDS
        self._expires = routing.moment(runtime.app, "expires", request["expires"]) if request.get("expires") else None
        self._batch_size = _sizes.get(header.join, 1)
        self._seconds_per_branch = _AIMED_SECONDS / self._batch_size
        self._rest: deque[Parcel] = deque()  # the parcels that hold the unclaimed branches

    def run(self) -> None:
        self._run_batch(None)
        while self._rest and self._may_go_on():
            self._run_batch(self._rest.popleft())
        self._scatter_rest()

    def _may_go_on(self) -> bool:
        """Whether another branch may begin. These are the checks that the worker would make on a branch's message."""
        if self._expires and datetime.now(timezone.utc) > self._expires:
            return False
        if self._status.is_stopping or self._status.rules != self._rules:
            return False
        return time.monotonic() < self._ends_at and not allowance.is_used_up

    def _run_batch(self, parcel: Parcel | None) -> None:
        """Claims and runs one batch from the parcel, or from the delivered one. Its time sizes the next batch."""
        runtime, header = self._runtime, self._header
        batch = self._new_batch()
        most = min(self._batch_size, allowance.tasks_left)
        if self._batch_size <= _SLOW_BATCH:
            # Near its end, a process leaves slow branches for others that may be idle.
            left = sum((it.high or 0) - (it.low or 0) for it in (parcel, *self._rest) if it)
            most = max(1, min(most, left // 2))
        # A parcel of up to `whole` branches is claimed whole: a few more quick branches cost less than a claim and a
        # message of their own.
        whole = min(2 * most, allowance.tasks_left) if most > _GROWTH else 0
        claimed, rest = leases.claim(self._by, partial(self._claim, parcel, most, whole))
        if parcel is None:
            runtime.follow_up(Effects(parcels=rest))
        if claimed:
            batch.run(claimed, self._may_go_on)
            self._seconds_per_branch = max(batch.seconds / batch.ran, 1e-6)
            self._batch_size = _sizes[header.join] = next_size(self._batch_size, batch.ran, self._seconds_per_branch)
            while len(_sizes) > _JOINS_REMEMBERED:
                _sizes.popitem(last=False)
        self._rest.extendleft(reversed([*batch.given_back, *rest]))

    def _claim(self, parcel: Parcel | None, most: int, whole: int) -> tuple[list[tuple[Claim, Any]], list[Parcel]]:
        database, stripe, by = self._runtime.database, self._header.stripe, self._by
        if parcel is None:
            return parcels.claim(database, self._request["id"], stripe, most, by, whole=whole)
        claimed = shortcuts.claim_from_parcel(database, parcel, most, by, whole)
        return claimed or parcels.claim(database, parcel.id, stripe, most, by, is_delivered=False, whole=whole)

    def _scatter_rest(self) -> None:
        """Cuts the rest into parcels that one turn can finish, so that each branch is queued only once more."""
        runtime, stripe = self._runtime, self._header.stripe
        most = max(1, min(int(_TURN_SECONDS / self._seconds_per_branch / 4), allowance.most_tasks // 16))
        for parcel in self._rest:
            if (parcel.high or 0) - (parcel.low or 0) > most:
                pieces = through_outage(partial(parcels.scatter, runtime.database, parcel.id, stripe, most))
                runtime.follow_up(Effects(parcels=pieces))


def next_size(size: int, ran: int, seconds_per_branch: float) -> int:
    """How many branches to claim after a batch of `size`, of which `ran` were run."""
    quick = int(_AIMED_SECONDS / seconds_per_branch)
    slow = min(_SLOW_BATCH, 1 + int(_SLOW_BATCH_SECONDS / seconds_per_branch))
    return min(_LARGEST, max(size, ran * _GROWTH), max(quick, slow))


def _run_backup(runtime: Runtime, task: Tracked, request: dict[str, Any], header: VegaHeader, by: Claimant) -> None:
    batch = Batch(runtime, task, request, header, by)
    claim = leases.claim(
        by, lambda: runtime.apply(lambda work: attempts.claim_backup(work, request["id"], by), [header.stripe])
    )
    if not claim:
        return
    stored = through_outage(lambda: outbox.message_of(runtime.database, claim.id))
    if stored and stored.payload is not None:
        canvas = messages.load_canvas(claim.id, stored.canvas, runtime.accept)
        batch.run(
            [(claim, stored)], may_go_on=lambda: False, callbacks=canvas.get("link"), errbacks=canvas.get("link_error")
        )
