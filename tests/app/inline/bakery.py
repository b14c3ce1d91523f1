"""An app as a user would write it, for tests that need no broker and no worker."""

import asyncio

from celery import Celery

from vega_celery import Vega, current_context

app = Celery("bakery", broker="memory://", backend="cache+memory://", set_as_current=False)
vega = Vega(app, "sqlite:////no/such/folder/store.sqlite3")
log = []


@vega.task
def add(one, other):
    return one + other


@vega.task
def total(values):
    return sum(values)


@vega.task
def note(value=None):
    log.append(value)
    return value


@vega.task
def fail(*_):
    raise ValueError("burnt")


@vega.task
def call(name, *args):
    """Runs whatever the test has put in `bodies`."""
    return bodies[name](*args)


bodies = {}


def starting(body, **options):
    bodies[body.__name__] = body
    return call.apply_async([body.__name__], **options)


@vega.task(bind=True, max_retries=2)
def flaky(self, works_on, countdown=60):
    log.append((current_context().attempt, self.request.retries))
    if current_context().attempt < works_on:
        raise self.retry(exc=ConnectionError("down"), countdown=countdown)
    return "worked"


@vega.task
async def doubled(number):
    await asyncio.sleep(0)
    return number * 2


@app.task(shared=False)
def untracked(value):
    log.append(("untracked", value))
    return value


@app.task(shared=False)
def errback(request, error, traceback):
    log.append(("errback", repr(error)))
