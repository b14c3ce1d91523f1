"""From a delivered message to a claim on its row."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from celery.app.task import Context

from vega_celery.lifecycle.drafts import Draft, Policy
from vega_celery.runtime import codec
from vega_celery.runtime.core import Runtime, runtime_of
from vega_celery.runtime.drafting import Drafter
from vega_celery.runtime.messages import Stamp
from vega_celery.runtime.persisting import persist
from vega_celery.settle import attempts, starting
from vega_celery.settle.building import ANSWERED_AT_THE_CALL
from vega_celery.settle.consequences import drain
from vega_celery.settle.work import Work
from vega_celery.signals.signal import Watch
from vega_celery.store import fast
from vega_celery.store.claims import Claim, Claimant
from vega_celery.store.database import stripe_of
from vega_celery.worker import running

logger = logging.getLogger("vega_celery")

# Properties that a worker's main process adds to a request, for its pool.
CLAIMANT = "vega_claimant"
SERIALIZER = "vega_serializer"


class Tracer:
    """Celery's tracer for a task, run only by the delivery that wins the claim."""

    def __init__(self, task: Any, unclaimed: Callable[..., Any]) -> None:
        self.task, self.unclaimed = task, unclaimed

    def __call__(self, task_id: str, args: Any, kwargs: Any, request: Any = None) -> Any:
        by = claimant_of(request)
        if by is None:
            return self.unclaimed(task_id, args, kwargs, request)
        runtime, stamp = runtime_of(self.task.app), Stamp.of(request)
        watch = Watch(runtime.database, None if runtime.is_inline else by.token)
        if stamp is None:
            draft = draft_of_plain_message(runtime, self.task, {**request, "args": args, "kwargs": kwargs})
            claim = persist(lambda: runtime.apply(lambda work: _adopt(work, draft, by), [stripe_of(task_id)]))
        elif is_ours(runtime, stamp, task_id):
            claim = persist(lambda: _claim(runtime, task_id, stamp, by))
            if stamp.marked:
                args, kwargs = codec.revive_failures([args, kwargs], runtime.accept)
        else:
            claim = None
        if claim is None:
            return running.skipped()
        watch.claims = [claim]
        return running.Run(runtime, self.task, claim, watch).trace(self.unclaimed, args, kwargs, request)


def claimant_of(request: Any) -> Claimant | None:
    named = ((request or {}).get("properties") or {}).get(CLAIMANT)
    return None if named is None else Claimant(f"{named[0]}/{os.getpid()}", *named[1:])


def is_ours(runtime: Runtime, stamp: Stamp, task_id: str) -> bool:
    if persist(lambda: runtime.database.id) == stamp.store:
        return True
    logger.error(
        "Task %s is not run: it was written to another database than this worker's, %s. "
        "Give the sender and the worker the same one.",
        task_id,
        runtime.database,
    )
    return False


def draft_of_plain_message(runtime: Runtime, task: Any, request: dict[str, Any]) -> Draft:
    """For a message that came with no row, which is tracked from its receipt."""
    options = task.signature_from_request(Context(request)).options
    options |= {name: request.get(name) for name in ("argsrepr", "kwargsrepr")}
    options["serializer"] = request["properties"].get(SERIALIZER) or task.serializer
    try:
        draft = Drafter(runtime, task, options).draft(request["args"], request["kwargs"], limited=False)
    except (TypeError, ValueError):
        # Its arguments do not fit its key. The body is left to say what is wrong with them.
        draft = Drafter(runtime, task, {**options, "key": None}).draft(
            request["args"], request["kwargs"], limited=False
        )
    # Nobody is there to take the holder's handle, or the error.
    return replace(draft, key_policy=Policy.DROP.value) if draft.key_policy in ANSWERED_AT_THE_CALL else draft


def _claim(runtime: Runtime, task_id: str, stamp: Stamp, by: Claimant) -> Claim | None:
    return fast.claim(runtime.database, task_id, stamp.epoch, stamp.stripe, by) or runtime.apply(
        lambda work: attempts.claim(work, task_id, stamp.epoch, by), [stamp.stripe]
    )


def _adopt(work: Work, draft: Draft, by: Claimant) -> Claim | None:
    task_id = starting.start(work, draft, starting.Origin())
    drain(work)
    return attempts.claim(work, task_id, 0, by)
