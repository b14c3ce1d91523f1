"""What a user runs with `manage.py test`. There is no worker."""

import io
import json

from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.test import TestCase, TransactionTestCase, override_settings
from shop import vega

from orders.models import Order
from orders.tasks import charge, place
from vega_celery import PayloadTooLarge
from vega_celery.testing import isolated


class InATransaction(TestCase):
    def test_the_database_has_what_migrate_left(self):
        self.assertTrue(Order.objects.filter(id=1_000_000).exists())

    @override_settings(CELERY_TASK_ALWAYS_EAGER=True)
    def test_eager_tasks_see_the_rows_of_the_test(self):
        order = Order.objects.create()
        with vega.transaction():
            self.assertEqual(vega.wait_all([charge.s(order.id), place.s()]).get(), [1, 1])

    def test_drained_tasks_wait_for_the_commit(self):
        with isolated() as runtime:
            with self.captureOnCommitCallbacks(execute=True), vega.transaction():
                handle = charge.delay(Order.objects.create().id)
                with transaction.atomic():
                    charge.delay(0)
                    transaction.set_rollback(True)
                self.assertEqual(runtime.drain(), 0)
            self.assertEqual((runtime.drain(), handle.get()), (1, 1))

    def test_a_plain_start_does_not_wait_for_the_transaction_of_the_test(self):
        self.assertTrue(charge.delay(Order.objects.create().id).id)


class Committing(TransactionTestCase):
    def test_the_store_follows_the_test_database(self):
        with transaction.atomic(), vega.transaction():
            handle = charge.apply_async([1], label="from a test")
        self.assertEqual(handle.snapshot().state, "queued")
        if connection.vendor != "sqlite" or not connection.is_in_memory_db():
            with connection.cursor() as cursor:
                cursor.execute("SELECT state FROM vega_tasks WHERE id = %s", [handle.id])
                self.assertEqual(cursor.fetchall(), [("queued",)])

    def test_settings_can_be_overridden(self):
        charge.delay("x" * 1000)
        with override_settings(CELERY_VEGA_MAX_PAYLOAD_BYTES=500), self.assertRaises(PayloadTooLarge):
            charge.delay("x" * 1000)
        charge.delay("x" * 1000)

    @override_settings(CELERY_TASK_ALWAYS_EAGER=True)
    def test_an_eager_block_is_atomic_too(self):
        with self.assertRaises(ZeroDivisionError), vega.transaction():
            order = Order.objects.create()
            raise ZeroDivisionError
        self.assertFalse(Order.objects.filter(id=order.id).exists())

    def test_the_command_can_be_called(self):
        handle, out = charge.delay(1), io.StringIO()
        call_command("vega", "show", handle.id, "--json", stdout=out)
        self.assertEqual(json.loads(out.getvalue())["id"], handle.id)
        with self.assertRaisesMessage(CommandError, "no-such-task"):
            call_command("vega", "cancel", "no-such-task")
