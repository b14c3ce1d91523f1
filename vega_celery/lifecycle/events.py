"""A task's history."""

from dataclasses import dataclass, field
from datetime import datetime

from vega_celery.lifecycle.states import PARKED, State

JOIN_REDUNDANT = "join:redundant"
BACKUP_STARTED = "task:backup"
ATTEMPT_DROPPED = "task:attempt-dropped"
GIVEN_UP = "task:given-up"
_GIVEN_UP_REASON = "given-up:"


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
