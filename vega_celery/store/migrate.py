"""Creates and upgrades the schema, safely when many processes start together."""

import logging
import os
import threading
import time
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, column, delete, exc, false, insert, inspect, select, table, text, update
from sqlalchemy.schema import CreateSchema

from vega_celery.lifecycle.errors import SetupError
from vega_celery.store.connections import sessions
from vega_celery.store.schema import identity, metadata
from vega_celery.store.sql import sqlstate

logger = logging.getLogger("vega_celery")

REVISION = "0002"
"""The newest migration. Revisions are numbered, so they compare as text."""

VERSION_TABLE = "vega_version"
_MIGRATION_LOCK = 0x76656761
# Every writer queues behind an ALTER TABLE that waits for its lock, so the migration gives way and tries again.
_LOCK_WAIT = "300ms"
_PAUSE = 0.5
_WHILE_IDLE = "SET LOCAL idle_in_transaction_session_timeout = '1min'"
_GAVE_WAY = ("55P03", "40P01")  # the lock's timeout, a deadlock
# A write of no row does not test the sequences. This draws from each forbidden one, to get the server's own error.
_DRAW_IF_FORBIDDEN = text(
    "SELECT nextval(numbers) FROM unnest(ARRAY['vega_tasks', 'vega_events']) name, "
    "pg_get_serial_sequence(concat(quote_ident(CAST(:schema AS text)) || '.', name), 'seq') numbers "
    "WHERE NOT has_sequence_privilege(numbers, 'USAGE, UPDATE')"
)


def prepare(connection: Connection, schema: str | None, upgrade: bool) -> str:
    """The store's id, once its schema is one that this code can use."""
    reading = nullcontext if connection.dialect.name == "sqlite" else sessions.transaction
    with reading(connection):
        revision = _revision(connection, schema)
    if revision is None or revision < REVISION:
        if not upgrade:
            state = "has no vega tables" if revision is None else f"has schema {revision}, not {REVISION}"
            raise SetupError(f"the database {state}: run `vega migrate`")
        if revision is None:
            _require_unicode(connection)
        while not _upgrade(connection, schema):
            logger.warning("The migration waits for a transaction that uses vega's tables")
            time.sleep(_PAUSE)
    with reading(connection):
        store = connection.execute(select(identity)).one()
    if store.oldest_code > REVISION:
        raise SetupError(f"the database has schema {revision}, which needs a newer vega-celery")
    return str(store.id)


def try_privileges(connection: Connection, schema: str | None) -> None:
    """Makes each kind of write to each table, on no row, so that a missing privilege raises."""
    for written in metadata.tables.values():
        if written is not identity:
            last_column = list(written.c)[-1]
            connection.execute(insert(written).from_select([last_column], select(last_column).where(false())).inline())
            connection.execute(update(written).values({last_column: last_column}).where(false()))
            connection.execute(delete(written).where(false()))
    if connection.dialect.name != "sqlite":
        connection.execute(_DRAW_IF_FORBIDDEN, {"schema": schema})


def _require_unicode(connection: Connection) -> None:
    """Refuses an encoding that cannot hold all text. SQL_ASCII can, since it stores the bytes that it is given."""
    if connection.dialect.name != "sqlite":
        raw: Any = connection.connection.dbapi_connection
        if (encoding := raw.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise SetupError(
                f"the database's encoding is {encoding}, which cannot hold every id and key: "
                "use one made by CREATE DATABASE ... ENCODING 'UTF8' TEMPLATE template0"
            )


@cache
def _alembic_lock(pid: int) -> threading.Lock:
    """Alembic keeps the running migration in globals. A forked child gets a lock of its own."""
    return threading.Lock()


def _revision(connection: Connection, schema: str | None) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE, schema):
        return None
    version: str | None = connection.scalar(select(table(VERSION_TABLE, column("version_num"), schema=schema)))
    return version


def _upgrade(connection: Connection, schema: str | None) -> bool:
    """Runs the migrations. False if it gave way to another transaction, and changed nothing."""
    # Imported here, since most processes find the schema current and Alembic is slow to load.
    from alembic import command
    from alembic.config import Config

    is_sqlite = connection.dialect.name == "sqlite"
    try:
        if is_sqlite:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            # Alembic takes its time between statements, and other processes wait here meanwhile.
            sessions.begin(connection, "SET LOCAL statement_timeout = 0; " + _WHILE_IDLE)
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            connection.exec_driver_sql(f"SET LOCAL lock_timeout = '{_LOCK_WAIT}'")
            if schema and not inspect(connection).has_schema(schema):
                connection.execute(CreateSchema(schema))
        if (_revision(connection, schema) or "") < REVISION:
            config = Config(attributes={"connection": connection, "schema": schema})
            location = str(Path(__file__).with_name("migrations"))
            config.set_main_option("script_location", location.replace("%", "%%"))
            with _alembic_lock(os.getpid()):
                command.upgrade(config, REVISION)
        connection.exec_driver_sql("COMMIT")
    except BaseException as error:
        if isinstance(error, exc.DBAPIError) and sqlstate(error) in _GAVE_WAY:
            connection.exec_driver_sql("ROLLBACK")
            return False
        connection.invalidate()
        raise
    return True
