"""Django's default database, where the process is a Django one. Django is never imported otherwise."""

import os
import sys
from importlib import import_module
from typing import Any

from sqlalchemy import URL

from vega_celery.lifecycle.errors import SetupError

_NOT_FOR_LIBPQ = ("context", "cursor_factory", "prepare_threshold")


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
    if connection.vendor == "sqlite":
        return URL.create("sqlite", database=str(connection.settings_dict["NAME"]))
    if connection.vendor != "postgresql":
        raise SetupError(
            f"unsupported database {connection.vendor!r} in Django's settings: vega-celery runs on PostgreSQL and "
            "SQLite, so name one in vega_database_url"
        )
    given = {
        name: str(value) for name, value in connection.get_connection_params().items() if name not in _NOT_FOR_LIBPQ
    }
    user, password, name = (given.pop(part, None) for part in ("user", "password", "dbname"))
    return URL.create("postgresql", user, password, database=name or given.pop("database", None), query=given)


def atomic() -> Any:
    return import_module("django.db.transaction").atomic()
