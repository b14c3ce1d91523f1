"""Cancels tasks on request, and ends rows whose message will never run."""

from typing import Literal

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Kind, Phase, Role
from vega_celery.lifecycle.states import WAITING, CancelReason, State
from vega_celery.settle import cascade
from vega_celery.settle.workflows import parking
from vega_celery.store import parcels, rules
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

CancelOutcome = Literal["cancelled", "requested", "too-late"]


def cancel(work: UnitOfWork, task_id: str) -> CancelOutcome:
    """Cancels the task and its descendants. The descendants are cancelled even if the task itself has ended."""
    row = work.row(task_id)
    was_final = row.is_final
    cascade.cancel(work, row, CancelReason.ABORT, row.id)
    if was_final:
        return "too-late"
    return "requested" if row.state is State.CANCELLING else "cancelled"


def revoke(work: UnitOfWork, ids: list[str]) -> None:
    """Cancels those of the tasks that are tracked, and have not stopped."""
    cascade.cancel_together(work, [row for row in work.rows(ids).values() if row.verdict is None], CancelReason.ABORT)


def clear(work: UnitOfWork, ids: list[str], queue: str) -> int:
    """Cancels those of the tasks that are in `queue` and have not started. Returns how many."""
    rows = [row for row in work.rows(ids).values() if row.queue == queue and has_not_started(row)]
    # An undo is part of a workflow that has begun.
    rows = [row for row in rows if row.role != Role.UNDO or not work.row(row.parent_id or "").is_workflow]
    cascade.cancel_together(work, rows, CancelReason.QUEUE_CLEAR)
    return len(rows)


def has_not_started(row: Row) -> bool:
    """True also for a retry that waits. False for a task that waits for a handle, and a begun join or workflow."""
    if row.is_workflow and row.attempt > 0:
        return False
    is_under_way = row.attempt > 0 or row.phase in (Phase.WAITING, Phase.DECIDED)
    return row.state is State.QUEUED or rules.is_held_back(row) or (row.state in WAITING and not is_under_way)


def drop(work: UnitOfWork, task_id: str, epoch: int, error: bytes | None) -> None:
    """Ends a queued row whose message of this epoch was unreadable (with `error`), or else revoked or expired."""
    row = work.find(task_id)
    if row is not None and row.state is State.QUEUED and row.epoch == epoch:
        _end_unrun(work, [row], error)


def drop_parcel(work: UnitOfWork, parcel_id: str, error: bytes | None) -> None:
    """Like `drop`, for the branches in a parcel. Dropping a backup's parcel ends no row."""
    parcel = parcels.take(work, parcel_id)
    if parcel is not None and parcel.epoch is None:
        _end_unrun(work, parcels.branches_in(work, parcel), error)


def _end_unrun(work: UnitOfWork, rows: list[Row], error: bytes | None) -> None:
    if error is None:
        cascade.cancel_together(work, rows, CancelReason.ABORT)
    else:
        is_unknown = values.error_start(error)[0] == "NotRegistered"
        for row in rows:
            # A deploy that has lost the code of a workflow, or of one of its tasks, must undo nothing.
            if (row.is_workflow and row.attempt > 0) or (is_unknown and _is_in_a_live_workflow(work, row)):
                parking.hold(work, row, error)
            else:
                work.fail(row, error)


def _is_in_a_live_workflow(work: UnitOfWork, row: Row) -> bool:
    """No failure goes up past a task that has ended."""
    while (parent := work.find(row.parent_id)) and not (parent.kind == Kind.TASK and parent.is_final):
        if parent.is_workflow:
            return True
        row = parent
    return False
