"""Finds tasks that would wait for each other for ever.

Every wait is checked as it begins, so a new cycle goes through the row that has just begun to wait. The search goes
ahead of that row, to the tasks that it needs, and behind it, to the tasks that need it. Both directions get a budget,
which grows until either search is complete, so the cost is that of the shorter side.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import BRANCH_ROLES, Kind, Phase, Role
from vega_celery.lifecycle.errors import WaitCycle
from vega_celery.lifecycle.states import PARKED, State
from vega_celery.lifecycle.timers import Timer
from vega_celery.lifecycle.waits import GATES, WaitKind
from vega_celery.store import branches, keys, rules, wait_graph, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_NAMED_AT_EACH_END = 8  # of a long cycle, in the error's message
_FREE_LEVELS = 8  # how many joins above a row are looked at without charging the budget
_GROWTH = 4  # of the budget, from one round to the next


def refuse(work: UnitOfWork, row: Row, targets: Collection[str] | None = None) -> None:
    """Checks for a cycle. Call when `row` has begun to wait, with the `targets` of its new waits if they are known.

    A cycle raises `WaitCycle` if a call is writing the row and waits for the answer. Otherwise it fails the row.
    """
    if row.phase == Phase.DECIDED:
        targets = None  # a decided join does not wait for a branch that is added late
    cycle = _find_cycle(work, row, targets) if row.state in PARKED else []
    if not cycle:
        return
    names = [_describe(member) for member in cycle]
    if len(names) > 2 * _NAMED_AT_EACH_END:
        names[_NAMED_AT_EACH_END:-_NAMED_AT_EACH_END] = [f"{len(names) - 2 * _NAMED_AT_EACH_END} more"]
    message = "a cycle of waits: " + " waits for ".join(names)
    if work.caller_waits and (row.is_new or row.id in work.building):
        raise WaitCycle(message)
    work.fail(row, values.stored_error(WaitCycle, message))


def _describe(row: Row) -> str:
    return f"{row!r} (for key {row.key!r})" if rules.waits_for_key(row) else repr(row)


class _OverBudget(Exception):
    pass


@dataclass
class _Budget:
    """How many more rows a search may read."""

    left: int

    def spend(self, rows: int) -> None:
        self.left -= rows
        if self.left < 0:
            raise _OverBudget


def _find_cycle(work: UnitOfWork, start: Row, targets: Collection[str] | None) -> list[Row]:
    """The waits that lead from `start` into a cycle, as rows. Empty if `start` can end."""
    limit = 0
    while True:
        behind = _Behind(work, start, targets)
        behind.search(_Budget(limit))
        if behind.is_complete and not behind.meets_start:
            return []
        limit = _GROWTH * max(limit, 1)
        try:
            return _stuck_path(work, behind, _Budget(limit))
        except _OverBudget:
            continue


@dataclass
class _Behind:
    """The search behind `start`: the tasks that may wait for it, as far as a budget goes.

    A *funnel* is a join above `start` such that every task that waits for `start` is in `seen`, or waits through the
    join. There was no cycle before the new wait, so a task that the join already waited for can end without the join.
    Unless that task is in `seen`, it can therefore end without `start`.
    """

    work: UnitOfWork
    start: Row
    targets: Collection[str] | None
    seen: set[str] = field(default_factory=set)
    funnels: dict[str, Row] = field(default_factory=dict)
    is_complete: bool = False  # the budget lasted, so `seen` has every task that may wait for `start`
    meets_start: bool = False  # `start` is among the tasks that may wait for `start`

    def search(self, budget: _Budget) -> None:
        top = self.start
        self.seen.add(self.start.id)
        if self.targets is not None and _is_gathering(self.start):
            self.funnels[self.start.id] = self.start
        try:
            while True:
                if len(self.funnels) > _FREE_LEVELS:
                    budget.spend(1)
                join = _gathering_join(self.work, top)
                if join is None or join.id in self.seen:
                    self._follow(top, budget)
                    break
                self.seen.add(join.id)
                self._follow(top, budget)
                self.funnels[join.id] = join
                top = join
        except _OverBudget:
            return
        self.is_complete = True

    def _follow(self, first: Row, budget: _Budget) -> None:
        """Adds to `seen` the tasks that wait for `first`, directly or through others."""
        unread = [first]
        while unread:
            row = unread.pop()
            ids = _waiters(self.work, row, budget)
            if join := _gathering_join(self.work, row):
                if join.id not in self.seen:
                    budget.spend(1)
                ids.append(join.id)
            if self.start.id in ids:
                self.meets_start = True
            unread += self.work.rows(task_id for task_id in ids if task_id not in self.seen).values()
            self.seen.update(ids)

    def rules_out(self, row: Row) -> bool:
        """Whether the row is known to be able to end, whatever becomes of `start`."""
        if row.id in self.seen:
            return False
        if self.is_complete:
            return True
        if not self.funnels:
            return False
        for _ in range(_FREE_LEVELS):
            join = _gathering_join(self.work, row)
            if join is not None and join.id in self.funnels:
                return True
            if any(self._had_borrowed(funnel, row) for funnel in self.funnels.values()):
                return True
            if join is None:
                break
            row = join
        return False

    def _had_borrowed(self, join: Row, row: Row) -> bool:
        """Whether the join already waited for the row as a borrowed branch, before the waits that are being checked."""
        is_new = join is self.start and row.id in (self.targets or ())
        return not is_new and wait_graph.borrows(self.work, join, row)


def _stuck_path(work: UnitOfWork, behind: _Behind, budget: _Budget) -> list[Row]:
    """The search ahead of `start`. Returns the rows on a path from `start` into a cycle, or none if it can end."""
    start = behind.start
    needs: dict[str, list[Row]] = {}
    needed_by: dict[str, list[Row]] = {}
    stuck: dict[str, int] = {}  # for each row, how many more of the tasks that it needs must be found able to end
    holders: dict[str, list[str]] = {}
    free: list[Row] = []  # rows that are able to end

    # Read who needs whom.
    unseen = [start]
    while unseen:
        row = unseen.pop()
        if row.id in needs:
            continue
        if row is start and behind.targets is not None:
            ids, dispensable = list(behind.targets), 0
        elif row is start:
            ids, dispensable = _needs(work, row, holders)
        elif (row.state in (*PARKED, State.IDLE) or _is_undoing(row)) and not behind.rules_out(row):
            ids, dispensable = _needs(work, row, holders, budget)
            budget.spend(len(ids))
        else:
            ids, dispensable = [], 0
        needs[row.id] = list(work.rows(ids).values())
        for other in needs[row.id]:
            needed_by.setdefault(other.id, []).append(row)
        unseen += needs[row.id]
        if len(needs[row.id]) > dispensable:
            stuck[row.id] = len(needs[row.id]) - dispensable
        else:
            free.append(row)

    # A row that can end may let those that need it end too.
    while free:
        for waiter in needed_by.get(free.pop().id, []):
            if waiter.id in stuck:
                stuck[waiter.id] -= 1
                if stuck[waiter.id] == 0:
                    del stuck[waiter.id]
                    free.append(waiter)

    # The rows that are still stuck wait for ever. Follow them from `start` until a row repeats.
    path: dict[str, Row] = {}
    row = start
    while row.id in stuck and row.id not in path:
        path[row.id] = row
        row = next(other for other in needs[row.id] if other.id in stuck)
    return [*path.values(), row] if path else []


def _needs(
    work: UnitOfWork, row: Row, holders: dict[str, list[str]], budget: _Budget | None = None
) -> tuple[list[str], int]:
    """The tasks that the row waits for, and how many of them it could do without. `_waiters` is the inverse.

    `holders` caches the ids of each key's holders.
    """
    if rules.waits_for_key(row) and row.key is not None:
        if row.key not in holders:
            holders[row.key] = list(keys.standing(work, row.key).holders.values())
        return holders[row.key], (row.key_limit or 1) - 1
    if row.state is State.IDLE and row.role != Role.CHILD and row.parent_id is not None:
        join = work.row(row.parent_id)
        if join.phase == Phase.GATED or (row.role == Role.THEN and join.phase == Phase.WAITING):
            return [join.id], 0
        if join.rule.max_parallel is not None and row.role in BRANCH_ROLES and (row.branch or 0) >= join.next_branch:
            parked = work.rows(_parked_branches(work, join, budget)).values()
            return [branch.id for branch in parked if branch.windowed], join.rule.max_parallel - 1
    if _is_undoing(row):
        return [wait.target_id for wait in waits.of(work, row, [WaitKind.STOP]) if wait.pending], 0
    if row.state is not State.PARKED_DEPS or row.timer is Timer.WAKE:
        return [], 0
    if _is_gathering(row):
        own_branches = _parked_branches(work, row, budget)
        kinds = [WaitKind.BRANCH]
    else:
        own_branches = []
        kinds = [*GATES, WaitKind.RESULT, WaitKind.AWAIT]
    return [wait.target_id for wait in waits.of(work, row, kinds) if wait.pending] + own_branches, 0


def _parked_branches(work: UnitOfWork, join: Row, budget: _Budget | None) -> list[str]:
    if budget is not None:
        budget.spend(join.total)
    return branches.blocked(work, join)


def _waiters(work: UnitOfWork, row: Row, budget: _Budget) -> list[str]:
    """The tasks that may wait for the row, other than its own join. Idle rows that nothing waits for are left out."""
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


def _is_undoing(row: Row) -> bool:
    """Whether the row is a workflow that has ended, and keeps its key for its undos."""
    return bool(row.is_workflow and row.compensates and row.is_final and row.key_slot is not None)


def _is_gathering(row: Row) -> bool:
    """Whether the row is a join or a scope that is waiting for its branches."""
    return row.state is State.PARKED_DEPS and row.kind != Kind.TASK and row.phase == Phase.WAITING


def _gathering_join(work: UnitOfWork, row: Row) -> Row | None:
    """The join that waits for this row as part of one of its own branches. None unless the row is itself parked."""
    join = work.find(row.parent_id) if row.role in BRANCH_ROLES and row.state in PARKED else None
    return join if join is not None and _is_gathering(join) else None
