"""Writes and ends placeholders: rows that stand for work in Celery's own canvas, which has no row of its own."""

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Draft
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.settle import cascade, writing
from vega_celery.store import tree
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def end(work: UnitOfWork, task_id: str, result: bytes | None = None, error: bytes | None = None) -> None:
    """Ends a replacement's placeholder as its canvas ended. With neither result nor error, the canvas was cancelled."""
    row = work.find(task_id)
    if row is None or row.placeholder is not Placeholder.REPLACEMENT or row.state is not State.PARKED_DEPS:
        return
    if result is not None:
        work.succeed(row, result)
    elif error is not None:
        work.fail(row, error)
    else:
        cascade.cancel(work, row, CancelReason.ABORT, row.id)


def abandon_replacement(work: UnitOfWork, failed: Row) -> None:
    """Cancels the placeholder of a task that died while starting its replacement, whose outcome may never come."""
    for row in tree.parked_children(work, failed, Placeholder.REPLACEMENT.value):
        cascade.cancel(work, row, CancelReason.ORPHANED_INTENT, failed.id)


def follower(call: Draft, answer: Row, task_id: str | None, known_as: str | None = None) -> Draft:
    """The draft of a placeholder for `call`, which ends as the task `answer` does.

    If `answer` has not started, it is made to keep its result.
    """
    if answer.attempt == 0 and not answer.is_final:
        answer.keeps_result = True
    return Draft(
        Placeholder.FOLLOWER.value,
        task_id,
        label=call.label or values.from_text(call.name),
        canvas=call.canvas,
        successors=call.successors,
        reports=call.reports,
        call=call.call,
        known_as=known_as,
        follows=answer.id,
    )


def record_unstarted(work: UnitOfWork, task_id: str, name: str, error: bytes, parent_id: str | None) -> None:
    """Records a link or a step of a chain that could not be started, as a failed placeholder."""
    if work.find(task_id) is None:
        parent = work.find(parent_id)
        draft = Draft(Placeholder.UNSTARTED.value, task_id, label=values.from_text(name))
        row = writing.write(work, draft, parent)
        if parent is not None:
            parent.has_children = True
        work.move(row, State.PARKED_DEPS)
        work.fail(row, error)


def add_tombstone(work: UnitOfWork, task_id: str, reports: bool) -> Row:
    """The task's row. If Celery has yet to start the task, a placeholder is written, for the caller to cancel."""
    return work.find(task_id) or writing.write(work, Draft(Placeholder.TOMBSTONE.value, task_id, reports=reports), None)


def take_over(work: UnitOfWork, row: Row, draft: Draft) -> None:
    """Celery is now starting the step that this row stood in for.

    If the row is a tombstone, whatever was to follow the step is told of the cancel, so that no chain or chord hangs.
    """
    if row.placeholder is Placeholder.TOMBSTONE:
        row.name = draft.name
        row.canvas = draft.canvas
        row.call = draft.call
        if draft.reports:
            row.reports = True
            work.owe_report(row)
