"""Finds the task that brings a whole worker down, without charging the tasks that are lost with it.

When attempts are lost together, none is known to be at fault. Tasks to which that happens again are suspects.
A worker starts suspects in turns, beside any other work, so at its next loss the suspect that started last is the
likeliest cause. That suspect then starts ahead of the others, and pays with a recovery if it is the likeliest again.
"""

import random
from collections.abc import Collection, Sequence
from enum import Enum, auto

from vega_celery.store import losses
from vega_celery.store.database import stripe_of
from vega_celery.store.losses import SUSPECT_FROM, Judgement, Suspect
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_TURN_LEASES = 2  # the length of a new suspect's turn
_MOST_DOUBLINGS = 8  # of that length
_FREE_LOSSES = 12


class Blame(Enum):
    """How likely a task is to have caused a loss that it shared with others, and does not pay for."""

    LIKELIEST = auto()
    POSSIBLE = auto()
    ANOTHERS = auto()  # another task pays for the loss


def is_suspect(row: Row) -> bool:
    return (row.shared_losses or 0) >= SUSPECT_FROM


def must_wait(work: UnitOfWork, row: Row, worker_id: str) -> bool:
    """Whether another suspect has its turn in this worker.

    A turn has an end, since a healthy task may run for days. Its length doubles with each loss, to outlast a slow
    culprit, and is divided by the number of running suspects, so that many long tasks are not held up for long.
    """
    if not is_suspect(row):
        return False
    work.transaction.lock([stripe_of(worker_id)])  # or two suspects could each find the worker free
    running = losses.suspects_in(work.transaction.connection, worker_id)
    if row.was_likeliest:
        running = [suspect for suspect in running if suspect.was_likeliest]  # the row goes ahead of the rest
    if not running:
        return False
    latest = max(running, key=lambda suspect: suspect.started_at)
    leases: int = _TURN_LEASES * 2 ** min(latest.shared_losses - SUSPECT_FROM, _MOST_DOUBLINGS)
    return work.now < latest.started_at + leases * work.transaction.database.lease / len(running)


def put_off(work: UnitOfWork, row: Row) -> None:
    """Puts a suspect off. It waits in the store, where it takes no place in a pool and another worker may get it."""
    row.sent_at = row.worker_id = None
    row.due_at = work.now + work.transaction.database.lease * random.uniform(0.02, 0.2)
    work.send(row)


def judge(tokens: Collection[str], suspects: Sequence[Suspect]) -> Judgement:
    """Names the claim that is likeliest to have brought a worker down. `tokens` are those of all its lost claims."""
    if len(tokens) == 1:
        return Judgement(likeliest=next(iter(tokens)), is_blamed=True)
    if not suspects:
        return Judgement()
    latest = max(suspects, key=lambda suspect: suspect.started_at)
    return Judgement(likeliest=latest.token, is_blamed=bool(latest.was_likeliest))


def is_free_loss(row: Row) -> bool:
    """Whether a shared loss costs the row no recovery. Only so many are free, so that no task loops for ever."""
    return row.max_recoveries > 0 and (row.shared_losses or 0) < _FREE_LOSSES + row.max_recoveries


def note_loss(work: UnitOfWork, row: Row, blame: Blame) -> None:
    """Records on the row that it was lost with others."""
    row.was_likeliest = blame is Blame.LIKELIEST
    if is_suspect(row) and blame is Blame.POSSIBLE:
        row.due_at = work.now + work.transaction.database.lease  # so that the likeliest suspect starts first
    # A row that is not yet a suspect is counted even if another task pays, since the row may be the real cause.
    if not is_suspect(row) or blame is not Blame.ANOTHERS:
        row.shared_losses = (row.shared_losses or 0) + 1
