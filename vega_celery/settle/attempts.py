"""Claims a row for an attempt, and records how the attempt ended.

Each claim takes the row's next epoch. Only an attempt whose epoch is still live may write.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from vega_celery.lifecycle import values
from vega_celery.lifecycle.columns import BLOBS
from vega_celery.lifecycle.drafts import Draft
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.lifecycle.events import ATTEMPT_DROPPED, BACKUP_STARTED, Detail
from vega_celery.lifecycle.states import WAITING, CancelReason, State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.lifecycle.workflows import Call
from vega_celery.settle import cascade, resuming, suspects, waiting, writing
from vega_celery.settle.flow import holding
from vega_celery.settle.joins import joining
from vega_celery.settle.step import announce
from vega_celery.settle.workflows import parking
from vega_celery.store import deferred, parcels, rules, workflows
from vega_celery.store.claims import Claim, Claimant
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

# Interruptions are free only up to this many attempts, since a task can cause its own: for example, by outlasting the
# broker's consumer timeout.
_FREE_ATTEMPTS = 100


class How(Enum):
    """How an attempt ended."""

    RETURNED = auto()
    RAISED = auto()
    HALTED = auto()  # it saw its signal, or was terminated
    FOLLOWS = auto()  # it returned a handle
    RETRIES = auto()
    PARKS = auto()  # a workflow waits
    HOLDS = auto()  # a workflow cannot be replayed
    REQUEUES = auto()  # `Reject(requeue=True)`, or a neighbour in its parcel took the process down
    LOST = auto()
    LOST_WITH_OTHERS = auto()  # its whole worker was lost, and it is not known to be the cause
    INTERRUPTED = auto()  # its worker ended it, as in a deploy
    UNSTARTED = auto()  # claimed with others, and given back before its turn


_WHY_QUEUED = {How.LOST: "recovered", How.LOST_WITH_OTHERS: "recovered", How.INTERRUPTED: "interrupted"}


@dataclass(frozen=True)
class Ending:
    """The end of an attempt, with all that is to be recorded of it."""

    how: How
    value: bytes | None = None  # the result, the error, or the exception that a retry is for
    follows: str | None = None  # the id of the task whose handle the body returned
    retry: Draft | None = None
    clean_up: tuple[str, ...] = ()  # the ids of the tasks that the body started as clean-up
    parks_on: Call | None = None
    ended_run: tuple[int, ...] = ()  # the numbers of a workflow's calls that a retry or a resume makes again
    has_new_arguments: bool = False  # of a workflow's retry, whose calls may therefore differ
    progress: bytes | None = None
    by_body: bool = True  # False: a worker's main process or upkeep records the end for the attempt
    celery_reports: bool = False  # Celery itself goes on to tell the result backend
    blame: suspects.Blame = suspects.Blame.POSSIBLE
    heard_at: float | None = None  # of an attempt whose worker has fallen silent: the last heartbeat

    def is_plain_success(self, claim: Claim) -> bool:
        """Whether a shortcut may write this ending, alone or in a batch.

        A shortcut cannot leave a report that is due at once, so Celery must make the report, or none be wanted.
        """
        is_reported = self.celery_reports or not (claim.reports or claim.is_monitored)
        return self.how is How.RETURNED and is_reported and not claim.is_workflow


class Settled(NamedTuple):
    """The row after an attempt's outcome was recorded."""

    state: State
    is_cancelled: bool


def claim(work: UnitOfWork, task_id: str, epoch: int, by: Claimant, only_fails: bool = False) -> Claim | None:
    """Claims a queued row for a new attempt. None if the message is to be dropped.

    A message names the epoch at which it was sent, so a message from before a retry cannot start the retry. With
    `only_fails` the body will not run, so flow control has no say.
    """
    row = work.find(task_id)
    if row is None:
        return None
    if row.claim == by.token and row.live_epoch is not None:
        return as_claim(work, row, row.live_epoch)  # this claim was committed before, and the reply was lost
    if not (_grants_claim(work, row, epoch, by) and (only_fails or holding.grants_claim(work, row, by.queue))):
        if by.is_monitored and row.state in WAITING:
            row.is_monitored = row.reports = True  # Celery has said that it started, and will say no more
        return None
    claimed = rules.claimed(row, work.now, by)
    row.attempt = claimed["attempt"]  # set first, since the move's event records it
    work.move(row, State.RUNNING)
    row.set(claimed)
    return as_claim(work, row, row.epoch)


