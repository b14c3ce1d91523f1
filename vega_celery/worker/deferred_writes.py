"""Database writes that the consumer asks for and must not wait for.

Upkeep makes them in order. During an outage they stay queued. A write that would let a task begin beside a body which
it excludes, as its next attempt or the next holder of its key, is put off until that body has stopped.
"""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from celery import signals
from celery.exceptions import TimeLimitExceeded, WorkerLostError

from vega_celery.calls import revoking
from vega_celery.lifecycle.states import State
from vega_celery.runtime import codec
from vega_celery.runtime.broker.messages import CARRIER, VegaHeader
from vega_celery.runtime.core import Runtime
from vega_celery.settle import cancelling, recovery, starting
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import outbox, reports, workers
from vega_celery.store.connections.errors import is_outage
from vega_celery.store.reads import task_reads
from vega_celery.store.workers import Held
from vega_celery.worker import adopting
from vega_celery.worker.deliveries import Deliveries
from vega_celery.worker.processes import is_alive
from vega_celery.worker.turns import Turns

if TYPE_CHECKING:
    from celery.worker.request import Request
    from kombu import Message

    from vega_celery.worker.deliveries import Delivery

logger = logging.getLogger("vega_celery")

_Write = tuple[str | None, Callable[[], object]]  # with the token of the delivery that it settles, if any


class _Lingers(Exception):
    """The delivery's body was told to stop, and may still run."""


