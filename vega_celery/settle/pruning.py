"""Deletes old final tasks that nothing needs, newest first, so that children and waiters go before their elders.

Each batch is a transaction under its trees' locks and leaves the store whole, so a run can stop anywhere.
"""

from collections.abc import Callable
from functools import partial

from vega_celery.lifecycle.drafts import Kind, Role
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.settle.joins import compensation
from vega_celery.store import deferred, floors, pruning, rules
from vega_celery.store.database import Database, Transaction
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_MOST_MOVED = 1000

OnProgress = Callable[[int, int, int], object]


def prune(database: Database, age: float, dry_run: bool = False, on_progress: OnProgress | None = None) -> int:
    first, start, cutoff = pruning.span(database, age)
    rehearsal, position, deleted = _Rehearsal() if dry_run else None, start, 0
    while page := pruning.before(database, position):
        position = page[-1].seq
        old = [found for found in page if found.finished_at is not None and found.finished_at <= cutoff]
        if old:
            batch = partial(_prune_batch, ids=[found.id for found in old], cutoff=cutoff, rehearsal=rehearsal)
            gone, moved = database.transact(batch, [found.stripe for found in old])
            deleted += len(gone)
            if rehearsal is not None:
                rehearsal.gone |= gone
                rehearsal.moved |= moved
        if on_progress is not None:
            on_progress(start - position, start - first, deleted)
    if not dry_run:
        floors.prune(database, cutoff)
    return deleted


class _Rehearsal:
    """What a dry run would have done so far."""

    def __init__(self) -> None:
        self.gone: set[str] = set()
        self.moved: dict[str, list[str]] = {}


def _prune_batch(
    transaction: Transaction, ids: list[str], cutoff: float, rehearsal: _Rehearsal | None
) -> tuple[set[str], dict[str, list[str]]]:
    batch = _Batch(UnitOfWork(transaction), cutoff, rehearsal)
    batch.prune(ids)
    return batch.gone, batch.moved


class _Batch:
    def __init__(self, work: UnitOfWork, cutoff: float, rehearsal: _Rehearsal | None) -> None:
        self._work, self._cutoff, self._is_real = work, cutoff, rehearsal is None
        self._before = rehearsal or _Rehearsal()
        self._waiters: dict[str, list[tuple[str, str]]] = {}
        self._keeps_children: dict[str, bool] = {}
        self.gone: set[str] = set()
        self.moved: dict[str, list[str]] = {}  # by the parent that takes them over

    def prune(self, ids: list[str]) -> None:
        work = self._work
        rows = list(work.rows(ids).values())
        work.rows({row.parent_id for row in rows if row.parent_id is not None})
        self._read_waiters(rows)
        busy = deferred.busy_trees(work, (row.root_id for row in rows))
        for row in (row for row in rows if row.root_id not in busy):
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

    def _find(self, task_id: str | None) -> Row | None:
        return None if task_id in self.gone or task_id in self._before.gone else self._work.find(task_id)

    def _read_waiters(self, rows: list[Row]) -> None:
        # Not only `watched` rows: a wait on a task that had already ended never marks it.
        self._waiters |= {row.id: [] for row in rows}
        found = pruning.waits_on(self._work, [row.id for row in rows])
        self._work.rows(wait.waiter_id for wait in found)
        for wait in found:
            self._waiters[wait.target_id].append((wait.waiter_id, wait.kind))

    def _is_old(self, row: Row) -> bool:
        return row.finished_at is not None and max(row.finished_at, row.created_at) <= self._cutoff

    def _is_unneeded(self, row: Row) -> bool:
        if not self._is_old(row) or row.report_at is not None or row.key_turn is not None or compensation.is_owed(row):
            return False
        if (resumed := self._find(row.resumed_id)) and resumed.state is not State.SUCCESS:
            return False
        if row.id not in self._waiters:
            self._read_waiters([row])
        for waiter_id, kind in self._waiters[row.id]:
            waiter = self._find(waiter_id)
            # A failed task can be resumed, and then needs its dependencies and borrowed branches again.
            may_resume = (
                waiter is not None and waiter.state is not State.SUCCESS and kind in (WaitKind.AFTER, WaitKind.BRANCH)
            )
            if waiter is not None and (not waiter.is_final or may_resume):
                return False
        return True

    def _is_kept_by(self, parent: Row | None) -> bool:
        """A task that may yet run, or be resumed, matches its children again, and theirs if they did not succeed."""
        passed, is_kept = [], False
        while parent is not None:
            if parent.id in self._keeps_children:
                is_kept = self._keeps_children[parent.id]
                break
            passed.append(parent.id)
            is_settled = rules.will_never_run_again(parent.state, parent.keeps_payload)
            is_kept = not (self._is_old(parent) if is_settled else self._is_unneeded(parent))
            # A body that runs again enters its finished scopes and open joins again.
            is_closed = is_settled and parent.kind == Kind.TASK
            parent = None if is_kept or is_closed else self._work.find(parent.parent_id)
        self._keeps_children |= dict.fromkeys(passed, is_kept)
        return is_kept

    def _pass_on_children(self, row: Row) -> bool:
        """A link of a long line goes, and its parent takes its children, so that a cancel still reaches them."""
        if not row.has_children:
            return True
        stored = pruning.children(self._work, row.id, _MOST_MOVED + pruning.BATCH + 1 if self._is_real else None)
        taken = self.moved.get(row.id) or self._before.moved.get(row.id, [])
        ids = [it for it in dict.fromkeys(stored + taken) if it not in self.gone and it not in self._before.gone]
        if not ids:
            return True
        if row.parent_id is None or len(ids) > _MOST_MOVED:
            return False
        children = self._work.rows(ids).values()
        if not all(self._is_old(it) and (it.role == Role.CHILD or row.state is State.SUCCESS) for it in children):
            return False
        self.moved[row.parent_id] = self.moved.get(row.parent_id, self._before.moved.get(row.parent_id, [])) + ids
        for child in children if self._is_real else ():
            child.parent_id, child.role, child.branch, child.branch_name = row.parent_id, Role.CHILD.value, None, None
            child.spared |= row.spared
        return True
