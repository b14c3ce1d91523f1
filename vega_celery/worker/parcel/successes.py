"""A branch that runs in a parcel, and the successes that are written together.

Nothing may hear of a success before it is stored. So it waits for the others only if no hook or signal follows it,
and then the result backend and Celery's events wait with it.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import signals
from celery.app import trace
from celery.fixups.django import DjangoWorkerFixup  # type: ignore[attr-defined]

from vega_celery.lifecycle import values
from vega_celery.runtime import ambient, celery_private, codec, django_link
from vega_celery.runtime.celery_results.backends import for_backend, has_backend
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.outages import through_outage
from vega_celery.settle import attempts
from vega_celery.settle.attempts import Ending, How, Settled
from vega_celery.store import reports, shortcuts
from vega_celery.store.unit_of_work import UnitOfWork
from vega_celery.worker import running
from vega_celery.worker.parcel.events import Events

logger = logging.getLogger("vega_celery")

_trace: Any = trace
_ONLY_CLOSE_CONNECTIONS = (DjangoWorkerFixup.on_task_prerun, DjangoWorkerFixup.on_task_postrun)


class ParcelAttempt(running.TracedAttempt):
    may_wait = False
    success: Ending | None = None  # which is not written yet
    for_backend: tuple[tuple[Any, ...], dict[str, Any]] | None = None  # the rest of Celery's call of `mark_as_done`
    for_event: dict[str, Any] | None = None

    def commit(self, ending: Ending) -> Settled | None:
        if not (self.may_wait and ending.is_plain_success(self.claim) and self._can_tell_later(ending)):
            return super().commit(ending)
        self.success = ending
        self._is_reported = False  # `write_together` says so
        return running.SUCCEEDED

    def _can_tell_later(self, ending: Ending) -> bool:
        """The backend gets the stored value, since the next body may change the object that this one returned."""
        backend = self.task.backend
        if not has_backend(self.task):
            return True
        if backend.serializer != self.serializer or ending.value == values.DROPPED:
            return False
        if "mark_as_done" not in vars(backend):
            backend.mark_as_done = partial(_unless_unwritten, backend.mark_as_done)
        return True


def is_watched(task: Any) -> bool:
    """Whether Celery's tracer runs the app's code after a success, or sets up a context that a backend may read."""
    hooks, sent = ["on_success", "after_return"], [signals.task_success, signals.task_postrun]
    if has_backend(task):
        hooks, sent = [*hooks, "before_start"], [*sent, signals.task_prerun]
    receivers = [it for signal in sent for it in celery_private.receivers(signal, task)]
    has_receiver = any(getattr(it, "__func__", None) not in _ONLY_CLOSE_CONNECTIONS for it in receivers)
    return has_receiver or any(_trace.task_has_custom(task, hook) for hook in hooks)


def write_together(runtime: Runtime, riders: list[ParcelAttempt], events: Events) -> None:
    has_more_to_do = any(it.for_backend or it.for_event for it in riders)
    settled = _write(runtime, riders, is_reported=not has_more_to_do)
    if not has_more_to_do:
        return
    # As for a task by itself: an attempt that has lost its claim says nothing, and a cancel is left to the report.
    told = [it.claim for it in riders if settled.get(it.claim.id) and _tell(it, events)]
    events.flush()
    django_link.close_old_connections()  # the result backend's
    if ids := [claim.id for claim in told if claim.reports and settled[claim.id] == running.SUCCEEDED]:
        through_outage(lambda: reports.mark_made(runtime.database, ids))


def _write(runtime: Runtime, riders: list[ParcelAttempt], is_reported: bool) -> dict[str, Settled | None]:
    successes = [(it.claim, it.success) for it in riders if it.success is not None]
    settled: dict[str, Settled | None] = {}

    def at_once(size: int) -> bool:
        some = [(claim, it.value, it.progress) for claim, it in successes[:size]]
        settled.update(dict.fromkeys(shortcuts.succeed(runtime.database, some, is_reported), running.SUCCEEDED))
        return bool(settled)

    def settle_rest(work: UnitOfWork) -> dict[str, Settled | None]:
        rest = [(claim, ending) for claim, ending in successes if claim.id not in settled]
        work.rows(claim.id for claim, _ in rest)
        work.caller_has_reported = is_reported
        return {claim.id: attempts.settle(work, claim.id, claim.epoch, ending) for claim, ending in rest}

    try:
        # The batch that ends a join is one too many for the fast statement, and all but its last fit.
        through_outage(lambda: at_once(len(successes)) or at_once(len(successes) - 1))
        if len(settled) < len(successes):
            settled |= through_outage(lambda: runtime.apply(settle_rest, [successes[0][0].stripe]))
    except Exception:
        logger.exception("Outcomes cannot be stored together, so each is tried alone")
        for rider in riders:
            if rider.id not in settled:
                settled[rider.claim.id] = _write_alone(rider)
    return settled


def _write_alone(rider: ParcelAttempt) -> Settled | None:
    assert rider.success is not None
    try:
        return running.commit(rider.runtime, rider.claim, rider.success)
    except Exception as error:
        logger.exception("The outcome of %s[%s] cannot be stored", rider.task.name, rider.id)
        running.commit(rider.runtime, rider.claim, Ending(How.RAISED, codec.encode_error(error, "json")))
        return None


def _tell(rider: ParcelAttempt, events: Events) -> bool:
    """False if it is left to the row's report."""
    if rider.for_backend is not None and rider.success is not None:
        backend, (args, kwargs) = rider.task.backend, rider.for_backend
        rider.for_backend = None
        try:
            with codec.trusting(rider.success.value):
                result = codec.decode(rider.success.value, rider.runtime.accept)
            backend.mark_as_done(rider.id, for_backend(backend, result), *args, **kwargs)
        except Exception as error:
            logger.warning("The result backend will be told of %s[%s] later: %r", rider.task.name, rider.id, error)
            return False
    if rider.for_event is not None:
        events.send("task-succeeded", uuid=rider.id, **rider.for_event)
    return True


def _unless_unwritten(mark_as_done: Callable[..., Any], task_id: str, result: Any, *args: Any, **kwargs: Any) -> Any:
    rider = ambient.current().attempt
    if isinstance(rider, ParcelAttempt) and rider.success is not None and rider.id == task_id:
        rider.for_backend = args, kwargs
        return None
    return mark_as_done(task_id, result, *args, **kwargs)
