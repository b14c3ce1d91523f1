"""A branch that a condition skips cannot starve a join, whether the caller or the branch itself decides."""

from celery import Celery

from vega_celery import Vega
from vega_celery.cli import sandbox

app = Celery("shop")
vega = Vega(app)


@vega.task
def fulfil(country, is_gift):
    branches = {"box": pack.s(), "customs": customs.s(country)}
    if is_gift:  # known at the call: the join waits only for the branches that it is given
        branches["wrap"] = wrap.s()
    return vega.wait_all(branches, then=send.s())


@vega.task
def customs(country):
    if country == "home":  # known only as it runs: returning early is an arrival like any other
        return None
    return declare.delay(country)


@vega.task
def declare(country):
    return f"a form for {country}"


@vega.task
def pack():
    return "a box"


@vega.task
def wrap():
    return "a ribbon"


@vega.task
def send(parts):
    return ", ".join(part for part in parts.values() if part is not None)


with sandbox.worker(app, concurrency=2):
    gift = fulfil.delay("Norway", is_gift=True)
    print("A gift for abroad:", gift.get(60))
    sandbox.show(gift)

    local = fulfil.delay("home", is_gift=False)
    print("\nA plain order at home:", local.get(60))
    sandbox.show(local)
