"""The machine of `test_workflows.py`, with throttles, fair keys and pauses."""

import pytest
from hypothesis import strategies as st

from tests.machine import searching
from tests.machine.flow import Flow
from tests.machine.workflows import machine, test_workflows
from tests.machine.workflows.test_workflows import store  # noqa: F401
from vega_celery.store.claims import Claimant

CONF = test_workflows.CONF

_throttles = st.sampled_from([None, "1/1000s", "1/1000s", "2/1000s"])
_fair_keys = st.sampled_from([None, "f", "g"])


class Machine(Flow, machine.Machine):
    def flow_options(self):
        return {"throttle": self.data.draw(_throttles), "fair_key": self.data.draw(_fair_keys)}

    def stored_rows(self):
        self.read_rows()
        return list(self.rows.values())

    def passes_the_gate(self, task):
        """If it does, the caller goes on to claim it, and fails if the store refuses."""
        row = self.rows[task.id]
        assert bool(row.is_waking) == task.is_waking
        assert task.parent is None or row.fair_key == self.rows[task.parent.id].fair_key
        if is_allowed := self.gate.allows(row):
            self.gate.judge_claim(row, is_granted=True)
        else:
            self.tell(task, "is refused")
            self.send_to_the_gate(row, row.epoch, Claimant("refused", "x", "x"))
        return is_allowed


@pytest.mark.usefixtures("store")
def test_workflows_under_flow_control_agree_with_the_model():
    searching.search(Machine, 2)
