"""The forgets job: erases the values that `forget()` had to leave because they were still needed."""

from collections.abc import Sequence

from vega_celery.runtime import django_link, setbacks
from vega_celery.runtime.core import Runtime
from vega_celery.settle import forgetting
from vega_celery.store import agenda, forgotten
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_BATCH = 16  # a transaction holds a stripe for each row


def erase_due(runtime: Runtime) -> float | None:
    """Erases one batch. Returns 0, to run again at once, if more may be due."""
    try:
        due = agenda.due_forgets(runtime.database, _BATCH)
        setbacks.attempt(runtime, agenda.FORGET, due, change=_erase, end=_keep)
    finally:
        django_link.close_old_connections()  # those of the result backend
    return 0 if len(due) == _BATCH else None


def _erase(work: UnitOfWork, rows: Sequence[setbacks.Item]) -> None:
    forgetting.look_again(work, [row.id for row in rows])


def _keep(work: UnitOfWork, row: Row, _error: bytes) -> None:
    """Gives up on a forget that keeps failing: the value stays."""
    forgotten.remove(work, [row.id])
