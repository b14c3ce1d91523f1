"""Uses Django's default database in a process that runs Django. In any other process, Django is never imported."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from sqlalchemy import URL

from vega_celery.lifecycle.errors import SetupError
from vega_celery.runtime import time_limits
from vega_celery.store.connections import engines, urls
from vega_celery.store.database import Database

T = TypeVar("T")

_NOT_FOR_LIBPQ = ("context", "cursor_factory", "connection_factory", "row_factory", "prepare_threshold")


def default_connection() -> Any:
    """Django's `default` connection. None outside Django, or if Django has no database."""
    conf = sys.modules.get("django.conf")
    if conf is None or not (conf.settings.configured or os.environ.get("DJANGO_SETTINGS_MODULE")):
        return None
    connection = import_module("django.db").connections["default"]
    return None if connection.settings_dict["ENGINE"] == "django.db.backends.dummy" else connection


def is_in_memory(connection: Any) -> bool:
    return bool(connection.vendor == "sqlite" and connection.is_in_memory_db())


def source(connection: Any) -> URL | engines.Login:
    """Where the store connects, and how: as Django does, with Django's driver, options and role."""
    if connection.vendor == "sqlite":
        name = str(connection.settings_dict["NAME"])
        if not name.startswith("file:"):
            return URL.create("sqlite", database=os.path.abspath(name))
        name, _, options = name.partition("?")
        return urls.parse(URL.create("sqlite", database=name, query={**dict(parse_qsl(options)), "uri": "true"}))
    if connection.vendor != "postgresql":
        raise SetupError(
            f"unsupported database {connection.vendor!r} in Django's settings: vega-celery runs on PostgreSQL and "
            "SQLite, so name one in vega_database_url"
        )
    parameters = _parameters(connection)
    user = parameters.get("user")
    dbname = parameters.get("dbname")
    address: dict[str, str] = {part: parameters[part] for part in ("host", "port", "service") if part in parameters}
    url = urls.parse(URL.create(f"postgresql+{connection.Database.__name__}", user, database=dbname, query=address))

    def current_parameters() -> dict[str, str]:
        try:
            # `dbname` stays fixed: Django's test runner changes it, and another database is another store.
            return _parameters(connection) | ({"dbname": dbname} if dbname else {})
        except Exception as error:
            time_limits.reraise(error)
            raise engines.HookError from error

    return engines.Login(url, current_parameters, connection.settings_dict["OPTIONS"].get("assume_role"))


def _parameters(connection: Any) -> dict[str, str]:
    return {
        name: str(value)
        for name, value in connection.get_connection_params().items()
        if name not in _NOT_FOR_LIBPQ and value is not None
    }


def is_default_database(database: Database) -> bool:
    """Whether the store was opened from Django's default database."""
    connection = default_connection()
    if connection is None or connection.vendor != database.url.get_backend_name() or is_in_memory(connection):
        return False
    return database.url.set(username="") == engines.url_of(source(connection)).set(username="")


def is_connection(given: Any) -> bool:
    """Whether the object is one of Django's database connections."""
    return default_connection() is not None and hasattr(given, "in_atomic_block")


def refuse_other_transactions() -> None:
    """Raises `SetupError` inside an `atomic()` on a database other than `default`.

    A task that commits with `default` would outlive the rollback of that block.
    """
    for other in import_module("django.db").connections.all(initialized_only=True):
        if other.alias == "default":
            continue
        # A test case, or ATOMIC_REQUESTS, opens a block on every database. Such a block does not show that the caller
        # is writing to this database, so it is not counted.
        blocks = [block for block in other.atomic_blocks if not block._from_testcase]
        request_blocks = 1 if _may_be_in_request_block(other) else 0
        if len(blocks) > request_blocks:
            raise SetupError(
                f'vega.transaction() commits with the database "default", and would outlive a rollback of the '
                f'atomic(using="{other.alias}") around it: start the tasks from transaction.on_commit(..., '
                f'using="{other.alias}"), or name the store\'s database, as in vega.transaction(connections["default"])'
            )


def _may_be_in_request_block(other: Any) -> bool:
    """Whether the outermost block on `other` can be a request's, which ends together with the block on `default`."""
    default = default_connection()
    return default.in_atomic_block and all(
        connection.settings_dict["ATOMIC_REQUESTS"] for connection in (default, other)
    )


def locking_connection(database: Database) -> Any:
    """Django's connection, if it is inside `atomic()` on the store's SQLite file. Else None.

    SQLite has one writer, so a write through any other connection would wait for this very thread.
    """
    if database.is_postgres:
        return None
    connection = default_connection()
    if connection is not None and connection.in_atomic_block and is_default_database(database):
        return connection
    return None


def refuse_to_wait_for_own_lock(database: Database) -> None:
    if locking_connection(database) is not None:
        raise SetupError(
            "SQLite has one writer, so this call would wait for the atomic() block around it: "
            "make it after the block, or from transaction.on_commit()"
        )


def atomic_depth() -> int:
    """How many `atomic()` blocks are open on Django's default database."""
    connection = default_connection()
    return 0 if connection is None else len(connection.atomic_blocks)


def atomic(connection: Any) -> AbstractContextManager[None]:
    return import_module("django.db.transaction").atomic(using=connection.alias)  # type: ignore[no-any-return]


def close_old_connections() -> None:
    """Does what Django does after each request, for a thread that serves no requests."""
    if default_connection() is not None:
        import_module("django.db").close_old_connections()


async def on_thread_of_request(call: Callable[[], T]) -> T:
    """Calls it as Django's own asynchronous methods would: on the thread that has the request's connections."""
    result: T = await import_module("asgiref.sync").sync_to_async(call)()
    return result
