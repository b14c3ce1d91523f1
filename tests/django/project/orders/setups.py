"""Scenarios for other ways to set a project's databases up. Each runs in a process of its own, with no worker."""

from contextlib import nullcontext
from unittest import mock

import pytest
from django.conf import settings
from django.db import connection, connections, transaction
from django.test import TestCase
from shop import vega
from sqlalchemy import exc, text

from orders.tasks import charge
from vega_celery import SetupError
from vega_celery.runtime import django_link
from vega_celery.store.database import Database


def rotation():
    charge.delay(1)
    with connection.cursor() as cursor:
        cursor.execute("ALTER ROLE CURRENT_USER PASSWORD 'second'")
    settings.DATABASES["default"]["PASSWORD"] = "second"
    vega.runtime.database.close()
    charge.delay(2)
    assert len(vega.find()) == 2 and django_link.is_default_database(vega.runtime.database)


def assumed_role():
    vega.migrate()
    handles = [charge.delay(1), charge.apply_async([2], key="k"), vega.wait_all([charge.s(3)])]
    assert [handle.cancel() for handle in handles] == ["cancelled"] * 3
    assert vega.check() == []
    assert vega.runtime.database.all(text("SELECT current_user")) == [("shop owner",)]


def store_down_after_the_commit():
    later, outage = [], exc.OperationalError("SELECT", None, OSError("it is down"))
    down = mock.patch.object(Database, "run", side_effect=outage)
    with transaction.atomic(), vega.transaction():
        transaction.on_commit(down.start)
        handle = charge.delay(1)
        transaction.on_commit(lambda: later.append("called"))
    down.stop()
    assert (later, handle.snapshot().state) == (["called"], "idle")


def first_call_before_migrate():
    for around in (nullcontext, vega.transaction):
        with pytest.raises(SetupError, match="migrate"), transaction.atomic(), around():
            charge.delay(1)
    charge.delay(2)
    assert len(vega.find()) == 1


def atomic_on_another_database():
    def is_refused():
        with pytest.raises(SetupError, match='atomic\\(using="orders"\\)'), vega.transaction():
            charge.delay(1)

    with transaction.atomic(using="orders"):
        is_refused()
        with pytest.raises(SetupError, match="not to vega's database"), vega.transaction(connections["orders"]):
            pass
    with transaction.atomic(), transaction.atomic(using="orders"):
        is_refused()
    assert vega.find() == []
    with transaction.atomic(using="orders"), vega.transaction(connections["default"]):
        charge.delay(1)
    assert len(vega.find()) == 1

    for alias in connections:
        settings.DATABASES[alias]["ATOMIC_REQUESTS"] = True
    with transaction.atomic(), transaction.atomic(using="orders"):
        with vega.transaction():
            charge.delay(2)
        with transaction.atomic(using="orders"):
            is_refused()
    assert len(vega.find()) == 2


def a_test_case_on_two_databases():
    class Both(TestCase):
        databases = frozenset({"default", "orders"})

    Both.setUpClass()
    with vega.transaction():
        charge.delay(1)
    Both.tearDownClass()
