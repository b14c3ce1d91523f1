"""A loop of ten steps loses its worker to `kill -9` in step 8. A new worker goes on from that step."""

import multiprocessing
import time

from celery import Celery

from vega_celery import Vega, current_context
from vega_celery.cli import sandbox

app = Celery("archive")
vega = Vega(app)

PAGES = range(1, 11)
# The outside world, by page. It has no lock, which a killed process could leave held.
begun, finished = multiprocessing.RawArray("i", 11), multiprocessing.RawArray("i", 11)


@vega.workflow
def import_pages():
    ctx = current_context()
    return sum(ctx.step(import_page, page, name=f"page {page}") for page in PAGES)


def import_page(page):
    begun[page] += 1
    if page == 8 and begun[page] == 1:
        time.sleep(60)  # the kill comes here
    finished[page] += 1
    return 100


def tell():
    for title, counts in (("Step", PAGES), ("Times begun", begun[1:]), ("Times finished", finished[1:])):
        print(f"{title:<15}", *(f"{count:>2}" for count in counts))


# A silent worker's tasks are taken over when its lease runs out, which takes 15 s by default.
with sandbox.worker(app, concurrency=1, lease_seconds=2) as worker:
    run = import_pages.delay()
    sandbox.until(lambda: begun[8])
    worker.kill()  # SIGKILL, to the worker's main process and its pool
    print("The worker is killed:")
    tell()

    worker.start()
    print(f"\nA new worker has finished the run, with {run.get(60)} rows:")
    tell()
    sandbox.show(run)
