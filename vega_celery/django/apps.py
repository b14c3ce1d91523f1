"""Makes `manage.py migrate` create the tables, and lets the test runner drop its database."""

from typing import Any

from celery import current_app
from django.apps import AppConfig
from django.db import DEFAULT_DB_ALIAS
from django.db.backends.base.creation import BaseDatabaseCreation
from django.db.models.signals import post_migrate

from vega_celery.runtime.core import Runtime
from vega_celery.runtime.vega import Vega


class VegaConfig(AppConfig):  # type: ignore[misc]
    name = "vega_celery.django"
    label = "vega_celery"
    verbose_name = "vega-celery"

    def ready(self) -> None:
        app = current_app._get_current_object()  # type: ignore[attr-defined]
        if not hasattr(app, "vega"):
            Vega(app)
        post_migrate.connect(_migrate, sender=self)
        _close_before_tests_drop_the_database()


def _migrate(using: str, **_: Any) -> None:
    if using == DEFAULT_DB_ALIAS:
        current_app.vega.migrate()  # type: ignore[attr-defined]


def _close_before_tests_drop_the_database() -> None:
    """PostgreSQL neither drops nor copies a database that has connections, and Django has no signal for either."""

    def closing_first(name: str) -> None:
        original = getattr(BaseDatabaseCreation, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            for runtime in Runtime.all():
                runtime.close()
            return original(*args, **kwargs)

        setattr(BaseDatabaseCreation, name, method)

    closing_first("destroy_test_db")
    closing_first("clone_test_db")
