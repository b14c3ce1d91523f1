"""Tasks that many tests need. Every site has them."""

import os
import signal

from tests.support import probe, task
from vega_celery import current_context


@task
def echo(value=None):
    return value


@task
def add(one, other):
    return one + other


@task
def fail(message="it broke"):
    raise ValueError(message)


@task
def record(value=None, name="record"):
    """Notes the value under `name`, and returns it."""
    probe.note(name, value)
    return value


@task
def record_failed(task_id):
    """An errback that is sent as a task. Celery 5.6 calls one that could take more arguments in place."""
    probe.note("errback", task_id)


@task
def gated(name, value=None, heed=True, fails=False):
    """Notes its attempt's number under `name`, and waits for the gate `name`. Then returns `value`, or its name."""
    probe.note(name, current_context().attempt)
    probe.hold(name, heed)
    if fails:
        raise ValueError(f"{name} broke")
    return name if value is None else value


@task
def die(name, times=1):
    """Kills its own process on its first `times` runs."""
    probe.note(name, current_context().attempt)
    if len(probe.notes(name)) <= times:
        os.kill(os.getpid(), signal.SIGKILL)
    return name
