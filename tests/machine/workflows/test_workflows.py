"""Drives real workflow bodies and the real store, and compares both with the model at each stop."""

import pytest

from tests.machine import base, searching
from tests.machine.workflows import stretches
from tests.machine.workflows.machine import Machine
from tests.machine.workflows.workers import ALL_THE_WAY
from tests.support import vega
from vega_celery.calls import transaction
from vega_celery.settle.attempts import How
from vega_celery.store import unit_of_work

CONF = {"vega_lease_seconds": base.HOUR}


@pytest.fixture
def store(bare, monkeypatch):
    monkeypatch.setattr(transaction, "_poll", lambda *_: None)  # a move admits what a caller has committed
    bare.modules.append(stretches.__name__)
    bare.configure()
    vega.runtime.has_broker = False


@pytest.mark.parametrize(("budget", "examples"), [(unit_of_work.BUDGET, 5), (1, 3)], ids=["whole", "deferred"])
def test_workflows_agree_with_the_model(store, monkeypatch, budget, examples):
    monkeypatch.setattr(unit_of_work, "BUDGET", budget)
    searching.search(Machine, examples)


def program(*calls, retries=0):
    return {"calls": list(calls), "retries": retries}


STEP = {"kind": "step", "has_undo": False}
START = {"kind": "start", "has_undo": False, "program": None}
WAIT = {"kind": "wait", "start": 0, "timeout": None}
TIMES_OUT = WAIT | {"timeout": base.HOUR, "is_caught": True}
RUN, RESUME, CANCEL = ("begin_a_stretch", 0, None, ALL_THE_WAY, ()), ("resume", 0), ("cancel_in_a_stretch", 0)
LOSE = ("lose_a_stretch", 0, False)
GO_ON_UNTOLD = ("go_on", 0, ALL_THE_WAY, (), False)


def run_for(stops):
    return "begin_a_stretch", 0, None, stops, ()


def fail_at(*indexes):
    return "begin_a_stretch", 0, None, ALL_THE_WAY, indexes


FALLS_BACK = ("start", program(STEP | {"is_caught": True}, STEP, STEP), None)
RACES = {
    "a cancel before a fallback is reused": [
        *(FALLS_BACK, fail_at(0, 2)),
        *(RESUME, run_for(1), CANCEL, LOSE),
    ],
    "a fallback that is cut short": [FALLS_BACK, ("begin_a_stretch", 0, None, 3, {0}), CANCEL, LOSE],
    "a cancel between a start and its wait": [("start", program(START, WAIT), None), run_for(1), CANCEL, GO_ON_UNTOLD],
    "a cancel just before a success is reused": [
        *(("start", program(START, WAIT, STEP), None), RUN, ("begin_a_task", 0, How.RETURNED), fail_at(2)),
        *(RESUME, run_for(0), CANCEL, GO_ON_UNTOLD),
    ],
    "two losses between a wait and its park": [
        ("start", program(START, WAIT), None),
        *(run_for(2), LOSE, run_for(1), LOSE),
    ],
    "a step after a start that a resume makes anew": [
        ("start", program(START | {"has_undo": True}, TIMES_OUT, STEP, WAIT | {"timeout": 0}, retries=1), None),
        *(RUN, ("reach_a_timer", 0), RUN, RUN, RESUME, RUN),
    ],
    "a retry while a child's undo is resumed": [
        ("start", program(START | {"program": program(STEP | {"has_undo": True}, STEP)}, WAIT, retries=1), None),
        *(RUN, fail_at(1), ("begin_a_task", 0, How.RAISED), RESUME, RUN, RUN),
    ],
}


@pytest.mark.parametrize("race", RACES)
def test_races_that_a_short_search_seldom_draws(store, race):
    """The machine's end resumes what has failed, and runs all to rest."""
    machine = Machine()
    try:
        for name, *arguments in RACES[race]:
            getattr(machine, name)(*arguments)
            machine.agrees_with_the_model()
    finally:
        machine.teardown()
