"""Cancelling on request, and ending rows whose message will never run."""

from typing import Literal

from vega_celery.lifecycle.drafts import Phase
from vega_celery.lifecycle.states import WAITING, CancelReason, State
from vega_celery.settle import cascade
from vega_celery.store import parcels
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

CancelOutcome = Literal["cancelled", "requested", "too-late"]


def cancel(work: UnitOfWork, task_id: str) -> CancelOutcome:
    row = work.row(task_id)
    was_final = row.is_final
    cascade.cancel(work, row, CancelReason.ABORT, row.id)
    if was_final:
        return "too-late"
    return "requested" if row.state is State.CANCELLING else "cancelled"


def revoke(work: UnitOfWork, ids: list[str]) -> None:
    """Celery's own revoke, which may name tasks that are not tracked."""
    _cancel_together(work, [row for row in work.rows(ids).values() if row.verdict is None], CancelReason.ABORT)


def clear(work: UnitOfWork, ids: list[str], queue: str) -> int:
    rows = [row for row in work.rows(ids).values() if row.queue == queue and has_not_started(row)]
    _cancel_together(work, rows, CancelReason.QUEUE_CLEAR)
    return len(rows)


def has_not_started(row: Row) -> bool:
    """A retry that waits counts. A task that waits for a handle does not, nor a join whose branches have begun."""
    is_under_way = row.attempt > 0 or row.phase in (Phase.WAITING, Phase.DECIDED)
    return row.state is State.QUEUED or (row.state in WAITING and not is_under_way)


def drop(work: UnitOfWork, task_id: str, epoch: int, error: bytes | None) -> None:
    """The message of this epoch was unreadable (`error`), or revoked or expired."""
    row = work.find(task_id)
    if row is not None and row.state is State.QUEUED and row.epoch == epoch:
        _end_unrun(work, [row], error)


def drop_parcel(work: UnitOfWork, parcel_id: str, error: bytes | None) -> None:
    parcel = parcels.take(work, parcel_id)
    if parcel is not None and parcel.epoch is None:
        _end_unrun(work, parcels.branches_in(work, parcel), error)


def _end_unrun(work: UnitOfWork, rows: list[Row], error: bytes | None) -> None:
    if error is None:
        _cancel_together(work, rows, CancelReason.ABORT)
    else:
        for row in rows:
            work.fail(row, error)


def _cancel_together(work: UnitOfWork, rows: list[Row], reason: CancelReason) -> None:
    # All are stopped before any cascade, so that each keeps the reason that was asked for.
    for row in rows:
        cascade.stop(work, row, reason, row.id)
    for row in rows:
        cascade.cancel_descendants(work, row, row.id)
