"""An attempt claims its row, and settles it. Each claim takes the next epoch, which fences all its writes."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from vega_celery.lifecycle import values
from vega_celery.lifecycle.columns import BLOBS
from vega_celery.lifecycle.drafts import Draft
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.lifecycle.events import ATTEMPT_DROPPED, BACKUP_STARTED
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.settle import cascade, resuming, suspects, waiting
from vega_celery.settle.joins import joining
from vega_celery.settle.step import announce
from vega_celery.store import deferred, parcels, rules
from vega_celery.store.claims import Claim, Claimant
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_FREE_RUNS = 100  # a task can be why it is interrupted, as by outlasting the broker's consumer timeout


class How(Enum):
    RETURNED = auto()
    RAISED = auto()
    HALTED = auto()  # it saw its signal, or was terminated
    FOLLOWS = auto()  # it returned a handle
    RETRIES = auto()
    REQUEUES = auto()  # `Reject(requeue=True)`, or a neighbour in its parcel took the process down
    LOST = auto()
    LOST_WITH_OTHERS = auto()  # its whole worker was lost, and it is not known to be the cause
    INTERRUPTED = auto()  # its worker ended it, as in a deploy
    UNSTARTED = auto()  # claimed with others, and given back before its turn


_WHY_QUEUED = {How.LOST: "recovered", How.LOST_WITH_OTHERS: "recovered", How.INTERRUPTED: "interrupted"}


@dataclass(frozen=True)
class Ending:
    how: How
    value: bytes | None = None  # the result or the error
    follows: str | None = None
    retry: Draft | None = None
    clean_up: tuple[str, ...] = ()
    progress: bytes | None = None
    by_body: bool = True  # else a worker's main process or upkeep speaks for it
    celery_reports: bool = False  # Celery itself goes on to tell the result backend
    wants_report: bool = False  # the worker sends Celery's events, which the caller did not know
    blame: suspects.Blame = suspects.Blame.POSSIBLE

    def is_plain_success(self, claim: Claim) -> bool:
        """Whether it may be written by one statement, or with others. Neither leaves a report that is due at once."""
        return self.how is How.RETURNED and (self.celery_reports or not (claim.reports or self.wants_report))


class Settled(NamedTuple):
    state: State
    is_cancelled: bool


def claim(work: UnitOfWork, task_id: str, epoch: int, by: Claimant) -> Claim | None:
    """A message names the epoch at which it was sent, so one from before a retry cannot start the retry."""
    row = work.find(task_id)
    if row is None:
        return None
    if row.claim == by.token and row.live_epoch is not None:
        return as_claim(work, row, row.live_epoch)  # committed before, and the reply was lost
    if row.state is not State.QUEUED or row.epoch != epoch or row.sent_at is None:
        if row.epoch > epoch:
            joining.note_stray(work, row, "duplicate")
        return None
    if deferred.will_be_swept(work, row):
        return None
    if suspects.must_wait(work, row, by.worker_id):
        suspects.put_off(work, row)
        return None
    claimed = rules.claimed(row, work.now, *by)
    row.attempt = claimed["attempt"]  # which the move's event records
    work.move(row, State.RUNNING)
    row.set(claimed)
    return as_claim(work, row, row.epoch)


def claim_backup(work: UnitOfWork, parcel_id: str, by: Claimant) -> Claim | None:
    parcel = parcels.take(work, parcel_id)
    row = work.find(parcel.task_id) if parcel else None
    if parcel is None or row is None or row.state is not State.RUNNING or row.live_epoch != parcel.epoch:
        return None
    row.epoch += 1
    row.attempt += 1
    row.twin_epoch, row.twin_claim, row.twin_worker_id = row.epoch, by.token, by.worker_id
    work.note(row, BACKUP_STARTED)
    return as_claim(work, row, row.epoch)


def as_claim(work: UnitOfWork, row: Row, epoch: int) -> Claim:
    columns = (work.blob(row, name) if name in BLOBS else getattr(row, name) for name in Claim._fields)
    return Claim._make(columns)._replace(epoch=epoch)


def settle(work: UnitOfWork, task_id: str, epoch: int, ending: Ending) -> Settled | None:
    """None if the attempt's outcome does not count."""
    row = work.find(task_id)
    if row is None:
        return None
    if not row.is_live(epoch):
        if ending.by_body and row.settled_epoch == epoch:
            return Settled(row.state, row.reason is not None)  # committed before, and the reply was lost
        if ending.by_body:
            joining.note_stray(work, row, "stale")
        return None
    if row.twin_epoch is not None:
        if ending.how not in (How.RETURNED, How.FOLLOWS):
            _drop_one_of_two(work, row, epoch, ending)
            return None
        row.twin_epoch = row.twin_claim = row.twin_worker_id = None
    cascade.catch_up(work, row)
    if ending.how is How.HALTED:
        cascade.cancel(work, row, CancelReason.ABORT, row.id)
    row.live_epoch = row.worker_id = None
    row.settled_epoch = epoch if ending.by_body else None
    row.reports |= ending.wants_report
    if ending.progress is not None:
        row.progress = ending.progress
    _end_attempt(work, row, ending)
    if ending.celery_reports and row.is_final and (row.reason is None or not ending.by_body):
        work.reported_by_caller.add(row.id)
    return Settled(row.state, row.reason is not None)


