"""A cancel kills nothing. A loop that checks its signal stops, and one that does not ends with its real outcome."""

import multiprocessing
import time

from celery import Celery

from vega_celery import Vega, current_context
from vega_celery.cli import sandbox

app = Celery("press")
vega = Vega(app)


cancel_sent = multiprocessing.Event()


@vega.task
def checks(pages):
    ctx = current_context()
    for page in range(pages):
        ctx.signal.raise_if_aborted()
        ctx.progress(page, pages, "pages")
        time.sleep(0.01)


@vega.task
def never_checks(pages):
    for _ in range(pages):
        cancel_sent.wait(60)  # only makes sure that the cancel finds this loop running
        time.sleep(0.01)
    return f"printed all {pages} pages"


with sandbox.worker(app, concurrency=2):
    handles = [checks.delay(10_000), never_checks.delay(30)]
    for handle in handles:
        handle.started(60)
        print(f"cancel() on {handle.snapshot().name}: {handle.cancel()}")
    cancel_sent.set()
    for handle in handles:
        sandbox.show(handle)
