"""The limit on a run's calls, at its real size, and a time limit that falls due in a step."""

from celery.exceptions import SoftTimeLimitExceeded

from tests.support import PATIENCE, probe
from tests.support.current import workflow
from tests.workflows.bodies import do, effects, held
from vega_celery import current_context


@workflow
def counts():
    for number in range(10_001):
        current_context().step(int, number)


def test_a_run_is_held_at_its_call_10_001(site):
    handle = counts.delay()
    assert "recorded 10,000 calls" in str(held(handle))
    assert (handle.snapshot().state, len(handle.steps())) == ("parked:deps", 10_000)


def hangs():
    do("hang")
    probe.hold("never")


@workflow(soft_time_limit=1)
def outlasts_a_step():
    ctx = current_context()
    try:
        ctx.step(hangs)
    except SoftTimeLimitExceeded:
        ctx.step(do, "fallback")
    ctx.sleep(0.01)


def test_a_soft_time_limit_in_a_step_is_its_error_in_every_replay(site):
    handle = outlasts_a_step.delay()
    handle.get(PATIENCE)
    assert (effects(), type(handle.steps()[0].error)) == (["hang", "fallback"], SoftTimeLimitExceeded)