def _grants_claim(work: UnitOfWork, row: Row, epoch: int, by: Claimant) -> bool:
    """Whether the delivery may run the row. If not, this notes a duplicate, or puts off a suspect."""
    if row.state is not State.QUEUED or row.epoch != epoch or row.sent_at is None:
        if row.epoch > epoch:
            joining.note_stray(work, row, "duplicate")
        return False
    if deferred.will_be_swept(work, row):
        return False
    if suspects.must_wait(work, row, by.worker_id):
        suspects.put_off(work, row)
        return False
    return True


def claim_backup(work: UnitOfWork, parcel_id: str, by: Claimant) -> Claim | None:
    """Claims a running row for a backup. None if the attempt that it was sent for is over, or if it is held back."""
    parcel = parcels.take(work, parcel_id)
    row = work.find(parcel.task_id) if parcel else None
    if parcel is None or row is None or row.state is not State.RUNNING or row.live_epoch != parcel.epoch:
        return None
    if not holding.grants_backup(work, row, by.queue):
        return None
    row.epoch += 1
    row.attempt += 1
    row.twin_epoch = row.epoch
    row.twin_claim = by.token
    row.twin_worker_id = by.worker_id
    work.note(row, BACKUP_STARTED)
    return as_claim(work, row, row.epoch)


def as_claim(work: UnitOfWork, row: Row, epoch: int) -> Claim:
    columns = (work.blob(row, name) if name in BLOBS else getattr(row, name) for name in Claim._fields)
    return Claim._make(columns)._replace(epoch=epoch)


def settle(work: UnitOfWork, task_id: str, epoch: int, ending: Ending) -> Settled | None:
    """Records how the attempt with this epoch ended. None if its outcome does not count."""
    row = work.find(task_id)
    if row is None:
        return None
    if not row.is_live(epoch):
        if ending.by_body and row.settled_epoch == epoch:
            # This outcome was committed before, and the reply was lost.
            return Settled(row.state, is_cancelled=row.reason is not None)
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
    if row.is_monitored and not ending.celery_reports and ending.how is not How.UNSTARTED:
        row.reports = True  # only a report can send the event of its end
    if ending.progress is not None:
        row.progress = ending.progress
    workflows.mark_ended_run(work, row, ending.ended_run)
    if ending.has_new_arguments and ending.how is How.RETRIES:
        workflows.pass_all(work, row)
    _end_attempt(work, row, ending)
    if detail := _detail(work, row, ending):
        work.describe(row, detail)
    if row.is_workflow and not row.is_final and (row.parks or 0) <= 1:
        # An expiry says when it is too late to begin. Only a retry can bring a new one.
        row.options = values.without_expiry(work.blob(row, "options"))
    if ending.celery_reports and row.is_final and (row.reason is None or not ending.by_body):
        work.reported_by_caller.add(row.id)
    return Settled(row.state, is_cancelled=row.reason is not None)


def _end_attempt(work: UnitOfWork, row: Row, ending: Ending) -> None:
    """Moves the row to the state that the ending calls for."""
    how = How.LOST if _costs_a_recovery(row, ending.how) else ending.how
    if how in (How.RAISED, How.HALTED):
        for child in work.rows(ending.clean_up).values():
            _keep_as_clean_up(work, row, child)
    if how in (How.RETURNED, How.RAISED):
        if row.reason is not None:
            joining.note_stray(work, row, "late")
        if how is How.RETURNED:
            work.succeed(row, ending.value)
        else:
            work.fail(row, ending.value)
            if ending.ended_run and (target_id := parking.failed_target(work, row, ending.value)):
                work.set_error(row, ending.value, target_id)
    elif row.reason is not None:
        work.move(row, State.CANCELLED)
    elif how is How.FOLLOWS:
        _follow(work, row, ending.follows or "")
    elif how is How.PARKS and ending.parks_on is not None:
        parking.park(work, row, ending.parks_on)
    elif how is How.HOLDS:
        parking.hold(work, row, ending.value)
    elif how is How.RETRIES and ending.retry is not None:
        _retry(work, row, ending.retry)
    elif how is How.LOST and row.recoveries >= row.max_recoveries:
        work.fail(row, ending.value)
    elif how is How.UNSTARTED:
        row.attempt -= 1
        work.move(row, State.QUEUED, "unstarted")
        row.rides = True
        row.started_at = None
    else:
        if how is How.LOST:
            row.recoveries += 1
        row.redelivered = True
        if how is How.LOST_WITH_OTHERS:
            suspects.note_loss(work, row, ending.blame)
        work.send(row, _WHY_QUEUED.get(how, "requeued"))


