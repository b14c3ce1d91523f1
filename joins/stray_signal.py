"""A join is dispatched once. A branch that comes late, or is delivered twice, changes nothing and is recorded."""

import multiprocessing

from celery import Celery

from vega_celery import Vega
from vega_celery.cli import sandbox

app = Celery("auction")
vega = Vega(app)


announced = multiprocessing.Event()


@vega.task
def bid(bidder):
    if bidder == "late":
        announced.wait(60)
    return bidder


@vega.task
def announce(winner):
    return f"sold to the {winner} bidder"


def strays(join):
    return [event for event in join.events() if event.type == "join:redundant"]


with sandbox.worker(app, concurrency=2):
    auction = vega.wait_one({"early": bid.s("early"), "late": bid.s("late")}, then=announce.s())
    print("Result:", auction.get(60))
    branches = {node.snapshot.id: node.snapshot.branch for node in auction.tree().children}

    announced.set()
    sandbox.until(lambda: len(strays(auction)) == 1)

    # The winner's message again, as a broker may deliver it after a network fault.
    app.send_task(bid.name, ("early",), task_id=next(iter(branches)))
    sandbox.until(lambda: len(strays(auction)) == 2)

    for event in strays(auction):
        print(f"{event.type}: {event.reason}, from the {branches[event.cause_id]} bidder")
    print("Runs of announce:", auction.snapshot().attempt)
    sandbox.show(auction)
