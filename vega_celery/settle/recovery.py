"""Takes work back from attempts and processes that are gone."""

from collections import Counter
from collections.abc import Callable, Sequence

from vega_celery.lifecycle.states import CancelReason
from vega_celery.settle import attempts, cascade
from vega_celery.settle.attempts import Ending, How
from vega_celery.settle.step import drain
from vega_celery.settle.suspects import Blame
from vega_celery.store import losses, parcels, workers
from vega_celery.store.claims import Claim
from vega_celery.store.losses import Judgement
from vega_celery.store.parcels import Route
from vega_celery.store.unit_of_work import UnitOfWork
from vega_celery.store.workers import Held


def end_claims(work: UnitOfWork, claims: Sequence[Held], ending: Ending) -> None:
    _end_each(work, claims, lambda _: ending)


def _end_each(work: UnitOfWork, claims: Sequence[Held], ending_of: Callable[[Held], Ending]) -> None:
    """Of rows that were claimed together, none is known to be at fault: each runs again alone, at no cost."""
    work.rows(claim.id for claim in claims)
    together = Counter(claim.token for claim in claims)
    for claim in claims:
        own = Ending(How.REQUEUES, by_body=False) if together[claim.token] > 1 else ending_of(claim)
        attempts.settle(work, claim.id, claim.epoch or 0, own)
        drain(work)


def reap(work: UnitOfWork, worker_id: str, held: Sequence[Held], lost: bytes) -> None:
    """Recovers what a silent process held, unless it has reported since. With no verdict, each claim pays."""
    if workers.is_alive(work.transaction.connection, worker_id):
        return
    verdict = losses.judgement_on(work.transaction.connection, worker_id)
    _end_each(work, [it for it in held if it.epoch is not None], lambda claim: _loss(claim, lost, verdict))
    for row in work.rows(it.id for it in held if it.epoch is None).values():
        if row.worker_id == worker_id and row.is_open and row.attempt == 0:
            cascade.cancel(work, row, CancelReason.ORPHANED_INTENT, row.id)


def _loss(claim: Held, lost: bytes, verdict: Judgement | None) -> Ending:
    if verdict is None:
        return Ending(How.LOST, lost, by_body=False)
    if verdict.was_stopping:
        return Ending(How.INTERRUPTED, lost, by_body=False)
    if claim.token != verdict.likeliest:
        blame = Blame.ANOTHERS if verdict.is_blamed else Blame.POSSIBLE
        return Ending(How.LOST_WITH_OTHERS, lost, by_body=False, blame=blame)
    return Ending(How.LOST if verdict.is_blamed else How.LOST_WITH_OTHERS, lost, by_body=False, blame=Blame.LIKELIEST)


def give_back(work: UnitOfWork, claims: Sequence[Claim], route: Route) -> None:
    """Returns rows of a parcel that were claimed and not started, for other workers to take."""
    rows = work.rows(claim.id for claim in claims)
    for claim in claims:
        attempts.settle(work, claim.id, claim.epoch, Ending(How.UNSTARTED, by_body=False))
    riding = [row for row in rows.values() if row.rides]
    if riding:
        numbers = [row.branch or 0 for row in riding]
        parcels.add(work, work.row(riding[0].parent_id or ""), route, min(numbers), max(numbers) + 1)
