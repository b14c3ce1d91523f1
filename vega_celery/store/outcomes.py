"""How a join's branches, its own and the borrowed, have ended. Large values are read only once they are counted."""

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

_SMALL = 16 << 10
Execute = Callable[..., Iterable[Any]]
"""A step's `execute`, or a database's `by_index`."""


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


_t = tasks.c
_size = func.coalesce(func.length(_t.result), func.length(_t.error), 0)
_succeeded = (_t.state == State.SUCCESS.value) & _t.reason.is_(None)
_WHICH: dict[Selection, ColumnElement[bool]] = {
    Selection.ALL: true(),
    Selection.SUCCEEDED: _succeeded,
    Selection.FAILED: or_(_t.id.is_(None), _t.reason.is_not(None), one_of(_t.state, [State.ERROR, State.CANCELLED])),
    Selection.FAILED_OR_PENDING: _t.id.is_(None) | ~_succeeded,
}
_RESULT = select(_t.result).where(_t.id == bindparam("id"))
_ERROR = select(_t.error).where(_t.id == bindparam("id"))


@cache
def _select(borrowed: bool, which: Selection, errors: bool, results: bool) -> Any:
    columns = (
        *(_t.state, _t.reason, _t.cause_id, _t.finished_at, _size.label("size")),
        _t.error if errors else null(),
        case((func.length(_t.result) <= _SMALL, _t.result)) if results else null(),
    )
    if borrowed:
        return (
            select(waits.c.branch, waits.c.branch_name, waits.c.target_id, *columns)
            .join_from(waits, tasks, _t.id == waits.c.target_id, isouter=True)
            .where(waits.c.waiter_id == bindparam("join"), waits.c.kind == WaitKind.BRANCH.value, _WHICH[which])
        )
    return select(_t.branch, _t.branch_name, _t.id, *columns).where(
        *(_t.parent_id == bindparam("join"), _t.role == Role.BRANCH.value, _WHICH[which]),
        *(_t.branch >= bindparam("low"), _t.branch < bindparam("high")),
    )


@cache
def _sum(borrowed: bool) -> Select[Any]:
    return select(func.coalesce(func.sum(_select(borrowed, Selection.ALL, False, False).subquery().c.size), 0))


class Outcomes:
    def __init__(self, execute: Execute, join_id: str, total: int, borrows: bool) -> None:
        self.execute, self.join_id, self.total, self.borrows = execute, join_id, total, borrows

    def read(self, which: Selection = Selection.ALL, errors: bool = False, results: bool = False) -> Iterator[Outcome]:
        """In the order of the branches, a page at a time."""

        def found(borrowed: bool, where: dict[str, Any]) -> list[Outcome]:
            return sorted(map(Outcome._make, self.execute(_select(borrowed, which, errors, results), **where)))

        own = (outcome for page in self._pages() for outcome in found(False, page))
        return heapq.merge(own, found(True, {"join": self.join_id})) if self.borrows else own

    def size(self) -> int:
        sums = [self._scalar(_sum(False), **page) for page in self._pages()]
        return int(sum(sums) + (self._scalar(_sum(True), join=self.join_id) if self.borrows else 0))

    def result_of(self, outcome: Outcome) -> bytes | None:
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
