"""Reads an earlier run back from the store: its draft, and the rows of its branches."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from vega_celery.lifecycle import values
from vega_celery.lifecycle.columns import BLOBS, SET_BY_A_CALL
from vega_celery.lifecycle.drafts import Borrowed, Branch, Draft, Entry, Kind, Phase, Role
from vega_celery.lifecycle.errors import NotResumable
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.settle.runs import latest
from vega_celery.store import branches, rules, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_NOT_CARRIED_OVER = ("id", "origin_id", "lineage", "retries", "due_at", "is_open", "call", "run", "known_as", "epoch")


@dataclass
class Branches:
    """Branches of a stored join, which are read when they are needed."""

    work: UnitOfWork
    join: Row
    numbers: range

    def __iter__(self) -> Iterator[Entry]:
        return _restore_branches(self.work, self.join, self.numbers)


def restore(work: UnitOfWork, row: Row) -> Draft:
    """The draft that a stored row was made from."""
    columns: dict[str, Any] = {
        name: work.blob(row, name) if name in BLOBS else getattr(row, name)
        for name in SET_BY_A_CALL
        if name not in _NOT_CARRIED_OVER
    }
    if row.keeps_payload and row.reports and not row.may_ride and rules.is_reused(row):
        columns |= _canvas_columns(work, row)
    columns["options"] = values.without_lock(values.without_expiry(columns["options"], work.now))
    draft = Draft(**columns, app=row.app, call=row.call if row.may_ride else None)
    if row.phase == Phase.DECIDED:
        # Once a join is decided, these two columns are about its merged value, and not about the value that it was fed.
        # Its branches keep their own copy of that, unless they are fed anew.
        draft.takes_input = row.rule.is_fed
        draft.input = None
    if row.kind != Kind.TASK and row.state is State.SUCCESS and row.phase is None:
        # A reused join has no branches of its own: they are with the run that it came from.
        origin = work.find(row.origin_id)
        return draft if origin is None else restore(work, origin)
    if row.has_gates:
        targets = work.rows(wait.target_id for wait in waits.of(work, row, [WaitKind.AFTER])).values()
        latest_runs = (latest(work, target) for target in targets)
        draft.after = tuple(run.resumed_id or run.id for run in latest_runs)
    if row.placeholder is Placeholder.FOLLOWER:
        followed_id = waits.of(work, row, [WaitKind.RESULT])[0].target_id
        draft.follows = latest(work, work.row(followed_id)).id
    if row.kind != Kind.TASK:
        draft.branches = Branches(work, row, range(row.total))
        draft.then = [restore(work, step) for step in branches.then_steps(work, row)]
    return draft


def _canvas_columns(work: UnitOfWork, row: Row) -> dict[str, Any]:
    """For a reused row that may have to run after all. Its canvas is with the run that it came from."""
    while work.blob(row, "canvas") is None and (origin := work.find(row.origin_id)):
        row = origin
    return {"canvas": work.blob(row, "canvas"), "successors": row.successors}


def _restore_branches(work: UnitOfWork, join: Row, numbers: range) -> Iterator[Entry]:
    require_unpruned(join)
    own = rows_by_branch(work, join, numbers)
    borrowed = {wait.branch: wait for wait in waits.of(work, join, [WaitKind.BRANCH])}
    for number in numbers:
        if number in borrowed:
            target = latest(work, work.row(borrowed[number].target_id, "branch"))
            if target.spent:
                raise NotResumable(f"the result of borrowed task {target.id} was handed to a compensation")
            yield Borrowed(borrowed[number].branch_name, target.id)
        else:
            yield Branch(own[number][-1].branch_name, [restore(work, row) for row in own[number]])


def with_branches(work: UnitOfWork, join: Row) -> Row:
    """A reused join has no branches of its own: they are with the run that it came from."""
    while join.phase is None and (origin := work.find(join.origin_id)):
        join = origin
    return join


def rows_of_branch(work: UnitOfWork, branch: Row) -> list[Row]:
    """All the rows of the branch that this row belongs to: one for each step of a chain."""
    return branches.rows_of(work, work.row(branch.parent_id or ""), branch.branch or 0)


def rows_by_branch(work: UnitOfWork, join: Row, numbers: range | None = None) -> dict[int | None, list[Row]]:
    found = branches.all_rows(work, join, range(join.total) if numbers is None else numbers)
    own = {number: list(rows) for number, rows in groupby(found, lambda row: row.branch)}
    own.update(borrowed_from_earlier(work, join).items())
    return own


def borrowed_from_earlier(work: UnitOfWork, join: Row) -> dict[int, list[Row]]:
    """The rows of each branch that a workflow's join has borrowed from an earlier attempt's, by its number."""
    own = workflow_of(work, join) if join.borrows else None
    if own is None:
        return {}
    borrowed = {}
    for wait in waits.of(work, join, [WaitKind.BRANCH]):
        target = work.find(wait.target_id)
        other = None if target is None or target.role != Role.BRANCH else workflow_of(work, target)
        if target is not None and other is not None and latest(work, other).id == latest(work, own).id:
            borrowed[wait.branch] = rows_of_branch(work, target)
    return borrowed


def workflow_of(work: UnitOfWork, row: Row) -> Row | None:
    """The nearest task above the row, if that is a workflow."""
    caller = work.find(row.parent_id)
    while caller is not None and caller.kind != Kind.TASK:
        caller = work.find(caller.parent_id)
    return caller if caller is not None and caller.is_workflow else None


def require_unpruned(row: Row) -> None:
    if row.is_pruned:
        raise NotResumable(f"part of what task {row.id} did has been pruned, so it would be done twice")
