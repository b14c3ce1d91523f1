"""Deletes old final tasks that nothing needs. It goes newest first, so children and waiters are deleted first.

Each batch is a transaction under its trees' locks and leaves the store consistent, so pruning can stop anywhere.
"""

import math
from collections.abc import Callable
from functools import partial

from vega_celery.lifecycle.drafts import Kind, Role
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.settle.joins import compensation
from vega_celery.settle.workflows import undoing
from vega_celery.store import deferred, floors, pruning, rules
from vega_celery.store.database import Database, Transaction
from vega_celery.store.flow import pruning as flow_pruning
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_MOST_CHILDREN_MOVED = 1000

OnProgress = Callable[[int, int, int], object]
"""Is given how many `seq` numbers have been passed, how many there are to pass, and how many rows were deleted."""


def prune(database: Database, age: float, dry_run: bool = False, on_progress: OnProgress | None = None) -> int:
    """Deletes what ended at least `age` seconds ago. Returns how many rows were deleted, or in a dry run would be."""
    first, start, cutoff = pruning.span(database, age)
    simulated = _DryRun() if dry_run else None
    position = start
    deleted = 0
    while page := pruning.before(database, position):
        position = page[-1].seq
        old = [
            found for found in page if found.name == Placeholder.PROMISE or (found.finished_at or math.inf) <= cutoff
        ]
        if old:
            batch = partial(_prune_batch, ids=[found.id for found in old], cutoff=cutoff, simulated=simulated)
            gone, moved = database.transact(batch, [found.stripe for found in old])
            deleted += len(gone)
            if simulated is not None:
                simulated.gone |= gone
                simulated.moved |= moved
        if on_progress is not None:
            on_progress(start - position, start - first, deleted)
    if not dry_run:
        floors.prune(database, cutoff)
        flow_pruning.prune(database, cutoff)
    return deleted


class _DryRun:
    """What a dry run would have done so far."""

    def __init__(self) -> None:
        self.gone: set[str] = set()
        self.moved: dict[str, list[str]] = {}


def _prune_batch(
    transaction: Transaction, ids: list[str], cutoff: float, simulated: _DryRun | None
) -> tuple[set[str], dict[str, list[str]]]:
    """Returns the ids that were deleted, and the ids of the children that were moved, by their new parent."""
    batch = _Batch(UnitOfWork(transaction), cutoff, simulated)
    batch.prune(ids)
    return batch.gone, batch.moved


