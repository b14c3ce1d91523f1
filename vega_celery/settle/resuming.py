"""Resumes a failed or cancelled task: checks that it may run again, and writes its new run."""

from collections.abc import Iterable, Mapping

from vega_celery.lifecycle.drafts import (
    Draft,
    Kind,
    Phase,
    Policy,
    Role,
)
from vega_celery.lifecycle.errors import NotResumable
from vega_celery.lifecycle.jobs import Job
from vega_celery.lifecycle.offers import LENT
from vega_celery.lifecycle.states import FINAL, UNSUCCESSFUL, CancelReason, State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.lifecycle.workflows import Ruling
from vega_celery.settle import building, cascade, reusing, step, successors, writing
from vega_celery.settle.runs import latest, top_of
from vega_celery.settle.workflows import parking, undoing
from vega_celery.store import deferred, tree, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def resume(
    work: UnitOfWork, task_id: str, rulings: Mapping[str, Ruling] | None = None, compensated_only: bool = False
) -> str | None:
    """Returns the id of the new run, or None if the tree has deferred jobs, which must be done first.

    A workflow that is held gets no new run: that same run is replayed, with the `rulings` on its calls in doubt.
    With `compensated_only`, each compensation below the task must have succeeded.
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
    if row.state not in UNSUCCESSFUL:
        message = f"task {task_id} is {row.state}: only a failed or cancelled task can be resumed, or one that is held"
        raise NotResumable(message, tree.first_held_below(work, row))
    if row.likeness == LENT:
        message = f"a later attempt of its workflow has taken over from task {task_id}: resume that workflow"
        raise NotResumable(message, _instead(work, row))
    if deferred.in_tree(work, row):
        work.effects.trees[row.root_id] = row.stripe
        return None
    _require_stopped(work, row, compensated_only)
    _require_something_to_run(work, row)
    work.caller_waits = True
    draft = reusing.next_run(work, row)
    parent = work.find(row.parent_id)
    parent = parent if parent is not None and parent.is_workflow else None
    if parent is not None and row.role == Role.UNDO and draft.key is None and parent.key is not None:
        draft = draft.but(key=parent.key, key_policy=Policy.QUEUE.value, key_limit=parent.key_limit)
    resumed = writing.write(work, draft, None)
    work.transaction.lock([resumed.stripe])
    for workflow in filter(None, [parent, *waits.users(work, row)]):
        waits.use(work, workflow, resumed)  # it looks at the latest run of its tasks and its undos
    building.build(work, resumed, draft, admit=True)
    mark_below(work, row)
    return resumed.id


def required(task_id: str, run_id: str | None) -> str:
    """What the last try of `resume` has returned."""
    if run_id is None:
        raise NotResumable(f"task {task_id} has not stopped: its tree is still being settled")
    return run_id


def resume_if_useful(
    work: UnitOfWork, task_id: str, rulings: Mapping[str, Ruling] | None, compensated_only: bool
) -> str | None:
    """As `resume`, but refuses a run that would end at once, or skip the step before it. For commands and pages."""
    row = work.row(task_id)
    if row.resumed_id is None and row.state in UNSUCCESSFUL and row.has_gates and not row.attempt:
        for before in work.rows(wait.target_id for wait in waits.of(work, row, [WaitKind.FEED])).values():
            if latest(work, before).state is not State.SUCCESS:
                message = f"task {task_id} never began, since the step before it, {before!r}, did not succeed"
                raise NotResumable(message, _instead(work, row))
    new_id = resume(work, task_id, rulings, compensated_only)
    step.drain(work)
    if (run := work.find(new_id)) and run.is_new and run.verdict in UNSUCCESSFUL:
        cause = _first_cause(work, run)
        because = "" if cause is None else f", because of {cause!r}, which is {cause.state}"
        instead = None if cause is None else _if_resumable(work, cause)
        raise NotResumable(f"a new run of task {task_id} would be {run.verdict} at once{because}", instead)
    return new_id


def mark_below(work: UnitOfWork, resumed: Row, position: int | None = None) -> None:
    """Sets `is_resumed_above` on the unbroken lines of failures below the row: a page now, and the rest later."""
    if resumed.has_children:
        span = tree.Span.first(resumed) if position is None else tree.Span(resumed.id, position)
        for later in tree.spans_after(work, span, tree.mark_resumed_above(work, span)):
            work.defer_in(resumed, Job.MARK, later.top_id, position=later.position)


def _require_stopped(work: UnitOfWork, row: Row, compensated_only: bool) -> None:
    """Raises unless all below the row has ended, and whatever is to be undone has been."""
    below = []
    for found in tree.in_the_way_of_a_resume(work, row):
        if found.state not in FINAL:
            raise NotResumable(f"task {row.id} has not stopped: {found.id} below it is {found.state}")
        if successors.are_on_their_way(work, found):
            raise NotResumable(f"task {row.id} has not stopped: what follows {found.id} has yet to be sent")
        below.append(found)
    for owing in (row, *work.rows(found.id for found in below if found.compensates).values()):
        if owing.blockers and owing.compensates:
            what = "undos wait for a resumed task" if owing.is_workflow else "compensation waits for a borrowed branch"
            raise NotResumable(f"task {row.id} has not stopped: its {what}")
    undoing.require_undone(row, undoing.unsuccessful(work, below))
    if compensated_only:
        undoing.require_undone(row, undoing.unsuccessful(work, below, of_joins=True), of_joins=True)


def _require_something_to_run(work: UnitOfWork, row: Row) -> None:
    if undone := undoing.undone_above(work, row):
        message = f"task {row.id} is part of {undone!r}, which has been undone: resume that workflow"
    elif row.phase != Phase.DECIDED and row.takes_input and work.blob(row, "input") is None:
        message = f"task {row.id} never got its first argument: resume its join, {row.parent_id}"
    elif row.kind == Kind.TASK and work.blob(row, "payload") is None:
        message = f"task {row.id} only stands for a step of Celery's own canvas, and has nothing to run"
    elif row.kind == Kind.JOIN and row.is_open:
        message = f"join {row.id} was never closed, so its branches are not all known"
    else:
        return
    raise NotResumable(message, _instead(work, row))


def _instead(work: UnitOfWork, row: Row) -> str | None:
    """What to resume in place of the row: the top of its line of failures, or else the task that it failed with."""
    other = top_of(row, work.find)
    if other is row:
        other = work.find(row.error_source or row.cause_id) or row
    return None if other is row else _if_resumable(work, other)


def _if_resumable(work: UnitOfWork, row: Row) -> str | None:
    run = latest(work, top_of(row, work.find))
    return run.id if run.state in UNSUCCESSFUL else None


def _first_cause(work: UnitOfWork, run: Row) -> Row | None:
    """The earlier task that has ended a new run."""
    passed = set()
    cause: Row | None = run
    while cause is not None and cause.is_new and cause.id not in passed:
        passed.add(cause.id)
        cause = work.find(cause.cause_id)
    return None if cause is None or cause.is_new else cause


def restart_spared(work: UnitOfWork, row: Row, parent: Row) -> None:
    """Starts a new run of a cancelled child that has turned out to be clean-up."""
    draft = reusing.next_run(work, row)
    restarted = writing.write(work, draft, parent, spared=True)
    building.build(work, restarted, draft, admit=True)


def restart_below(work: UnitOfWork, leftovers: Iterable[Draft], parent: Row) -> None:
    """Starts what was left undone by a call that is reused."""
    for draft in leftovers:
        parent.has_children = True
        restarted = writing.write(work, draft, parent)
        if parent.doom_id is not None:
            cascade.cancel(work, restarted, CancelReason.PARENT, parent.doom_id)
        building.build(work, restarted, draft, admit=True)
