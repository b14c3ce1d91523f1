"""Finds the task that brings a whole worker down, without charging those that are lost with it.

Of attempts that are lost together, none is known to be at fault. Those to which it happens again are suspects.
A worker starts suspects in turns, beside any other work, so at its next loss the one that started last is the
likeliest cause. That one then starts ahead of the others, and pays if it is the likeliest again.
"""

import random
from collections.abc import Collection, Sequence
from enum import Enum, auto

from vega_celery.store import losses
from vega_celery.store.database import stripe_of
from vega_celery.store.losses import SUSPECT_FROM, Judgement, Suspect
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_TURN_LEASES = 2
_MOST_DOUBLINGS = 8
_FREE_LOSSES = 12


class Blame(Enum):
    """Of one task that was lost with others, and does not pay."""

    LIKELIEST = auto()
    POSSIBLE = auto()
    ANOTHERS = auto()


def is_suspect(row: Row) -> bool:
    return (row.shared_losses or 0) >= SUSPECT_FROM


def must_wait(work: UnitOfWork, row: Row, worker_id: str) -> bool:
    """Whether another suspect has its turn in this worker.

    A turn ends, since a healthy task may run for days. It doubles with each loss, to outlast a slow culprit, and
    is divided by the suspects that are running, so that many long tasks are not held up for long.
    """
    if not is_suspect(row):
        return False
    work.transaction.lock([stripe_of(worker_id)])  # or two would each find the worker free
    running = losses.suspects_in(work.transaction.connection, worker_id)
    running = [it for it in running if it.was_likeliest or not row.was_likeliest]
    if not running:
        return False
    latest = max(running, key=lambda it: it.started_at)
    leases: int = _TURN_LEASES * 2 ** min(latest.shared_losses - SUSPECT_FROM, _MOST_DOUBLINGS)
    return work.now < latest.started_at + leases * work.transaction.database.lease / len(running)


def put_off(work: UnitOfWork, row: Row) -> None:
    """It waits in the store, where it takes no place in a pool and another worker may get it."""
    row.sent_at = row.worker_id = None
    row.due_at = work.now + work.transaction.database.lease * random.uniform(0.02, 0.2)
    work.send(row)


def judge(tokens: Collection[str], suspects: Sequence[Suspect]) -> Judgement:
    """`tokens` are those of all the claims that a worker was lost with."""
    if len(tokens) == 1:
        return Judgement(likeliest=next(iter(tokens)), is_blamed=True)
    if not suspects:
        return Judgement()
    latest = max(suspects, key=lambda it: it.started_at)
    return Judgement(likeliest=latest.token, is_blamed=bool(latest.was_likeliest))


def is_free_loss(row: Row) -> bool:
    """Whether a loss that it shares is free. There is an end to that, so no task loops for ever."""
    return row.max_recoveries > 0 and (row.shared_losses or 0) < _FREE_LOSSES + row.max_recoveries


def note_loss(work: UnitOfWork, row: Row, blame: Blame) -> None:
    row.was_likeliest = blame is Blame.LIKELIEST
    if is_suspect(row) and blame is Blame.POSSIBLE:
        row.due_at = work.now + work.transaction.database.lease  # the likeliest goes first
    # A newcomer is counted even if another pays, since that one may be paying for it.
    if not is_suspect(row) or blame is not Blame.ANOTHERS:
        row.shared_losses = (row.shared_losses or 0) + 1
