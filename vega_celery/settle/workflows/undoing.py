"""Runs the undos of a workflow that has ended without success: one at a time, and the latest call's first."""

from collections.abc import Iterable, Iterator
from typing import Any

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Draft, Kind, Role, load_drafts
from vega_celery.lifecycle.errors import NotResumable
from vega_celery.lifecycle.jobs import Job
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.lifecycle.workflows import DOUBTS, Answer, Call, CallKind
from vega_celery.settle import cycles, runs, writing
from vega_celery.store import waits, workflows
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


class NotCompensated(NotResumable):
    """A compensation that runs after the new run might undo that run's work."""


def go_on(work: UnitOfWork, row: Row) -> None:
    """Starts the next undo that is owed, and waits for it. After the last, the row no longer `compensates`."""
    if row.undone_from is None:
        row.undone_from = DOUBTS
    while found := workflows.with_undos(work, row, row.undone_from, most=1):
        (call,) = found
        started = _started_by(work, call)
        if started is not None and not started.is_final:
            wait_for(work, row, [started])  # clean-up, or a run that was resumed by itself
            return
        row.undone_from = call.number
        (draft,) = load_drafts(call.undo or b"")
        if _is_owed(call, started, draft):
            wait_for(work, row, [_start(work, row, call, started, draft)])
            return
        if work.is_over_budget:
            work.defer(Job.COMPENSATE, row)
            return
    row.compensates = False


def still_owed(work: UnitOfWork, row: Row) -> Iterator[tuple[Call, Draft]]:
    """The undos that `go_on` has yet to start, as things stand."""
    for call in workflows.with_undos(work, row, DOUBTS if row.undone_from is None else row.undone_from, DOUBTS):
        (draft,) = load_drafts(call.undo or b"")
        if _is_owed(call, _started_by(work, call), draft):
            yield call, draft


def wait_for(work: UnitOfWork, row: Row, stragglers: list[Row]) -> None:
    """Makes a compensation, or a workflow's next undo, wait until these tasks have ended."""
    row.blockers = len(stragglers)
    for straggler in stragglers:
        waits.watch(work, row, WaitKind.STOP, straggler)
    if row.is_workflow and row.key_slot is not None:
        for straggler in stragglers:
            cycles.refuse(work, straggler)  # it may need the key, which the workflow keeps until its undos have ended


def is_still_owing(work: UnitOfWork, row: Row) -> bool:
    """Whether an undo of the workflow has failed, and has been neither made good nor forgotten."""
    undos = [] if row.undone_from is None else workflows.unsuccessful_undos(work, row)
    return any(not undo.is_received and runs.latest(work, undo).state is not State.SUCCESS for undo in undos)


def undone_above(work: UnitOfWork, row: Row) -> Row | None:
    """The nearest workflow whose work the row is part of, and which has ended with undos.

    Run by itself, the row would ship what was refunded, or charge with nothing left to undo it.
    """
    while not row.spared and (parent := work.find(row.parent_id)):
        if parent.kind == Kind.TASK and parent.state is State.SUCCESS:
            break
        has_undos = parent.compensates or parent.undone_from is not None
        if parent.is_workflow and parent.is_final and has_undos:
            return parent
        row = parent
    return None


def unsuccessful(work: UnitOfWork, below: Iterable[Any], of_joins: bool = False) -> list[Row]:
    """The latest runs of the workflows' undos among these rows, as `tree` gives them, that have not succeeded.

    With `of_joins`, those of the joins' compensations instead.
    """
    undos = work.rows(found.id for found in below if found.role == Role.UNDO and found.state != State.SUCCESS)
    wanted = (undo for undo in undos.values() if bool(work.row(undo.parent_id or "").is_workflow) != of_joins)
    latest = (runs.latest(work, undo) for undo in wanted)
    return [run for run in latest if run.state is not State.SUCCESS]


def require_undone(top: Row, undos: list[Row], of_joins: bool = False) -> None:
    """Raises for the first of these `unsuccessful` undos."""
    for undo in undos:
        advice = "resume that first" if undo.is_final else "wait for it"
        noun, refusal = ("compensation", NotCompensated) if of_joins else ("undo", NotResumable)
        message = f"task {top.id} is not undone yet: its {noun} {undo!r} is {undo.state}, so {advice}"
        raise refusal(message, undo.id if undo.is_final else None)


def _started_by(work: UnitOfWork, call: Call) -> Row | None:
    started = work.find(call.target) if call.kind != CallKind.STEP else None
    return started and runs.latest(work, started)


def _is_owed(call: Call, started: Row | None, undo: Draft) -> bool:
    """A task's real outcome counts, whatever its cancel said."""
    if call.kind != CallKind.STEP:
        return started is not None and started.state is State.SUCCESS and not started.spent
    return call.answer == Answer.VALUE or (call.answer == Answer.UNSTORED and not undo.takes_input)


def _start(work: UnitOfWork, row: Row, call: Call, started: Row | None, draft: Draft) -> Row:
    draft.options = values.without_expiry(draft.options)
    if draft.key == row.key and row.key_slot is not None:
        draft.key = draft.key_policy = draft.key_limit = None  # the workflow holds the key for it
    if draft.takes_input:
        draft.input = (call.value if started is None else work.blob(started, "result")) or values.NONE
    if started is not None:
        started.spent = True
    row.has_children = True
    undo = writing.write(work, draft, row, role=Role.UNDO.value, spared=True, app=row.app)
    workflows.set_undo_id(work, row, call, undo.id)
    work.to_admit.append(undo)
    return undo
