"""What a replay compares in each kind of call, and what it lets pass."""

import threading

import pytest

from tests.support import PATIENCE, probe
from tests.support.current import vega, workflow
from tests.support.stock import echo, record
from tests.workflows.bodies import do, effects, held, parked
from vega_celery import ReplayMismatch, current_context

MODULES = ["tests.workflows.bodies"]


def charge(client, cents):
    return do("charge")


def bill(client, cents):
    return do("bill")


def waits_for_one_of_two(ctx, is_new):
    return [echo.delay(1), echo.delay(1)][is_new].get()


DIFFERENT = {
    "a start's name": lambda ctx, is_new: (record if is_new else echo).delay(1).get(),
    "a start's argument": lambda ctx, is_new: echo.delay(is_new).get(),
    "a start's keyword": lambda ctx, is_new: echo.delay(value=is_new).get(),
    "a join's branch": lambda ctx, is_new: vega.wait_all([echo.s(is_new)]).get(),
    "a step's name": lambda ctx, is_new: ctx.step(bill if is_new else charge, None, 1),
    "a step's keyword": lambda ctx, is_new: ctx.step(charge, threading.Lock(), cents=is_new),
    "a wait's child": waits_for_one_of_two,
    "a wait's promise": lambda ctx, is_new: vega.promise(f"decided {is_new}").get(),
}
ALIKE = {
    "an object": lambda ctx, is_new: ctx.step(charge, threading.Lock() if is_new else threading.Event(), 1),
    "a named step's function": lambda ctx, is_new: ctx.step(bill if is_new else charge, None, 1, name="pay"),
}


@workflow
def changes(case):
    ctx = current_context()
    value = (DIFFERENT | ALIKE)[case](ctx, bool(probe.notes("deploy")))
    probe.note("passed")
    vega.promise(ctx.id).get()
    return value


def replayed_after_a_deploy(case):
    vega.promise("decided False").resolve()
    handle = changes.delay(case)
    probe.noted("passed")
    parked(handle)
    probe.note("deploy")
    vega.promise(handle.id).resolve()
    return handle


@pytest.mark.parametrize("case", DIFFERENT)
def test_a_call_that_differs_in_one_part_holds_the_run(site, case):
    handle = replayed_after_a_deploy(case)
    assert isinstance(held(handle), ReplayMismatch)
    assert (len(probe.notes("passed")), probe.notes("record")) == (1, [])
    assert effects() == (["charge"] if "step" in case else [])


@pytest.mark.parametrize("case", ALIKE)
def test_a_step_is_the_same_while_its_name_and_what_can_be_serialised_are(site, case):
    assert (replayed_after_a_deploy(case).get(PATIENCE), effects()) == ("charge 1", ["charge"])
