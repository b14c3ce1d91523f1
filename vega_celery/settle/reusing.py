"""Makes the draft of a run that resumes an earlier one, and reuses the results that succeeded there."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from vega_celery.lifecycle import batches, values
from vega_celery.lifecycle.batches import Batches, Inherited, Needs
from vega_celery.lifecycle.drafts import (
    Borrowed,
    Branch,
    Draft,
    Entry,
    Kind,
    Role,
    Series,
    call_id,
    lineage,
    new_id,
)
from vega_celery.lifecycle.errors import NotResumable
from vega_celery.lifecycle.offers import LENT, Likeness
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.lifecycle.workflows import Answer, Call, CallKind
from vega_celery.settle import restoring, successors
from vega_celery.settle.runs import latest
from vega_celery.store import branches, tree, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_RESTORED_AT_ONCE = 250  # branches


def next_run(work: UnitOfWork, row: Row) -> Draft:
    """The draft of the run that resumes the row."""
    return inherit(work, restoring.restore(work, row), row)


def counterpart(work: UnitOfWork, caller: Row | None, call: str | None) -> Row | None:
    """The task that the same call started in an earlier run of the caller's body."""
    if caller is None or call is None:
        return None
    earlier = work.find(caller.origin_id)
    while earlier is not None:
        retries = 0 if earlier.is_workflow else earlier.retries  # a retry of a workflow does not begin anew
        if child := work.find(call_id(earlier.run or earlier.id, retries, call)):
            return None if child.spared else child  # each run that fails needs its own clean-up
        earlier = work.find(earlier.origin_id)
    return None


def is_reusable(row: Row) -> bool:
    return row.state is State.SUCCESS and not row.spent


def inherit(work: UnitOfWork, draft: Draft, earlier: Row, may_differ: bool = False) -> Draft:
    """Returns the draft as the run that resumes `earlier`, and likewise its branches. Sets `earlier.resumed_id`.

    With `may_differ`, the draft is a workflow's and may be fed another value. Its admission then decides on a reuse.
    """
    task_id = earlier.resumed_id = draft.id or new_id()
    draft = draft.but(has_new_id=True)
    if earlier.spent or (may_differ and draft.kind == Kind.TASK and draft.likeness is None):
        return replace(without_used_ids(work, draft), id=task_id)
    if draft.likeness is not None and earlier.likeness not in (None, LENT):
        likeness = Likeness.load(earlier.likeness)
        draft.likeness = likeness._replace(fed=likeness.fed or "").dump() if earlier.attempt else earlier.likeness
    if earlier.state is State.SUCCESS and earlier.kind != Kind.SCOPE and not may_differ:
        return _reused(work, draft.but(id=task_id, origin_id=earlier.id), earlier)
    restoring.require_unpruned(earlier)
    draft = draft.but(id=task_id, origin_id=earlier.id)
    draft.lineage = lineage(earlier.lineage, earlier.id, earlier.created_at)
    is_sure_to_run = earlier.state is not State.SUCCESS and (earlier.attempt or earlier.origin_id is None)
    if draft.likeness is not None and (draft.takes_input or not is_sure_to_run):
        draft.may_ride = None  # a parcel would skip its admission, which looks for an outcome to take
    if draft.kind != Kind.TASK:
        draft.then = [without_used_ids(work, step) for step in draft.then]
    if draft.kind != Kind.TASK and not draft.is_open:
        earlier = restoring.with_branches(work, earlier)
        keeps_failures = failures_stand(work, earlier)
        read_own = cache(lambda: restoring.rows_by_branch(work, earlier))
        entries = (
            _with_failures_borrowed(work, earlier, read_own(), draft.branches) if keeps_failures else draft.branches
        )
        in_batches = _inherit_in_batches(work, entries, earlier, may_differ)
        draft.branches = in_batches or _inherit_branches(work, entries, read_own, may_differ)
        # A step of `then` is reused only if the join will give it the same value as before.
        is_complete = earlier.succeeded >= (earlier.rule.need or earlier.total)
        is_same_value = (is_complete or keeps_failures) and draft.undo is None
        draft.then = _inherit_then(work, draft.then, earlier, may_differ or not is_same_value)
    return draft


