"""The tasks that were let through, and are yet to be claimed.

Nothing gives a pass back. It counts only while its task is queued with that message, so no place can leak.
"""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import bindparam, delete, exists, func, select

from vega_celery.lifecycle.flow import NO_KEY
from vega_celery.lifecycle.sending import PASSED_OVER
from vega_celery.lifecycle.states import State
from vega_celery.store import leftovers
from vega_celery.store.apps import is_own
from vega_celery.store.database import Database, Transaction
from vega_celery.store.rows import Row
from vega_celery.store.schema import passes, tasks
from vega_celery.store.sql import among, flag, now, upsert_many
from vega_celery.store.unit_of_work import UnitOfWork

GRACE = 2.0
"""For this many seconds a share is kept for another queue. That may be paused, or have no free worker."""

_pass = passes.c
_task = tasks.c
# A message that was passed over waits for a worker that knows its task, and must not hold up the others meanwhile.
# `+ 0` keeps the planner off the partial index on `sent_at`.
STILL_COUNTS = (
    (_task.id == _pass.task_id)
    & (_task.state == State.QUEUED.value)
    & (_task.epoch == _pass.epoch)
    & (_task.sent_at + 0 != PASSED_OVER)
)
_in_queue = _pass.queue == bindparam("queue")
_is_fair = _in_queue & (_pass.fair_key > NO_KEY)
_of_keys = among(_pass.throttle_key, "keys")
# Where only an exchange knows the queue, an old message may be in one that has no worker.
_is_stuck = _task.worker_id.is_not(None) | ((_pass.queue == "") & (_pass.at <= now() - GRACE))
_FAIR = (
    select(_pass.fair_key, func.count().label("unclaimed"), func.count().filter(_is_stuck).label("stuck"))
    .where(_is_fair, STILL_COUNTS, is_own())
    .group_by(_pass.fair_key)
)
_throttled = (
    select(
        _pass.throttle_key,
        _pass.queue,
        _task.throttle_claims,
        _task.throttle_period,
        flag(is_own(), "is_own"),
        flag(_pass.at > bindparam("since"), "is_recent"),
    )
    .where(_of_keys, STILL_COUNTS, _task.worker_id.is_(None))
    .subquery()
    .c
)
_THROTTLED = select(*_throttled, func.count().label("unclaimed")).group_by(*_throttled)
_is_spent = ~exists().where(STILL_COUNTS)
_DROP_FAIR = delete(passes).where(_is_fair, _is_spent)
# `||` keeps the planner off the index by queue, which has the passes of every key.
_DROP_THROTTLED = delete(passes).where(_of_keys, _pass.queue + "" == bindparam("queue"), _is_spent)
# The time spares a pass that a retry has just renewed, whose task this statement may see as it was before.
_PRUNE = leftovers.deletion(passes, _is_spent, _pass.at <= bindparam("cutoff"))


def fair(transaction: Transaction, queue: str) -> Sequence[Any]:
    """For each fair key, how many of its tasks are `unclaimed`, and how many of those are `stuck`."""
    return transaction.connection.execute(_FAIR, {"queue": queue, "apps": transaction.database.app.ids}).all()


def throttled(transaction: Transaction, keys: Collection[str], since: float) -> Sequence[Any]:
    """How many tasks are `unclaimed`, by `throttle_key`, `queue`, rate, `is_own` (this app's) and `is_recent`.

    A message that has long been in a busy worker's memory is left out, or it would keep its share from a free worker.
    """
    given = {"keys": keys, "since": since, "apps": transaction.database.app.ids}
    return transaction.connection.execute(_THROTTLED, given).all()


def add(work: UnitOfWork, queue: str, rows: Sequence[Row]) -> None:
    """Gives the rows passes, and deletes those of their keys that no longer count. Needs the queue's lock."""
    connection = work.transaction.connection
    names = [row.line for row in rows]
    if any(name.fair_key for name in names):
        connection.execute(_DROP_FAIR, {"queue": queue})
    if keys := {name.throttle_key for name in names} - {NO_KEY}:
        connection.execute(_DROP_THROTTLED, {"queue": queue, "keys": keys})
    new = [
        {**name._asdict(), "task_id": row.id, "epoch": row.epoch, "at": work.now}
        for row, name in zip(rows, names, strict=True)
        if name.fair_key or name.throttle_key
    ]
    upsert_many(connection, passes, new)


def prune(database: Database, cutoff: float) -> None:
    leftovers.delete_all(database, _PRUNE, cutoff=cutoff)
