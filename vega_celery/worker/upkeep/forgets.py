"""Erases the values that were still needed when `forget()` was called."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from vega_celery.runtime import setbacks
from vega_celery.settle import forgetting
from vega_celery.settle.work import Work
from vega_celery.store import agenda, forgotten
from vega_celery.store.rows import Row

if TYPE_CHECKING:
    from vega_celery.worker.node import Node

_BATCH = 16  # a transaction holds a stripe for each


def erase_due(node: "Node") -> float | None:
    """Returns 0 if there may be more."""
    due = agenda.due_forgets(node.runtime.database, _BATCH)
    setbacks.attempt(node.runtime, agenda.FORGET, due, _erase, _keep)
    return 0 if len(due) == _BATCH else None


def _erase(work: Work, rows: Sequence[Any]) -> None:
    forgetting.look_again(work, [row.id for row in rows])


def _keep(work: Work, row: Row, _error: bytes) -> None:
    forgotten.remove(work, [row.id])