def _inherit_in_batches(work: UnitOfWork, entries: Iterable[Entry], earlier: Row, may_differ: bool) -> Inherited | None:
    """None unless the join is wide, and no later batch can be refused or change which branches win."""
    first: Iterable[Entry]
    later: batches.Shelf
    if isinstance(entries, restoring.Branches) and entries.join is earlier:
        first = replace(entries, numbers=entries.numbers[:_RESTORED_AT_ONCE])
        later = [b""] * ((earlier.total - 1) // _RESTORED_AT_ONCE)
    elif isinstance(entries, Batches) and entries.needs == Needs():
        first, later = entries.first, entries.later
    else:
        return None
    if not later or earlier.rule.need is not None or not branches.are_all_simple(work, earlier):
        return None
    inherited = _inherit_from(work, earlier, first, 0, may_differ)

    def rest() -> Iterator[Entry]:
        low = len(inherited)
        for batch in later:
            taken_over = inherit_batch(work, earlier, batch, low, may_differ)
            low += len(taken_over)
            yield from taken_over

    return Inherited(inherited, later, Needs(), earlier.id, may_differ, rest())


def inherit_batch(work: UnitOfWork, earlier: Row, batch: bytes | None, low: int, may_differ: bool) -> list[Entry]:
    """A later batch of `Inherited`, whose first branch has the number `low`."""
    numbers = range(earlier.total)[low : low + _RESTORED_AT_ONCE]
    entries = batches.load(batch) if batch else restoring.Branches(work, earlier, numbers)
    return _inherit_from(work, earlier, entries, low, may_differ)


def _inherit_from(work: UnitOfWork, earlier: Row, entries: Iterable[Entry], low: int, may_differ: bool) -> list[Entry]:
    given = list(_singly(entries))
    rows = restoring.rows_by_branch(work, earlier, range(low, low + len(given)))
    return list(_inherit_branches(work, given, lambda: rows, may_differ, low))


def _inherit_then(work: UnitOfWork, drafts: list[Draft], join: Row, may_differ: bool) -> list[Draft]:
    steps = [latest(work, step) for step in branches.then_steps(work, join)]
    if busy := next((step for step in steps if not step.is_final), None):
        raise NotResumable(f"a step of join {join.id} was resumed as {busy.id}, which is {busy.state}")
    if len(steps) != len(drafts) or (may_differ and restoring.workflow_of(work, join) is None):
        return drafts
    return _inherit_steps(work, drafts, steps, may_differ)


def failures_stand(work: UnitOfWork, join: Row) -> bool:
    """Whether this is a workflow's join that has tolerated failures, and whose `then` has done work since."""
    if not join.rule.has_then_steps or join.rule.need is not None or join.succeeded == join.total:
        return False
    if restoring.workflow_of(work, join) is None:
        return False
    return any(_has_done_work(work, step) for step in branches.then_steps(work, join))


def _has_done_work(work: UnitOfWork, step: Row) -> bool:
    below = work.rows(found.id for found in tree.descendants(work, step)).values() if step.has_children else ()
    return any(row.state is State.SUCCESS or row.calls for row in (step, *below))


def _with_failures_borrowed(
    work: UnitOfWork, join: Row, own: Mapping[Any, list[Row]], entries: Iterable[Entry]
) -> Iterator[Entry]:
    borrowed = {wait.branch: wait.target_id for wait in waits.of(work, join, [WaitKind.BRANCH])}
    for number, entry in enumerate(_singly(entries)):
        ended = own[number][-1] if number in own else work.find(borrowed.get(number))
        yield entry if ended is None or ended.state is State.SUCCESS else Borrowed(entry.name, ended.id)


def inherit_alike(work: UnitOfWork, draft: Draft, pairs: Mapping[int, tuple[str, int]], whole: Row | None) -> Draft:
    """Returns a new join, some of whose branches resume those of other joins. See `Origin.pairs`.

    `whole` is the join that it has been told to reuse, if any.
    """
    if whole is not None:
        draft = draft.but(then=_inherit_then(work, draft.then, latest(work, whole), may_differ=False))
    rows = {}
    for join_id in {join_id for join_id, _ in pairs.values()}:
        earlier = restoring.with_branches(work, latest(work, work.row(join_id)))
        restoring.require_unpruned(earlier)
        rows[join_id] = restoring.rows_by_branch(work, earlier)
    earlier_rows = {new: rows[join_id].get(old, []) for new, (join_id, old) in pairs.items()}
    return draft.but(branches=_inherit_branches(work, draft.branches, lambda: earlier_rows))


def _inherit_steps(work: UnitOfWork, steps: list[Draft], earlier: list[Row], may_differ: bool) -> list[Draft]:
    return [inherit(work, step, row, may_differ) for step, row in zip(steps, earlier, strict=True)]


def without_used_ids(work: UnitOfWork, draft: Draft) -> Draft:
    """The draft without the ids that the earlier run has used, at any depth."""
    if draft.kind == Kind.TASK and draft.payload is None:
        raise NotResumable(f"a result of {draft.name} was handed to a compensation, and its arguments are erased")

    def fresh_entry(entry: Entry) -> Entry:
        if not isinstance(entry, Branch):
            return entry
        return Branch(entry.name, [without_used_ids(work, step) for step in entry.steps])

    fresh = draft.but(id=None if work.find(draft.id) else draft.id)
    return replace(
        fresh,
        branches=map(fresh_entry, draft.branches),
        then=[without_used_ids(work, step) for step in draft.then],
    )


def inherit_branch(work: UnitOfWork, branch: Branch, earlier: list[Row], may_differ: bool = False) -> Entry:
    """Returns the branch as the run that resumes the rows `earlier`. If a resumed run is under way, borrows that."""
    if len(earlier) != len(branch.steps):
        return branch
    earlier = [latest(work, row) for row in earlier]
    if not earlier[-1].is_final:
        return Borrowed(branch.name, earlier[-1].id)
    if busy := next((row for row in earlier if not row.is_final), None):
        raise NotResumable(f"a step of a chain was resumed as {busy.id}, which is {busy.state}")
    steps = [step.but(id=None) if work.find(step.id) else step for step in branch.steps]
    return Branch(branch.name, _inherit_steps(work, steps, earlier, may_differ))


def _inherit_branches(
    work: UnitOfWork,
    entries: Iterable[Entry],
    read_earlier: Callable[[], Mapping[Any, list[Row]]],
    may_differ: bool = False,
    low: int = 0,
) -> Iterator[Entry]:
    earlier = read_earlier()
    for number, entry in enumerate(_singly(entries), low):
        yield inherit_branch(work, entry, earlier.get(number, []), may_differ) if isinstance(entry, Branch) else entry


def _singly(entries: Iterable[Entry]) -> Iterator[Branch | Borrowed]:
    """The entries, with each series taken apart into its branches."""
    for entry in entries:
        if isinstance(entry, Series):
            yield from entry.branches(may_ride=True)
        else:
            yield entry


def _reused(work: UnitOfWork, draft: Draft, earlier: Row) -> Draft:
    """It keeps its arguments, in case a compensation undoes the result and the task has to run after all."""
    below, after = _cut_short_below(work, earlier), _undone_successors(work, earlier)
    if not successors.are_owed(work, earlier):
        draft = draft.but(canvas=None, successors=json.dumps([it.id for it in after]) if after else None)
    result = work.blob(earlier, "result") or values.NONE
    return draft.but(reused=result, reused_from=earlier.finished_at, leftovers=below + after)


def leftovers(work: UnitOfWork, reused: Row) -> list[Draft]:
    """Drafts that restart what `reused` has left undone, since its body will not run nor its links be sent again."""
    return _cut_short_below(work, reused) + _undone_successors(work, reused)


def leftovers_of_step(work: UnitOfWork, step: Call) -> Iterator[Draft]:
    """Likewise for the tasks that a carried step has started, unless the step is made again."""
    if step.kind != CallKind.STEP or step.answer == Answer.AGAIN:
        return
    for started in work.rows(json.loads(step.detail or b"[]")).values():
        row = latest(work, started)
        if row.kind == Kind.SCOPE:
            continue  # its tasks are among the ids too
        if successors.were_withheld(row) or (row.state is State.CANCELLED and row.reason == CancelReason.PARENT):
            yield next_run(work, row)
        elif row.state is State.SUCCESS:
            yield from leftovers(work, row)


def _undone_successors(work: UnitOfWork, reused: Row) -> list[Draft]:
    return [next_run(work, row) for row in successors.undone(work, reused)]


def _cut_short_below(work: UnitOfWork, reused: Row) -> list[Draft]:
    if reused.doom_id is None:
        return []
    succeeded_ids = {reused.id}
    cut_short = []
    for found in tree.descendants(work, reused):
        if found.parent_id not in succeeded_ids:
            continue
        was_stopped = found.state == State.CANCELLED or successors.were_withheld(found)
        if was_stopped and found.cause_id == reused.doom_id:
            cut_short.append(found)
        if found.state == State.SUCCESS:
            succeeded_ids.add(found.id)
    drafts = []
    for row in work.rows(found.id for found in sorted(cut_short, key=lambda found: found.seq)).values():
        is_loser = row.role != Role.CHILD and work.row(row.parent_id or "").kind != Kind.SCOPE
        if row.resumed_id is None and not is_loser:
            drafts.append(next_run(work, row))
    return drafts
