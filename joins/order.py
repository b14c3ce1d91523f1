"""Charge, stock and shipping run at once, then the invoice. No process waits for them: the join is a row."""

from celery import Celery

from vega_celery import Vega
from vega_celery.cli import sandbox

app = Celery("shop")
vega = Vega(app)


@vega.task
def fulfil(order_id):
    return vega.wait_all(
        {"charge": charge.s(order_id), "stock": check_stock.s(order_id), "shipping": quote.s(order_id)},
        then=print_invoice.s(),
    )


@vega.task
def charge(order_id):
    return 59.00


@vega.task
def check_stock(order_id):
    return 12


@vega.task
def quote(order_id):
    return 4.50


@vega.task
def print_invoice(parts):  # a dict in, so a dict out
    return f"{parts['stock']} items, ${parts['charge'] + parts['shipping']:.2f}"


with sandbox.worker(app, concurrency=1):
    order = fulfil.apply_async((42,), label="order 42")
    print("Invoice, from a worker with one process:", order.get(60))
    sandbox.show(order)
