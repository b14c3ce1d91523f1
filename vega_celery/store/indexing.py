"""Finishes a migration while others write: builds the indexes of a large store, and fills in the search columns.

Code for schema 0001 leaves those columns empty, also while it runs beside this code.
"""

import math
import time
from functools import partial
from typing import Any

from sqlalchemy import Connection, bindparam, case, select, text, update

from vega_celery.lifecycle import search
from vega_celery.store import sources
from vega_celery.store.connections import sessions
from vega_celery.store.database import Database, Transaction
from vega_celery.store.schema import LATE_INDEXES, UNFILLED, tasks
from vega_celery.store.sql import BATCH

_BUILDING_LOCK = 0x76656762
_SQLITE_PAUSE = 0.11  # its other writers do not queue, and sleep up to 0.1 s between two tries
_BUILT = {
    "sqlite": text("SELECT name FROM sqlite_master WHERE type = 'index'"),
    "postgresql": text(
        "SELECT relname FROM pg_index JOIN pg_class ON oid = indexrelid "
        "WHERE indrelid = to_regclass(:table) AND indisvalid"
    ),
}
_task = tasks.c
_UNFILLED = (
    select(*_task["seq", "id", "name", "key", "label", "error", "finished_at"])
    .add_columns(case((_task.reason.is_(None), _task.cause_id)).label("cause_id"))
    .where(text(UNFILLED), _task.seq < bindparam("below"))
    .order_by(_task.seq.desc())  # a child fails before its parent
    .limit(BATCH)
    .with_for_update(skip_locked=True)
)
_NEWEST_UNFILLED = select(_task.seq).where(text(UNFILLED)).order_by(_task.seq.desc()).limit(1)
_FILL = update(tasks).where(_task.seq == bindparam("of_seq"))


def finish(database: Database) -> None:
    while not build_indexes(database):
        time.sleep(0.5)
    fill_in(database)


def build_indexes(database: Database) -> bool:
    """False if another process is building them."""
    if not database.run(partial(_missing, database)):
        return True
    if database.is_postgres:
        return database.run(partial(_build_concurrently, database))
    for name, condition in LATE_INDEXES.items():
        time.sleep(_SQLITE_PAUSE)
        database.write(text(f"CREATE INDEX IF NOT EXISTS {name} ON {tasks.name} (seq) WHERE {condition}"))
    return True


def fill_in(database: Database, seconds: float = math.inf) -> bool:
    """Fills in rows for about that long. Returns whether it came to the end. With none to fill, it writes nothing."""
    until = time.monotonic() + seconds
    below = next((found.seq + 1 for found in database.all(_NEWEST_UNFILLED)), None)
    while below is not None:
        began = time.monotonic()
        if began > until:
            return False
        below = database.transact(partial(_fill_batch, below=below))
        if below is not None and not database.is_postgres:
            time.sleep(min(time.monotonic() - began, _SQLITE_PAUSE))
    return True


def _fill_batch(transaction: Transaction, below: int) -> int | None:
    """Returns where to go on, if anywhere. It waits for no row, and so needs no stripe."""
    connection = transaction.connection
    rows = connection.execute(_UNFILLED, {"below": below}).all()
    plain = []
    for row in rows:
        columns: dict[str, Any] = {"of_seq": row.seq, "search": search.text_of(row.name, row.id, row.key, row.label)}
        if row.error is None:
            plain.append(columns)
        else:
            source = sources.behind(connection, row.cause_id)
            connection.execute(_FILL, columns | search.error_columns(row.name, row.error, row.finished_at, source))
    if plain:
        connection.execute(_FILL, plain)
    return rows[-1].seq if len(rows) == BATCH else None


def _missing(database: Database, connection: Connection) -> list[str]:
    built = set(connection.scalars(_BUILT[connection.dialect.name], {"table": database.prefix + tasks.name}))
    return [name for name in LATE_INDEXES if name not in built]


def _build_concurrently(database: Database, holder: Connection) -> bool:
    """A concurrent build cannot be in a transaction, and a pooler keeps no lock outside one, so `holder` locks."""
    with sessions.committing(holder):
        [(is_locked,)] = sessions.begin(holder, f"SELECT pg_try_advisory_xact_lock({_BUILDING_LOCK})")
        holder.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        if not is_locked:
            return False
        with database.engine.connect() as builder:
            try:
                if sessions.of(builder).watched.backend is not None:  # behind a pooler, it would reach other clients
                    builder.exec_driver_sql("SET statement_timeout = 0")
                prefix = database.prefix.replace("%", "%%")
                for name in _missing(database, builder):
                    # A build that was cut short has left an index that is not valid.
                    builder.exec_driver_sql(f"DROP INDEX CONCURRENTLY IF EXISTS {prefix}{name}")
                    on = f"{prefix}{tasks.name} (seq) WHERE {LATE_INDEXES[name]}"
                    builder.exec_driver_sql(f"CREATE INDEX CONCURRENTLY {name} ON {on}")
            finally:
                builder.invalidate()
    return True
