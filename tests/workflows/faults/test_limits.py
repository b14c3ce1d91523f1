"""The limit on a run's calls, at its real size."""

from tests.support.current import workflow
from tests.workflows.bodies import held
from vega_celery import current_context


@workflow
def counts():
    for number in range(10_001):
        current_context().step(int, number)


def test_a_run_is_held_at_its_call_10_001(site):
    handle = counts.delay()
    assert "recorded 10,000 calls" in str(held(handle))
    assert (handle.snapshot().state, len(handle.steps())) == ("parked:deps", 10_000)
