"""Django's default database, where the process is a Django one. Django is never imported otherwise."""

import os
import re
import sys
from importlib import import_module
from typing import Any

from sqlalchemy import URL

from vega_celery.lifecycle.errors import SetupError
from vega_celery.store.database import Database

_NOT_FOR_LIBPQ = ("context", "cursor_factory", "connection_factory", "row_factory", "prepare_threshold")


def default_connection() -> Any:
    """None outside Django, or if it has no database."""
    conf = sys.modules.get("django.conf")
    if conf is None or not (conf.settings.configured or os.environ.get("DJANGO_SETTINGS_MODULE")):
        return None
    connection = import_module("django.db").connections["default"]
    return None if connection.settings_dict["ENGINE"] == "django.db.backends.dummy" else connection


def is_in_memory(connection: Any) -> bool:
    return bool(connection.vendor == "sqlite" and connection.is_in_memory_db())


def source(connection: Any) -> URL:
    """Connects as Django does: with its driver, its options and its role."""
    if connection.vendor == "sqlite":
        return URL.create("sqlite", database=os.path.abspath(connection.settings_dict["NAME"]))
    if connection.vendor != "postgresql":
        raise SetupError(
            f"unsupported database {connection.vendor!r} in Django's settings: vega-celery runs on PostgreSQL and "
            "SQLite, so name one in vega_database_url"
        )
    given = {
        name: str(value)
        for name, value in connection.get_connection_params().items()
        if name not in _NOT_FOR_LIBPQ and value is not None
    }
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = re.sub(r"[\s\\]", r"\\\g<0>", role)
        given["options"] = f"{given.get('options', '')} -c role={escaped}".strip()
    user, password, name = (given.pop(part, None) for part in ("user", "password", "dbname"))
    return URL.create(f"postgresql+{connection.Database.__name__}", user, password, database=name, query=given)


def holds(database: Database) -> bool:
    """Whether the store was opened from Django's default database."""
    connection = default_connection()
    if connection is None or connection.vendor != database.url.get_backend_name():
        return False
    return database.url == source(connection)


def locking_connection(database: Database) -> Any:
    """Django's connection, if it is inside `atomic()` on the store's SQLite file. Else None.

    SQLite has one writer, so a write through any other connection would wait for this very thread.
    """
    connection = None if database.is_postgres else default_connection()
    return connection if connection is not None and connection.in_atomic_block and holds(database) else None


def refuse_to_wait_for_own_lock(database: Database) -> None:
    if locking_connection(database) is not None:
        raise SetupError(
            "SQLite has one writer, so this call would wait for the atomic() block around it: "
            "make it after the block, or from transaction.on_commit()"
        )


def atomic() -> Any:
    return import_module("django.db.transaction").atomic()


def close_old_connections() -> None:
    """What Django does after a request, for a thread that serves none."""
    if default_connection() is not None:
        import_module("django.db").close_old_connections()
