"""Deletes what idle keys have left."""

from functools import partial

from sqlalchemy import Executable, delete, exists, select

from vega_celery.store.database import Database, Transaction
from vega_celery.store.flow import claim_log, passes
from vega_celery.store.flow.lines import stripe_of_queue
from vega_celery.store.schema import lines, throttles, turns, waiters
from vega_celery.store.sql import among

_AT_ONCE = 1000
# A release deletes these too, but none comes to a queue that is paused or has no worker. The lines go first.
_IS_EMPTY = {
    lines: ~exists().where(waiters.c.line_id == lines.c.id),
    **{table: ~exists().where(lines.c.waits_for == table.c.id) for table in (turns, throttles)},
}
_STATEMENTS = [
    (
        select(table.c.id, table.c.queue).where(is_empty).limit(_AT_ONCE),
        delete(table).where(among(table.c.id), is_empty),
    )
    for table, is_empty in _IS_EMPTY.items()
]


def prune(database: Database, cutoff: float) -> None:
    claim_log.prune(database, cutoff)
    passes.prune(database, cutoff)
    for find, remove in _STATEMENTS:
        while found := database.by_index(find):
            stripes = [stripe_of_queue(it.queue) for it in found]
            database.transact(partial(_run, remove, [it.id for it in found]), stripes)
            if len(found) < _AT_ONCE:
                break


def _run(statement: Executable, ids: list[str], transaction: Transaction) -> None:
    transaction.connection.execute(statement, {"ids": ids})
