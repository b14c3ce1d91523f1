"""A task's row in memory, within a unit of work."""

from collections.abc import Mapping
from typing import Any, NoReturn

from vega_celery.lifecycle import timers
from vega_celery.lifecycle.columns import BLOBS, TaskColumns
from vega_celery.lifecycle.drafts import Plan
from vega_celery.lifecycle.flow import NO_KEY, LineName, Rate
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import FINAL, State
from vega_celery.lifecycle.timers import Timer
from vega_celery.store import rules

Changes = dict[str, dict[str, Any]]  # by task id, the columns to write

UNNUMBERED = 1 << 62  # rows not yet stored sort after all others
_UNREAD = object()


def line_of(row: Any) -> LineName:
    """The line in which a task waits if it is held back."""
    throttle_key = row.throttle_key if rules.is_throttled(row) else NO_KEY
    return LineName(row.app or "", row.queue or "", row.fair_key or NO_KEY, throttle_key)


class Row(TaskColumns):
    """Records each assignment that changes a column, for the unit of work to write."""

    _changes: Changes

    def __init__(self, changes: Changes, values: dict[str, Any]) -> None:
        vars(self).update(values, _changes=changes, state=State(values["state"]))

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, name, _UNREAD) != value:
            vars(self)[name] = value
            self._changes.setdefault(self.id, {})[name] = value.value if isinstance(value, State) else value

    def __repr__(self) -> str:
        return f"{self.name}[{self.id}]"

    @property
    def is_final(self) -> bool:
        return self.state in FINAL

    @property
    def is_new(self) -> bool:
        """Whether this unit of work created the row."""
        return self.seq >= UNNUMBERED

    @property
    def verdict(self) -> State | None:
        """The outcome as others count it. An accepted cancel counts at once, whatever the body goes on to do."""
        if self.reason is not None:
            return State.CANCELLED
        return self.state if self.state in FINAL else None

    @property
    def rule(self) -> Plan:
        return Plan.load(self.plan or "{}")

    @property
    def placeholder(self) -> Placeholder | None:
        return Placeholder.named(self.name)

    @property
    def is_promise(self) -> bool:
        return self.name == Placeholder.PROMISE

    @property
    def line(self) -> LineName:
        return line_of(self)

    @property
    def rate(self) -> Rate | None:
        """The rate that its next claim must keep to."""
        return Rate(self.throttle_claims or 0, self.throttle_period or 0) if rules.is_throttled(self) else None

    @property
    def timer(self) -> Timer | None:
        return timers.of(self)

    def set_timer(self, timer: Timer, at: float | None) -> None:
        self.wake_at = at
        assert self.timer in (timer, None), f"{self!r} is {self.state}, so it cannot have the timer {timer.name}"

    def set(self, columns: Mapping[str, Any]) -> None:
        for name, value in columns.items():
            setattr(self, name, value)

    def is_live(self, epoch: int) -> bool:
        """The fence: whether the attempt with this epoch may write."""
        return epoch in (self.live_epoch, self.twin_epoch)


class _Blob:
    """Takes the place of a large column's default, so that a column which was not read cannot pass for empty."""

    def __get__(self, row: object, owner: type) -> NoReturn:
        raise AttributeError("a large column is read through `UnitOfWork.blob`")


for _name in BLOBS:
    setattr(Row, _name, _Blob())
