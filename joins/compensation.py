"""The card is charged, but the stock is gone. The compensation gets each branch's real outcome, and refunds."""

from celery import Celery

from vega_celery import Failure, Vega
from vega_celery.cli import sandbox

app = Celery("shop")
vega = Vega(app)


@vega.task
def charge(order_id):
    return {"payment": f"pay-{order_id}"}


@vega.task
def reserve(order_id):
    raise LookupError("out of stock")


@vega.task
def ship(parts):
    return "shipped"


@vega.task
def refund(outcomes):
    if isinstance(outcomes["charge"], Failure):
        return "nothing to refund"
    return f"refunded {outcomes['charge']['payment']}"


with sandbox.worker(app, concurrency=2):
    order = vega.wait_all({"charge": charge.s(42), "stock": reserve.s(42)}, then=ship.s(), compensate=refund.s())
    sandbox.show(order)
    print("Compensation:", vega.find(name=refund.name)[0].data)
