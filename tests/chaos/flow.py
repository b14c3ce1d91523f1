"""Flow control in the chaos run: throttles and fair keys for the work, and pauses of its queue."""

import threading
import time

from tests.chaos import workload
from vega_celery.runtime.outages import through_outage

QUEUE = "celery"
RATES = {"leaves": (4, 0.5), "items": (10, 0.5), "workflows": (2, 0.5)}
"""By throttle key, a count and its seconds. Each is below what a burst of work asks for, and far above the average."""
TENANTS = 5
_WIDEST_THROTTLED = 100


def add_to_tree(random, root):
    """The root's fair key is inherited by all below it. Large maps get nothing, since they would lengthen the run."""
    if len(root.get("branches", ())) >= workload.KEYED[0]:
        return
    if "branches" in root:
        root["flow"] = _fair_key(random, 0.12)
    for spec in workload.walk(root):
        if spec.get("kind") == "map":
            is_throttled = len(spec["branches"]) <= _WIDEST_THROTTLED and random.random() < 0.3
            spec["item_flow"] = _throttle("items", is_throttled) | _fair_key(random, 0.15)
        elif "options" in spec:
            spec["options"] |= _throttle("leaves", random.random() < 0.04) | _fair_key(random, 0.04)


def for_workflow(random):
    return _throttle("workflows", random.random() < 0.4) | _fair_key(random, 0.2)


def _throttle(key, is_wanted):
    return {"throttle": "{}/{}s".format(*RATES[key]), "throttle_key": key} if is_wanted else {}


def _fair_key(random, share):
    return {"fair_key": f"tenant-{random.randrange(TENANTS)}"} if random.random() < share else {}


class Pauser(threading.Thread):
    """Pauses the queue now and then, whatever fault is under way."""

    def __init__(self, site, random):
        super().__init__(daemon=True)
        self.site, self.random = site, random
        self.pauses = []  # each from when `pause` had returned until `unpause` was called
        self.done, self.error = threading.Event(), None

    def run(self):
        try:
            while not self.done.wait(self.random.uniform(8, 16)):
                through_outage(lambda: self.site.vega.pause(QUEUE))
                began = time.time()
                self.done.wait(self.random.uniform(0.2, 0.6))
                self.pauses.append((began, time.time()))
                through_outage(lambda: self.site.vega.unpause(QUEUE))
        except BaseException as error:
            self.error = error

    def finish(self):
        self.done.set()
        self.join()
        if self.error is not None:
            raise self.error
