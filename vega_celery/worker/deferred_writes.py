"""Writes that the consumer asks for and must not wait for. They are kept, in order, through an outage."""

import logging
import os
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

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
from vega_celery.worker import adopting
from vega_celery.worker.deliveries import Deliveries

logger = logging.getLogger("vega_celery")


class DeferredWrites:
    def __init__(self, runtime: Runtime, worker_id: str, deliveries: Deliveries, on_added: Callable[[], None]) -> None:
        self._runtime, self._worker_id, self._deliveries, self._on_added = runtime, worker_id, deliveries, on_added
        self._queue: deque[tuple[str | None, Callable[[], object]]] = deque()

    def tokens(self) -> set[str | None]:
        """Deliveries that an errand is about to settle."""
        return {token for token, _ in self._queue.copy()}

    def run(self) -> None:
        while self._queue:
            try:
                self._queue[0][1]()
            except Exception as error:
                if is_outage(error):
                    raise
                logger.exception("The end of a message could not be recorded")
            self._queue.popleft()

    def end(self, request: Any, error: BaseException | None, celery_reports: bool = False) -> None:
        """The delivery is over for good: it failed with `error`, or without one, was revoked."""
        self._add(request, partial(self._end, request, error, celery_reports and request.type != CARRIER))

    def recover(self, request: Any, error: BaseException, was_cancelled: bool) -> None:
        self._add(request, partial(self._recover, request, error, was_cancelled))

    def drop(self, message: Any, error: BaseException) -> None:
        """The message could not even be made into a request."""
        header = VegaHeader.of(message.headers)
        if header is not None and isinstance(task_id := message.headers.get("id"), str):
            self._add(None, partial(self._drop, task_id, header, codec.encode_error(error, "json")))

    def revoke(self, ids: list[str]) -> None:
        self._add(None, partial(revoking.cancel, self._runtime, ids))

    def terminate(self, ids: set[str], signal: int) -> None:
        """For branches in a parcel, which Celery cannot find: it knows only the parcel's id."""
        self._add(None, partial(self._terminate, ids, signal))

    def later(self, errand: Callable[[], object]) -> None:
        """It runs after those that were asked for before it."""
        self._add(None, errand)

    def _add(self, request: Any, errand: Callable[[], object]) -> None:
        # Queued before the delivery is forgotten, so that its claim never looks abandoned.
        self._queue.append((request and request.token, errand))
        if request is not None:
            self._deliveries.finish(request)
        self._on_added()

    def _end_claims(self, request: Any, ending: Ending) -> list[str]:
        held = workers.held_by(self._runtime.database, self._worker_id)
        claims = [it for it in held if it.epoch is not None and it.delivery == request.token]
        if claims:
            self._runtime.apply(lambda work: recovery.end_claims(work, claims, ending), [claims[0].stripe])
        return [claim.id for claim in claims]

    def _end(self, request: Any, error: BaseException | None, celery_reports: bool) -> None:
        stored = None if error is None else codec.encode_error(error, "json")
        how = How.HALTED if error is None else How.RAISED
        ended = self._end_claims(request, Ending(how, stored, by_body=False, celery_reports=celery_reports))
        if ended and celery_reports:
            reports.mark_made(self._runtime.database, ended)
        elif not ended and request.header is not None:
            if isinstance(error, TimeLimitExceeded):
                self._send_again(request)  # its body never began
            else:
                self._drop(request.id, request.header, stored)

    def _recover(self, request: Any, error: BaseException, was_cancelled: bool) -> None:
        lost = error if isinstance(error, WorkerLostError) else WorkerLostError(f"Worker exited prematurely: {error!r}")
        runtime = self._runtime
        how = How.INTERRUPTED if was_cancelled or self._deliveries.was_cut_off(request.worker_pid) else How.LOST
        ended = self._end_claims(request, Ending(how, codec.encode_error(lost, "json"), by_body=False))
        if (
            ended == [request.id]
            and (row := task_reads.standing(runtime.database, request.id))
            and row.state == State.ERROR
        ):
            details = {"args": request.args, "kwargs": request.kwargs, "traceback": None, "einfo": None}
            signals.task_failure.send(sender=request.task, task_id=request.id, exception=lost, **details)
        elif not ended and request.header is not None:
            self._send_again(request)
        elif not ended:
            plain = adopting.adopt(runtime, request.task, vars(request.context), request.token)
            if plain.obstacle is None:
                runtime.apply(lambda work: starting.start(work, plain.draft, plain.origin))

    def _send_again(self, request: Any) -> None:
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
            request = self._deliveries.request(held.delivery)
            if held.id in ids and request is not None and request.type == CARRIER and held.pid != os.getpid():
                self._end_claims(request, Ending(How.HALTED, by_body=False))
                os.kill(held.pid, signal)
