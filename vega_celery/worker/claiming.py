"""Claims the row of a delivered message, and runs the task only if the claim succeeds."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from vega_celery.lifecycle.flow import LEAD
from vega_celery.runtime import codec
from vega_celery.runtime.broker.messages import CALL_HEADER, HEADER, VegaHeader
from vega_celery.runtime.celery_results import end_events
from vega_celery.runtime.core import Runtime, runtime_of
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.tracked import Tracked
from vega_celery.settle import attempts, decorating, starting
from vega_celery.store import shortcuts, stopwatch
from vega_celery.store.claims import Claim, Claimant
from vega_celery.store.database import stripe_of
from vega_celery.store.reads import overview
from vega_celery.worker import adopting, leases, running
from vega_celery.worker.running import TracedAttempt

logger = logging.getLogger("vega_celery")

CLAIMANT = "vega_claimant"
"""The request property in which a worker's main process tells its pool the `Claimant` of a delivery."""


class Tracer:
    """Celery's tracer for a task, run only by the delivery that wins the claim."""

    def __init__(
        self, task: Tracked, unclaimed: Callable[..., Any], attempt_class: type[TracedAttempt] = TracedAttempt
    ) -> None:
        self.task = task
        self.unclaimed = unclaimed  # Celery's own tracer, which makes no claim
        self._attempt_class = attempt_class

    def __call__(self, task_id: str, args: Any, kwargs: Any, request: Any = None) -> Any:
        by = claimant_of(request)
        header = VegaHeader.of(request)
        if by is None and header is None:
            return self.unclaimed(task_id, args, kwargs, _without_vega_headers(request or {}))
        if by is None:
            logger.error("Task %s is not run: its message did not come through a worker that tracks it", task_id)
            return running.skipped()
        runtime = runtime_of(self.task.app)
        claim = obstacle = None
        watch = runtime.mode.watch(by.token)

        def adopt() -> adopting.Adopted:
            delivery = by.token.partition("/")[0]
            return adopting.adopt(runtime, self.task, {**request, "args": args, "kwargs": kwargs}, delivery)

        if header is None:
            adopted = adopt()
            claim = _claim_adopted(runtime, task_id, adopted, by)
            obstacle = adopted.obstacle
        elif is_ours(runtime, header, task_id):
            may_claim = True
            if header.lacks_decorator:
                adopted = adopt()
                obstacle = adopted.obstacle
                may_claim = obstacle is not None or _complete(runtime, task_id, header, adopted)
            if header.has_throttle:
                _wait_for_room(runtime, header)
            with suppress(leases.Lapsed):
                claim = leases.claim(by, lambda: _claim(runtime, task_id, header, by)) if may_claim else None
            if header.marked:
                args, kwargs = codec.revive_failures([args, kwargs], runtime.accept)
        if claim is None:
            if by.is_monitored:
                end_events.send_for_dropped_message(runtime, task_id)
            return running.skipped()
        watch.claims = [claim]
        attempt = self._attempt_class(runtime, self.task, claim, watch)
        attempt.obstacle = obstacle
        return attempt.trace(self.unclaimed, args, kwargs, _without_vega_headers(request))


def _without_vega_headers(request: dict[str, Any]) -> dict[str, Any]:
    """A body that hands `request.headers` on to another call must not hand on this task's vega header."""
    request = dict(request)
    request.pop(HEADER, None)
    request.pop(CALL_HEADER, None)
    return request


def claimant_of(request: dict[str, Any] | None) -> Claimant | None:
    """The claimant that the main process put in the request, with this process's id added to its token."""
    properties = (request or {}).get("properties") or {}
    fields = properties.get(CLAIMANT)
    if fields is None:
        return None
    by = Claimant(*fields)
    return by._replace(token=f"{by.token}/{os.getpid()}")


def is_ours(runtime: Runtime, header: VegaHeader, task_id: str) -> bool:
    """Whether the message's row is in this worker's database. Logs an error if not."""
    if through_outage(lambda: runtime.database.id) == header.store:
        return True
    logger.error(
        "Task %s is not run: it was written to another database than this worker's, %s. "
        "Give the sender and the worker the same one.",
        task_id,
        runtime.database,
    )
    return False


def _claim_adopted(runtime: Runtime, task_id: str, adopted: adopting.Adopted, by: Claimant) -> Claim | None:
    stripes = [stripe_of(task_id)]
    try:
        return leases.claim(by, lambda: runtime.apply(lambda work: adopted.claim(work, by), stripes))
    except leases.Lapsed:
        # Nobody would send a message with no row again, so its row is written even without a lease.
        # A task with an obstacle is claimed all the same, since its attempt does nothing but fail.
        if adopted.obstacle is not None:
            return through_outage(lambda: runtime.apply(lambda work: adopted.claim(work, by), stripes))
        through_outage(lambda: runtime.apply(lambda work: starting.start(work, adopted.draft, adopted.origin), stripes))
        return None


def _complete(runtime: Runtime, task_id: str, header: VegaHeader, adopted: adopting.Adopted) -> bool:
    complete = partial(decorating.complete, task_id=task_id, epoch=header.epoch, draft=adopted.draft)
    return through_outage(lambda: runtime.apply(complete, [header.stripe]))


@stopwatch.paused
def _wait_for_room(runtime: Runtime, header: VegaHeader) -> None:
    """The message may have been sent a little before its throttle has room."""
    early = header.sent_at - through_outage(lambda: overview.clock(runtime.database))
    time.sleep(min(max(early, 0), 2 * LEAD))


def _claim(runtime: Runtime, task_id: str, header: VegaHeader, by: Claimant) -> Claim | None:
    claim = shortcuts.claim(runtime.database, task_id, header.epoch, header.stripe, by, header.has_throttle)
    return claim or runtime.apply(lambda work: attempts.claim(work, task_id, header.epoch, by), [header.stripe])
