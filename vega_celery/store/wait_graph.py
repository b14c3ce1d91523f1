"""Who waits for a row: the reads of a search for cycles that goes backwards."""

from sqlalchemy import bindparam, or_, select

from vega_celery.lifecycle.drafts import Role
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.waits import ON_VERDICT, WaitKind
from vega_celery.store.rows import Row
from vega_celery.store.schema import tasks, waits
from vega_celery.store.sql import one_of
from vega_celery.store.unit_of_work import UnitOfWork

_t, _w = tasks.c, waits.c
_armed = select(_w.waiter_id).where(_w.target_id == bindparam("target"), _w.pending)
_WAITERS = _armed.where(one_of(_w.kind, ON_VERDICT)).limit(bindparam("most"))
_BORROWS = _armed.where(_w.waiter_id == bindparam("join"), _w.kind == WaitKind.BRANCH.value).limit(1)
_idle = select(_t.id).where(
    _t.parent_id == bindparam("join"), _t.state == State.IDLE.value, or_(_t.watched, _t.has_children)
)
_IDLE_LANES = _idle.where(_t.branch >= bindparam("low"))
_IDLE_THEN = _idle.where(_t.branch.is_(None), _t.role == Role.THEN.value)


def waiters(work: UnitOfWork, target: Row, most: int) -> list[str]:
    return list(work.execute(_WAITERS, target=target.id, most=most).scalars())


def borrows(work: UnitOfWork, join: Row, target: Row) -> bool:
    return (
        join.borrows and target.watched and work.execute(_BORROWS, join=join.id, target=target.id).first() is not None
    )


def idle_branches(work: UnitOfWork, join: Row, low: int) -> list[str]:
    """Of the lanes from `low` on that have not started, those that something may wait for."""
    return list(work.execute(_IDLE_LANES, join=join.id, low=low).scalars())


def idle_then_steps(work: UnitOfWork, join: Row) -> list[str]:
    return list(work.execute(_IDLE_THEN, join=join.id).scalars())
