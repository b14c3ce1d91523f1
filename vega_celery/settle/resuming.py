"""A new run of a failed or cancelled task, which reuses what succeeded."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from vega_celery.lifecycle import values
from vega_celery.lifecycle.columns import BLOBS, SET_BY_A_CALL
from vega_celery.lifecycle.drafts import (
    Borrowed,
    Branch,
    Draft,
    Entry,
    Kind,
    Phase,
    Role,
    Series,
    call_id,
    new_id,
)
from vega_celery.lifecycle.errors import NotResumable
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import FINAL, State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.settle import building, writing
from vega_celery.store import branches, deferred, tree, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_NOT_CARRIED_OVER = ("id", "origin_id", "retries", "due_at", "is_open", "call", "run", "known_as", "epoch")


def resume(work: UnitOfWork, task_id: str) -> str | None:
    """None if the tree has deferred jobs, which are to be done first."""
    row = work.row(task_id)
    if row.resumed_id is not None and work.find(row.resumed_id):
        return row.resumed_id
    if row.state not in (State.ERROR, State.CANCELLED):
        raise NotResumable(f"task {task_id} is {row.state}: only a failed or cancelled task can be resumed")
    if deferred.in_tree(work, row):
        work.effects.trees[row.root_id] = row.stripe
        return None
    below = tree.descendants(work, row, spared=True)
    if busy := next((found for found in below if found.state not in FINAL), None):
        raise NotResumable(f"task {task_id} has not stopped: {busy.id} below it is {busy.state}")
    unsuccessful = work.rows(found.id for found in below if found.state != State.SUCCESS and found.kind == Kind.JOIN)
    if any(it.blockers and it.compensates for it in (row, *unsuccessful.values())):
        raise NotResumable(f"task {task_id} has not stopped: its compensation waits for a borrowed branch")
    if row.phase != Phase.DECIDED and row.takes_input and work.blob(row, "input") is None:
        raise NotResumable(f"task {task_id} never got its first argument: resume its join, {row.parent_id}")
    if row.kind == Kind.TASK and work.blob(row, "payload") is None:
        raise NotResumable(f"task {task_id} only stands for a step of Celery's own canvas, and has nothing to run")
    if row.kind == Kind.JOIN and row.is_open:
        raise NotResumable(f"join {task_id} was never closed, so its branches are not all known")
    work.caller_waits = True
    draft = _restore(work, row)
    draft = inherit(work, replace(draft, id=new_id()), row)
    new = writing.write(work, draft, None)
    work.transaction.lock([new.stripe])
    building.build(work, new, draft, admit=True)
    return new.id


def restart_spared(work: UnitOfWork, row: Row, parent: Row) -> None:
    draft = inherit(work, _restore(work, row), row)
    building.build(work, writing.write(work, draft, parent, spared=True), draft, admit=True)


def counterpart(work: UnitOfWork, starter: Row | None, call: str | None) -> Row | None:
    """The task that the same call started in an earlier run of this body."""
    earlier = work.find(starter.origin_id) if starter is not None and call is not None else None
    while earlier is not None:
        if child := work.find(call_id(earlier.run or earlier.id, earlier.retries, call or "")):
            return None if child.spared else child  # each run that fails needs its own clean-up
        earlier = work.find(earlier.origin_id)
    return None


def latest(work: UnitOfWork, row: Row) -> Row:
    while newer := work.find(row.resumed_id):
        row = newer
    return row


def is_reusable(row: Row) -> bool:
    return row.state is State.SUCCESS and not row.spent


def inherit(work: UnitOfWork, draft: Draft, earlier: Row) -> Draft:
    """The draft as the successor of `earlier`, and likewise all its branches."""
    task_id = earlier.resumed_id = draft.id or new_id()
    draft = replace(draft, has_new_id=True)
    if earlier.spent:
        return replace(_afresh(work, draft), id=task_id)
    if earlier.state is State.SUCCESS and earlier.kind != Kind.SCOPE:
        # The arguments go along in case a compensation undoes the result and it has to run after all.
        return replace(
            draft,
            id=task_id,
            origin_id=earlier.id,
            canvas=None,
            reused=work.blob(earlier, "result") or values.NONE,
            reused_from=earlier.finished_at,
            leftovers=_leftovers(work, earlier),
        )
    _require_whole(earlier)
    draft = replace(draft, id=task_id, origin_id=earlier.id)
    if draft.kind != Kind.TASK:
        draft.then = [_afresh(work, step) for step in draft.then]
    if draft.kind != Kind.TASK and not draft.is_open:
        draft.branches = _inherit_branches(work, earlier, draft.branches)
        steps = [latest(work, step) for step in branches.then_steps(work, earlier)]
        if busy := next((step for step in steps if not step.is_final), None):
            raise NotResumable(f"a step of join {earlier.id} was resumed as {busy.id}, which is {busy.state}")
        # A step of `then` is reused only if the value that it was given will be the same.
        is_same_value = earlier.succeeded >= (earlier.rule.need or earlier.total) and draft.undo is None
        if len(steps) == len(draft.then) and is_same_value:
            draft.then = [inherit(work, *pair) for pair in zip(draft.then, steps, strict=True)]
    return draft


def _require_whole(row: Row) -> None:
    if row.is_pruned:
        raise NotResumable(f"part of what task {row.id} did has been pruned, so it would be done twice")


def _afresh(work: UnitOfWork, draft: Draft) -> Draft:
    """The draft without the ids that the earlier run has used, at any depth."""
    if draft.kind == Kind.TASK and draft.payload is None:
        raise NotResumable(f"a result of {draft.name} was handed to a compensation, and its arguments are erased")

    def lane(entry: Entry) -> Entry:
        return Branch(entry.name, [_afresh(work, step) for step in entry.steps]) if isinstance(entry, Branch) else entry

    fresh = replace(draft, id=None if work.find(draft.id) else draft.id)
    return replace(fresh, branches=map(lane, draft.branches), then=[_afresh(work, step) for step in draft.then])


def rows_of_branch(work: UnitOfWork, branch: Row) -> list[Row]:
    return branches.rows_of(work, work.row(branch.parent_id or ""), branch.branch or 0)


def inherit_branch(work: UnitOfWork, lane: Branch, earlier: list[Row]) -> Entry:
    if len(earlier) != len(lane.steps):
        return lane
    earlier = [latest(work, row) for row in earlier]
    if not earlier[-1].is_final:
        return Borrowed(lane.name, earlier[-1].id)
    if busy := next((row for row in earlier if not row.is_final), None):
        raise NotResumable(f"a step of a chain was resumed as {busy.id}, which is {busy.state}")
    steps = [replace(step, id=None) if work.find(step.id) else step for step in lane.steps]
    return Branch(lane.name, [inherit(work, *pair) for pair in zip(steps, earlier, strict=True)])


def _inherit_branches(work: UnitOfWork, earlier: Row, entries: Iterable[Entry]) -> Iterator[Entry]:
    old = {branch: list(rows) for branch, rows in groupby(branches.all_rows(work, earlier), lambda row: row.branch)}
    singles = (single for entry in entries for single in (entry.branches() if isinstance(entry, Series) else [entry]))
    for branch, entry in enumerate(singles):
        yield inherit_branch(work, entry, old.get(branch, [])) if isinstance(entry, Branch) else entry


def _leftovers(work: UnitOfWork, reused: Row) -> list[Draft]:
    """A reused task does not run again, so the children that a cascade took from it are restarted here."""
    if reused.doom_id is None:
        return []
    passed, cut = {reused.id}, []
    for found in tree.descendants(work, reused):
        if found.parent_id in passed and found.state == State.SUCCESS:
            passed.add(found.id)
        elif found.parent_id in passed and found.state == State.CANCELLED and found.cause_id == reused.doom_id:
            cut.append(found)
    drafts = []
    for row in work.rows(found.id for found in sorted(cut, key=lambda found: found.seq)).values():
        is_loser = row.role != Role.CHILD and work.row(row.parent_id or "").kind != Kind.SCOPE
        if row.resumed_id is None and not is_loser:
            drafts.append(inherit(work, _restore(work, row), row))
    return drafts


def _restore(work: UnitOfWork, row: Row) -> Draft:
    """The draft that a stored row was made from."""
    columns: dict[str, Any] = {
        name: work.blob(row, name) if name in BLOBS else getattr(row, name)
        for name in SET_BY_A_CALL
        if name not in _NOT_CARRIED_OVER
    }
    draft = Draft(**{**columns, "options": values.without_expiry(columns["options"], work.now)}, app=row.app)
    if row.phase == Phase.DECIDED:
        # These now describe the merged value. Unless they are fed anew, the branches keep their own copy.
        draft.takes_input, draft.input = row.rule.is_fed, None
    if row.kind != Kind.TASK and row.state is State.SUCCESS and row.phase is None:
        # A reused join has no branches of its own: they are with the run that it came from.
        origin = work.find(row.origin_id)
        return draft if origin is None else _restore(work, origin)
    if row.has_gates:
        targets = work.rows(wait.target_id for wait in waits.of(work, row, [WaitKind.AFTER])).values()
        draft.after = tuple(target.resumed_id or target.id for target in (latest(work, it) for it in targets))
    if row.placeholder is Placeholder.FOLLOWER:
        draft.follows = latest(work, work.row(waits.of(work, row, [WaitKind.RESULT])[0].target_id)).id
    if row.kind != Kind.TASK:
        draft.branches = _restore_branches(work, row)
        draft.then = [_restore(work, step) for step in branches.then_steps(work, row)]
    return draft


def _restore_branches(work: UnitOfWork, join: Row) -> Iterator[Entry]:
    _require_whole(join)
    own = {branch: list(rows) for branch, rows in groupby(branches.all_rows(work, join), lambda row: row.branch)}
    lent = {wait.branch: wait for wait in waits.of(work, join, [WaitKind.BRANCH])}
    for branch in range(join.total):
        if branch in lent:
            target = latest(work, work.row(lent[branch].target_id, "branch"))
            if target.spent:
                raise NotResumable(f"the result of borrowed task {target.id} was handed to a compensation")
            yield Borrowed(lent[branch].branch_name, target.id)
        else:
            yield Branch(own[branch][-1].branch_name, [_restore(work, row) for row in own[branch]])
