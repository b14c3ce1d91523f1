"""Reads that say what a task waits for, and what ended it."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import bindparam, case, func, select, true

from vega_celery.lifecycle.drafts import Kind, Phase, Role
from vega_celery.lifecycle.events import ATTEMPT_DROPPED, BACKUP_STARTED
from vega_celery.lifecycle.states import FINAL, UNSUCCESSFUL, CancelReason, State
from vega_celery.lifecycle.waits import GATES, WaitKind
from vega_celery.store import rules
from vega_celery.store.database import Database
from vega_celery.store.reads.task_reads import Found
from vega_celery.store.schema import events, tasks, waits
from vega_celery.store.sql import among, descending, one_of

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
    _task.has_children,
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
    select(_event.task_id, _event.what, _event.reason, _event.attempt, _event.at, _event.detail)
    .where(among(_event.task_id), one_of(_event.what, [*State, BACKUP_STARTED, ATTEMPT_DROPPED]))
    .order_by((_event.seq + 0).desc())  # `+ 0` keeps the planner on the index by task, and off that on `seq`
)
_branch = tasks.alias("branch").c
_is_task = _branch.kind == Kind.TASK.value
# A join is under way while it waits for its branches, and a task also while it waits for the handle that it returned.
_is_under_way = (
    one_of(_branch.state, [State.RUNNING])
    | (_branch.phase != Phase.GATED.value)
    | (one_of(_branch.state, [State.PARKED_DEPS]) & (_branch.attempt > 0))
)
_began_at = func.coalesce(case((_is_task, _branch.started_at)), _branch.created_at)
_SLOWEST = select(
    _task.id,
    select(_branch.id)
    .where(_branch.parent_id == _task.id, _branch.role == Role.BRANCH.value, rules.is_reused(_branch).is_not(true()))
    .order_by(
        _branch.finished_at.is_not(None),  # unfinished branches first
        _branch.reason.is_not(None) & _branch.finished_at.is_(None),  # of those, the cancelled ones last
        case((_is_under_way, 0), (_branch.state == State.IDLE.value, 2), else_=1),
        func.coalesce(-_branch.finished_at, _began_at),  # last to end, or first to begin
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


def first_waiters(database: Database, task_id: str, most: int) -> list[Found]:
    """The oldest of the unfinished tasks that wait for this one in any way. `of` is the number of them all."""
    return database.by_index(_ALL_WAITERS.limit(most), id=task_id)


def count_waiters(database: Database, task_id: str) -> int:
    return sum(first.of for first in first_waiters(database, task_id, 1))


def verdict_times(database: Database, ids: Collection[str]) -> dict[str, float]:
    """When each task ended, or had its cancel accepted."""
    return {found.task_id: found.at for found in database.all(_VERDICT_TIMES, ids=ids)}


def slowest_branches(database: Database, ids: Collection[str]) -> dict[str, str]:
    """For each join, the branch that has been under way the longest, or else the last to end. None is reused."""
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


def held_keys(database: Database, most: int, skipped: int) -> list[Found]:
    """Longest line first. `of` is the number of held keys."""
    return database.by_index(_HELD_KEYS.limit(most).offset(skipped))


def _subtree(database: Database, task_id: str, *names: str) -> Any:
    """The named columns of the task and its descendants."""
    columns = ("id", "has_children", *names)
    top = select(*_task[columns]).where(_task.id == task_id).cte("below", recursive=True)
    child = tasks.alias("child").c
    deeper = select(*child[columns]).where(child.parent_id == top.c.id)
    return descending(top, deeper, database.is_postgres, top.c.has_children).c


def subtree_tally(database: Database, task_id: str) -> dict[State, int]:
    """Counts the task and its descendants."""
    state = _subtree(database, task_id, "state").state
    counts = dict(map(tuple, database.by_index(select(state, func.count()).group_by(state))))
    return {state: counts[state] for state in State if state in counts}


def failed_compensations(database: Database, task_id: str, most: int) -> list[Found]:
    """The steps of joins' compensations, below the task, that have themselves failed or been cancelled."""
    step = _subtree(database, task_id, "parent_id", "role", "state", "reason", "error_source")
    is_own_fault = step.error_source.is_(None) & step.reason.is_distinct_from(CancelReason.DEP_FAILURE.value)
    failed = select(step.id, step.parent_id).where(one_of(step.role, [Role.UNDO]), one_of(step.state, UNSUCCESSFUL))
    of_a_join = (_task.id == step.parent_id) & (_task.kind == Kind.JOIN.value)
    return database.by_index(failed.where(is_own_fault, of_a_join).limit(most))


def stored_options(database: Database, task_id: str) -> bytes | None:
    return next((found.options for found in database.all(select(_task.options).where(_task.id == task_id))), None)
