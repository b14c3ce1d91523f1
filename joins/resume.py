"""A run fails while the carrier is down. Resuming it reuses the charge, and runs only what is left."""

import multiprocessing

from celery import Celery

from vega_celery import Vega
from vega_celery.cli import sandbox

app = Celery("shop")
vega = Vega(app)


charges = multiprocessing.Value("i", 0)  # the outside world
carrier_is_up = multiprocessing.Event()


@vega.task
def fulfil(order_id):
    return vega.wait_all({"charge": charge.s(order_id), "label": book_carrier.s(order_id)}, then=confirm.s())


@vega.task
def charge(order_id):
    charges.value += 1
    return f"pay-{order_id}"


@vega.task
def book_carrier(order_id):
    if not carrier_is_up.is_set():
        raise ConnectionError("the carrier is down")
    return f"parcel-{order_id}"


@vega.task
def confirm(parts):
    return f"{parts['charge']}, {parts['label']}"


with sandbox.worker(app, concurrency=2):
    print("The first run:")
    first = fulfil.delay(42)
    sandbox.show(first)

    carrier_is_up.set()
    second = first.resume()  # or `vega resume ID`
    print("\nResumed:", second.get(60))
    sandbox.show(second)
    print("Times the card was charged:", charges.value)
