"""Finds the calls that ended a run, and the clean-up that followed them. A retry or a resume makes those again.

Any other answer stands. A fallback that succeeded inside a handler is no clean-up for a later failure, and making it
again could charge twice.
"""

import dis
from collections.abc import Iterator, Sequence
from types import FrameType

from celery.exceptions import CeleryError, MaxRetriesExceededError, Retry

from vega_celery.lifecycle.errors import Aborted
from vega_celery.lifecycle.workflows import Call, last_failures
from vega_celery.runtime.exits import being_handled


class Causes:
    def __init__(self) -> None:
        self._raised: dict[int, tuple[BaseException, int]] = {}  # by an exception's `id`: itself, and its call's number
        self._handling: dict[int, BaseException] = {}  # by a call's number

    def note_raised(self, number: int, error: BaseException) -> None:
        self._raised[id(error)] = (error, number)

    def note_handling(self, number: int, error: BaseException | None) -> None:
        if error is not None:
            self._handling[number] = error

    def is_slip(self, error: Exception, module: str | None) -> bool:
        """Whether the error is neither a call's, nor Celery's, nor from a `raise` in the body's own `module`."""
        if id(error) in self._raised or isinstance(error, CeleryError):
            return False
        frame = _frame_of_raise(error)
        return frame is None or frame.f_globals.get("__name__") != module

    def ended_run(self, error: BaseException, calls: Sequence[Call]) -> tuple[int, ...]:
        """The numbers of the calls to make again, given that `error` has ended the body."""
        fatal = {id(exception) for exception in self._reasons_for(error)}
        clean_up = {
            number
            for number, handling in self._handling.items()
            if any(id(exception) in fatal for exception in being_handled(handling))
        }
        failed = {self._raised[key][1] for key in fatal if key in self._raised}
        if not failed and not isinstance(error, Aborted):
            failed = last_failures([call for call in calls if call.number not in clean_up])
        return tuple(sorted(failed | clean_up))

    def _reasons_for(self, error: BaseException | None) -> Iterator[BaseException]:
        """The error, and those that it was raised on purpose for, as far as the first that came from a call."""
        seen = set()
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            yield error
            error = None if id(error) in self._raised else _reason_for(error)


def _reason_for(error: BaseException) -> BaseException | None:
    if isinstance(error, Retry) and isinstance(error.exc, BaseException):
        return error.exc
    if error.__cause__ is not None:
        return error.__cause__
    is_on_purpose = isinstance(error, Retry | MaxRetriesExceededError) or _is_raised_by_handler(error)
    return error.__context__ if is_on_purpose else None


def _is_raised_by_handler(error: BaseException) -> bool:
    """Whether it comes from a `raise` in the function that caught the earlier exception, and not from a slip there."""
    caught = None if error.__context__ is None else error.__context__.__traceback__
    return caught is not None and _frame_of_raise(error) is caught.tb_frame


def _frame_of_raise(error: BaseException) -> FrameType | None:
    raised = error.__traceback__
    while raised is not None and raised.tb_next is not None:
        raised = raised.tb_next
    if raised is None or dis.opname[raised.tb_frame.f_code.co_code[raised.tb_lasti]] != "RAISE_VARARGS":
        return None
    return raised.tb_frame
