"""Tasks that log, and what the tests of logs share."""

import asyncio
import logging
import sys

from celery import signals
from celery.utils.log import get_task_logger

from tests.support import PATIENCE, probe, task, until
from vega_celery.worker.logs import writer

log = logging.getLogger("shop")
task_log = get_task_logger("shop_tasks")


@task
def says(*messages, gate=None, fails=False):
    """Logs the messages. With a gate, it then waits, and logs the gate's name."""
    for message in messages:
        log.info("%s", message)
    if gate is not None:
        probe.hold(gate)
        log.info(gate)
    if fails:
        raise ValueError("it broke")


@task
def counts(*stops, width=0):
    """Logs the numbers up to the last stop. At each other stop it waits for the gate of that name."""
    for number in range(stops[-1]):
        if number in stops:
            probe.hold(str(number))
        log.info("%d%s", number, " " * width)


@task
async def takes_turns(name, others):
    async def say(what):
        task_log.info("%s %s", name, what)

    await asyncio.create_task(say("begins"))
    probe.note("begun")
    probe.noted("begun", others)
    await asyncio.to_thread(task_log.info, "%s ends", name)


def messages(handle):
    return [line.message for line in handle.logs()]


def ended(handle):
    handle.get(PATIENCE, propagate=False)
    return handle


def has_logged(handle, message):
    until(lambda: message in messages(handle), lambda: f"{message!r} in {messages(handle)}")


def assert_apart(size=3):
    """Bodies that run at once each get their own lines."""
    handles = [takes_turns.delay(number, size) for number in range(size)]
    for number, handle in enumerate(handles):
        has_logged(handle, f"{number} ends")
        assert messages(handle) == [f"{number} begins", f"{number} ends"]


def announce_readiness():
    """A prelude for a worker at WARNING, which would not say that it is ready."""
    signals.worker_ready.connect(lambda **_: print(" ready.", file=sys.__stderr__, flush=True), weak=False)


def be_patient():
    """A prelude: lines are in before the outcome, however busy the machine is."""
    announce_readiness()
    writer._OUTCOME_PATIENCE = PATIENCE
