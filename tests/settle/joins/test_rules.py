"""When a join fires or fails, from its counts alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vega_celery.lifecycle.drafts import Plan
from vega_celery.settle.joins import rules
from vega_celery.settle.joins.rules import Decision

FIRE, FAIL = Decision.FIRE, Decision.FAIL


@pytest.mark.parametrize(
    ("plan", "succeeded", "failed", "pending", "decision"),
    [
        (Plan(), 0, 0, 0, FIRE),
        (Plan(), 2, 0, 1, None),
        (Plan(), 3, 0, 0, FIRE),
        (Plan(), 1, 1, 1, None),
        (Plan(), 2, 1, 0, FAIL),
        (Plan(cancel_rest=True), 1, 1, 1, FAIL),
        (Plan(tolerate=1), 2, 1, 0, FIRE),
        (Plan(tolerate=1), 1, 2, 0, FAIL),
        (Plan(tolerate=None), 0, 3, 0, FIRE),
        (Plan(need=2), 1, 1, 1, None),
        (Plan(need=2), 2, 0, 1, FIRE),
        (Plan(need=2), 0, 2, 1, None),
        (Plan(need=2, cancel_rest=True), 0, 2, 1, FAIL),
        (Plan(need=2), 1, 2, 0, FAIL),
    ],
)
def test_a_closed_join(plan, succeeded, failed, pending, decision):
    assert rules.decide(plan, succeeded, failed, pending, False) is decision


def test_an_open_join_waits_for_more_unless_it_has_failed_and_cancels_the_rest():
    assert rules.decide(Plan(), 3, 0, 0, True) is None
    assert rules.decide(Plan(), 2, 1, 0, True) is None
    assert rules.decide(Plan(cancel_rest=True), 2, 1, 0, True) is FAIL


def test_at_a_deadline_unfinished_branches_have_failed():
    assert rules.at_deadline(Plan(tolerate=1), 2, 3, False) is FIRE
    assert rules.at_deadline(Plan(tolerate=1), 1, 3, False) is FAIL
    assert rules.at_deadline(Plan(tolerate=1), 3, 3, True) is FAIL
    assert rules.at_deadline(Plan(tolerate=None), 0, 3, True) is FIRE


counts = st.integers(0, 5)
plans = st.builds(Plan, need=st.none() | st.integers(1, 5), tolerate=st.none() | counts, cancel_rest=st.booleans())


@given(plans, counts, counts, counts, st.booleans())
def test_slack_is_all_the_successes_that_decide_nothing(plan, succeeded, failed, pending, is_open):
    def after(more):
        return rules.decide(plan, succeeded + more, failed, pending - more, is_open)

    if after(0) is None:
        slack = rules.slack(plan, succeeded, pending, is_open)
        assert all(after(more) is None for more in range(slack + 1))
        assert slack == pending or after(slack + 1) is not None


def test_under_max_parallel_every_success_lets_another_branch_start():
    assert rules.slack(Plan(max_parallel=2), 0, 100, False) == 0
