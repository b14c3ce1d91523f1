"""Acts on rows whose timers are due."""

from vega_celery.lifecycle.timers import Timer
from vega_celery.settle import admission, giving_up, starting
from vega_celery.settle.flow import holding
from vega_celery.settle.joins import joining
from vega_celery.settle.step import drain
from vega_celery.settle.workflows import parking
from vega_celery.store import parcels
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def wake(work: UnitOfWork, ids: list[str], early: bool = False) -> None:
    """Acts on those of the rows whose timer is due. With `early`, on all that have a timer."""
    for row in sorted(work.rows(ids).values(), key=lambda row: (row.wake_at or 0, row.seq)):
        if row.wake_at is not None and (early or row.wake_at <= work.now):
            _wake(work, row)
            drain(work)


def give_up(work: UnitOfWork, row: Row, error: bytes) -> None:
    """Fails a row whose timer keeps failing. If the timer was only for a backup, the task runs on without a backup."""
    if row.wake_at is None or row.wake_at > work.now:
        return
    if row.timer is Timer.BACKUP:
        row.wake_at = row.backup_after = None
    else:
        giving_up.fail(work, row, error)


def _wake(work: UnitOfWork, row: Row) -> None:
    if row.due_at is not None and row.due_at == row.wake_at:
        row.due_at = min(row.due_at, work.now)  # a row that is woken early counts as due
    timer = row.timer
    row.wake_at = None
    match timer:
        case Timer.ADMISSION:
            starting.activate(work, row)
        case Timer.DUE:
            admission.proceed(work, row)
        case Timer.DEADLINE:
            joining.reach_deadline(work, row)
        case Timer.WAKE:
            parking.reach_timer(work, row)
        case Timer.BACKUP:
            _send_backup(work, row)


def _send_backup(work: UnitOfWork, row: Row) -> None:
    row.backup_after = None
    if row.key is not None or row.is_workflow or row.max_recoveries == 0:
        return  # the first two must not run beside themselves, and a task with no recoveries must not run twice
    if not holding.may_send_backup(work, row):
        return
    route = parcels.Address(row.name, row.queue, row.priority, work.blob(row, "options"))
    # A backup's parcel has no range of branches, and names the attempt that it backs up.
    parcels.add(work, row, route, None, None, row.live_epoch)
