"""Finds tasks that would wait for each other for ever."""

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Kind, Phase, Role
from vega_celery.lifecycle.errors import WaitCycle
from vega_celery.lifecycle.states import PARKED, State
from vega_celery.settle.work import Work
from vega_celery.store import branches, keys, waits
from vega_celery.store.rows import Row
from vega_celery.store.waits import Why

_NAMED = 8


def refuse(work: Work, row: Row) -> None:
    """Call when `row` has begun to wait. A cycle raises if the row is the caller's, and else fails the row."""
    cycle = _cycle(work, row) if row.state in PARKED and _is_awaited(work, row) else []
    if not cycle:
        return
    names = [f"{it!r} (for key {it.key!r})" if it.state is State.PARKED_COORDINATOR else repr(it) for it in cycle]
    if len(names) > 2 * _NAMED:
        names[_NAMED:-_NAMED] = [f"{len(names) - 2 * _NAMED} more"]
    message = "a cycle of waits: " + " waits for ".join(names)
    if work.caller_waits and (row.is_new or row.id in work.building):
        raise WaitCycle(message)
    work.fail(row, values.stored_error(WaitCycle, message))


def _is_awaited(work: Work, row: Row) -> bool:
    """Whether anything but its own joins may wait for the row. Saves the search on a long line of new tasks."""
    if row.phase == Phase.GATED and row.has_children:
        return True
    for _ in range(_NAMED):
        if row.watched or row.windowed or row.key_slot is not None:
            return True
        parent = work.find(row.parent_id) if row.role == Role.BRANCH else None
        if parent is None:
            return False
        row = parent
    return True


def _cycle(work: Work, start: Row) -> list[Row]:
    needs: dict[str, list[Row]] = {}
    needed_by: dict[str, list[Row]] = {}
    stuck: dict[str, int] = {}  # how many more of those that it needs must be found able to end
    holders: dict[str, list[str]] = {}
    unseen, free = [start], []
    while unseen:
        row = unseen.pop()
        if row.id not in needs:
            ids, to_spare = _needs(work, row, holders)
            needs[row.id] = list(work.rows(ids).values())
            for other in needs[row.id]:
                needed_by.setdefault(other.id, []).append(row)
            unseen += needs[row.id]
            if len(needs[row.id]) > to_spare:
                stuck[row.id] = len(needs[row.id]) - to_spare
            else:
                free.append(row)
    while free:
        for waiter in needed_by.get(free.pop().id, []):
            if waiter.id in stuck:
                stuck[waiter.id] -= 1
                if stuck[waiter.id] == 0:
                    del stuck[waiter.id]
                    free.append(waiter)
    path: dict[str, Row] = {}
    row = start
    while row.id in stuck and row.id not in path:
        path[row.id] = row
        row = next(other for other in needs[row.id] if other.id in stuck)
    return [*path.values(), row] if path else []


def _needs(work: Work, row: Row, holders: dict[str, list[str]]) -> tuple[list[str], int]:
    """The tasks that the row waits for, and how many of them it could do without."""
    if row.state is State.PARKED_COORDINATOR and row.key is not None:
        if row.key not in holders:
            holders[row.key] = list(keys.holders(work, row.key).values())
        return holders[row.key], (row.key_limit or 1) - 1
    if row.state is State.IDLE and row.role != Role.CHILD and row.parent_id is not None:
        join = work.row(row.parent_id)
        if join.phase == Phase.GATED or (row.role == Role.THEN and join.phase == Phase.WAITING):
            return [join.id], 0
        if join.rule.max_parallel is not None and not row.windowed:
            blocked = work.rows(branches.blocked(work, join)).values()
            return [it.id for it in blocked if it.windowed], join.rule.max_parallel - 1
    if row.state is not State.PARKED_DEPS:
        return [], 0
    is_gathering = row.kind != Kind.TASK and row.phase == Phase.WAITING
    kinds = [Why.BRANCH] if is_gathering else [*waits.GATES, Why.RESULT]
    targets = [wait.target_id for wait in waits.of(work, row, kinds) if wait.pending]
    return targets + (branches.blocked(work, row) if is_gathering else []), 0
