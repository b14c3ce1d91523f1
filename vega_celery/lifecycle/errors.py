"""What vega-celery raises."""

import builtins
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from celery import exceptions

from vega_celery.lifecycle.states import CancelReason


@dataclass(frozen=True)
class Failure:
    """Holds the place of a branch that did not succeed: it has `error` if it failed, `reason` if cancelled."""

    branch: int | str
    task_id: str
    error: BaseException | None = None
    reason: CancelReason | None = None


class VegaError(Exception):
    """The base of this package's errors."""


class SetupError(VegaError, exceptions.ImproperlyConfigured):
    """The settings, the database or its schema cannot be used."""


class UnknownTask(VegaError, LookupError):
    def __init__(self, task_id: str, role: str = "task") -> None:
        super().__init__(task_id, role)
        self.task_id = task_id

    def __str__(self) -> str:
        # An error that was rebuilt from its stored form has only the finished message.
        is_stored_message = len(self.args) == 1
        return str(self.args[0]) if is_stored_message else f"unknown {self.args[1]} {self.task_id!r}"


class PayloadTooLarge(VegaError, ValueError):
    """Arguments or a result above `vega_max_payload_bytes`."""


class WaitCycle(VegaError, ValueError):
    """Tasks would wait for each other for ever."""


class NotResumable(VegaError, ValueError):
    """The task succeeded, or part of its tree has not stopped."""

    def __init__(self, message: str, instead: str | None = None) -> None:
        super().__init__(message)
        self.instead = instead
        """The id of the task to resume in its place, or before it."""


class KeyHeld(VegaError):
    def __init__(self, key: str, holder_id: str) -> None:
        super().__init__(key, holder_id)
        self.key = key
        self.holder_id = holder_id
        self.holder: Any = None
        """The holder's handle."""

    def __str__(self) -> str:
        return f"key {self.key!r} is held by task {self.holder_id}"


class TaskCancelled(VegaError, exceptions.TaskRevokedError):
    def __init__(self, reason: str, task_id: str | None = None, cause_id: str | None = None) -> None:
        super().__init__(str(reason), task_id, cause_id)
        self.reason = CancelReason(reason)
        self.task_id = task_id
        self.cause_id = cause_id

    def __str__(self) -> str:
        cause = f", set off by {self.cause_id}" if self.cause_id not in (None, self.task_id) else ""
        return f"task {self.task_id} was cancelled ({self.reason}{cause})"


class JoinFailed(VegaError, exceptions.ChordError):
    def __init__(self, message: str, failures: Sequence[Failure] = ()) -> None:
        super().__init__(message)
        self.read_failures: Callable[[], list[Failure]] = list(failures).copy

    @cached_property
    def failures(self) -> list[Failure]:
        """The failures of a very wide or deep join are read from the store, on first use."""
        return self.read_failures()


class DeadlineExceeded(VegaError, exceptions.TimeoutError, builtins.TimeoutError):
    """A branch had not ended when its join's deadline came."""


class WaitTimeout(VegaError, exceptions.TimeoutError, builtins.TimeoutError):
    """A workflow's wait has come to its timeout. The task that it waited for is left alone."""


class ReplayMismatch(VegaError):
    """A workflow cannot go on from its record, and is held."""


class PromiseRejected(VegaError):
    """What `vega reject` and the dashboard make a promise fail with."""


class Aborted(BaseException):
    """Raised in a cancelled body. Not an `Exception`, so that handlers and autoretry let it through."""

    def __init__(self, reason: CancelReason | None = None) -> None:
        super().__init__(reason)
        self.reason = reason


class ClaimLost(VegaError):
    """The attempt that asked for a write no longer owns its task."""
