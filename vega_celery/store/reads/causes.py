"""Reads that say what a task waits for, what ended it, and what an action on it would touch."""

from collections.abc import Collection

from sqlalchemy import bindparam, case, func, or_, select, true

from vega_celery.lifecycle.drafts import Role
from vega_celery.lifecycle.events import ATTEMPT_DROPPED, BACKUP_STARTED
from vega_celery.lifecycle.states import FINAL, State
from vega_celery.lifecycle.waits import GATES, WaitKind
from vega_celery.store.database import Database
from vega_celery.store.reads.task_reads import Found
from vega_celery.store.schema import events, tasks, waits
from vega_celery.store.sql import among, descending, one_of

_t, _w, _e = tasks.c, waits.c, events.c
_WORKINGS = select(
    *(_t.id, _t.state, _t.reason, _t.cause_id, _t.role, _t.phase, _t.plan, _t.is_open, _t.total, _t.compensates),
    *(_t.wake_at, _t.sent_at, _t.worker_id, _t.key_turn, _t.retries, _t.recoveries, _t.blockers),
).where(among(_t.id))
_AWAITED = (
    select(_w.kind, func.count().label("targets"), func.min(_w.target_id).label("target_id"))
    .where(_w.waiter_id == bindparam("id"), _w.pending)
    .group_by(_w.kind)
)
_TARGETS = select(_w.kind, _w.target_id).where(
    _w.waiter_id == bindparam("id"), one_of(_w.kind, [*GATES, WaitKind.RESULT, WaitKind.BRANCH])
)
_WAITERS = (
    select(_w.waiter_id)
    .where(among(_w.target_id), _w.pending, one_of(_w.kind, [*GATES, WaitKind.RESULT]))
    .where(_t.id == _w.waiter_id, ~one_of(_t.state, FINAL))
    .distinct()
)
_VERDICT_TIMES = (
    select(_e.task_id, func.min(_e.at).label("at"))
    .where(among(_e.task_id), one_of(_e.what, [*FINAL, State.CANCELLING]))
    .group_by(_e.task_id)
)
_HOLDERS = select(_t.key, _t.id).where(among(_t.key, "keys"), _t.key_slot.is_not(None)).order_by(_t.seq)
_in_line = (_t.key_turn.is_not(None), _t.state == State.PARKED_COORDINATOR.value)
_AHEAD = select(func.count()).where(_t.key == bindparam("key"), *_in_line, _t.key_turn < bindparam("turn"))
_NEXT = select(_t.id).where(_t.key == bindparam("key"), *_in_line).order_by(_t.key_turn)
_waiting = func.count(case((_t.state == State.PARKED_COORDINATOR.value, 1)))
_HELD_KEYS = (
    select(_t.key, _waiting.label("waiting"), func.count().over().label("of"))
    .where(_t.key_turn.is_not(None))
    .group_by(_t.key)
    .having(func.count(_t.key_slot) > 0)
    .order_by(_waiting.desc(), _t.key)
)
_STEPS = (
    select(_e.task_id, _e.what, _e.reason, _e.attempt, _e.at)
    .where(among(_e.task_id), one_of(_e.what, [*State, BACKUP_STARTED, ATTEMPT_DROPPED]))
    .order_by((_e.seq + 0).desc())
)
_b = tasks.alias("lane").c
_SLOWEST = select(
    _t.id,
    select(_b.id)
    .where(_b.parent_id == _t.id, _b.role == Role.BRANCH.value)
    .order_by(
        _b.finished_at.is_not(None),
        _b.reason.is_not(None) & _b.finished_at.is_(None),
        case((_b.state == State.RUNNING.value, 0), (_b.state == State.IDLE.value, 2), else_=1),
        func.coalesce(-_b.finished_at, _b.started_at, _b.created_at),
        _b.seq,
    )
    .limit(1)
    .scalar_subquery()
    .label("branch_id"),
).where(among(_t.id))


def workings(database: Database, ids: Collection[str]) -> dict[str, Found]:
    """What a snapshot leaves out."""
    return {found.id: found for found in database.all(_WORKINGS, ids=ids)}


def awaited(database: Database, task_id: str) -> dict[str, Found]:
    """For each kind of armed wait, the number of `targets` and one `target_id`."""
    return {found.kind: found for found in database.all(_AWAITED, id=task_id)}


def targets(database: Database, task_id: str, most: int) -> list[Found]:
    """What the task waits or waited for, apart from its own branches."""
    return database.all(_TARGETS.limit(most), id=task_id)


def waiters(database: Database, ids: Collection[str]) -> set[str]:
    """Those that a cancel of these would take with it."""
    return {found.waiter_id for found in database.by_index(_WAITERS, ids=ids)}


def verdict_times(database: Database, ids: Collection[str]) -> dict[str, float]:
    """When each ended, or had its cancel accepted."""
    return {found.task_id: found.at for found in database.all(_VERDICT_TIMES, ids=ids)}


def slowest_branches(database: Database, ids: Collection[str]) -> dict[str, str]:
    """For each join, the branch that has been under way the longest, or else the last to end."""
    return {found.id: found.branch_id for found in database.by_index(_SLOWEST, ids=ids) if found.branch_id}


def steps(database: Database, ids: Collection[str], most: int) -> list[Found]:
    """The latest changes of state and of attempt, oldest first."""
    return database.by_index(_STEPS.limit(most), ids=ids)[::-1]


def holders(database: Database, keys: Collection[str]) -> list[Found]:
    return database.by_index(_HOLDERS, keys=keys)


def ahead_in_line(database: Database, key: str, turn: int) -> int:
    return int(database.by_index(_AHEAD, key=key, turn=turn)[0][0])


def next_in_line(database: Database, key: str, most: int) -> list[str]:
    return [found.id for found in database.by_index(_NEXT.limit(most), key=key)]


def held_keys(database: Database, most: int) -> list[Found]:
    """Longest line first. `of` is the number of held keys."""
    return database.by_index(_HELD_KEYS.limit(most))


def subtree_tally(database: Database, task_id: str, spared: bool) -> list[Found]:
    """The task and all below it, in groups. One that may wait or be waited for is a group of its own, with its id."""
    names = ("id", "state", "reason", "spent", "watched", "has_children")
    top = select(*(_t[name] for name in names)).where(_t.id == task_id).cte("below", recursive=True)
    child = tasks.alias("child").c
    deeper = select(*(child[name] for name in names)).where(
        child.parent_id == top.c.id, true() if spared else ~child.spared
    )
    below = descending(top, deeper, database.is_postgres, top.c.has_children).c
    linked = case((or_(below.watched, one_of(below.state, [State.PARKED_DEPS])), below.id)).label("id")
    groups = (below.state, below.reason, below.spent, linked)
    return database.by_index(select(*groups, func.count().label("tasks")).group_by(*groups))
