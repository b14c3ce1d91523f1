"""Resumes a failed or cancelled task: writes a new run of it, which reuses the results that succeeded."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import (
    Borrowed,
    Branch,
    Draft,
    Entry,
    Kind,
    Phase,
    Policy,
    Role,
    Series,
    call_id,
    lineage,
    new_id,
)
from vega_celery.lifecycle.errors import NotResumable
from vega_celery.lifecycle.offers import LENT, Likeness
from vega_celery.lifecycle.states import FINAL, CancelReason, State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.lifecycle.workflows import Ruling
from vega_celery.settle import building, cascade, restoring, writing
from vega_celery.settle.runs import latest
from vega_celery.settle.workflows import parking, undoing
from vega_celery.store import branches, deferred, tree, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def resume(work: UnitOfWork, task_id: str, rulings: Mapping[str, Ruling] | None = None) -> str | None:
    """Returns the id of the new run, or None if the tree has deferred jobs, which must be done first.

    A workflow that is held gets no new run: that same run is replayed, with the `rulings` on its calls in doubt.
    """
    row = work.row(task_id)
    if rulings:
        row = latest(work, row)
        parking.rule(work, row, rulings)
    if row.resumed_id is not None and work.find(row.resumed_id):
        return row.resumed_id
    if row.is_held:
        parking.wake(work, row)
        return row.id
    if row.is_promise:
        raise NotResumable(f"task {task_id} is a promise, which is decided once and has nothing to run")
    if row.state not in (State.ERROR, State.CANCELLED):
        raise NotResumable(f"task {task_id} is {row.state}: only a failed or cancelled task can be resumed")
    if row.likeness == LENT:
        raise NotResumable(f"a later attempt of its workflow has taken over from task {task_id}: resume that workflow")
    if deferred.in_tree(work, row):
        work.effects.trees[row.root_id] = row.stripe
        return None
    below = tree.descendants(work, row, spared=True)
    if busy := next((found for found in below if found.state not in FINAL), None):
        raise NotResumable(f"task {task_id} has not stopped: {busy.id} below it is {busy.state}")
    unsuccessful = [found for found in below if found.state != State.SUCCESS]
    for owing in (row, *work.rows(found.id for found in unsuccessful if found.compensates).values()):
        if owing.blockers and owing.compensates:
            what = "undos wait for a resumed task" if owing.is_workflow else "compensation waits for a borrowed branch"
            raise NotResumable(f"task {task_id} has not stopped: its {what}")
    undoing.require_undone(row, undoing.unsuccessful(work, below))
    if undone := undoing.undone_above(work, row):
        raise NotResumable(f"task {task_id} is part of {undone!r}, which has been undone: resume that workflow")
    if row.phase != Phase.DECIDED and row.takes_input and work.blob(row, "input") is None:
        raise NotResumable(f"task {task_id} never got its first argument: resume its join, {row.parent_id}")
    if row.kind == Kind.TASK and work.blob(row, "payload") is None:
        raise NotResumable(f"task {task_id} only stands for a step of Celery's own canvas, and has nothing to run")
    if row.kind == Kind.JOIN and row.is_open:
        raise NotResumable(f"join {task_id} was never closed, so its branches are not all known")
    work.caller_waits = True
    draft = next_run(work, row)
    parent = work.find(row.parent_id)
    parent = parent if parent is not None and parent.is_workflow else None
    if parent is not None and row.role == Role.UNDO and draft.key is None and parent.key is not None:
        draft = replace(draft, key=parent.key, key_policy=Policy.QUEUE.value, key_limit=parent.key_limit)
    resumed = writing.write(work, draft, None)
    work.transaction.lock([resumed.stripe])
    for workflow in filter(None, [parent, *waits.users(work, row)]):
        waits.use(work, workflow, resumed)  # it looks at the latest run of its tasks and its undos
    building.build(work, resumed, draft, admit=True)
    return resumed.id


def next_run(work: UnitOfWork, row: Row) -> Draft:
    """The draft of the run that resumes the row."""
    return inherit(work, restoring.restore(work, row), row)


def restart_spared(work: UnitOfWork, row: Row, parent: Row) -> None:
    """Starts a new run of a cancelled child that has turned out to be clean-up."""
    draft = next_run(work, row)
    restarted = writing.write(work, draft, parent, spared=True)
    building.build(work, restarted, draft, admit=True)


def restart_cut_short(work: UnitOfWork, ids: list[str], parent: Row) -> None:
    """Starts again what a cascade cancelled among these tasks and below them, since their caller will not run again."""
    for started in work.rows(ids).values():
        row = latest(work, started)
        if row.kind == Kind.SCOPE:
            continue  # its tasks are among the ids too
        drafts = _leftovers(work, row) if row.state is State.SUCCESS else []
        if row.state is State.CANCELLED and row.reason == CancelReason.PARENT:
            drafts = [next_run(work, row)]
        for draft in drafts:
            parent.has_children = True
            restarted = writing.write(work, draft, parent)
            if parent.doom_id is not None:
                cascade.cancel(work, restarted, CancelReason.PARENT, parent.doom_id)
            building.build(work, restarted, draft, admit=True)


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
    draft = replace(draft, has_new_id=True)
    if earlier.spent or (may_differ and draft.kind == Kind.TASK and draft.likeness is None):
        return replace(without_used_ids(work, draft), id=task_id)
    if draft.likeness is not None and earlier.likeness not in (None, LENT):
        likeness = Likeness.load(earlier.likeness)
        draft.likeness = likeness._replace(fed=likeness.fed or "").dump() if earlier.attempt else earlier.likeness
    if earlier.state is State.SUCCESS and earlier.kind != Kind.SCOPE and not may_differ:
        # The draft keeps its arguments, in case a compensation undoes the result and the task has to run after all.
        return replace(
            draft,
            id=task_id,
            origin_id=earlier.id,
            canvas=None,
            reused=work.blob(earlier, "result") or values.NONE,
            reused_from=earlier.finished_at,
            leftovers=_leftovers(work, earlier),
        )
    restoring.require_unpruned(earlier)
    draft = replace(draft, id=task_id, origin_id=earlier.id)
    draft.lineage = lineage(earlier.lineage, earlier.id, earlier.created_at)
    if draft.kind != Kind.TASK:
        draft.then = [without_used_ids(work, step) for step in draft.then]
    if draft.kind != Kind.TASK and not draft.is_open:
        earlier = restoring.with_branches(work, earlier)
        keeps_failures = failures_stand(work, earlier)
        read_own = cache(lambda: restoring.rows_by_branch(work, earlier))
        entries = (
            _with_failures_borrowed(work, earlier, read_own(), draft.branches) if keeps_failures else draft.branches
        )
        draft.branches = _inherit_branches(work, entries, read_own, may_differ)
        # A step of `then` is reused only if the join will give it the same value as before.
        is_complete = earlier.succeeded >= (earlier.rule.need or earlier.total)
        is_same_value = (is_complete or keeps_failures) and draft.undo is None
        draft.then = _inherit_then(work, draft.then, earlier, may_differ or not is_same_value)
    return draft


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
        draft = replace(draft, then=_inherit_then(work, draft.then, latest(work, whole), may_differ=False))
    rows = {}
    for join_id in {join_id for join_id, _ in pairs.values()}:
        earlier = restoring.with_branches(work, latest(work, work.row(join_id)))
        restoring.require_unpruned(earlier)
        rows[join_id] = restoring.rows_by_branch(work, earlier)
    earlier_rows = {new: rows[join_id].get(old, []) for new, (join_id, old) in pairs.items()}
    return replace(draft, branches=_inherit_branches(work, draft.branches, lambda: earlier_rows))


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

    fresh = replace(draft, id=None if work.find(draft.id) else draft.id)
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
    steps = [replace(step, id=None) if work.find(step.id) else step for step in branch.steps]
    return Branch(branch.name, _inherit_steps(work, steps, earlier, may_differ))


def _inherit_branches(
    work: UnitOfWork,
    entries: Iterable[Entry],
    read_earlier: Callable[[], Mapping[Any, list[Row]]],
    may_differ: bool = False,
) -> Iterator[Entry]:
    earlier = read_earlier()
    for number, entry in enumerate(_singly(entries)):
        yield inherit_branch(work, entry, earlier.get(number, []), may_differ) if isinstance(entry, Branch) else entry


def _singly(entries: Iterable[Entry]) -> Iterator[Branch | Borrowed]:
    """The entries, with each series taken apart into its branches."""
    for entry in entries:
        if isinstance(entry, Series):
            yield from entry.branches()
        else:
            yield entry


def _leftovers(work: UnitOfWork, reused: Row) -> list[Draft]:
    """Drafts that restart the descendants of `reused` that a cascade cancelled, since its body will not run again."""
    if reused.doom_id is None:
        return []
    succeeded_ids = {reused.id}
    cancelled = []
    for found in tree.descendants(work, reused):
        if found.parent_id not in succeeded_ids:
            continue
        if found.state == State.SUCCESS:
            succeeded_ids.add(found.id)
        elif found.state == State.CANCELLED and found.cause_id == reused.doom_id:
            cancelled.append(found)
    drafts = []
    for row in work.rows(found.id for found in sorted(cancelled, key=lambda found: found.seq)).values():
        is_loser = row.role != Role.CHILD and work.row(row.parent_id or "").kind != Kind.SCOPE
        if row.resumed_id is None and not is_loser:
            drafts.append(next_run(work, row))
    return drafts
