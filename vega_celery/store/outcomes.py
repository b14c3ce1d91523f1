"""How a join's branches, its own and the borrowed, have ended. A large value is read only after its size."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, bindparam, case, func, null, or_, select, true

from vega_celery.lifecycle.drafts import Role
from vega_celery.lifecycle.states import FINAL, State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.store.rows import Row
from vega_celery.store.schema import tasks, waits
from vega_celery.store.sql import one_of
from vega_celery.store.tree import PAGE
from vega_celery.store.unit_of_work import UnitOfWork

_SMALL = 16 << 10  # a result of up to this many bytes is read together with its outcome
Execute = Callable[..., Iterable[Any]]
"""A unit of work's `execute`, or a database's `by_index`."""


class Selection(Enum):
    ALL = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    FAILED_OR_PENDING = auto()


class Outcome(NamedTuple):
    branch: int
    name: str | None
    task_id: str
    state: str | None  # None: a borrowed task that no longer exists
    reason: str | None
    cause_id: str | None
    finished_at: float | None
    size: int  # of its result or its error
    error: bytes | None
    result: bytes | None  # None also if it is large

    @property
    def succeeded(self) -> bool:
        return self.state == State.SUCCESS and self.reason is None

    @property
    def is_pending(self) -> bool:
        return self.state is not None and self.state not in FINAL and self.reason is None


_task = tasks.c
_size = func.coalesce(func.length(_task.result), func.length(_task.error), 0)
_succeeded = (_task.state == State.SUCCESS.value) & _task.reason.is_(None)
_WHICH: dict[Selection, ColumnElement[bool]] = {
    Selection.ALL: true(),
    Selection.SUCCEEDED: _succeeded,
    Selection.FAILED: or_(
        _task.id.is_(None), _task.reason.is_not(None), one_of(_task.state, [State.ERROR, State.CANCELLED])
    ),
    Selection.FAILED_OR_PENDING: _task.id.is_(None) | ~_succeeded,
}
_RESULT = select(_task.result).where(_task.id == bindparam("id"))
_ERROR = select(_task.error).where(_task.id == bindparam("id"))


@cache
def _select(borrowed: bool, which: Selection, errors: bool, results: bool) -> Any:
    """The columns of `Outcome`, for a page of the join's own branches or for all its borrowed ones."""
    columns = (
        _task.state,
        _task.reason,
        _task.cause_id,
        _task.finished_at,
        _size.label("size"),
        _task.error if errors else null(),
        case((func.length(_task.result) <= _SMALL, _task.result)) if results else null(),
    )
    if borrowed:
        return (
            select(waits.c.branch, waits.c.branch_name, waits.c.target_id, *columns)
            .join_from(waits, tasks, _task.id == waits.c.target_id, isouter=True)
            .where(waits.c.waiter_id == bindparam("join"), waits.c.kind == WaitKind.BRANCH.value, _WHICH[which])
        )
    return select(_task.branch, _task.branch_name, _task.id, *columns).where(
        _task.parent_id == bindparam("join"),
        _task.role == Role.BRANCH.value,
        _WHICH[which],
        _task.branch >= bindparam("low"),
        _task.branch < bindparam("high"),
    )


@cache
def _total_size(borrowed: bool) -> Select[Any]:
    outcomes = _select(borrowed, Selection.ALL, errors=False, results=False).subquery()
    return select(func.coalesce(func.sum(outcomes.c.size), 0))


class Outcomes:
    def __init__(self, execute: Execute, join_id: str, total: int, borrows: bool) -> None:
        self.execute = execute
        self.join_id = join_id
        self.total = total
        self.borrows = borrows

    def read(self, which: Selection = Selection.ALL, errors: bool = False, results: bool = False) -> Iterator[Outcome]:
        """In the order of the branches, a page at a time."""

        def fetch(where: dict[str, Any], borrowed: bool) -> list[Outcome]:
            return sorted(map(Outcome._make, self.execute(_select(borrowed, which, errors, results), **where)))

        own = (outcome for page in self._pages() for outcome in fetch(page, borrowed=False))
        return heapq.merge(own, fetch({"join": self.join_id}, borrowed=True)) if self.borrows else own

    def size(self) -> int:
        """The bytes of all the branches' results and errors."""
        sums = [self._scalar(_total_size(borrowed=False), **page) for page in self._pages()]
        if self.borrows:
            sums.append(self._scalar(_total_size(borrowed=True), join=self.join_id))
        return int(sum(sums))

    def result_of(self, outcome: Outcome) -> bytes | None:
        """The outcome's result, which is read now if `read` left it out."""
        is_unread = outcome.result is None and outcome.size
        return self._scalar(_RESULT, id=outcome.task_id) if is_unread else outcome.result

    def _pages(self) -> Iterator[dict[str, Any]]:
        return ({"join": self.join_id, "low": low, "high": low + PAGE} for low in range(0, self.total, PAGE))

    def _scalar(self, statement: Select[Any], **parameters: Any) -> Any:
        return next((found[0] for found in list(self.execute(statement, **parameters))), None)


def of(work: UnitOfWork, join: Row) -> Outcomes:
    return Outcomes(work.execute, join.id, join.total, join.borrows)


def error_of(execute: Execute, task_id: str) -> bytes | None:
    return next((found[0] for found in list(execute(_ERROR, id=task_id))), None)
