"""P starts A and B, and A starts A1 and A2. Three interventions, each while all five are running."""

import multiprocessing

from celery import Celery

from vega_celery import Vega, current_context
from vega_celery.cli import sandbox

app = Celery("tree")
vega = Vega(app)


CHILDREN = {"P": ["A", "B"], "A": ["A1", "A2"]}
told = {name: multiprocessing.Event() for name in ("finish", "raise")}  # how this script steers the bodies


@vega.task
def node(name):
    for child in CHILDREN.get(name, []):
        node.apply_async((child,), label=child)  # its parent is this task
    while not (name in ("P", "B") and told["finish"].is_set()):
        if name == "P" and told["raise"].is_set():
            raise RuntimeError("P broke")
        current_context().signal.sleep(0.05)


def start(story):
    print(f"\n{story}")
    for event in told.values():
        event.clear()
    p = node.apply_async(("P",), label="P")
    sandbox.until(lambda: len(vega.find(state="running")) == 5)
    return p


with sandbox.worker(app):
    p = start("Cancel P: the cancel reaches all four below it.")
    p.cancel()
    sandbox.show(p)

    p = start("Cancel A: nothing travels upward or sideways.")
    vega.handle(vega.find(label="A", state="running")[0].id).cancel()
    told["finish"].set()
    sandbox.show(p)

    p = start("P raises: a failure cancels what is below it too.")
    told["raise"].set()
    sandbox.show(p)
