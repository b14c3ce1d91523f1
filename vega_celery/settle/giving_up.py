"""Ends a row that a job of upkeep keeps failing on."""

from collections.abc import Callable

from vega_celery.lifecycle import events
from vega_celery.lifecycle.drafts import Phase
from vega_celery.lifecycle.states import State
from vega_celery.store import setbacks
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

GiveUp = Callable[[UnitOfWork, Row, bytes], object]
"""What giving up does to the row, given the error to store."""


def give_up(work: UnitOfWork, job: str, task_id: str, error: bytes, end: GiveUp) -> None:
    """Ends the row with `end`. If several workers give the row up at once, only one of them does so."""
    row = work.find(task_id)
    if setbacks.take(work, job, task_id) and row is not None:
        work.note(row, *events.given_up(job))
        end(work, row, error)


def fail(work: UnitOfWork, row: Row, error: bytes) -> None:
    """Fails an unfinished row from any state, or completes its cancel. An attempt that is running loses its claim."""
    if row.is_final:
        return
    row.live_epoch = row.twin_epoch = row.twin_claim = row.twin_worker_id = None
    if row.state is State.CANCELLING:
        work.move(row, State.CANCELLED)
        return
    if row.state is State.IDLE:
        work.move(row, State.PARKED_DEPS)  # no transition leads from idle to error
    if row.phase == Phase.WAITING:
        row.phase = Phase.DECIDED.value
    work.fail(row, error)
