"""Who waits for a row: the reads of a search for cycles that goes backwards."""

from sqlalchemy import bindparam, or_, select

from vega_celery.lifecycle.drafts import Role
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.waits import ON_VERDICT, WaitKind
from vega_celery.store.rows import Row
from vega_celery.store.schema import tasks, waits
from vega_celery.store.sql import one_of
from vega_celery.store.unit_of_work import UnitOfWork

_task = tasks.c
_wait = waits.c
_armed = select(_wait.waiter_id).where(_wait.target_id == bindparam("target"), _wait.pending)
_WAITERS = _armed.where(one_of(_wait.kind, (*ON_VERDICT, WaitKind.AWAIT, WaitKind.STOP))).limit(bindparam("most"))
_BORROWS = _armed.where(_wait.waiter_id == bindparam("join"), _wait.kind == WaitKind.BRANCH.value).limit(1)
_idle = select(_task.id).where(
    _task.parent_id == bindparam("join"), _task.state == State.IDLE.value, or_(_task.watched, _task.has_children)
)
_IDLE_BRANCHES = _idle.where(_task.branch >= bindparam("low"))
_IDLE_THEN = _idle.where(_task.branch.is_(None), _task.role == Role.THEN.value)


def waiters(work: UnitOfWork, target: Row, most: int) -> list[str]:
    return list(work.execute(_WAITERS, target=target.id, most=most).scalars())


def borrows(work: UnitOfWork, join: Row, target: Row) -> bool:
    """Whether the join still waits for `target` as a borrowed branch."""
    if not (join.borrows and target.watched):
        return False
    return work.execute(_BORROWS, join=join.id, target=target.id).first() is not None


def idle_branches(work: UnitOfWork, join: Row, low: int) -> list[str]:
    """The idle rows of the branches from `low` on that something may wait for."""
    return list(work.execute(_IDLE_BRANCHES, join=join.id, low=low).scalars())


def idle_then_steps(work: UnitOfWork, join: Row) -> list[str]:
    return list(work.execute(_IDLE_THEN, join=join.id).scalars())
