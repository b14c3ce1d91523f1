"""Reads that say what a task waits for, what ended it, and what an action on it would touch."""

from collections.abc import Collection

from sqlalchemy import bindparam, case, func, or_, select, true

from vega_celery.lifecycle.drafts import Role
from vega_celery.lifecycle.events import ATTEMPT_DROPPED, BACKUP_STARTED
from vega_celery.lifecycle.states import FINAL, State
from vega_celery.lifecycle.waits import GATES, WaitKind
from vega_celery.store import rules
from vega_celery.store.database import Database
from vega_celery.store.reads.task_reads import Found
from vega_celery.store.schema import events, tasks, waits
from vega_celery.store.sql import among, descending, flag, one_of

_task = tasks.c
_wait = waits.c
_event = events.c
_INTERNAL_COLUMNS = select(
    _task.id,
    _task.state,
    _task.reason,
    _task.cause_id,
    _task.role,
    _task.phase,
    _task.plan,
    _task.is_open,
    _task.total,
    _task.compensates,
    _task.wake_at,
    _task.sent_at,
    _task.worker_id,
    _task.key_turn,
    _task.retries,
    _task.recoveries,
    _task.blockers,
    _task.call,
    _task.parked_on,
    _task.is_waking,
    _task.seq,
    _task.app,
    _task.throttle_claims,
    _task.throttle_period,
).where(among(_task.id))
_AWAITED = (
    select(_wait.kind, func.count().label("targets"), func.min(_wait.target_id).label("target_id"))
    .where(_wait.waiter_id == bindparam("id"), _wait.pending)
    .group_by(_wait.kind)
)
_TARGETS = select(_wait.kind, _wait.target_id).where(
    _wait.waiter_id == bindparam("id"), one_of(_wait.kind, [*GATES, WaitKind.RESULT, WaitKind.BRANCH])
)
_WAITERS = (
    select(_wait.waiter_id)
    .where(among(_wait.target_id), _wait.pending, one_of(_wait.kind, [*GATES, WaitKind.RESULT]))
    .where(_task.id == _wait.waiter_id, ~one_of(_task.state, FINAL))
    .distinct()
)
_ALL_WAITERS = (
    select(_task.id, func.count().over().label("of"))
    .where(_task.id.in_(select(_wait.waiter_id).where(_wait.target_id == bindparam("id"), _wait.pending)))
    .where(~one_of(_task.state, FINAL))
    .order_by(_task.seq + 0)
)
_VERDICT_TIMES = (
    select(_event.task_id, func.min(_event.at).label("at"))
    .where(among(_event.task_id), one_of(_event.what, [*FINAL, State.CANCELLING]))
    .group_by(_event.task_id)
)
_HOLDERS = select(_task.key, _task.id).where(among(_task.key, "keys"), _task.key_slot.is_not(None)).order_by(_task.seq)
_in_line = (_task.key_turn.is_not(None), rules.waits_for_key(_task))
_AHEAD = select(func.count()).where(_task.key == bindparam("key"), *_in_line, _task.key_turn < bindparam("turn"))
_NEXT = select(_task.id).where(_task.key == bindparam("key"), *_in_line).order_by(_task.key_turn)
_waiting = func.count(case((rules.waits_for_key(_task), 1)))
_HELD_KEYS = (
    select(_task.key, _waiting.label("waiting"), func.count().over().label("of"))
    .where(_task.key_turn.is_not(None))
    .group_by(_task.key)
    .having(func.count(_task.key_slot) > 0)
    .order_by(_waiting.desc(), _task.key)
)
_CHANGES = (
    select(_event.task_id, _event.what, _event.reason, _event.attempt, _event.at)
    .where(among(_event.task_id), one_of(_event.what, [*State, BACKUP_STARTED, ATTEMPT_DROPPED]))
    .order_by((_event.seq + 0).desc())  # `+ 0` keeps the planner on the index by task, and off that on `seq`
)
_branch = tasks.alias("branch").c
_SLOWEST = select(
    _task.id,
    select(_branch.id)
    .where(_branch.parent_id == _task.id, _branch.role == Role.BRANCH.value)
    .order_by(
        _branch.finished_at.is_not(None),  # unfinished branches first
        _branch.reason.is_not(None) & _branch.finished_at.is_(None),  # of those, the cancelled ones last
        case((_branch.state == State.RUNNING.value, 0), (_branch.state == State.IDLE.value, 2), else_=1),
        func.coalesce(-_branch.finished_at, _branch.started_at, _branch.created_at),  # last to end, or first to begin
        _branch.seq,
    )
    .limit(1)
    .scalar_subquery()
    .label("branch_id"),
).where(among(_task.id))


