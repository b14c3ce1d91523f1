"""Nobody starves at a throttle that it shares with other rates, tenants or queues."""

import pytest

from tests.flow.floor import HELD, HOUR, ids, state
from tests.flow.tasks import serve
from tests.support.stock import echo

MODULES = ["tests.flow.tasks"]
TENANTS = pytest.mark.parametrize(("slow_key", "fast_key"), [(None, None), (None, "b"), ("a", None), ("a", "b")])


def start(rate, fair_key=None, queue="celery"):
    return echo.apply_async(throttle=rate, throttle_key="crm", fair_key=fair_key, queue=queue)


def work_newest_first(floor):
    """Processes that get messages together claim them in any order."""
    floor.upkeep()
    floor.messages.reverse()
    return floor.work()


@TENANTS
def test_a_faster_task_does_not_take_the_gap_that_a_slow_one_has_waited_for(floor, slow_key, fast_key):
    start("9/m")
    floor.work()
    slow, fast = start("1/h", slow_key), [start("9/m", fast_key) for _ in range(3)]
    assert floor.work() == []
    assert work_newest_first(floor.later()) + floor.later(1).work() == ids([slow, *fast])


def test_a_new_faster_task_waits_for_the_claim_of_a_slow_one_that_is_out(floor):
    slow = start("1/h")
    floor.later(-HOUR)  # its message stays new, however long the test takes
    fast = start("9/m")
    assert work_newest_first(floor) + floor.later(1).work() == ids([slow, fast])


def test_tasks_with_different_rates_go_together_as_far_as_each_rate_allows(floor):
    handles = [start("9/h"), start("3/h")]
    floor.later(-HOUR)
    handles += [start("9/h"), start("9/h")]
    assert floor.out == ids(handles[:3])
    assert len(work_newest_first(floor) + floor.later(1).work()) == 4


@TENANTS
def test_a_slow_task_gets_its_gap_from_the_younger_ones_of_another_queue(floor, slow_key, fast_key):
    floor.staff(queues=["celery", "other"])
    start("1/m")
    floor.work()
    slow = start("1/h", slow_key, "other")
    fast = [start("1/m", fast_key) for _ in range(9)]
    assert [floor.later(HOUR / 4).work() for _ in range(4)] == [[], [], [], [slow.id]]
    assert floor.later(61).work() == [fast[0].id]


def test_a_slow_task_whose_queue_has_no_worker_holds_up_another_queue_only_until_it_has_room(floor):
    start("1/m")
    floor.work()
    slow, fast = start("1/h", "a", "other"), start("1/m", "b")
    assert floor.later(HOUR + 5).work() == [fast.id]
    assert state(slow) == HELD


@pytest.mark.parametrize(("others", "is_busy_too"), [(0, False), (0, True), (45, False)])
def test_a_tenant_that_never_leaves_the_rotation_takes_no_more_than_its_turns_at_a_throttle(floor, others, is_busy_too):
    start("1/h")
    floor.work()
    busy, quiet = ([start("1/h", tenant) for _ in range(4)] for tenant in ("busy", "quiet"))
    for tenant in ["busy"] * 30 + ["quiet"] * 30 * is_busy_too + [f"other {n}" for n in range(others)] * 5:
        serve.delay(tenant)
    for _ in range(4):
        floor.later().work(most=others + 6)
    assert [floor.states(its).count("success") for its in (busy, quiet)] == [2, 2]


def test_a_slow_task_keeps_no_gap_while_its_tenants_older_tasks_are_ahead_of_it(floor):
    for _ in range(40):
        serve.delay("a")
    slow, fast = start("1/h", "a"), [start("2/m", "b") for _ in range(6)]
    begun = [floor.later(61).work(most=8) for _ in range(3)]
    assert [len(set(its) & set(ids(fast))) for its in begun] == [2, 2, 2]
    floor.work()
    assert floor.later().work() == [slow.id]
