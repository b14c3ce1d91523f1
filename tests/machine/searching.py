"""Runs a machine: seeded and short, unless `VEGA_MACHINE_EXAMPLES` asks for a random search."""

import os

from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test

EXAMPLES = os.environ.get("VEGA_MACHINE_EXAMPLES")


def search(machine, examples):
    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=int(EXAMPLES or examples),
            stateful_step_count=40,
            derandomize=EXAMPLES is None,
            database=None,
            report_multiple_bugs=False,
            deadline=None,
            phases=[Phase.generate, Phase.shrink] if "VEGA_MACHINE_SHRINK" in os.environ else [Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