def _end_attempt(work: UnitOfWork, row: Row, ending: Ending) -> None:
    how = How.LOST if _must_pay(row, ending.how) else ending.how
    if how in (How.RAISED, How.HALTED):
        for child in work.rows(ending.clean_up).values():
            _spare(work, row, child)
    if how in (How.RETURNED, How.RAISED):
        if row.reason is not None:
            joining.note_stray(work, row, "late")
        (work.succeed if how is How.RETURNED else work.fail)(row, ending.value)
    elif row.reason is not None:
        work.move(row, State.CANCELLED)
    elif how is How.FOLLOWS:
        _follow(work, row, ending.follows or "")
    elif how is How.RETRIES and ending.retry is not None:
        _retry(work, row, ending.retry)
    elif how is How.LOST and row.recoveries >= row.max_recoveries:
        work.fail(row, ending.value)
    elif how is How.UNSTARTED:
        row.attempt -= 1
        work.move(row, State.QUEUED, "unstarted")
        row.rides, row.started_at = True, None
    else:
        row.recoveries += how is How.LOST
        row.redelivered = True
        if how is How.LOST_WITH_OTHERS:
            suspects.note_loss(work, row, ending.blame)
        work.send(row, _WHY_QUEUED.get(how, "requeued"))


def _must_pay(row: Row, how: How) -> bool:
    """Whether a loss that is not the task's doing counts even so. It does for one that may run only once."""
    if how is How.INTERRUPTED:
        return row.max_recoveries == 0 or row.attempt - row.retries > _FREE_RUNS
    return how is How.LOST_WITH_OTHERS and not suspects.is_free_loss(row)


def _spare(work: UnitOfWork, row: Row, clean_up: Row) -> None:
    if clean_up.doom_id is None:
        clean_up.spared = True
        if clean_up.timer is None:
            work.to_admit.append(clean_up)
    elif clean_up.reason == CancelReason.PARENT and clean_up.state is State.CANCELLED:
        # A cascade took it in the moment before it was known to be clean-up.
        resuming.restart_spared(work, clean_up, row)


def _follow(work: UnitOfWork, row: Row, target_id: str) -> None:
    target = work.find(target_id)
    if target is None:
        work.fail(row, values.stored_error(UnknownTask, f"it returned the handle of unknown task {target_id!r}"))
        return
    announce(work, [row], [WaitKind.OWNER])
    work.move(row, State.PARKED_DEPS)
    waiting.follow(work, row, target)


def _retry(work: UnitOfWork, row: Row, again: Draft) -> None:
    if again.payload is not None and row.takes_input and not again.takes_input:
        row.takes_input, row.input = False, None
        if row.plan is not None:
            row.plan = replace(row.rule, then_takes_value=False).dump()
    if again.payload is not None:
        row.payload, row.options, row.queue, row.priority = (
            again.payload,
            again.options,
            again.queue,
            again.priority,
        )
        row.shown = again.shown
    row.retries, row.redelivered = max(again.retries, row.retries + 1), None
    row.shared_losses = row.was_likeliest = None  # its body has ended, and brought nothing down
    row.due_at = again.due_at if again.delay is None else work.now + again.delay
    announce(work, [row], [WaitKind.OWNER])
    work.send(row, "retry")


def _drop_one_of_two(work: UnitOfWork, row: Row, epoch: int, ending: Ending) -> None:
    if epoch == row.live_epoch:
        row.live_epoch, row.claim, row.worker_id = row.twin_epoch, row.twin_claim, row.twin_worker_id
    row.twin_epoch = row.twin_claim = row.twin_worker_id = None
    work.note(row, ATTEMPT_DROPPED, (How.LOST if ending.how is How.LOST_WITH_OTHERS else ending.how).name.lower())
