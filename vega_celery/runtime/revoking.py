"""Celery's own revoke, which may name tasks that are not tracked."""

from collections.abc import Iterable
from functools import partial
from typing import Any
from uuid import UUID

from vega_celery.lifecycle.states import State
from vega_celery.runtime import checks
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.drafting import has_backend
from vega_celery.settle import cancelling, stand_ins
from vega_celery.settle.work import Work
from vega_celery.store import reads, revokes
from vega_celery.store.database import stripe_of
from vega_celery.store.step import FEW


def ids_in(given: Iterable[Any] | None) -> set[str]:
    return {str(it) for it in given or () if isinstance(it, str | UUID) and checks.is_storable(str(it))}


def cancel(runtime: Runtime, given: Iterable[Any] | None, keeps_unknown: bool = False) -> None:
    """With `keeps_unknown`, the ids that have no row are kept for `bury_if_revoked`."""
    named = ids_in(given)
    found = reads.stripes(runtime.database, named)
    going = [row for row in found if row.reason is None and not State(row.state).is_final]
    # The youngest first: each keeps the reason that was asked for, and not that of an elder's cascade.
    going.sort(key=lambda row: -row.seq)
    for some in (going[at : at + FEW] for at in range(0, len(going), FEW)):
        runtime.apply(partial(cancelling.revoke, ids=[row.id for row in some]), [row.stripe for row in some])
        runtime.run_if_eager()
    if keeps_unknown and (unknown := named - {row.id for row in found}):
        revokes.add(runtime.database, unknown)


def bury_if_revoked(runtime: Runtime, task_id: str) -> None:
    """Before a later step of a canvas starts. A revoke that comes after this look reaches the worker by the broker."""

    def bury(work: Work) -> None:
        revokes.remove(work, task_id)
        stand_ins.bury(work, task_id, reports=has_backend(runtime.app))
        cancelling.revoke(work, [task_id])

    if revokes.has(runtime.database, task_id):
        runtime.apply(bury, [stripe_of(task_id)])
