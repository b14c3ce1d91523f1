"""Celery's own revoke, which may name tasks that are not tracked."""

from collections.abc import Iterable
from typing import Any
from uuid import UUID

from vega_celery.lifecycle.states import State
from vega_celery.runtime import checks
from vega_celery.runtime.core import Runtime
from vega_celery.settle import cancelling
from vega_celery.store import reads


def ids_in(given: Iterable[Any] | None) -> set[str]:
    return {str(it) for it in given or () if isinstance(it, str | UUID) and checks.is_storable(str(it))}


def cancel(runtime: Runtime, given: Iterable[Any] | None) -> None:
    found = reads.stripes(runtime.database, ids_in(given))
    if going := [row for row in found if row.reason is None and not State(row.state).is_final]:
        ids = [row.id for row in going]
        runtime.apply(lambda work: cancelling.revoke(work, ids), [row.stripe for row in going])
        runtime.run_if_eager()
