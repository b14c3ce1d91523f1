"""A unit of work that is rolled back, and tells what it would have changed."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from sqlalchemy import Row as Found
from sqlalchemy import bindparam, func, select

from vega_celery.lifecycle.drafts import Role
from vega_celery.lifecycle.states import State
from vega_celery.store.database import Database, Transaction
from vega_celery.store.rows import Row
from vega_celery.store.schema import events, tasks
from vega_celery.store.sql import among
from vega_celery.store.unit_of_work import UnitOfWork

T = TypeVar("T")

_task = tasks.c
_STATES = frozenset(State)
_MOVED = (
    select(*_task["id", "name", "state", "role", "reason", "is_workflow", "compensates"])
    .where(among(_task.id))
    .order_by(_task.seq + 0)
)
_LAST_RETRY = select(func.max(events.c.at)).where(events.c.task_id == bindparam("id"), events.c.reason == "retry")
_STARTED_BY = (
    select(_task.id)
    .where(_task.parent_id == bindparam("id"), _task.role == Role.CHILD.value, ~_task.spared)
    .where(_task.created_at >= func.coalesce(_LAST_RETRY.scalar_subquery(), 0))
    .limit(bindparam("most"))
)


class _RolledBack(Exception):
    pass


class DryWork(UnitOfWork):
    def __init__(self, transaction: Transaction) -> None:
        super().__init__(transaction, publishes=False, is_bounded=True)
        self.moved_ids: set[str] = set()

    def note(self, row: Row, what: str, reason: str | None = None, cause_id: str | None = None) -> None:
        super().note(row, what, reason, cause_id)
        if what in _STATES:
            self.moved_ids.add(row.id)

    def note_many(self, ids: Sequence[str], attempts: Sequence[int], state: State, **common: Any) -> None:
        self.budget_left -= len(ids)
        self.moved_ids.update(ids)

    def moved(self) -> list[Found[Any]]:
        """The rows that have been written or have changed state, as they are now."""
        return list(self.execute(_MOVED, ids=self.moved_ids))

    def started_by(self, row: Row, most: int) -> list[Row]:
        """The tasks that its body has started since its last retry, apart from clean-up."""
        found = self.rows(self.execute(_STARTED_BY, id=row.id, most=most).scalars()).values()
        self.read_blobs(found)
        return sorted(found, key=lambda child: child.seq)


def run(database: Database, change: Callable[[DryWork], T], stripes: Iterable[int]) -> T:
    """Returns what `change` returned, and commits nothing."""

    def roll_back(transaction: Transaction) -> None:
        raise _RolledBack(change(DryWork(transaction)))

    try:
        database.transact(roll_back, stripes)
    except _RolledBack as rolled_back:
        result: T = rolled_back.args[0]
    return result
