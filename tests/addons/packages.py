"""Add-ons that carry a context from a call to its task, each set up as its own documentation says.

They patch Celery for the whole process, so they are imported only in the processes that `install` them.
"""

import json
import os
from contextlib import contextmanager

from celery.concurrency.asynpool import AsynPool

from tests.django.projects import on_postgres
from tests.support import current, sites

CUSTOMERS = ("ash", "birch")
installed = None


def install(package):
    """Gives this process's site a new app, which has the add-on."""
    global installed
    installed = package
    AsynPool.timers = property(lambda pool: {pool.maintain_pool: 0.1})  # Celery reports a dead process every 5 s
    package.set_up(current.site)


def _set_up_django(**settings):
    import django

    os.environ.update(DJANGO_SETTINGS_MODULE="tests.addons.settings", ADDON_SETTINGS=json.dumps(settings))
    django.setup()


class Package:
    """`acting_for(name)` enters a customer's context, and `customer()` says in whose the code runs."""

    def create_customers(self):
        pass

    @contextmanager
    def transaction(self):
        engine = current.site.engine()
        with engine.begin() as connection, current.vega.transaction(connection):
            yield
        engine.dispose()


class Tenants(Package):
    """The store is Django's own database, whose search path moves from tenant to tenant."""

    backend = "postgres"

    def set_up(self, site):
        shared, private = (
            ["django_tenants", "vega_celery.django", "tests.addons.customers"],
            ["django.contrib.sessions"],
        )
        _set_up_django(
            DATABASES={"default": {**on_postgres(site.url), "ENGINE": "django_tenants.postgresql_backend"}},
            DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
            INSTALLED_APPS=["django.contrib.contenttypes", *shared, *private],
            SHARED_APPS=shared,
            TENANT_APPS=private,
            TENANT_MODEL="customers.Customer",
            TENANT_DOMAIN_MODEL="customers.Domain",
        )
        from tenant_schemas_celery.app import CeleryApp

        sites.Celery = CeleryApp
        site.configure(vega_database_url=None)

    def create_customers(self):
        from django.db import connection

        from tests.addons.customers.models import Customer

        with connection.schema_editor() as editor:
            editor.create_model(Customer)
            for name in CUSTOMERS:
                editor.execute(f"CREATE SCHEMA {name}")
        Customer.objects.bulk_create(Customer(schema_name=name) for name in CUSTOMERS)

    def acting_for(self, name):
        from django_tenants.utils import schema_context

        return schema_context(name)

    def customer(self):
        from django.db import connection

        with connection.cursor() as cursor:
            cursor.execute("SELECT current_schema()")
            return cursor.fetchone()[0]

    @contextmanager
    def transaction(self):
        from django.db import transaction

        with transaction.atomic(), current.vega.transaction():
            yield


class Structlog(Package):
    backend = "sqlite"

    def set_up(self, site):
        import structlog

        structlog.configure(processors=[structlog.contextvars.merge_contextvars, structlog.processors.JSONRenderer()])
        _set_up_django(INSTALLED_APPS=["django_structlog"], DJANGO_STRUCTLOG_CELERY_ENABLED=True)
        from django_structlog.celery.steps import DjangoStructLogInitStep

        site.configure()
        site.app.steps["worker"].add(DjangoStructLogInitStep)

    def acting_for(self, name):
        from structlog.contextvars import bound_contextvars

        return bound_contextvars(customer=name)

    def customer(self):
        from structlog.contextvars import get_contextvars

        return get_contextvars().get("customer")


class Sentry(Package):
    """Each customer has one trace. Nothing leaves the process."""

    backend = "postgres"

    def set_up(self, site):
        import sentry_sdk
        from sentry_sdk.integrations.celery import CeleryIntegration
        from sentry_sdk.transport import Transport

        class Discarding(Transport):
            def capture_envelope(self, envelope):
                pass

        sentry_sdk.init(
            transport=Discarding(),
            spotlight=False,
            default_integrations=False,
            auto_enabling_integrations=False,
            integrations=[CeleryIntegration()],
            traces_sample_rate=1.0,
        )
        site.configure()

    @contextmanager
    def acting_for(self, name):
        import sentry_sdk

        with sentry_sdk.isolation_scope():
            sentry_sdk.continue_trace({"sentry-trace": f"{_trace_of(name)}-{'1' * 16}-1"})
            with sentry_sdk.start_span(name="request"):
                yield

    def customer(self):
        import sentry_sdk

        return next((name for name in CUSTOMERS if sentry_sdk.get_traceparent().startswith(_trace_of(name))), None)


def _trace_of(name):
    return name.encode().hex().zfill(32)
