"""The machine of `test_machine.py`, with throttles, fair keys and pauses."""

import pytest
from hypothesis import strategies as st

from tests.machine import searching, test_machine
from tests.machine.calls import NOWHERE
from tests.machine.flow import A_PERIOD, QUEUES, TICK, Flow
from tests.machine.test_machine import store  # noqa: F401
from vega_celery.settle.attempts import How
from vega_celery.store import unit_of_work

CONF = test_machine.CONF

_throttles = st.sampled_from(
    [
        *[{}] * 3,
        *[{"throttle": "1/1000s", "throttle_key": "one rate"}] * 2,
        *({"throttle": rate, "throttle_key": "several rates"} for rate in ("2/1000s", "2/1000s", "3/2100s")),
    ]
)
_fair_keys = st.sampled_from([{}, {}, {}, {"fair_key": "f"}, {"fair_key": "f"}, {"fair_key": "g"}])
_queues = st.sampled_from([{}] * 5 + [{"queue": QUEUES[1]}])


class Machine(Flow, test_machine.Machine):
    def flow_options(self):
        throttle, fair_key, queue = self.data.draw(st.tuples(_throttles, _fair_keys, _queues))
        return throttle | fair_key | queue

    def stored_rows(self):
        return list(self.rows().values())

    def deliver(self, row, epoch, by):
        return self.send_to_the_gate(row, epoch, by)

    def judge_claim(self, row, is_granted):
        self.gate.judge_claim(row, is_granted)


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize(("budget", "examples"), [(unit_of_work.BUDGET, 2), (1, 2)], ids=["whole", "deferred"])
def test_flow_control_agrees_with_the_model(monkeypatch, budget, examples):
    monkeypatch.setattr(unit_of_work, "BUDGET", budget)
    searching.search(Machine, examples)


class Scripted(Machine):
    options = None

    def flow_options(self):
        return self.options

    def give(self, options):
        self.options = options


def start(count, **options):
    return [("give", options), *[("start", NOWHERE, {}, {})] * count]


def map_of(size, **options):
    flags = {"cancel_rest": False, "has_then": False, "compensates": False}
    return [("give", options), ("map", NOWHERE, {}, {}, flags, size, None, {}, 0)]


PAUSE, UNPAUSE, RELEASE = ("pause", "celery"), ("unpause", False), ("release_after", TICK)
CLAIM, RUN, BACK_UP = ("claim", 0, "x"), ("run", 0, How.RETURNED, 0, False), ("back_up", 0)
CASES = {
    "lines that wait for a throttle and for a turn": [
        *(PAUSE, *start(2, throttle="1/1000s"), *start(2, fair_key="f"), UNPAUSE, RUN, RELEASE),
    ],
    "two keys take turns": [*start(5, fair_key="f"), *start(2, fair_key="g"), *[RUN, RELEASE] * 4],
    "a newcomer finds a free place and a line": [*start(2, fair_key="f"), CLAIM, *start(1, fair_key="f")],
    "a backup takes the room of a message": [
        *(*map_of(3, throttle="2/1000s"), CLAIM, BACK_UP, CLAIM, ("release_after", A_PERIOD), CLAIM, CLAIM, BACK_UP),
    ],
    "a pause meets a message and a parcel": [
        *(*start(1), *map_of(4), ("claim_part_of_a_parcel", 0, 2), PAUSE, CLAIM),
        *(("claim_part_of_a_parcel", 0, 2), ("give_back", 0, 1), ("cancel", 0), BACK_UP, ("unpause", True), RELEASE),
    ],
}


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize("case", CASES)
def test_cases_that_a_short_search_seldom_draws(case):
    machine = Scripted()
    try:
        for name, *arguments in CASES[case]:
            getattr(machine, name)(*arguments)
            machine.agrees_with_the_model()
            machine.keeps_the_gates_promises()
    finally:
        machine.teardown()
