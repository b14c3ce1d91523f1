import os
import time
from pathlib import Path

import celery
from django.db import transaction
from shop import vega

from orders.models import Order
from vega_celery import current_context, shared_task, shared_workflow


@shared_task
def charge(order_id):
    return Order.objects.filter(id=order_id).update(is_paid=True)


@shared_task
def echo(value):
    return value


@shared_task
def place():
    with transaction.atomic():
        return charge.delay(Order.objects.create().id)


@vega.task
def meet(folder, how_many):
    """Returns once that many processes have each queried Django's database."""
    Order.objects.count()
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < how_many:
        current_context().signal.raise_if_aborted()
        time.sleep(0.01)
    return os.getpid()


@celery.shared_task
def legacy():
    return current_context().id


@celery.signals.worker_init.connect
def query_during_start_up(**_):
    Order.objects.count()
    vega.find()


@shared_workflow
def awaits_payment(name):
    ctx = current_context()
    order_id = ctx.step(lambda: Order.objects.create().id)
    try:
        with transaction.atomic():
            ctx.now()
    except RuntimeError as refusal:
        return [vega.promise(name).get(), Order.objects.filter(id__in=[order_id, order_id + 1]).count(), str(refusal)]
