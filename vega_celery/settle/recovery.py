"""Takes work back from attempts and processes that are gone."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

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
    """Ends each claim as `ending_of` says, unless its row was claimed together with others.

    None of such rows is known to be at fault, so each runs again alone, at no cost in recoveries.
    """
    work.rows(claim.id for claim in claims)
    rows_per_token = Counter(claim.token for claim in claims)
    for claim in claims:
        ending = ending_of(claim)
        if rows_per_token[claim.token] > 1:
            ending = Ending(How.REQUEUES, by_body=False, heard_at=ending.heard_at)
        attempts.settle(work, claim.id, claim.epoch or 0, ending)
        drain(work)


def reap(work: UnitOfWork, worker_id: str, held: Sequence[Held], lost: bytes) -> None:
    """Recovers the claims and cancels the open blocks of a silent process, unless it has been heard from since.

    `lost` is the error to store for a task that has no recovery left.
    """
    if workers.is_alive(work.transaction.connection, worker_id):
        return
    judgement = losses.judgement_on(work.transaction.connection, worker_id)
    claims = [holding for holding in held if holding.epoch is not None]
    heard_at = workers.last_heard(work.transaction.connection, [worker_id]).get(worker_id, 0.0)
    _end_each(work, claims, lambda claim: replace(_loss(claim, lost, judgement), heard_at=heard_at))
    for row in work.rows(holding.id for holding in held if holding.epoch is None).values():
        if row.worker_id == worker_id and row.is_open and row.attempt == 0:
            cascade.cancel(work, row, CancelReason.ORPHANED_INTENT, row.id)


def _loss(claim: Held, lost: bytes, judgement: Judgement | None) -> Ending:
    """The ending of a claim whose worker fell silent. With no judgement on the worker, each claim costs a recovery."""
    if judgement is None:
        return Ending(How.LOST, lost, by_body=False)
    if judgement.was_stopping:
        return Ending(How.INTERRUPTED, lost, by_body=False)
    if claim.token != judgement.likeliest:
        blame = Blame.ANOTHERS if judgement.is_blamed else Blame.POSSIBLE
        return Ending(How.LOST_WITH_OTHERS, lost, by_body=False, blame=blame)
    how = How.LOST if judgement.is_blamed else How.LOST_WITH_OTHERS
    return Ending(how, lost, by_body=False, blame=Blame.LIKELIEST)


def give_back(work: UnitOfWork, claims: Sequence[Claim], route: Route) -> None:
    """Returns rows of a parcel that were claimed and not started, for other workers to take."""
    rows = work.rows(claim.id for claim in claims)
    for claim in claims:
        attempts.settle(work, claim.id, claim.epoch, Ending(How.UNSTARTED, by_body=False))
    given_back = [row for row in rows.values() if row.rides]
    if given_back:
        numbers = [row.branch or 0 for row in given_back]
        join = work.row(given_back[0].parent_id or "")
        parcels.add(work, join, route, min(numbers), max(numbers) + 1)
