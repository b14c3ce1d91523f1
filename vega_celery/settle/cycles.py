"""Finds tasks that would wait for each other for ever.

Every wait is checked as it begins, so a new cycle goes through the row that has just begun to wait. The search goes
ahead from that row, to what it needs, and behind it, to what needs it. Both get a budget, which grows until one of
them is done, so the cost is that of the shorter side.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import BRANCH_ROLES, Kind, Phase, Role
from vega_celery.lifecycle.errors import WaitCycle
from vega_celery.lifecycle.states import PARKED, State
from vega_celery.lifecycle.waits import GATES, WaitKind
from vega_celery.store import branches, keys, wait_graph, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_NAMED = 8
_NESTED = 8  # how many joins above a row are looked at, beyond the budget
_GROWTH = 4


def refuse(work: UnitOfWork, row: Row, targets: Collection[str] | None = None) -> None:
    """Call when `row` has begun to wait, with the `targets` of its new waits if they are known.

    A cycle raises if the row is the caller's, and else fails the row.
    """
    targets = None if row.phase == Phase.DECIDED else targets  # it does not wait for a branch that comes late
    cycle = _cycle(work, row, targets) if row.state in PARKED else []
    if not cycle:
        return
    names = [f"{it!r} (for key {it.key!r})" if it.state is State.PARKED_COORDINATOR else repr(it) for it in cycle]
    if len(names) > 2 * _NAMED:
        names[_NAMED:-_NAMED] = [f"{len(names) - 2 * _NAMED} more"]
    message = "a cycle of waits: " + " waits for ".join(names)
    if work.caller_waits and (row.is_new or row.id in work.building):
        raise WaitCycle(message)
    work.fail(row, values.stored_error(WaitCycle, message))


class _Spent(Exception):
    pass


@dataclass
class _Budget:
    left: int

    def spend(self, rows: int) -> None:
        self.left -= rows
        if self.left < 0:
            raise _Spent


def _cycle(work: UnitOfWork, start: Row, targets: Collection[str] | None) -> list[Row]:
    most = 0
    while True:
        behind = _Behind(work, start, targets)
        behind.search(_Budget(most))
        if behind.is_whole and not behind.meets_start:
            return []
        most = _GROWTH * max(most, 1)
        try:
            return _stuck_path(work, behind, _Budget(most))
        except _Spent:
            continue


@dataclass
class _Behind:
    """What may wait for `start`, as far as a budget goes.

    A *funnel* is a join above `start` such that all that waits for `start` is in `seen`, or waits through the join.
    What the join waited for before could end without the join. So, unless it is in `seen`, it can end without `start`.
    """

    work: UnitOfWork
    start: Row
    targets: Collection[str] | None
    seen: set[str] = field(default_factory=set)
    funnels: dict[str, Row] = field(default_factory=dict)
    is_whole: bool = False
    meets_start: bool = False

    def search(self, budget: _Budget) -> None:
        top = self.start
        self.seen.add(self.start.id)
        if self.targets is not None and _is_gathering(self.start):
            self.funnels[self.start.id] = self.start
        try:
            while True:
                budget.spend(len(self.funnels) > _NESTED)
                join = _gatherer(self.work, top)
                if join is None or join.id in self.seen:
                    self._follow(top, budget)
                    break
                self.seen.add(join.id)
                self._follow(top, budget)
                top = self.funnels[join.id] = join
        except _Spent:
            return
        self.is_whole = True

    def _follow(self, first: Row, budget: _Budget) -> None:
        unread = [first]
        while unread:
            row = unread.pop()
            ids = _waiters(self.work, row, budget)
            if (join := _gatherer(self.work, row)) and join.id not in self.seen:
                budget.spend(1)
            ids += [join.id] if join else []
            self.meets_start |= self.start.id in ids
            unread += self.work.rows(it for it in ids if it not in self.seen).values()
            self.seen.update(ids)

    def rules_out(self, row: Row) -> bool:
        """Whether the row is known to be able to end, whatever becomes of `start`."""
        if row.id in self.seen or self.is_whole:
            return row.id not in self.seen
        for _ in range(_NESTED if self.funnels else 0):
            join = _gatherer(self.work, row)
            if (join and join.id in self.funnels) or any(self._had_borrowed(it, row) for it in self.funnels.values()):
                return True
            if join is None:
                break
            row = join
        return False

    def _had_borrowed(self, join: Row, row: Row) -> bool:
        is_new = join is self.start and row.id in (self.targets or ())
        return not is_new and wait_graph.borrows(self.work, join, row)


def _stuck_path(work: UnitOfWork, behind: _Behind, budget: _Budget) -> list[Row]:
    start = behind.start
    needs: dict[str, list[Row]] = {}
    needed_by: dict[str, list[Row]] = {}
    stuck: dict[str, int] = {}  # how many more of those that it needs must be found able to end
    holders: dict[str, list[str]] = {}
    unseen, free = [start], []
    while unseen:
        row = unseen.pop()
        if row.id in needs:
            continue
        if row is start:
            ids, to_spare = _needs(work, row, holders) if behind.targets is None else (list(behind.targets), 0)
        elif row.state in (*PARKED, State.IDLE) and not behind.rules_out(row):
            ids, to_spare = _needs(work, row, holders, budget)
            budget.spend(len(ids))
        else:
            ids, to_spare = [], 0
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


def _needs(
    work: UnitOfWork, row: Row, holders: dict[str, list[str]], budget: _Budget | None = None
) -> tuple[list[str], int]:
    """The tasks that the row waits for, and how many of them it could do without. `_waiters` is its inverse."""
    if row.state is State.PARKED_COORDINATOR and row.key is not None:
        if row.key not in holders:
            holders[row.key] = list(keys.standing(work, row.key).holders.values())
        return holders[row.key], (row.key_limit or 1) - 1
    if row.state is State.IDLE and row.role != Role.CHILD and row.parent_id is not None:
        join = work.row(row.parent_id)
        if join.phase == Phase.GATED or (row.role == Role.THEN and join.phase == Phase.WAITING):
            return [join.id], 0
        if join.rule.max_parallel is not None and row.role in BRANCH_ROLES and (row.branch or 0) >= join.next_branch:
            blocked = work.rows(_blocked(work, join, budget)).values()
            return [it.id for it in blocked if it.windowed], join.rule.max_parallel - 1
    if row.state is not State.PARKED_DEPS:
        return [], 0
    own = _blocked(work, row, budget) if _is_gathering(row) else []
    kinds = [WaitKind.BRANCH] if _is_gathering(row) else [*GATES, WaitKind.RESULT]
    return [wait.target_id for wait in waits.of(work, row, kinds) if wait.pending] + own, 0


def _blocked(work: UnitOfWork, join: Row, budget: _Budget | None) -> list[str]:
    if budget is not None:
        budget.spend(join.total)
    return branches.blocked(work, join)


def _waiters(work: UnitOfWork, row: Row, budget: _Budget) -> list[str]:
    """All but its own join that may wait for the row. Idle rows that nothing waits for are left out."""
    ids: list[str] = []

    def add(found: list[str]) -> None:
        budget.spend(len(found))
        ids.extend(found)

    if row.watched:
        budget.spend(1)
        add(wait_graph.waiters(work, row, budget.left + 1))
    if row.key is not None and row.key_slot is not None:
        budget.spend(1)
        add(keys.waiters(work, row.key, most=budget.left + 1, in_line=True))
    if row.windowed and row.parent_id is not None:
        join = work.row(row.parent_id)
        budget.spend(1 + join.total - join.next_branch)
        add(wait_graph.idle_branches(work, join, join.next_branch))
    if row.phase == Phase.GATED and row.has_children:
        budget.spend(1 + row.total)
        add(wait_graph.idle_branches(work, row, 0))
    if row.phase in (Phase.GATED, Phase.WAITING) and row.rule.has_then_steps:
        budget.spend(1)
        add(wait_graph.idle_then_steps(work, row))
    return ids


def _is_gathering(row: Row) -> bool:
    return row.state is State.PARKED_DEPS and row.kind != Kind.TASK and row.phase == Phase.WAITING


def _gatherer(work: UnitOfWork, row: Row) -> Row | None:
    """The join that waits for this row as one of its own, while the row is itself waiting."""
    join = work.find(row.parent_id) if row.role in BRANCH_ROLES and row.state in PARKED else None
    return join if join is not None and _is_gathering(join) else None
