"""The nine states, the six reasons and the one transition table."""

from enum import Enum


class Word(str, Enum):
    """A string enum that prints as its value."""

    def __str__(self) -> str:
        return str(self.value)


class State(Word):
    IDLE = "idle"
    PARKED_DEPS = "parked:deps"
    PARKED_COORDINATOR = "parked:coordinator"
    QUEUED = "queued"
    RUNNING = "running"
    CANCELLING = "cancelling"
    SUCCESS = "success"
    ERROR = "error"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self in FINAL


class CancelReason(Word):
    ABORT = "abort"
    PARENT = "parent"
    DEP_FAILURE = "dep-failure"
    QUEUE_CLEAR = "queue-clear"
    DEDUPE = "dedupe"
    ORPHANED_INTENT = "orphaned-intent"


FINAL = frozenset({State.SUCCESS, State.ERROR, State.CANCELLED})
UNSUCCESSFUL = FINAL - {State.SUCCESS}
PARKED = frozenset({State.PARKED_DEPS, State.PARKED_COORDINATOR})
ACTIVE = frozenset({State.RUNNING, State.CANCELLING})
WAITING = frozenset({State.IDLE, State.QUEUED, *PARKED})

TRANSITIONS: dict[State, frozenset[State]] = {
    # To success: a resumed run reuses a result.
    State.IDLE: frozenset({*PARKED, State.QUEUED, State.SUCCESS, State.CANCELLED}),
    State.PARKED_DEPS: frozenset({State.PARKED_COORDINATOR, State.QUEUED, *FINAL}),
    # To parked:deps: a join got its key. To error: waiting for the key would close a cycle.
    State.PARKED_COORDINATOR: frozenset({State.PARKED_DEPS, State.QUEUED, State.ERROR, State.CANCELLED}),
    # To parked:coordinator: it fell due while its key was held, or flow control holds it back.
    # To error: its message cannot be read. To parked:deps: the same, for a workflow that has begun, or a task of one.
    State.QUEUED: frozenset({State.RUNNING, *PARKED, State.ERROR, State.CANCELLED}),
    State.RUNNING: frozenset({State.CANCELLING, State.QUEUED, State.PARKED_DEPS, State.SUCCESS, State.ERROR}),
    State.CANCELLING: FINAL,
    State.SUCCESS: frozenset(),
    State.ERROR: frozenset(),
    State.CANCELLED: frozenset(),
}


def require_transition(task_id: str, old: State, new: State) -> None:
    if new not in TRANSITIONS[old]:
        raise RuntimeError(f"task {task_id!r} cannot go from {old} to {new}")
