"""Scenarios for the project's real database and a running worker. Each runs in a process of its own."""

import asyncio
import os
import tempfile
import threading
import time
from contextlib import closing, suppress

import pytest
from asgiref.sync import async_to_sync
from celery.signals import before_task_publish
from django.db import connection, transaction
from shop import vega

from orders.models import Order
from orders.tasks import awaits_payment, charge, echo, legacy, meet, place
from tests.support.waits import PATIENCE, path, until
from vega_celery import PayloadTooLarge, SetupError, UnknownTask
from vega_celery.runtime import waiters, waking
from vega_celery.runtime.workflows.digests import Digests


def is_written(handle):
    with suppress(UnknownTask):
        return bool(handle.snapshot())
    return False


def commit():
    with transaction.atomic(), vega.transaction():
        orders = [Order.objects.create().id for _ in range(3)]
        single, join = charge.delay(orders[0]), vega.map(charge, orders[1:] * 40)
        assert single.id and not is_written(single)
    assert single.snapshot().state != "idle"
    assert (single.get(PATIENCE), join.get(PATIENCE)) == (1, [1] * 80)
    assert path(single) == ["idle", "queued", "running", "success"]


def rollback():
    with transaction.atomic():
        with vega.transaction():
            handle = charge.delay(Order.objects.create().id)
        transaction.set_rollback(True)
    assert not is_written(handle)


def savepoints():
    with transaction.atomic(), vega.transaction():
        with transaction.atomic():
            released = charge.delay(Order.objects.create().id)
        with suppress(ZeroDivisionError), transaction.atomic():
            undone = charge.delay(Order.objects.create().id)
            raise ZeroDivisionError
        with pytest.raises(UnknownTask):
            charge.apply_async([0], after=undone)
        later = charge.apply_async([Order.objects.create().id], after=released)
    assert (released.get(PATIENCE), later.get(PATIENCE), is_written(undone)) == (1, 1, False)


def no_atomic_around_it():
    with suppress(ZeroDivisionError), vega.transaction():
        order = Order.objects.create()
        undone = charge.delay(order.id)
        raise ZeroDivisionError
    assert not is_written(undone) and not Order.objects.filter(id=order.id).exists()
    with vega.transaction():
        handle = charge.delay(Order.objects.create().id)
    assert handle.get(PATIENCE) == 1


def death_after_the_commit():
    with transaction.atomic(), vega.transaction():
        transaction.on_commit(lambda: os._exit(0))
        charge.apply_async([Order.objects.create().id], task_id="orphan")
    raise AssertionError("it was to die")


def orphan():
    assert vega.handle("orphan").get(PATIENCE) == 1


def plain_start_inside_atomic():
    with transaction.atomic():
        Order.objects.create()
        handle = place.delay()
    assert handle.get(PATIENCE) in ((1,) if connection.vendor == "sqlite" else (0, 1))


def cancel_inside_atomic():
    handle = charge.apply_async([0], countdown=3600)
    with transaction.atomic():
        Order.objects.create()
        if connection.vendor == "sqlite":
            with pytest.raises(SetupError, match="on_commit"):
                handle.cancel()
            transaction.on_commit(handle.cancel)
        else:
            handle.cancel()
    assert handle.snapshot().state == "cancelled"


def another_writer():
    """SQLite refuses at once a transaction that reads before it asks for a lock that another holds."""
    has_written, has_asked = threading.Event(), threading.Event()

    def write():
        with closing(connection), transaction.atomic():
            Order.objects.create()
            has_written.set()
            has_asked.wait(PATIENCE)

    def on_statement(statement):
        if statement.startswith(("UPDATE", "INSERT")):
            has_asked.set()

    vega.find()
    threading.Thread(target=write, daemon=True).start()
    assert has_written.wait(PATIENCE)
    with transaction.atomic():
        if connection.vendor == "sqlite":
            connection.connection.set_trace_callback(on_statement)
        with vega.transaction():
            handle = charge.delay(1_000_000)
    has_asked.set()
    assert handle.get(PATIENCE) == 1


def settings():
    handle = legacy.delay()
    assert handle.get(PATIENCE) == handle.id
    with pytest.raises(PayloadTooLarge, match="5000"):
        charge.delay("x" * 5000)


def two_children():
    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            first = meet.delay(folder, 2)
            until(lambda: os.listdir(folder))
            assert len({meet.delay(folder, 2).get(PATIENCE), first.get(PATIENCE)}) == 2


def another_database():
    vega.migrate()
    with transaction.atomic():
        with pytest.raises(SetupError, match="not to vega's database"), vega.transaction():
            pass
        assert Order.objects.create().id


def workflow():
    digest = Digests("json").of
    assert digest(Order(id=1)) == digest(Order(id=1, is_paid=True)) != digest(Order(id=2))
    handle = awaits_payment.delay("paid")
    until(lambda: handle.snapshot().state == "parked:deps")
    for value, is_undone in (("rolled back", True), ("committed", False)):
        with transaction.atomic(), vega.transaction():
            assert vega.promise("paid").resolve(value) is vega.promise(value).resolve() is None
            transaction.set_rollback(is_undone)
    paid, orders, refusal = handle.get(PATIENCE)
    assert (paid, orders) == ("committed", 1)
    assert "put the atomic() block inside a step" in refusal


def async_view():
    """A receiver sees what a middleware has put on the request's connection, and may use the ORM."""
    seen = []

    def receiver(**_):
        seen.append((getattr(connection, "tenant", None), Order.objects.filter(id=order).count()))

    async def view():
        with pytest.raises(TypeError, match="sync_to_async"):
            await vega.transaction().__aenter__()
        return await asyncio.wait_for(await charge.adelay(order), PATIENCE)

    order, connection.tenant = Order.objects.create().id, "acme"
    before_task_publish.connect(receiver)
    assert (async_to_sync(view)(), seen) == (1, [("acme", 1)])


def woken():
    """With no poll, so that only a notification ends the wait."""
    waiters.LiveWaiter._least_pause = lambda *_, **__: 3600
    waking.pause_after, waking.LONGEST_PAUSE = lambda _: 3600, 3600
    began = time.monotonic()
    assert charge.apply_async([0], countdown=0.5).get(PATIENCE) == 0
    assert time.monotonic() - began < PATIENCE


def narrow_join():
    assert vega.wait_all({"one": charge.s(0), "two": charge.s(0)}, then=echo.s()).get(PATIENCE) == {"one": 0, "two": 0}
