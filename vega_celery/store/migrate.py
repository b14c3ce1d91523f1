"""Creates and upgrades the schema, safely when many processes start together."""

import logging
import os
import threading
import time
from functools import cache
from pathlib import Path

from sqlalchemy import Connection, column, exc, inspect, select, table
from sqlalchemy.schema import CreateSchema

from vega_celery.lifecycle.errors import SetupError
from vega_celery.store.schema import identity
from vega_celery.store.sql import sqlstate

logger = logging.getLogger("vega_celery")

REVISION = "0002"
"""The newest migration. Revisions are numbered, so they compare as text."""

VERSION_TABLE = "vega_version"
_MIGRATION_LOCK = 0x76656761
# Every writer queues behind an ALTER TABLE that waits for its lock, so it gives way and tries again.
_LOCK_WAIT, _PAUSE = "300ms", 0.5
_GAVE_WAY = ("55P03", "40P01")  # the lock's timeout, a deadlock


def prepare(connection: Connection, schema: str | None, upgrade: bool) -> str:
    """The store's id, once its schema is one that this code can use."""
    found = _revision(connection, schema)
    if found is None or found < REVISION:
        if not upgrade:
            state = "has no vega tables" if found is None else f"has schema {found}, not {REVISION}"
            raise SetupError(f"the database {state}: run `vega migrate`")
        while not _upgrade(connection, schema):
            logger.warning("The migration waits for a transaction that uses vega's tables")
            time.sleep(_PAUSE)
    store = connection.execute(select(identity)).one()
    if store.oldest_code > REVISION:
        raise SetupError(f"the database has schema {found}, which needs a newer vega-celery")
    return str(store.id)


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
    """False if it gave way to another transaction, and changed nothing."""
    # Imported here, since most processes find the schema current and Alembic is slow to load.
    from alembic import command
    from alembic.config import Config

    is_sqlite = connection.dialect.name == "sqlite"
    connection.exec_driver_sql("BEGIN IMMEDIATE" if is_sqlite else "BEGIN ISOLATION LEVEL READ COMMITTED")
    try:
        if not is_sqlite:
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
