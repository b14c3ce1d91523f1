"""Celery's own revoke, which may name tasks that are not tracked."""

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
    return {str(it) for it in given or () if isinstance(it, str | UUID) and checks.is_storable(str(it))}


def cancel(runtime: Runtime, given: Iterable[Any] | None, keeps_unknown: bool = False) -> None:
    """With `keeps_unknown`, the ids that have no row are kept for `cancel_if_revoked`."""
    named = ids_in(given)
    found = task_reads.stripes(runtime.database, named)
    going = [row for row in found if row.reason is None and not State(row.state).is_final]
    # The youngest first: each keeps the reason that was asked for, and not that of an elder's cascade.
    going.sort(key=lambda row: -row.seq)
    for some in (going[at : at + FEW] for at in range(0, len(going), FEW)):
        runtime.apply(partial(cancelling.revoke, ids=[row.id for row in some]), [row.stripe for row in some])
        runtime.mode.after_call()
    if keeps_unknown and (unknown := named - {row.id for row in found}):
        revokes.add(runtime.database, unknown)


def cancel_if_revoked(runtime: Runtime, task_id: str) -> None:
    """Before a later step of a canvas starts. A revoke that comes after this look reaches the worker by the broker."""

    def bury(work: UnitOfWork) -> None:
        revokes.remove(work, task_id)
        placeholders.add_tombstone(work, task_id, reports=has_backend(runtime.app))
        cancelling.revoke(work, [task_id])

    if revokes.has(runtime.database, task_id):
        runtime.apply(bury, [stripe_of(task_id)])
