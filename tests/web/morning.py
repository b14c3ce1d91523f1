"""A store after a bad deploy, with names and errors as long as real ones. The test itself plays the worker."""

from types import SimpleNamespace

from celery.exceptions import Retry

from tests.support import by_hand, task, vega
from tests.support.joined import child
from tests.support.stock import echo
from vega_celery.runtime import ambient
from vega_celery.worker import endings

MODULE = "acme_commerce.fulfilment.integrations.payment_providers.tasks"
LABEL = "Order 2027-000412 for Émilie Müller-Lüdenscheidt"
ERROR = (
    "HTTPSConnectionPool(host='payments.eu-central-1.acme-commerce.example', port=443): "
    "Max retries exceeded with url: /v2/customers/cus_9s6XKzkNRiz8i3/payment_intents (read timeout)"
)
QUEUE = "payments-eu-central-high-priority"


def nothing(*_):
    pass


def named(name):
    return task(name=f"{MODULE}.{name}", queue=QUEUE)(nothing)


fulfil, charge, reserve, refund = map(
    named, ["fulfil_customer_order", "capture_authorised_payment", "reserve_warehouse_stock", "refund_captured_payment"]
)


def timed_out():
    try:
        raise ConnectionError(ERROR)
    except ConnectionError as error:
        return error


def failed_order(label=LABEL):
    with by_hand.body_of(claim := by_hand.claim(order := fulfil.apply_async([412], label=label))):
        branches = {"payment": charge.s(412, "EUR"), "stock": reserve.s(412)}
        join = vega.wait_all(branches, compensate=refund.s())
    by_hand.follow(claim, join)
    by_hand.succeed(by_hand.claim(child(join, 1)), {"warehouse": "Duisburg-Rheinhausen", "lines": list(range(40))})
    with by_hand.body_of(claim := by_hand.claim(payment := child(join, 0))):
        by_hand.end(claim, endings.of_exception(ambient.current().attempt, Retry(exc=timed_out(), when=0)))
    by_hand.fail(by_hand.claim_again(payment), timed_out())
    by_hand.succeed(by_hand.claim(child(join, 2)))
    return SimpleNamespace(order=order, join=join, payment=payment)


def fill():
    """The worker serves no queue, so it is as if the worker of the one running task had died."""
    by_hand.report_for_duty()
    for number in range(55):
        echo.apply_async(key=f"crm-sync:tenant-{number}:contacts", queue="crm")
    failed = failed_order()
    failed.running = reserve.apply_async(label=LABEL)
    by_hand.claim(failed.running)
    return failed
