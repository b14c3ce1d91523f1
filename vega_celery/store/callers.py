"""Writing through a connection that belongs to the application."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from sqlalchemy import Connection, exc, inspect, select

from vega_celery.lifecycle.errors import SetupError
from vega_celery.store.connections import errors, urls
from vega_celery.store.database import CallersTransaction, Database
from vega_celery.store.schema import identity

T = TypeVar("T")


class _ForeignConnection:
    """Lets SQLAlchemy use a driver's connection that it does not own, and so must neither end nor close."""

    is_valid = True

    def __init__(self, raw: Any) -> None:
        self.dbapi_connection = raw
        self.cursor = raw.cursor
        self.info: dict[str, Any] = {}

    def rollback(self, *_: Any) -> None:
        pass

    commit = close = invalidate = rollback


def wrap_connection(database: Database, raw: Any, vendor: str) -> Connection:
    """Wraps the driver's connection that Django uses in a SQLAlchemy connection."""
    if vendor != database.url.get_backend_name():
        raise _another_database(database)
    _prepare(database, raw)
    foreign: Any = _ForeignConnection(raw)
    return Connection(database.engine, foreign)


def write(database: Database, connection: Connection, action: Callable[[CallersTransaction], T]) -> T:
    """Runs `action` in the caller's transaction. If `action` raises, its writes are undone and the caller can go on."""
    for is_last_try in (False, True):
        try:
            with _in_schema(database, connection), _savepoint(database, connection):
                return action(CallersTransaction(database, connection))
        except exc.DBAPIError as error:
            error.hide_parameters = True  # the caller's engine would show the task's arguments
            if refusal := errors.wait_ids_too_long(error):
                raise refusal from error.orig
            # Another transaction has just committed a task with this id, which the next try finds.
            if is_last_try or not isinstance(error, exc.IntegrityError):
                raise
    raise AssertionError("unreachable")


@contextmanager
def _in_schema(database: Database, connection: Connection) -> Iterator[None]:
    callers_map = connection.get_execution_options().get("schema_translate_map")
    connection.execution_options(schema_translate_map={None: database.schema} if database.schema else None)
    try:
        yield
    finally:
        connection.execution_options(schema_translate_map=callers_map)


@contextmanager
def _savepoint(database: Database, connection: Connection) -> Iterator[None]:
    if not database.is_postgres and not _in_transaction(connection.connection.dbapi_connection):
        # The driver begins a transaction only at the first write, and releasing an outermost savepoint would commit.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    connection.exec_driver_sql("SAVEPOINT vega")
    try:
        yield
    except Exception:
        if not connection.invalidated:
            connection.exec_driver_sql("ROLLBACK TO SAVEPOINT vega")
        raise
    connection.exec_driver_sql("RELEASE SAVEPOINT vega")


def require_same_store(database: Database, connection: Connection) -> None:
    """Compares the stores' ids, since two URLs can name one database. Leaves the caller's transaction usable."""
    raw = connection.connection.dbapi_connection
    if getattr(raw, "autocommit", False) is True:
        raise SetupError("this connection is in autocommit, so it has no transaction for tasks to join")
    if connection.dialect.name == database.url.get_backend_name():
        store_id = _prepare(database, raw)
        if not database.is_postgres and _in_transaction(raw):
            _take_write_lock(connection)
        if inspect(connection).has_table(identity.name, database.schema):
            with _in_schema(database, connection):
                if connection.scalar(select(identity.c.id)) == store_id:
                    return
    raise _another_database(database)


def _prepare(database: Database, raw: Any) -> str:
    """The store's id. Refuses to create the tables or switch to WAL, if that would wait for a lock that `raw` holds."""
    if not database.is_prepared and not database.is_postgres and _holds_a_lock(raw):
        [(mode,)] = _fetch(raw, "PRAGMA journal_mode")
        [(_, _, file), *_] = _fetch(raw, "PRAGMA database_list")
        if mode != "wal" and os.path.realpath(file) == os.path.realpath(urls.file_of(database.url)):
            raise SetupError(f"{database} cannot be set up from inside a transaction on it: run `vega migrate` first")
        database.require_existing()
    return database.id


def _take_write_lock(connection: Connection) -> None:
    """Takes SQLite's write lock with a write of no row.

    SQLite waits for the lock only if the transaction has yet to read. After a read it fails at once.
    """
    try:
        connection.exec_driver_sql(f"UPDATE {identity.name} SET id = id WHERE 0")
    except exc.OperationalError as error:
        if "no such table" not in str(error):
            raise


def _another_database(database: Database) -> SetupError:
    return SetupError(f"this connection is not to vega's database, {database}, so the two cannot commit together")


def _holds_a_lock(raw: Any) -> bool:
    """Whether a SQLite connection has read or written in its open transaction.

    With `autocommit=False` a transaction is always open, so that alone proves nothing. A checkpoint is the test:
    SQLite refuses it once the transaction has read or written.
    """
    if not _in_transaction(raw):
        return False
    try:
        _fetch(raw, "PRAGMA wal_checkpoint")
    except sqlite3.OperationalError:
        return True
    return False


def _in_transaction(raw: Any) -> bool:
    """For SQLite. SQLAlchemy's adapter for aiosqlite keeps the driver's connection apart."""
    return bool(getattr(getattr(raw, "driver_connection", raw), "in_transaction", False))


def _fetch(raw: Any, statement: str) -> list[Any]:
    with closing(raw.cursor()) as cursor:
        cursor.execute(statement)
        return list(cursor.fetchall())
