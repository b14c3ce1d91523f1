"""The attempt of a branch in a parcel, and the writing of several branches' successes together.

Nothing may hear of a success before the success is stored. So a success waits for other successes only if no hook or
signal follows the task, and the result backend and Celery's events are then told after the write.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from celery import Task

logger = logging.getLogger("vega_celery")

_trace: Any = trace
_ONLY_CLOSE_CONNECTIONS = (DjangoWorkerFixup.on_task_prerun, DjangoWorkerFixup.on_task_postrun)


class ParcelAttempt(running.TracedAttempt):
    may_wait = False  # whether a success may be left for `write_together`
    success: Ending | None = None  # a success that was left for `write_together`
    # The arguments of Celery's held-back call of `mark_as_done`, after the task's id and result.
    backend_arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    event_fields: dict[str, Any] | None = None  # those of the held-back `task-succeeded` event

    def commit(self, ending: Ending) -> Settled | None:
        if not (self.may_wait and ending.is_plain_success(self.claim) and self._can_tell_later(ending)):
            return super().commit(ending)
        self.success = ending
        self._is_reported = False  # `write_together` marks the report as made
        return running.SUCCEEDED

    def _can_tell_later(self, ending: Ending) -> bool:
        """Whether the result backend can be told after the write. If so, holds back the backend's `mark_as_done`.

        The backend is then given the stored value, since the next body may change the object that this body returned.
        """
        backend = self.task.backend
        if not has_backend(self.task):
            return True
        if backend.serializer != self.serializer or ending.value == values.DROPPED:  # type: ignore[attr-defined]
            return False
        if "mark_as_done" not in vars(backend):
            backend.mark_as_done = partial(_unless_unwritten, backend.mark_as_done)  # type: ignore[method-assign]
        return True


def is_watched(task: Task[Any, Any]) -> bool:
    """Whether Celery's tracer runs the app's code after a success, or sets up a context that a backend may read."""
    hooks = ["on_success", "after_return"]
    sent = [signals.task_success, signals.task_postrun]
    if has_backend(task):
        hooks.append("before_start")
        sent.append(signals.task_prerun)
    receivers = [receiver for signal in sent for receiver in celery_private.receivers(signal, task)]
    has_receiver = any(getattr(receiver, "__func__", None) not in _ONLY_CLOSE_CONNECTIONS for receiver in receivers)
    return has_receiver or any(_trace.task_has_custom(task, hook) for hook in hooks)


def write_together(runtime: Runtime, waiting: list[ParcelAttempt], events: Events) -> None:
    """Stores the attempts' successes, and then tells the result backend and Celery's events."""
    has_more_to_do = any(attempt.backend_arguments or attempt.event_fields for attempt in waiting)
    settled = _write(runtime, waiting, is_reported=not has_more_to_do)
    if not has_more_to_do:
        return
    # As for a task by itself: an attempt that has lost its claim says nothing, and a cancel is left to the report.
    told = [attempt.claim for attempt in waiting if settled.get(attempt.claim.id) and _tell(attempt, events)]
    events.flush()
    django_link.close_old_connections()  # the result backend's
    if ids := [claim.id for claim in told if claim.reports and settled[claim.id] == running.SUCCEEDED]:
        through_outage(lambda: reports.mark_made(runtime.database, ids))


def _write(runtime: Runtime, waiting: list[ParcelAttempt], is_reported: bool) -> dict[str, Settled | None]:
    """Stores the successes, and returns how each task was settled, by id."""
    successes = [(attempt.claim, attempt.success) for attempt in waiting if attempt.success is not None]
    settled: dict[str, Settled | None] = {}

    def write_by_shortcut(size: int) -> bool:
        batch = [(claim, ending.value, ending.progress) for claim, ending in successes[:size]]
        ended = shortcuts.succeed(runtime.database, batch, is_reported)
        settled.update(dict.fromkeys(ended, running.SUCCEEDED))
        return bool(settled)

    def settle_rest(work: UnitOfWork) -> dict[str, Settled | None]:
        rest = [(claim, ending) for claim, ending in successes if claim.id not in settled]
        work.rows(claim.id for claim, _ in rest)
        work.caller_has_reported = is_reported
        return {claim.id: attempts.settle(work, claim.id, claim.epoch, ending) for claim, ending in rest}

    try:
        # The shortcut refuses a batch that would end its join, but accepts that batch without its last branch.
        through_outage(lambda: write_by_shortcut(len(successes)) or write_by_shortcut(len(successes) - 1))
        if len(settled) < len(successes):
            first_claim, _ = successes[0]
            settled |= through_outage(lambda: runtime.apply(settle_rest, [first_claim.stripe]))
    except Exception:
        logger.exception("Outcomes cannot be stored together, so each is tried alone")
        for attempt in waiting:
            if attempt.id not in settled:
                settled[attempt.claim.id] = _write_alone(attempt)
    return settled


def _write_alone(attempt: ParcelAttempt) -> Settled | None:
    assert attempt.success is not None
    try:
        return running.commit(attempt.runtime, attempt.claim, attempt.success)
    except Exception as error:
        logger.exception("The outcome of %s[%s] cannot be stored", attempt.task.name, attempt.id)
        running.commit(attempt.runtime, attempt.claim, Ending(How.RAISED, codec.encode_error(error, "json")))
        return None


def _tell(attempt: ParcelAttempt, events: Events) -> bool:
    """Tells the result backend and the events of a stored success. Returns False if the row's report must do so."""
    if attempt.backend_arguments is not None and attempt.success is not None:
        backend = attempt.task.backend
        args, kwargs = attempt.backend_arguments
        attempt.backend_arguments = None
        try:
            with codec.trusting(attempt.success.value):
                result = codec.decode(attempt.success.value, attempt.runtime.accept)
            backend.mark_as_done(attempt.claim.id, for_backend(backend, result), *args, **kwargs)
        except Exception as error:
            logger.warning("The result backend will be told of %s[%s] later: %r", attempt.task.name, attempt.id, error)
            return False
    if attempt.event_fields is not None:
        events.send("task-succeeded", uuid=attempt.id, **attempt.event_fields)
    return True


def _unless_unwritten(mark_as_done: Callable[..., Any], task_id: str, result: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps a backend's `mark_as_done`, to hold back the call for a success that is not stored yet."""
    attempt = ambient.current().attempt
    if isinstance(attempt, ParcelAttempt) and attempt.success is not None and attempt.id == task_id:
        attempt.backend_arguments = args, kwargs
        return None
    return mark_as_done(task_id, result, *args, **kwargs)
