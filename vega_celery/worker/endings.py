"""Turns what a task's body returned or raised into the `Ending` that settles its row."""

from __future__ import annotations

import logging
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any

from celery import states
from celery.exceptions import Ignore, MaxRetriesExceededError, Reject, Retry
from celery.result import AsyncResult, GroupResult
from kombu.exceptions import EncodeError
from kombu.utils.encoding import safe_repr

from vega_celery.calls import drafting
from vega_celery.handles.handle import Handle
from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Draft
from vega_celery.lifecycle.errors import Aborted, PayloadTooLarge
from vega_celery.runtime import codec
from vega_celery.runtime.attempt import Attempt
from vega_celery.runtime.celery_results.backends import for_backend, has_backend
from vega_celery.runtime.workflows.stops import Held, Parked
from vega_celery.settle.attempts import Ending, How

if TYPE_CHECKING:
    from numbers import Real

    from celery.backends.base import Backend

logger = logging.getLogger("vega_celery")


class Replaced(Ignore):
    """Raised by `self.replace()`. The task then ends as the task `handle_id` does."""

    def __init__(self, handle_id: str) -> None:
        super().__init__(handle_id)
        self.handle_id = handle_id


def of_return(attempt: Attempt, value: Any) -> Ending:
    """The ending of a body that returned `value`. Raises if the result cannot be stored."""
    if attempt.signal.seen:
        return Ending(How.HALTED)
    if attempt.retry is not None:
        return Ending(How.RETRIES, retry=attempt.retry)
    by_name = attempt.task.vega_options.by_name
    if isinstance(value, Handle) and not by_name:
        if value.parent is not None:
            # The chain's last step has no row yet, and never gets a row if an earlier, untracked step fails.
            raise TypeError(
                f"{attempt.task.name} returned the result of a chain or chord, which cannot be waited for: "
                "return self.replace(the_chain), or a join"
            )
        return Ending(How.FOLLOWS, follows=value.id)
    return Ending(How.RETURNED, _stored_result(attempt, value), celery_reports=True)


def of_exception(attempt: Attempt, error: BaseException) -> Ending:
    """The ending of a body that raised `error`."""
    if isinstance(error, Parked):
        return Ending(How.PARKS, parks_on=error.call)
    if isinstance(error, Held):
        return Ending(How.HOLDS, values.stored_error(type(error.error), str(error.error)))
    clean_up = attempt.unwinding.clean_up_for(error)
    if attempt.signal.seen or isinstance(error, Aborted):
        return Ending(How.HALTED, clean_up=clean_up)
    if attempt.retry is not None:
        return Ending(How.RETRIES, _retried_for(error), retry=attempt.retry)
    if isinstance(error, Replaced):
        return Ending(How.FOLLOWS, follows=error.handle_id)
    if isinstance(error, Ignore):
        return _of_ignore(attempt, clean_up)
    if isinstance(error, Reject) and error.requeue:  # type: ignore[attr-defined]
        return Ending(How.REQUEUES)
    if isinstance(error, Retry):
        limit = attempt.task.max_retries
        if limit is None or attempt.claim.retries < limit:
            return Ending(How.RETRIES, _retried_for(error), retry=_same_again(attempt, error.when))
        error = error.exc or MaxRetriesExceededError(f"Can't retry {attempt.task.name}[{attempt.id}]")
        return Ending(How.RAISED, codec.encode_error(error, attempt.serializer), clean_up=clean_up)
    return Ending(How.RAISED, codec.encode_error(error, attempt.serializer), clean_up=clean_up, celery_reports=True)


def _retried_for(error: BaseException) -> bytes | None:
    """The exception that was given to `retry()`, or else the one that was being handled."""
    cause = (error.exc or error.__context__) if isinstance(error, Retry) else error
    return codec.encode_error(cause, "json") if isinstance(cause, BaseException) else None


def _of_ignore(attempt: Attempt, clean_up: tuple[str, ...]) -> Ending:
    """The ending of a body that raised `Ignore`. A final state that the body has set with `update_state` is kept."""
    state, meta = attempt.last_state or (None, None)
    by_name = attempt.task.vega_options.by_name
    if state == states.FAILURE:
        error = codec.encode_error(_error_in(attempt.task.backend, meta), attempt.serializer)
        return Ending(How.RAISED, error, clean_up=clean_up, celery_reports=by_name)
    if state == states.REVOKED:
        return Ending(How.HALTED, clean_up=clean_up)
    value: bytes | None = values.IGNORED
    if state == states.SUCCESS and meta is not None and not attempt.continues:
        with suppress(EncodeError, PayloadTooLarge):
            value = _stored_result(attempt, meta)
    return Ending(How.RETURNED, value, celery_reports=by_name)


def _error_in(backend: Backend, meta: Any) -> BaseException:
    """The error in a FAILURE state's `meta`. Celery accepts an exception, or a dict of `exc_type` and `exc_message`."""
    with suppress(Exception):
        if isinstance(error := backend.exception_to_python(meta), Exception):
            return error
    return RuntimeError(f"the task set its state to FAILURE: {safe_repr(meta)}")


def _stored_result(attempt: Attempt, value: Any) -> bytes | None:
    """The bytes to store for `value`: its encoding, a marker if it cannot be kept, or None if there is none to keep."""
    task = attempt.task
    if value is None or not attempt.claim.keeps_result:
        return None
    by_name = task.vega_options.by_name
    # Celery serialises a result only for the steps that follow the task, and for the result backend.
    celery_would_succeed = not attempt.continues
    if by_name and isinstance(value, AsyncResult | GroupResult):
        value = value.as_tuple()
    goes_to_backend = attempt.claim.reports and has_backend(task) and not task.request.ignore_result
    try:
        if goes_to_backend and (by_name or task.backend.serializer != attempt.serializer):  # type: ignore[attr-defined]
            celery_would_succeed = False  # stays so if the backend's serialiser raises
            task.backend.encode(for_backend(task.backend, value))
            celery_would_succeed = True
        stored = codec.encode(value, attempt.serializer)
        return drafting.within_limit(attempt.runtime, f"the result of {task.name}", stored)
    except (EncodeError, PayloadTooLarge) as error:
        if attempt.claim.hides_result:
            return values.UNKEPT
        # A task tracked by name fails only where Celery would have failed it.
        if by_name and (celery_would_succeed or isinstance(error, PayloadTooLarge)):
            logger.warning("The result of %s[%s] is not stored: %s", task.name, attempt.id, error)
            return values.DROPPED
        if by_name or isinstance(error, PayloadTooLarge):
            raise
        raise EncodeError(f"the result of {task.name} cannot be serialised: {error}") from None


def _same_again(attempt: Attempt, when: Real | datetime | None) -> Draft:
    """The retry for a `Retry` that was raised by hand. Celery would send no message, and the task would never end."""
    again = Draft(attempt.task.name)
    if isinstance(when, datetime):
        again.due_at = when.timestamp()
    else:
        again.delay = float(attempt.task.default_retry_delay if when is None else when)
    return again
