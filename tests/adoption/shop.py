"""An app before and after it adopts Vega. Run as a program, it is the old release, with no vega_celery at all."""

import json
import os
import sys

from celery import Celery


def work(self, name, queues=(), countdown=0):
    """Notes each run, and retries once through each of `queues`."""
    release = "new" if hasattr(self.app, "vega") else "old"
    with open(os.path.join(self.app.conf.shop_notes, f"note-{name}"), "a") as notes:
        notes.write(json.dumps([self.request.retries, release]) + "\n")
    if self.request.retries < len(queues):
        raise self.retry(countdown=countdown, queue=queues[self.request.retries])
    return name


def collect(self, *values):
    return list(values)


def old_release(conf):
    app = Celery("shop", set_as_current=False)
    app.conf.update(conf)
    for function in (work, collect):
        app.task(name=f"shop.{function.__name__}", bind=True, max_retries=None, shared=False)(function)
    return app


def new_release(conf):
    from vega_celery import Vega

    app = old_release(conf)
    app.conf.vega_track = ["shop.*"]
    Vega(app)
    return app


if __name__ == "__main__":
    sys.modules["vega_celery"] = None  # as if it were not installed, also for Celery's plugins
    old_release(json.loads(sys.argv[1])).start(sys.argv[2:])
