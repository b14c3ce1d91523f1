"""Each way through the lifecycle, as the states that a task's own history records."""

import os
import signal

from celery import Celery

from vega_celery import Vega, current_context
from vega_celery.cli import sandbox

app = Celery("shop")
vega = Vega(app)


@vega.task
def greet():
    return "hello"


@vega.task
def fail():
    raise ValueError("no stock")


@vega.task
def wait():
    current_context().signal.sleep(60)


@vega.task(bind=True)
def retry_once(self):
    if not self.request.retries:
        raise self.retry(countdown=0)


@vega.task
def delegate():
    return greet.apply_async(countdown=0.2)


@vega.task
def crash_once():
    if current_context().attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def tell(story, handle):
    reason = handle.when_cancelled(60)  # waits for the end, and gives None unless that is a cancel
    path = " > ".join(event.state for event in handle.events() if event.state)
    print(f"{story + ':':<27} {path}" + (f" ({reason})" if reason else ""))


with sandbox.worker(app, concurrency=2):
    tell("returns", greet.delay())
    tell("raises", fail.delay())

    running = wait.apply_async(key="printer")
    running.started(60)
    blocked = greet.apply_async(key="printer")
    dependent = greet.apply_async(after=running)
    follower = greet.apply_async(after=blocked)
    running.cancel()
    tell("cancelled while running", running)
    tell("its key is held", blocked)
    tell("after= succeeds", follower)
    tell("after= is cancelled", dependent)

    later = greet.apply_async(countdown=3600)
    later.cancel()
    tell("cancelled before it starts", later)

    tell("retries", retry_once.delay())
    tell("returns a handle", delegate.delay())
    tell("its process is killed", crash_once.delay())
