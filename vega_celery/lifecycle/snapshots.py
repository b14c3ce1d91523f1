"""Frozen views of tasks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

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
