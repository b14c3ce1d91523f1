"""Writing through a connection that belongs to the application."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, inspect, select

from vega_celery.lifecycle.errors import SetupError
from vega_celery.store.database import CallersTransaction, Database
from vega_celery.store.schema import identity


@contextmanager
def borrowed(database: Database, connection: Connection) -> Iterator[CallersTransaction]:
    theirs = connection.get_execution_options().get("schema_translate_map")
    connection.execution_options(schema_translate_map={None: database.schema} if database.schema else None)
    try:
        yield CallersTransaction(database, connection)
    finally:
        connection.execution_options(schema_translate_map=theirs)


def require_same_store(database: Database, connection: Connection) -> None:
    """Compares the stores' ids, since two URLs can name one database. Leaves the caller's transaction usable."""
    if connection.dialect.name == database.url.get_backend_name():
        if not database.is_prepared and not database.is_postgres and _is_writing(connection):
            # Creating the tables would wait for the lock that this very transaction holds.
            database.require_existing()
        store_id = database.id
        if inspect(connection).has_table(identity.name, database.schema):
            with borrowed(database, connection):
                if connection.scalar(select(identity.c.id)) == store_id:
                    return
    raise SetupError(f"this connection is not to vega's database, {database}, so the two cannot commit together")


def _is_writing(connection: Connection) -> bool:
    return bool(getattr(connection.connection.dbapi_connection, "in_transaction", False))
