"""An order waits for its payment, and holds no worker. If it ends without success, its work is undone, latest first."""

import multiprocessing

from celery import Celery

from vega_celery import Vega, WaitTimeout, current_context
from vega_celery.cli import sandbox

app = Celery("shop")
vega = Vega(app)

DAY = 0.5  # seconds, for timedelta(days=1)
world = multiprocessing.SimpleQueue()  # what was done outside, in order


@vega.workflow
def order(order_id, address):
    ctx = current_context()
    reserve.apply_async([order_id], undo=release.s()).get()  # parks until the task has ended

    payment = vega.promise(f"paid-{order_id}")
    try:
        card = payment.get(timeout=DAY)
    except WaitTimeout:
        ctx.step(remind, order_id)  # runs here, and is recorded
        card = payment.get(timeout=100 * DAY)

    ctx.step(charge, card, undo=refund.s())
    return ship.delay(address).get()


@vega.task
def reserve(order_id):
    world.put("reserved")
    return f"shelf-{order_id}"


@vega.task
def release(reservation):  # an undo gets the value of the call that it undoes
    world.put(f"released {reservation}")


def remind(order_id):
    world.put("reminded")


def charge(card):
    world.put("charged")
    return f"payment by {card}"


@vega.task
def refund(payment):
    world.put(f"refunded {payment}")


@vega.task
def ship(address):
    if address == "Atlantis":
        raise LookupError(f"no carrier goes to {address}")
    world.put("shipped")
    return f"a parcel to {address}"


def follow(until):
    """Prints what is done outside, up to the line that begins with `until`."""
    line = ""
    while not line.startswith(until):
        sandbox.until(lambda: not world.empty())
        print(f"- {(line := world.get())}")


with sandbox.worker(app, concurrency=1):
    print("The customer pays after a reminder:")
    late = order.delay(42, "Oslo")
    follow(until="reminded")
    vega.promise("paid-42").resolve("Visa")  # in the webhook
    follow(until="shipped")
    sandbox.show(late)

    print("\nThe customer pays at once, but the parcel cannot be sent:")
    vega.promise("paid-43").resolve("Amex")  # a promise may be resolved before anybody waits
    doomed = order.delay(43, "Atlantis")
    follow(until="released")
    sandbox.show(doomed)
