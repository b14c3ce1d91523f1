"""Frozen views of tasks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from vega_celery.lifecycle.flow import HeldBy
from vega_celery.lifecycle.states import CancelReason, State


@dataclass(frozen=True)
class Progress:
    done: float | None
    total: float | None = None
    message: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Counts:
    """A join's branches, or a scope's tasks. Those that were cancelled count as failed."""

    total: int
    succeeded: int
    failed: int
    pending: int


@dataclass(frozen=True)
class Unreadable:
    """Stands for a stored value that this process may not, or cannot, decode."""

    why: str


@dataclass(frozen=True)
class Awaited:
    """What a parked workflow waits for."""

    name: str
    """A task's name, `promise 'paid-42'`, or `ctx.sleep`."""
    task_id: str | None
    """The task, join or promise. None for a sleep."""
    until: datetime | None
    """The end of the sleep, or the timeout of the wait."""


@dataclass(frozen=True)
class Step:
    """A call of `ctx.step`."""

    number: int
    """Its place among all the calls that the workflow has recorded, from 1."""
    name: str
    state: State
    """`success` or `error`. Until then it has its workflow's state, and is `cancelled` once that has ended."""
    value: Any
    error: BaseException | None
    traceback: str | None
    started_at: datetime
    finished_at: datetime | None
    is_reused: bool
    """A retry or a resumed run has taken its outcome over, and did not run it."""
    undo_id: str | None
    """The task that undoes it, once that has been started."""


@dataclass(frozen=True)
class LogLine:
    """One call of `logging` in a body."""

    attempt: int
    at: datetime
    """By the worker's clock."""
    level: str
    """Its name, such as `INFO`."""
    logger: str
    message: str
    """With the traceback, if the call had one."""
    left_out: int = 0
    """How many lines of this attempt, just before this one, were not kept."""


@dataclass(frozen=True)
class Snapshot:
    id: str
    name: str
    kind: str
    label: str | None
    meta: Any
    state: State
    data: Any
    error: BaseException | None
    traceback: str | None
    reason: CancelReason | None
    cause_id: str | None
    progress: Progress | None
    attempt: int
    parent_id: str | None
    root_id: str
    branch: int | str | None
    key: str | None
    worker: str | None
    queue: str | None
    arguments: str | None
    counts: Counts | None
    resumed_from: str | None
    resumed_as: str | None
    created_at: datetime
    due_at: datetime | None
    started_at: datetime | None
    finished_at: datetime | None
    is_workflow: bool = False
    is_promise: bool = False
    """A promise has its name in `label`."""
    is_held: bool = False
    """The workflow cannot be replayed, and `error` says why."""
    waits_for: Awaited | None = None
    """Set while a workflow is parked in a wait or a sleep."""
    throttle: str | None = None
    """The rate, such as `10/s`."""
    throttle_key: str | None = None
    fair_key: str | None = None
    held_by: HeldBy | None = None
    """Set while flow control holds the task back. Any other task in `parked:coordinator` waits for its `key`."""
    is_resumed: bool = False
    """It has been resumed, or one of its unbroken line of failed and cancelled ancestors has."""
    is_reused: bool = False
    """It has the result of an earlier run, and did not run."""
    ignored_cancel: CancelReason | None = None
    """It was cancelled, and its body went on to its own outcome. Other tasks count it as cancelled."""


@dataclass(frozen=True, eq=False)
class Node:
    snapshot: Snapshot
    children: list["Node"] = field(default_factory=list, repr=False)

    def walk(self) -> Iterator["Node"]:
        """This node and all below it, parents first."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children))
