"""From a delivered message to a claim on its row."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vega_celery.runtime import codec
from vega_celery.runtime.broker.messages import CALL_HEADER, HEADER, VegaHeader
from vega_celery.runtime.core import Runtime, runtime_of
from vega_celery.runtime.outages import through_outage
from vega_celery.settle import attempts, starting
from vega_celery.store import shortcuts
from vega_celery.store.claims import Claim, Claimant
from vega_celery.store.database import stripe_of
from vega_celery.worker import adopting, leases, running
from vega_celery.worker.running import TracedAttempt

logger = logging.getLogger("vega_celery")

CLAIMANT = "vega_claimant"
"""A property that a worker's main process adds to a request, for its pool."""


class Tracer:
    """Celery's tracer for a task, run only by the delivery that wins the claim."""

    def __init__(
        self, task: Any, unclaimed: Callable[..., Any], attempt_class: type[TracedAttempt] = TracedAttempt
    ) -> None:
        self.task, self.unclaimed, self._attempt_class = task, unclaimed, attempt_class

    def __call__(self, task_id: str, args: Any, kwargs: Any, request: Any = None) -> Any:
        by, header = claimant_of(request), VegaHeader.of(request)
        if by is None and header is None:
            return self.unclaimed(task_id, args, kwargs, _as_celerys(request or {}))
        if by is None:
            logger.error("Task %s is not run: its message did not come through a worker that tracks it", task_id)
            return running.ignored()
        runtime, claim, obstacle = runtime_of(self.task.app), None, None
        watch = runtime.mode.watch(by.token)
        if header is None:
            plain = adopting.adopt(
                runtime, self.task, {**request, "args": args, "kwargs": kwargs}, by.token.partition("/")[0]
            )
            claim = _claim_adopted(runtime, task_id, plain, by)
            obstacle = plain.obstacle
        elif is_ours(runtime, header, task_id):
            with suppress(leases.Lapsed):
                claim = leases.claim(by, lambda: _claim(runtime, task_id, header, by))
            if header.marked:
                args, kwargs = codec.revive_failures([args, kwargs], runtime.accept)
        if claim is None:
            return running.ignored()
        watch.claims = [claim]
        attempt = self._attempt_class(runtime, self.task, claim, watch)
        attempt.obstacle = obstacle
        return attempt.trace(self.unclaimed, args, kwargs, _as_celerys(request))


def _as_celerys(request: dict[str, Any]) -> dict[str, Any]:
    """A body that hands `request.headers` on to another call must not hand on this task's stamp."""
    return {name: value for name, value in request.items() if name not in (HEADER, CALL_HEADER)}


def claimant_of(request: Any) -> Claimant | None:
    named = ((request or {}).get("properties") or {}).get(CLAIMANT)
    return None if named is None else Claimant(f"{named[0]}/{os.getpid()}", *named[1:])


def is_ours(runtime: Runtime, header: VegaHeader, task_id: str) -> bool:
    if through_outage(lambda: runtime.database.id) == header.store:
        return True
    logger.error(
        "Task %s is not run: it was written to another database than this worker's, %s. "
        "Give the sender and the worker the same one.",
        task_id,
        runtime.database,
    )
    return False


def _claim_adopted(runtime: Runtime, task_id: str, plain: adopting.Adopted, by: Claimant) -> Claim | None:
    stripes = [stripe_of(task_id)]
    try:
        return leases.claim(by, lambda: runtime.apply(lambda work: plain.claim(work, by), stripes))
    except leases.Lapsed:
        # Nobody would send a message with no row again. One with an obstacle is claimed only in order to fail.
        if plain.obstacle is not None:
            return through_outage(lambda: runtime.apply(lambda work: plain.claim(work, by), stripes))
        through_outage(lambda: runtime.apply(lambda work: starting.start(work, plain.draft, plain.origin), stripes))
        return None


def _claim(runtime: Runtime, task_id: str, header: VegaHeader, by: Claimant) -> Claim | None:
    return shortcuts.claim(runtime.database, task_id, header.epoch, header.stripe, by) or runtime.apply(
        lambda work: attempts.claim(work, task_id, header.epoch, by), [header.stripe]
    )
