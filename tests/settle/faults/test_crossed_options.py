"""Options that meet in one call. The model check draws these too, but not in every run."""

import pytest

from tests.support import by_hand, vega
from tests.support.stock import echo
from vega_celery.store import unit_of_work


def test_a_join_that_ignores_its_result_keeps_it_for_its_link(bare):
    join = vega.wait_all([], then=echo.s(), ignore_result=True, link=echo.s())
    assert by_hand.claim(join).keeps_result


def test_cancel_rest_reaches_a_chain_whose_last_step_was_cancelled(bare):
    chain = echo.s().set(task_id="first") | echo.s().set(task_id="last")
    vega.wait_all([chain], tolerate=1, cancel_rest=True)
    vega.handle("last").cancel()
    assert vega.handle("first").snapshot().reason == "parent"


@pytest.mark.parametrize("budget", [unit_of_work.BUDGET, 1])
def test_a_replaced_waiter_below_a_replaced_holder_has_one_reason(bare, monkeypatch, budget):
    monkeypatch.setattr(unit_of_work, "BUDGET", budget)
    waiter = echo.apply_async(key="k", parent=echo.apply_async(key="k"))
    echo.apply_async(key="k", on_conflict="replace")
    assert waiter.snapshot().reason == "dedupe"
