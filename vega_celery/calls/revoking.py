"""Applies Celery's own revoke to the store. A revoke may also name tasks that have no row."""

from collections.abc import Iterable
from functools import partial
from typing import Any
from uuid import UUID

from vega_celery.lifecycle.states import State
from vega_celery.runtime import checks
from vega_celery.runtime.celery_results.backends import has_backend
from vega_celery.runtime.core import Runtime
from vega_celery.settle import cancelling, placeholders
from vega_celery.store import revokes
from vega_celery.store.database import stripe_of
from vega_celery.store.reads import task_reads
from vega_celery.store.unit_of_work import FEW, UnitOfWork


def ids_in(given: Iterable[Any] | None) -> set[str]:
    """Those of the given ids that a row could have."""
    return {str(value) for value in given or () if isinstance(value, str | UUID) and checks.is_storable(str(value))}


def cancel(runtime: Runtime, given: Iterable[Any] | None, keeps_unknown: bool = False) -> None:
    """Cancels the tasks. With `keeps_unknown`, the ids that have no row are stored for `cancel_if_revoked`."""
    named = ids_in(given)
    found = task_reads.stripes(runtime.database, named)
    unfinished = [row for row in found if row.reason is None and not State(row.state).is_final]
    # The newest first, so that each row gets the revoke as its reason, and not the cascade from an older row.
    unfinished.sort(key=lambda row: -row.seq)
    for start in range(0, len(unfinished), FEW):
        batch = unfinished[start : start + FEW]
        runtime.apply(partial(cancelling.revoke, ids=[row.id for row in batch]), [row.stripe for row in batch])
        runtime.mode.after_call()
    if keeps_unknown and (unknown := named - {row.id for row in found}):
        revokes.add(runtime.database, unknown)


def cancel_if_revoked(runtime: Runtime, task_id: str) -> None:
    """Called before a later step of a canvas starts. Writes the step as cancelled if it was revoked with no row.

    A revoke that comes after this check reaches the worker through the broker.
    """

    def add_cancelled_row(work: UnitOfWork) -> None:
        revokes.remove(work, task_id)
        placeholders.add_tombstone(work, task_id, reports=has_backend(runtime.app))
        cancelling.revoke(work, [task_id])

    if revokes.has(runtime.database, task_id):
        runtime.apply(add_cancelled_row, [stripe_of(task_id)])