class DeferredWrites:
    def __init__(self, runtime: Runtime, worker_id: str, deliveries: Deliveries, on_added: Callable[[], None]) -> None:
        self._runtime = runtime
        self._worker_id = worker_id
        self._deliveries = deliveries
        self._on_added = on_added
        self._queue: deque[_Write] = deque()
        self._put_off: list[_Write] = []
        self._turns = Turns()

    def tokens(self) -> set[str | None]:
        """The tokens of the deliveries that a write will settle."""
        return {token for token, _ in self._queue.copy()} | self.lingering()

    def lingering(self) -> set[str]:
        """The tokens of the deliveries whose writes wait for their bodies to stop."""
        return {token for token, _ in self._put_off if token is not None}

    def run(self) -> None:
        """Makes the queued writes. Each leaves the queue only afterwards, so an outage does not lose it."""
        self._turns.run(self._run)

    def _run(self) -> None:
        self._queue.extendleft(reversed(self._put_off))
        self._put_off = []
        while self._queue:
            token, write = self._queue[0]
            try:
                if token in self.lingering():
                    raise _Lingers  # the writes of one delivery keep their order
                write()
            except _Lingers:
                self._put_off.append((token, write))
            except Exception as error:
                if is_outage(error):
                    raise
                logger.exception("The end of a message could not be recorded")
            self._queue.popleft()

    def end(self, request: Delivery, error: BaseException | None, celery_reports: bool = False) -> None:
        """Ends the delivery's task for good: as failed with `error`, or as revoked if `error` is None."""
        self._add(request, partial(self._end, request, error, celery_reports and request.type != CARRIER))

    def recover(self, request: Delivery, error: BaseException, was_cancelled: bool) -> None:
        """The delivery lost its process, or the worker cancelled it. The row decides whether the task runs again."""
        self._add(request, partial(self._recover, request, error, was_cancelled))

    def drop(self, message: Message, error: BaseException) -> None:
        """Fails the task of a message that could not be made into a request."""
        header = VegaHeader.of(message.headers)
        if header is not None and isinstance(task_id := message.headers.get("id"), str):
            self._add(None, partial(self._drop, task_id, header, codec.encode_error(error, "json")))

    def revoke(self, ids: list[str]) -> None:
        self._add(None, partial(revoking.cancel, self._runtime, ids))

    def terminate(self, ids: set[str], signal: int) -> None:
        """Signals those of these tasks that Celery cannot find: a parcel's branches, and bodies that linger."""
        self._add(None, partial(self._terminate, ids, signal))

    def later(self, write: Callable[[], object]) -> None:
        """Queues any other call, to run after the writes that are already queued."""
        self._add(None, write)

    def _add(self, request: Delivery | None, write: Callable[[], object]) -> None:
        # Queued before the delivery is forgotten, so that its claim never looks abandoned.
        token = None if request is None else request.token
        self._queue.append((token, write))
        if request is not None:
            self._deliveries.finish(request)
        self._on_added()

    def claims_of(self, request: Delivery) -> list[Held]:
        holdings = workers.held_by(self._runtime.database, self._worker_id)
        return [held for held in holdings if held.epoch is not None and held.delivery == request.token]

    def _end_claims(self, claims: list[Held], ending: Ending) -> list[str]:
        """Ends the claims of one delivery, and returns the ids of their tasks."""
        if claims:
            self._runtime.apply(lambda work: recovery.end_claims(work, claims, ending), [claims[0].stripe])
        return [claim.id for claim in claims]

    def _end(self, request: Delivery, error: BaseException | None, celery_reports: bool) -> None:
        claims = self.claims_of(request)
        if _lingers(request, claims) and task_reads.holds_key(self._runtime.database, request.id):
            if error is None:
                revoking.cancel(self._runtime, [request.id])
            raise _Lingers
        stored = None if error is None else codec.encode_error(error, "json")
        how = How.HALTED if error is None else How.RAISED
        ended = self._end_claims(claims, Ending(how, stored, by_body=False, celery_reports=celery_reports))
        if ended and celery_reports:
            reports.mark_made(self._runtime.database, ended)
        elif not ended and request.header is not None:
            if isinstance(error, TimeLimitExceeded):
                self._send_again(request)  # its body never began
            else:
                self._drop(request.id, request.header, stored)

    def _recover(self, request: Delivery, error: BaseException, was_cancelled: bool) -> None:
        claims = self.claims_of(request)
        if _lingers(request, claims):
            raise _Lingers
        lost = error if isinstance(error, WorkerLostError) else WorkerLostError(f"Worker exited prematurely: {error!r}")
        runtime = self._runtime
        is_workers_doing = was_cancelled or self._deliveries.was_cut_off(request.worker_pid)  # type: ignore[arg-type]
        how = How.INTERRUPTED if is_workers_doing else How.LOST
        ended = self._end_claims(claims, Ending(how, codec.encode_error(lost, "json"), by_body=False))
        if ended:
            row = task_reads.standing(runtime.database, request.id) if ended == [request.id] else None
            if row and row.state == State.ERROR:
                signal_failure(request, lost)
        elif request.header is not None:
            self._send_again(request)
        else:
            # A message with no vega header and no claim may have no row yet, and only a row can be sent again.
            adopted = adopting.adopt(runtime, request.task, vars(request.context), request.token)  # type: ignore[arg-type]
            if adopted.obstacle is None:
                runtime.apply(lambda work: starting.start(work, adopted.draft, adopted.origin))

    def _send_again(self, request: Delivery) -> None:
        database = self._runtime.database
        outbox.let_go(database, self._worker_id, [request.id], lost=True)
        outbox.put_back(database, [request.id])

    def _drop(self, task_id: str, header: VegaHeader, error: bytes | None) -> None:
        if header.store != self._runtime.database.id:
            return
        if header.carries:
            self._runtime.apply(lambda work: cancelling.drop_parcel(work, task_id, error), [header.stripe])
        else:
            self._runtime.apply(lambda work: cancelling.drop(work, task_id, header.epoch, error), [header.stripe])

    def _terminate(self, ids: set[str], signal: int) -> None:
        for held in workers.held_by(self._runtime.database, self._worker_id):
            if held.id not in ids or held.epoch is None or held.pid == os.getpid():
                continue
            request = self._deliveries.request(held.delivery)
            if request is not None and request.type == CARRIER:
                self._end_claims(self.claims_of(request), Ending(How.HALTED, by_body=False))
            elif held.delivery not in self.lingering():
                continue
            with suppress(ProcessLookupError):
                os.kill(held.pid, signal)


def _lingers(request: Delivery, claims: list[Held]) -> bool:
    return request.may_linger and any(is_alive(claim.pid) for claim in claims)


def signal_failure(request: Request, error: BaseException) -> None:
    """Sends `task_failure` for a task whose own process could not."""
    signals.task_failure.send(
        sender=request.task,
        task_id=request.id,
        exception=error,
        args=request.args,
        kwargs=request.kwargs,
        traceback=None,
        einfo=None,
    )