def internal_columns(database: Database, ids: Collection[str]) -> dict[str, Found]:
    """The columns that a snapshot leaves out, by task id."""
    return {found.id: found for found in database.all(_INTERNAL_COLUMNS, ids=ids)}


def awaited(database: Database, task_id: str) -> dict[str, Found]:
    """For each kind of armed wait, the number of `targets` and one `target_id`."""
    return {found.kind: found for found in database.all(_AWAITED, id=task_id)}


def targets(database: Database, task_id: str, most: int) -> list[Found]:
    """What the task waits or waited for, apart from its own branches."""
    return database.all(_TARGETS.limit(most), id=task_id)


def waiters(database: Database, ids: Collection[str]) -> set[str]:
    """The unfinished tasks that wait for any of `ids`, and that a cancel of those would cancel too."""
    return {found.waiter_id for found in database.by_index(_WAITERS, ids=ids)}


def first_waiters(database: Database, task_id: str, most: int) -> list[Found]:
    """The oldest of the unfinished tasks that wait for this one in any way. `of` is the number of them all."""
    return database.by_index(_ALL_WAITERS.limit(most), id=task_id)


def count_waiters(database: Database, task_id: str) -> int:
    return sum(first.of for first in first_waiters(database, task_id, 1))


def verdict_times(database: Database, ids: Collection[str]) -> dict[str, float]:
    """When each task ended, or had its cancel accepted."""
    return {found.task_id: found.at for found in database.all(_VERDICT_TIMES, ids=ids)}


def slowest_branches(database: Database, ids: Collection[str]) -> dict[str, str]:
    """For each join, the branch that has been under way the longest, or else the last to end."""
    return {found.id: found.branch_id for found in database.by_index(_SLOWEST, ids=ids) if found.branch_id}


def latest_changes(database: Database, ids: Collection[str], most: int) -> list[Found]:
    """The latest changes of state and of attempt, oldest first."""
    return database.by_index(_CHANGES.limit(most), ids=ids)[::-1]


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
    """Counts the task and its descendants, in groups. Clean-up is counted only with `spared`.

    A task that may wait or be waited for is a group of its own, with its id.
    """
    names = ("id", "state", "reason", "spent", "watched", "has_children", "role", "is_workflow", "compensates")
    top = select(*(_task[name] for name in names)).where(_task.id == task_id).cte("below", recursive=True)
    child = tasks.alias("child").c
    deeper = select(*(child[name] for name in names)).where(
        child.parent_id == top.c.id, true() if spared else ~child.spared
    )
    below = descending(top, deeper, database.is_postgres, top.c.has_children).c
    linked = case((or_(below.watched, one_of(below.state, [State.PARKED_DEPS])), below.id)).label("id")
    has_undos = flag(below.is_workflow & below.compensates, "has_undos")
    is_undo_below = flag(one_of(below.role, [Role.UNDO]) & (below.id != task_id), "is_undo_below")
    groups = (below.state, below.reason, below.spent, has_undos, is_undo_below, linked)
    return database.by_index(select(*groups, func.count().label("tasks")).group_by(*groups))
