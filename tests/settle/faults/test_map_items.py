"""An item of a wide map is killed, and takes no other item with it."""

import pytest

from tests.settle.joins.items import ITEMS, ODD, but_odd, item, once
from tests.support import PATIENCE, probe, vega
from tests.support.joined import WIDE, child, counted, failure_of

MODULES = ["tests.settle.joins.items"]
CONF = {"vega_max_recoveries": 1}


def test_terminating_an_item_kills_it(site):
    if not site.is_postgres:
        pytest.skip("the embedded broker has no remote control")
    join = vega.map(item.s(ODD, "is deaf"), ITEMS, tolerate=1)
    counted(join, len(ITEMS) - 1, 0, 1)
    probe.noted("odd")
    child(join, ODD).revoke(terminate=True)
    assert child(join, ODD).when_cancelled(15) == "abort"


def test_item_that_kills_its_process_once_is_run_again(site):
    assert vega.map(item.s(ODD, "dies once"), ITEMS).get(PATIENCE) == ITEMS


def test_item_that_always_kills_its_process_costs_its_neighbours_only_a_re_run(site):
    value = vega.map(item.s(ODD, "dies always"), ITEMS, tolerate=1).get(PATIENCE)
    assert type(value[ODD].error).__name__ == "WorkerLostError"
    assert value == but_odd(value[ODD])


def test_items_that_run_at_most_once_never_run_twice(site):
    join = vega.map(once.s(70, "dies always"), range(WIDE))
    assert [it.branch for it in failure_of(join).failures] == [70]
    assert sorted(probe.notes("ran")) == list(range(WIDE))


@pytest.mark.parametrize(
    ("limit", "error"), [("soft_time_limit", "SoftTimeLimitExceeded"), ("time_limit", "TimeLimitExceeded")]
)
def test_time_limit_ends_only_the_item_that_passed_it(site, limit, error):
    value = vega.map(item.s(ODD, "is deaf").set(**{limit: 4}), ITEMS, tolerate=1).get(PATIENCE)
    assert (type(value[ODD].error).__name__, len(probe.notes("odd"))) == (error, 1)
    assert value == but_odd(value[ODD])