class _Batch:
    """One transaction of pruning. In a dry run it writes nothing, and only fills `gone` and `moved`."""

    def __init__(self, work: UnitOfWork, cutoff: float, simulated: _DryRun | None) -> None:
        self._work = work
        self._cutoff = cutoff
        self._is_real = simulated is None
        self._earlier_batches = simulated or _DryRun()  # empty in real pruning, where the store shows what they did
        self._waiters: dict[str, list[tuple[str, str]]] = {}  # by target: each waiter's id, and the kind of its wait
        self._keeps_children: dict[str, bool] = {}  # the answers of `_is_kept_by`
        self.gone: set[str] = set()
        self.moved: dict[str, list[str]] = {}  # children's ids, by the parent that takes them over

    def prune(self, ids: list[str]) -> None:
        work = self._work
        rows = list(work.rows(ids).values())
        work.rows({row.parent_id for row in rows if row.parent_id is not None})
        self._read_waiters(rows)
        busy = deferred.busy_trees(work, (row.root_id for row in rows))
        for row in rows:
            if row.root_id in busy:
                continue
            if (
                self._is_unneeded(row)
                and not self._is_kept_by(work.find(row.parent_id))
                and self._pass_on_children(row)
            ):
                self.gone.add(row.id)
                if self._is_real and (parent := work.find(row.parent_id)):
                    parent.is_pruned = True
        if self._is_real:
            pruning.remove(work, list(self.gone))
            work.flush()

    def _is_gone(self, task_id: str | None) -> bool:
        return task_id in self.gone or task_id in self._earlier_batches.gone

    def _find(self, task_id: str | None) -> Row | None:
        return None if self._is_gone(task_id) else self._work.find(task_id)

    def _read_waiters(self, rows: list[Row]) -> None:
        # Rows that are not `watched` are looked up too: a wait on a task that had already ended does not set that.
        self._waiters |= {row.id: [] for row in rows}
        found = pruning.waits_on(self._work, [row.id for row in rows])
        self._work.rows(wait.waiter_id for wait in found)
        for wait in found:
            self._waiters[wait.target_id].append((wait.waiter_id, wait.kind))

    def _is_old(self, row: Row) -> bool:
        if row.is_promise and not row.is_final:
            return row.created_at <= self._cutoff
        return row.finished_at is not None and max(row.finished_at, row.created_at) <= self._cutoff

    def _is_unneeded(self, row: Row) -> bool:
        """Whether the row is old, owes nothing, and is needed by no resumed run and no waiter."""
        if not self._is_old(row) or row.report_at is not None or row.key_turn is not None or compensation.is_owed(row):
            return False
        if row.is_promise and row.state in (State.SUCCESS, State.ERROR) and not row.is_received:
            return False
        if undoing.is_still_owing(self._work, row):
            return False
        if (resumed := self._find(row.resumed_id)) and resumed.state is not State.SUCCESS:
            return False
        if row.id not in self._waiters:
            self._read_waiters([row])
        for waiter_id, kind in self._waiters[row.id]:
            waiter = self._find(waiter_id)
            if waiter is None:
                continue
            # A failed task can be resumed, and then needs its dependencies and borrowed branches again.
            may_resume = waiter.state is not State.SUCCESS and kind in (WaitKind.AFTER, WaitKind.BRANCH, WaitKind.USES)
            if not waiter.is_final or may_resume:
                return False
        return True

    def _is_kept_by(self, parent: Row | None) -> bool:
        """Whether `parent`, or an ancestor of it, still needs the children of `parent`.

        A task that may yet run, or be resumed, looks for its earlier children again, and for the children of those
        that did not succeed.
        """
        passed = []
        is_kept = False
        while parent is not None:
            if parent.id in self._keeps_children:
                is_kept = self._keeps_children[parent.id]
                break
            passed.append(parent.id)
            is_done = rules.will_never_run_again(parent.state, parent.keeps_payload)
            is_kept = not (self._is_old(parent) if is_done else self._is_unneeded(parent))
            # The walk goes on past a finished scope or open join, since a body that runs again enters those again.
            if is_kept or (is_done and parent.kind == Kind.TASK):
                break
            parent = self._work.find(parent.parent_id)
        self._keeps_children |= dict.fromkeys(passed, is_kept)
        return is_kept

    def _pass_on_children(self, row: Row) -> bool:
        """Moves the row's remaining children to its parent, so that a cancel still reaches them once the row is gone.

        This is how the middle of a long line of tasks is pruned. Returns False if the row must stay for its children.
        """
        if not row.has_children:
            return True
        most = _MOST_CHILDREN_MOVED + pruning.BATCH + 1 if self._is_real else None
        stored = pruning.children(self._work, row.id, most)
        taken_over = self.moved.get(row.id) or self._earlier_batches.moved.get(row.id, [])
        ids = [child_id for child_id in dict.fromkeys(stored + taken_over) if not self._is_gone(child_id)]
        if not ids:
            return True
        if row.parent_id is None or len(ids) > _MOST_CHILDREN_MOVED:
            return False
        children = self._work.rows(ids).values()
        has_succeeded = row.state is State.SUCCESS
        if not all(self._is_old(child) and (child.role == Role.CHILD or has_succeeded) for child in children):
            return False
        moved_before = self.moved.get(row.parent_id, self._earlier_batches.moved.get(row.parent_id, []))
        self.moved[row.parent_id] = moved_before + ids
        if self._is_real:
            for child in children:
                child.parent_id = row.parent_id
                child.role = Role.CHILD.value
                child.branch = None
                child.branch_name = None
                child.spared |= row.spared
        return True
