"""The indexing job: finishes the migration of a large store, and makes the rows of older code searchable."""

import time

from vega_celery.store import indexing
from vega_celery.worker.main_process import MainProcess

_SLICE_SECONDS = 0.5
_LEASES_BETWEEN = 4


def keep_up(main: MainProcess, not_before: float) -> float:
    """Returns the seconds until the job is to run again. It lets a worker's start go first."""
    if (early := not_before - time.monotonic()) > 0:
        return early
    database = main.runtime.database
    rest = _LEASES_BETWEEN * main.lease
    if main.runtime.settings.auto_migrate and not indexing.build_indexes(database):
        return rest
    return rest if indexing.fill_in(database, _SLICE_SECONDS) else main.tick
