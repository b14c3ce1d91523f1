"""Workflows for the tests of commands and pages."""

import re
from contextlib import suppress

from tests.support import probe, until, vega
from tests.support.commands import run
from tests.support.current import workflow
from tests.support.stock import echo, gated
from tests.web.conftest import Page, client_of
from tests.workflows.bodies import do, undo, work
from vega_celery import WaitTimeout, current_context

MODULES = ["tests.workflows.bodies", __name__]


def step(what, **options):
    return current_context().step(do, what, name=what, **options)


@workflow
def order(name):
    ctx = current_context()
    work.apply_async(["reserve"], undo=undo.s()).get()
    step("charge", undo=undo.s())
    ctx.step(lambda: echo.delay("mail").id and None, name="notify")
    with suppress(WaitTimeout):
        vega.promise(f"early {name}").get(timeout=0)
    with suppress(ZeroDivisionError):
        ctx.step(divmod, 1, 0)
    paid = vega.promise(name).get(timeout=86400)
    step("ship")
    return paid


@workflow
def sleeps(seconds=3600, times=1):
    for _ in range(times):
        current_context().sleep(seconds)


@workflow(max_retries=1)
def retries():
    step("first")
    if not probe.notes("retried"):
        probe.note("retried")
        raise retries.retry(countdown=0)
    current_context().sleep(0.05)
    step("second")


@workflow
def deployed(name):
    """Its first step has another name between a "deploy" and a "roll back"."""
    is_new = len(probe.notes("deploy")) > len(probe.notes("roll back"))
    step(f"new {name}" if is_new else f"old {name}", undo=undo.s())
    return vega.promise(name).get()


@workflow
def waits(name, timeout=None):
    return vega.promise(name).get(timeout)


@workflow
def leaves_a_child():
    step("charge", undo=undo.s().set(queue="nobody"))
    gated.delay("deaf", heed=False)
    vega.promise("never").get()


@workflow
def loses_its_value():
    current_context().step(object, name="charge", undo=undo.s())


@workflow
def is_cut_short():
    def charge():
        probe.note("charging")
        probe.hold("charge")

    current_context().step(charge, undo=undo.s())


@workflow
def counts(steps):
    for number in range(steps):
        with suppress(ZeroDivisionError):
            current_context().step(divmod, 1, number - 5)


def waiting(handle, words):
    """The handle, once its workflow waits for something with these words in its name."""
    until(lambda: (it := handle.snapshot().waits_for) and words in it.name, handle.snapshot)
    return handle


def ordered(name):
    """An order that waits for its payment, and whose mail has been sent."""
    handle = waiting(order.delay(name), f"promise {name!r}")
    until(lambda: all(child.snapshot.state.is_final for child in handle.tree().children))
    return handle


def held(name):
    handle = waiting(deployed.delay(name), "promise")
    probe.note("deploy")
    vega.promise(name).resolve("paid")
    until(lambda: handle.snapshot().is_held, handle.snapshot)
    probe.note("roll back")
    return handle


def steady(text):
    """The text with each id as ID, each date as D and each duration as T."""
    text = re.sub(r"\b[0-9a-f]{8}(-[0-9a-f-]{27})?\b", "ID", text)
    text = re.sub(r"\d{4}-\d\d-\d\d [\d:.]+", "D", text)
    return re.sub(r"\b\d[\d.dhm]*[smh]\b", "T", text)


def lines(site, *arguments):
    return [" ".join(line.split()) for line in steady(run(site, *arguments)).splitlines()]


def why(site, task_id):
    return steady(run(site, "why", task_id)).strip()


def page(site, address):
    return Page(client_of(site).get(address))
