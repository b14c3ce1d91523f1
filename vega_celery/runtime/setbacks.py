"""Backs off from a row on which a job of upkeep keeps failing, then gives it up with an event.

An outage never counts as a failure.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol, TypeVar

from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import VegaError
from vega_celery.runtime.core import Runtime
from vega_celery.settle import giving_up
from vega_celery.settle.giving_up import GiveUp
from vega_celery.store import setbacks
from vega_celery.store.connections.errors import Meaning, meaning
from vega_celery.store.reads import task_reads
from vega_celery.store.setbacks import Setback
from vega_celery.store.unit_of_work import UnitOfWork

logger = logging.getLogger("vega_celery")

MOST_FAILURES = 6
_FIRST_PAUSE = 1 / 5  # in leases. Each pause doubles, so the last try is some six leases after the first.


class Item(Protocol):
    """A row, or anything else that has a task's id and stripe."""

    @property
    def id(self) -> str: ...
    @property
    def stripe(self) -> int: ...


R = TypeVar("R", bound=Item)


def attempt(
    runtime: Runtime,
    job: str,
    items: Sequence[R],
    change: Callable[[UnitOfWork, Sequence[R]], object],
    end: GiveUp = giving_up.fail,
) -> list[R]:
    """Commits `change` for all the items together or, if that fails, for each item alone.

    Returns the items that are not done. `end` ends a row that is given up.
    """
    database = runtime.database
    earlier = setbacks.read(database, job, [item.id for item in items]) if items else {}
    never_failed = [item for item in items if item.id not in earlier]
    if len(never_failed) > 1 and commit(runtime, never_failed, change) is None:
        items = [item for item in items if item.id in earlier]
    not_done = []
    for item in items:
        if earlier.get(item.id, Setback()).is_resting:
            not_done.append(item)
        elif (error := commit(runtime, [item], change)) is not None:
            count(runtime, job, item.id, error, end)
            not_done.append(item)
        elif item.id in earlier:
            setbacks.clear(database, job, [item.id])
    return not_done


def commit(
    runtime: Runtime, items: Sequence[R], change: Callable[[UnitOfWork, Sequence[R]], object]
) -> Exception | None:
    """Commits `change`, and returns None. An error that these rows caused is returned, and any other is raised."""
    try:
        runtime.apply(lambda work: change(work, items), [item.stripe for item in items])
    except Exception as error:
        if meaning(error) is not Meaning.OF_THE_ROW:
            raise
        return error
    return None


def count(
    runtime: Runtime, job: str, task_id: str, error: Exception, end: GiveUp = giving_up.fail, is_last: bool = False
) -> float | None:
    """Counts a failure that the row caused. Returns the seconds to back off, or None if the row was given up."""
    database = runtime.database
    earlier = setbacks.read(database, job, [task_id]).get(task_id, Setback())
    failures = earlier.failures
    if not earlier.is_resting:  # workers that fail together count once
        failures += 1
    pause = database.lease * _FIRST_PAUSE * 2.0 ** (min(failures, MOST_FAILURES) - 1)
    setbacks.write(database, job, task_id, failures, pause)
    cause = _summary(error)
    if failures < MOST_FAILURES and not is_last:
        details = error if failures == 1 else None
        logger.error("Upkeep failed on the %s of task %s, and tries again: %s", job, task_id, cause, exc_info=details)
        return pause
    stored = values.stored_error(VegaError, f"its {job} kept failing, and was given up: {cause}")
    change = partial(giving_up.give_up, job=job, task_id=task_id, error=stored, end=end)
    if failed := commit(runtime, task_reads.stripes(database, [task_id]), lambda work, _: change(work)):
        logger.error("Upkeep could not give up the %s of task %s, and tries again", job, task_id, exc_info=failed)
        return pause
    logger.error("Upkeep gave up the %s of task %s: %s", job, task_id, cause, exc_info=error)
    return None


def _summary(error: Exception) -> str:
    """The error in one line. A database error is given in the driver's own words, without the statement."""
    cause = getattr(error, "orig", None) or error
    return f"{type(cause).__name__}: {cause}".strip().partition("\n")[0][:1000]