def _detail(work: UnitOfWork, row: Row, ending: Ending) -> Detail | None:
    """What the event that ends the attempt is to tell of it."""
    if ending.heard_at is not None:
        return Detail(lost_on=row.worker, silent_for=work.now - max(ending.heard_at, row.started_at or 0))
    if ending.how in (How.LOST, How.LOST_WITH_OTHERS) or (ending.how is How.REQUEUES and not ending.by_body):
        return Detail(lost_on=row.worker)
    return Detail.of_retry(ending.value) if ending.how is How.RETRIES and ending.value else None


def _costs_a_recovery(row: Row, how: How) -> bool:
    """Whether an interruption or a shared loss counts as `LOST`, though the task is not known to be at fault.

    It does for a task that may run only once, and for a task that has had too many for free.
    """
    if how is How.INTERRUPTED:
        return row.max_recoveries == 0 or row.attempt - row.retries > _FREE_ATTEMPTS
    return how is How.LOST_WITH_OTHERS and not suspects.is_free_loss(row)


def _keep_as_clean_up(work: UnitOfWork, row: Row, clean_up: Row) -> None:
    if clean_up.doom_id is None:
        clean_up.spared = True
        if clean_up.timer is None:
            work.to_admit.append(clean_up)
    elif clean_up.reason == CancelReason.PARENT and clean_up.state is State.CANCELLED:
        # A cascade cancelled the child in the moment before it was known to be clean-up.
        resuming.restart_spared(work, clean_up, row)


def _follow(work: UnitOfWork, row: Row, target_id: str) -> None:
    """Parks the row until the task whose handle it returned has a verdict."""
    target = work.find(target_id)
    if target is None:
        work.fail(row, values.stored_error(UnknownTask, f"it returned the handle of unknown task {target_id!r}"))
        return
    announce(work, [row], [WaitKind.OWNER])
    work.move(row, State.PARKED_DEPS)
    waiting.follow(work, row, target)


def _retry(work: UnitOfWork, row: Row, retry: Draft) -> None:
    """Queues the row again. A `retry` with no payload keeps the stored message."""
    if retry.payload is not None:
        if row.takes_input and not retry.takes_input:
            row.takes_input = False
            row.input = None
            if row.plan is not None:
                row.plan = replace(row.rule, then_takes_value=False).dump()
        row.payload = retry.payload
        row.options = retry.options
        row.queue = retry.queue
        row.priority = retry.priority
        row.shown = retry.shown
    if "throttle" in retry.replaces:
        row.throttle_claims, row.throttle_period = retry.throttle_claims, retry.throttle_period
        if "throttle_key" in retry.replaces or None in (row.throttle_key, retry.throttle_key):
            row.throttle_key = retry.throttle_key
    if "fair_key" in retry.replaces:
        row.fair_key = writing.fair_key(retry, work.find(row.parent_id))
    row.retries = max(retry.retries, row.retries + 1)
    row.redelivered = None
    row.calls = row.parks = None  # a workflow's next attempt carries its record over
    row.shared_losses = row.was_likeliest = None  # no longer a suspect: the body ended, and brought no worker down
    row.due_at = retry.due_at if retry.delay is None else work.now + retry.delay
    announce(work, [row], [WaitKind.OWNER])
    work.send(row, "retry")


def _drop_one_of_two(work: UnitOfWork, row: Row, epoch: int, ending: Ending) -> None:
    """Of an attempt and its backup, drops the one with this epoch. The other goes on as the only attempt."""
    if epoch == row.live_epoch:
        row.live_epoch = row.twin_epoch
        row.claim = row.twin_claim
        row.worker_id = row.twin_worker_id
    row.twin_epoch = row.twin_claim = row.twin_worker_id = None
    how = How.LOST if ending.how is How.LOST_WITH_OTHERS else ending.how
    work.note(row, ATTEMPT_DROPPED, how.name.lower())
