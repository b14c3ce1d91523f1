"""What a row's `wake_at` means. A row has one timer at most, and its state says which."""

from enum import Enum, auto
from typing import Protocol

from vega_celery.lifecycle.drafts import Phase
from vega_celery.lifecycle.states import State


class Timer(Enum):
    ADMISSION = auto()  # the row was written in a caller's transaction, and is admitted after the commit
    DUE = auto()  # a countdown, an eta or a retry's delay ends
    DEADLINE = auto()  # a join stops waiting for its branches
    WAKE = auto()  # a workflow's sleep ends, or its wait times out
    BACKUP = auto()  # a slow attempt gets a second one beside it


class _Timed(Protocol):
    @property
    def wake_at(self) -> float | None: ...
    @property
    def state(self) -> str: ...
    @property
    def phase(self) -> str | None: ...
    @property
    def parked_on(self) -> int | None: ...


def of(row: _Timed) -> Timer | None:
    if row.wake_at is None:
        return None
    if row.state == State.IDLE:
        return Timer.ADMISSION
    if row.state == State.RUNNING:
        return Timer.BACKUP
    if row.parked_on is not None:
        return Timer.WAKE
    return Timer.DEADLINE if row.phase == Phase.WAITING else Timer.DUE
