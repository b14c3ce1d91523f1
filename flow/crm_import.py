"""Three tenants import contacts through one API that allows ten calls a second. The large import holds up nobody."""

import time
from bisect import bisect_right

from celery import Celery

from vega_celery import Vega
from vega_celery.cli import sandbox

app = Celery("crm")
vega = Vega(app)


@vega.task(throttle="10/s", throttle_key="crm", fair_key="{tenant}")
def push_contact(tenant, number):
    time.sleep(0.01)  # the call to the API


def import_contacts(tenant, count):
    return vega.wait_all((push_contact.s(tenant, number) for number in range(count)), label=tenant)


def calls(handle):
    return [branch.snapshot for branch in handle.tree().children]


with sandbox.worker(app, concurrency=2):
    vega.pause("celery")  # as while the API is down
    imports = [import_contacts("acme", 20), import_contacts("bolt", 3), import_contacts("cask", 3)]
    print("While the queue is paused:", *{call.state for it in imports for call in calls(it)})
    vega.unpause("celery")

    for it in imports:
        it.get(60)
    begun = sorted((call.started_at.timestamp(), call.fair_key) for it in imports for call in calls(it))
    print("Order of the calls:", "".join(tenant[0] for _, tenant in begun))
    times = [at for at, _ in begun]
    print("Most calls in one second:", max(bisect_right(times, at + 1) - index for index, at in enumerate(times)))
