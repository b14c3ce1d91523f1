"""A task's history."""

import json
from dataclasses import asdict, dataclass, field
from datetime import datetime

from vega_celery.lifecycle import search
from vega_celery.lifecycle.states import PARKED, State

JOIN_REDUNDANT = "join:redundant"
BACKUP_STARTED = "task:backup"
ATTEMPT_DROPPED = "task:attempt-dropped"
GIVEN_UP = "task:given-up"
NEXT_ATTEMPT_REASONS = ("retry", "recovered", "interrupted", "requeued", "unstarted")
"""The reasons with which a task is queued for another attempt. The event itself has the number of the last."""
_GIVEN_UP_REASON = "given-up:"


@dataclass(frozen=True)
class Detail:
    """What an event tells that the task's row will not."""

    error: str | None = None
    """Of a retry: the exception's type, and the start of its message."""
    place: str | None = None
    """Where that was raised."""
    lost_on: str | None = None
    """The attempt before the event was lost, on this worker."""
    silent_for: float | None = None
    """The seconds before the event for which that worker had not been heard from."""
    key: str | None = None
    """The task has begun to wait for this key."""
    holder_id: str | None = None
    """A task that held the key just then."""
    block_raised: bool | None = None
    """A scope was cancelled by an exception in its block."""

    @classmethod
    def of_retry(cls, stored_error: bytes) -> "Detail":
        return cls(error=": ".join(filter(None, search.brief(stored_error))), place=search.place(stored_error))

    @classmethod
    def load(cls, stored: str | None) -> "Detail":
        """Fields that this release does not know are ignored."""
        given = json.loads(stored) if stored else {}
        return cls(**{name: value for name, value in given.items() if name in cls.__dataclass_fields__})

    def dump(self) -> str:
        return json.dumps({name: value for name, value in asdict(self).items() if value is not None})


@dataclass(frozen=True)
class Event:
    task_id: str
    type: str
    state: State | None
    reason: str | None
    attempt: int
    at: datetime
    cause_id: str | None = None
    cursor: str | None = field(default=None, compare=False, repr=False)
    """From `vega.subscribe`: pass it back to go on after this event."""
    detail: Detail | None = field(default=None, repr=False)


KNOWN = frozenset({JOIN_REDUNDANT, BACKUP_STARTED, ATTEMPT_DROPPED, *(state.value for state in State)})
"""The values of an event's `what` that this code knows. A later release may store others, which readers skip."""


def given_up(job: str) -> tuple[str, str]:
    """The `what` and reason to store when upkeep gives up `job`.

    An older type of event is reused, since code for schema 0001 fails on a `what` that it does not know.
    """
    return ATTEMPT_DROPPED, _GIVEN_UP_REASON + job


def describe(what: str, reason: str | None) -> tuple[str, State | None, str | None]:
    """The type, state and reason of a stored event, whose `what` is a state or another event's type."""
    if what == ATTEMPT_DROPPED and reason is not None and reason.startswith(_GIVEN_UP_REASON):
        return GIVEN_UP, None, reason.removeprefix(_GIVEN_UP_REASON)
    if what in (JOIN_REDUNDANT, BACKUP_STARTED, ATTEMPT_DROPPED):
        return what, None, reason
    state = State(what)
    if state in PARKED:
        return "task:parked", state, what.removeprefix("parked:")
    return f"task:{what}", state, reason
