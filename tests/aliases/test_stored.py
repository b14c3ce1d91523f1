"""Rows of the old name meet calls of the new one. The test itself is the worker."""

import pytest

from tests.aliases.faults import shop
from tests.support import by_hand, vega
from tests.support.stock import echo

MODULES = ["tests.aliases.faults.shop"]


@pytest.fixture
def first_release(bare):
    shop.load(1)
    by_hand.report_for_duty()
    return bare


def test_old_rows_are_shared_and_throttled_with_new_calls(first_release):
    echo.apply_async(key="in line")
    earlier = {key: shop.charge.apply_async([1, "run"], key=key).id for key in ("held", "in line")}
    shop.charge.apply_async([1, "run"], throttle="1/h")
    shop.load(3)
    for key, task_id in earlier.items():
        assert shop.charge.apply_async([1, "run"], key=key, on_conflict="share").id == task_id
        assert shop.ship.apply_async([1, "run"], key=key, on_conflict="share").id != task_id
    shop.charge.apply_async([1, "run"], throttle="1/h")
    keys = first_release.sql("SELECT throttle_key FROM vega_tasks WHERE throttle_key IS NOT NULL")
    assert [key for (key,) in keys] == ["v1.charge_1"] * 2


def test_a_branch_finds_what_its_backup_started_under_another_name(first_release):
    (branch,) = vega.wait_all([echo.s()]).tree().children
    claimed = by_hand.claim(vega.handle(branch.snapshot.id))
    started = []
    for number in (1, 2):
        shop.load(number)
        with by_hand.body_of(claimed):
            started.append(shop.charge.delay(1, "run").id)
    assert started[0] == started[1]
