"""Makes `manage.py migrate` create the tables, and keeps the store in step with Django's test runner."""

import os
import sqlite3
from contextlib import closing
from functools import wraps
from typing import Any

from celery import current_app
from django.apps import AppConfig
from django.core.signals import setting_changed
from django.db import DEFAULT_DB_ALIAS
from django.db.backends.base.creation import BaseDatabaseCreation
from django.db.models.signals import post_migrate

from vega_celery.app.vega import Vega
from vega_celery.runtime import django_link
from vega_celery.runtime.core import Runtime, runtime_of


class VegaConfig(AppConfig):  # type: ignore[misc]
    name = "vega_celery.django"
    label = "vega_celery"
    verbose_name = "vega-celery"

    def ready(self) -> None:
        app = current_app._get_current_object()  # type: ignore[attr-defined]
        if not hasattr(app, "vega"):
            Vega(app)
        post_migrate.connect(_migrate, sender=self)


class _Tests:
    """Whether Django's test runner has begun to create, copy or drop databases in this process."""

    have_begun = False


def _migrate(using: str, **_: Any) -> None:
    runtime = runtime_of(current_app)
    if using != DEFAULT_DB_ALIAS or runtime.database.is_temporary:
        return
    # A store outside Django's database has no test copy, and running the tests must not migrate the real one.
    if not _Tests.have_begun or django_link.is_default_database(runtime.database):
        runtime.database.migrate()


def _read_settings_again(setting: str, **_: Any) -> None:
    if "VEGA_" in setting:
        for runtime in Runtime.all():
            vars(runtime).pop("settings", None)


def _close_before(method_name: str) -> None:
    """Makes a method of Django's test set-up close the store's connections first.

    PostgreSQL neither drops nor copies a database that has connections, and Django has no signal for either.
    """
    original = getattr(BaseDatabaseCreation, method_name)

    @wraps(original)
    def method(creation: BaseDatabaseCreation, *args: Any, **kwargs: Any) -> Any:
        _Tests.have_begun = True
        for runtime in Runtime.all():
            runtime.close()
        if creation.connection.vendor == "sqlite":
            creation.connection.close()
            if suffix := kwargs.get("suffix"):
                _checkpoint(creation.get_test_db_clone_settings(suffix)["NAME"])
        return original(creation, *args, **kwargs)

    setattr(BaseDatabaseCreation, method_name, method)


def _checkpoint(path: str | os.PathLike[str]) -> None:
    """Moves SQLite's write-ahead log into the database file, which is the only file that Django copies or removes.

    The last connection to close does that.
    """
    if os.path.isfile(path):
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA wal_checkpoint")


setting_changed.connect(_read_settings_again)
for _method_name in ("create_test_db", "clone_test_db", "destroy_test_db"):
    _close_before(_method_name)
