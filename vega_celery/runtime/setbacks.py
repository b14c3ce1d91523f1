"""A row that a job of upkeep keeps failing on is backed off, then given up with an event. An outage never counts."""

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
_FIRST_PAUSE = 1 / 5  # in leases. It doubles, so the last try comes some six leases after the first.


class Item(Protocol):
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
    """Commits `change` for the items together, or if that fails, for each alone. Returns those that are not done."""
    database = runtime.database
    earlier = setbacks.read(database, job, [it.id for it in items]) if items else {}
    fresh = [it for it in items if it.id not in earlier]
    if len(fresh) > 1 and commit(runtime, fresh, change) is None:
        items = [it for it in items if it.id in earlier]
    left = []
    for item in items:
        if earlier.get(item.id, Setback()).is_resting:
            left.append(item)
        elif (error := commit(runtime, [item], change)) is not None:
            count(runtime, job, item.id, error, end)
            left.append(item)
        elif item.id in earlier:
            setbacks.clear(database, job, [item.id])
    return left


def commit(
    runtime: Runtime, items: Sequence[R], change: Callable[[UnitOfWork, Sequence[R]], object]
) -> Exception | None:
    """Returns an error that is these rows' own, and raises any other."""
    try:
        runtime.apply(lambda work: change(work, items), [it.stripe for it in items])
    except Exception as error:
        if meaning(error) is not Meaning.OF_THE_ROW:
            raise
        return error
    return None


def count(
    runtime: Runtime, job: str, task_id: str, error: Exception, end: GiveUp = giving_up.fail, is_last: bool = False
) -> float | None:
    """Counts a failure that is the row's own. Returns the seconds to back off, or None if it has given the row up."""
    database = runtime.database
    earlier = setbacks.read(database, job, [task_id]).get(task_id, Setback())
    failures = earlier.failures + (not earlier.is_resting)  # workers that fail together count once
    pause = database.lease * _FIRST_PAUSE * 2.0 ** (min(failures, MOST_FAILURES) - 1)
    setbacks.write(database, job, task_id, failures, pause)
    cause = _in_a_line(error)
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


def _in_a_line(error: Exception) -> str:
    """Of a database's error, the driver's own words, without the statement."""
    cause = getattr(error, "orig", None) or error
    return f"{type(cause).__name__}: {cause}".strip().partition("\n")[0][:1000]
