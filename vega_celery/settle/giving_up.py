"""Ends a row that a job of upkeep keeps failing on."""

from collections.abc import Callable

from vega_celery.lifecycle import events
from vega_celery.lifecycle.drafts import Phase
from vega_celery.lifecycle.states import State
from vega_celery.settle.work import Work
from vega_celery.store import setbacks
from vega_celery.store.rows import Row

Ending = Callable[[Work, Row, bytes], object]
"""What giving up does to the row, given the error to store."""


def give_up(work: Work, job: str, task_id: str, error: bytes, end: Ending) -> None:
    row = work.find(task_id)
    if setbacks.take(work, job, task_id) and row is not None:
        work.note(row, *events.given_up(job))
        end(work, row, error)


def fail(work: Work, row: Row, error: bytes) -> None:
    """From any state. An attempt that is still running loses its claim."""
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
