"""A throttle lets so many attempts begin in a period, whichever way they come to their claims."""

from datetime import datetime, timedelta, timezone

import pytest

from tests.flow.floor import HELD, HOUR, flat, ids, lose, retry, state
from tests.flow.tasks import hourly, process, push, thrice
from tests.support import by_hand, path, until, vega
from tests.support.faults import clock
from tests.support.joined import WIDE, child, children
from tests.support.stock import add, echo
from vega_celery import KeyHeld, WaitCycle, current_context
from vega_celery.store import outbox
from vega_celery.worker import claiming

MODULES = ["tests.flow.tasks"]
SHARED = {"throttle": "1/h", "throttle_key": "shared"}


def use_up(floor, task=hourly, **options):
    handle = task.apply_async(**options)
    assert floor.work() == [handle.id]


def test_the_whole_count_begins_at_once_and_the_rest_wait_in_the_store_oldest_first(floor):
    handles = [thrice.delay() for _ in range(7)]
    assert floor.out == ids(handles[:3])
    assert floor.states(handles) == ["queued"] * 3 + [HELD] * 4
    assert floor.hours(3) == [ids(handles[:3]), ids(handles[3:6]), ids(handles[6:])]
    assert path(handles[0]) == ["idle", "queued", "running", "success"]
    assert path(handles[6]) == ["idle", HELD, "queued", "running", "success"]


def test_the_limit_holds_in_any_span_and_not_only_in_fixed_windows(floor):
    use_up(floor, thrice)
    floor.later(2400)
    handles = [thrice.delay() for _ in range(6)]
    assert floor.work() == ids(handles[:2])
    assert floor.later(900).work() == []
    assert floor.later(301).work() == ids(handles[2:3])
    assert floor.later(2100).work() == []
    assert floor.later(301).work() == ids(handles[3:5])


def test_a_key_that_was_idle_has_saved_up_nothing(floor):
    use_up(floor, thrice)
    floor.later(10 * HOUR)
    handles = [thrice.delay() for _ in range(5)]
    assert floor.work() == ids(handles[:3])


def test_workers_that_come_back_to_a_backlog_get_no_burst(floor):
    handles = [thrice.delay() for _ in range(8)]
    for _ in range(3):
        floor.later().upkeep()
    assert floor.out == ids(handles[:3])
    assert floor.work() == ids(handles[:3])


@pytest.mark.parametrize("has_shortcut", [True, False])
def test_a_message_that_is_refused_at_its_claim_goes_back_to_its_old_place(floor, has_shortcut):
    early = hourly.apply_async(queue="other")
    floor.later(60)  # a message that has long been out in another queue no longer keeps its share
    overtaker, younger = hourly.delay(), hourly.apply_async(queue="other")
    floor.claim(overtaker)
    floor.take(early)
    assert by_hand.delivery(early, has_throttle=has_shortcut)() is None
    floor.staff(queues=["other"])
    assert (state(early), early.snapshot().attempt) == (HELD, 0)
    assert floor.hours(3) == [[], [early.id], [younger.id]]


def test_a_duplicate_message_uses_none_of_the_limit(floor):
    first = thrice.delay()
    message = floor.take()
    assert [len(floor.deliver(message)) for _ in range(4)] == [1, 0, 0, 0]
    others = [thrice.delay() for _ in range(3)]
    assert floor.work() == ids(others[:2])
    assert first.snapshot().attempt == 1


def test_the_default_key_is_the_name_of_the_task(floor):
    one, other = echo.apply_async(throttle="1/h"), add.apply_async([1, 2], throttle="1/h")
    named = add.apply_async([1, 2], throttle="1/h", throttle_key="stock.echo")
    assert floor.hours(2) == [ids([one, other]), [named.id]]


def test_each_key_has_a_limit_of_its_own_and_task_names_share_one(floor):
    acme = [push.apply_async(["t", "acme"], fair_key=None) for _ in range(3)]
    bolt = push.apply_async(["t", "bolt"], fair_key=None)
    another_name = echo.apply_async(throttle="2/h", throttle_key="crm-acme")
    assert floor.hours(2) == [ids([*acme[:2], bolt]), ids([acme[2], another_name])]


def test_each_task_is_judged_by_its_own_rate_and_a_slow_one_holds_up_the_younger(floor):
    def start(rate):
        return echo.apply_async(throttle=rate, throttle_key="mixed")

    fast, slow, younger = [start("100/m"), start("100/m")], start("1/h"), [start("100/m"), start("100/m")]
    assert floor.work() == ids(fast)
    assert floor.later(120).work() == []
    assert floor.later().work() + floor.later(1).work() == ids([slow, *younger])


def test_cancelling_a_slow_task_frees_the_younger_at_once(floor):
    use_up(floor, echo, **SHARED)
    slow, fast = echo.apply_async(**SHARED), echo.apply_async(throttle="5/h", throttle_key="shared")
    assert floor.work() == []
    slow.cancel()
    assert floor.out == [fast.id]


def test_pruning_keeps_the_claims_that_a_slower_rate_of_the_key_is_judged_by(floor):
    use_up(floor, echo, **SHARED)
    floor.later(3000)
    use_up(floor, echo, throttle="10/s", throttle_key="shared")
    floor.later(1000)
    assert vega.prune(0) == 2
    slow = echo.apply_async(**SHARED)
    assert floor.hours(2) == [[], [slow.id]]


def test_a_cancelled_task_passes_its_share_on_whether_it_was_out_or_waiting(floor):
    sent, waiting, last = (hourly.delay() for _ in range(3))
    assert (waiting.cancel(), sent.cancel()) == ("cancelled", "cancelled")
    assert floor.out == ids([sent, last])
    assert floor.work() == [last.id]
    assert path(waiting) == ["idle", HELD, "cancelled"]


def test_clear_cancels_the_waiters_of_its_queue_and_gives_back_no_claim(floor):
    use_up(floor)
    waiting = [hourly.delay() for _ in range(3)]
    assert vega.clear("celery") == 3
    assert floor.states(waiting) == ["cancelled"] * 3
    new = hourly.delay()
    assert floor.hours(2) == [[], [new.id]]


@pytest.mark.parametrize(("period", "is_idle", "lead"), [(5, True, 0.1), (6, True, 0), (5, False, 0)])
def test_only_an_idle_worker_sends_a_message_ahead_of_a_short_periods_room(floor, period, is_idle, lead):
    use_up(floor, echo, throttle="1/h")
    handle = echo.apply_async(throttle=f"1/{period}s")
    room_at = clock(floor.site) + 0.15
    floor.sql("UPDATE vega_claim_log SET at = :at", at=room_at - period)
    floor.sql("UPDATE vega_throttles SET at = 0")
    until(lambda: floor.upkeep(is_idle) or floor.out)
    [(queued_at,)] = floor.sql("SELECT max(at) FROM vega_events WHERE task_id = :id", id=handle.id)
    assert queued_at >= room_at - lead - 0.001
    claiming._wait_for_room(vega.runtime, floor.messages[0].stamp)
    assert floor.claim().id == handle.id


# The ways to a claim.


@pytest.mark.parametrize("end", [retry, lose])
def test_a_retry_or_a_recovery_counts_and_keeps_its_place(floor, end):
    handle, younger = hourly.delay(), hourly.delay()
    end(floor.claim())
    assert (state(handle), floor.out) == (HELD, [])
    assert floor.hours(3) == [[], [handle.id], [younger.id]]
    assert handle.snapshot().attempt == 2


def test_a_retry_with_a_countdown_holds_up_nobody_until_it_is_due(floor):
    handle, younger = hourly.delay(), hourly.delay()
    retry(floor.claim(), countdown=9000)
    assert floor.later().work() == [younger.id]
    by_hand.reach_timers(handle)
    assert floor.hours(2) == [[], [handle.id]]


def test_a_resumed_run_counts_and_keeps_the_rate_and_the_key_of_its_call(floor):
    failed = echo.apply_async(**SHARED)
    by_hand.fail(floor.claim())
    resumed = failed.resume()
    assert floor.column("throttle_key", [resumed]) == ["shared"]
    assert floor.hours(2) == [[], [resumed.id]]


def test_the_branches_of_a_resumed_map_count(floor):
    join = vega.map(thrice, range(5))
    by_hand.succeed(floor.claim())
    by_hand.fail(floor.claim())
    join.cancel()
    resumed = join.resume()
    assert [len(begun) for begun in floor.hours(2)] == [1, 3]
    assert state(resumed) == "success"


def test_a_backup_counts_and_waits_for_the_limit_beside_its_running_attempt(floor):
    branch = child(vega.wait_all([hourly.s()], backup_after=9000), 0)
    floor.claim()
    by_hand.reach_timers(branch)
    assert floor.is_refused()
    assert (state(branch), branch.snapshot().attempt) == ("running", 1)
    floor.later()
    by_hand.reach_timers(branch)
    backup = floor.claim()
    assert (backup.id, backup.attempt) == (branch.id, 2)
    assert state(hourly.delay()) == HELD


@pytest.mark.parametrize("gate", [{}, {"countdown": 9000}], ids=["at once", "later"])
def test_the_items_of_a_wide_map_count_and_each_has_a_message_of_its_own(floor, gate):
    join = vega.map(thrice, range(WIDE), **gate)
    if gate:
        by_hand.reach_timers(join)
    items = floor.branches(join)
    assert floor.out == items[:3]
    assert floor.hours(2) == [items[:3], items[3:6]]
    join.cancel()
    assert set(floor.states(items[6:])) == {"cancelled"}
    new = thrice.delay()
    assert floor.later().work() == [new.id]


def test_the_items_of_a_wide_map_have_the_keys_of_their_own_arguments(floor):
    join = vega.wait_all(push.s("tenant", f"account {number % 2}").set(fair_key=None) for number in range(WIDE))
    assert sorted(floor.work()) == sorted(floor.branches(join)[:4])


def test_a_throttle_on_a_join_is_the_rate_of_each_part_unless_that_has_its_own(floor):
    own = echo.s().set(throttle="5/h", throttle_key="own")
    join = vega.wait_all([echo.s(), add.s(1, 2), own, vega.map.s(echo, [1])], then=echo.s(), **SHARED)
    assert [len(begun) for begun in floor.hours(4)] == [2, 1, 1, 1]
    assert state(join) == "success"


def test_a_throttle_on_a_wide_map_is_the_rate_of_its_items(floor):
    join = vega.map(echo, range(WIDE), throttle="2/h")
    assert floor.work() == floor.branches(join)[:2]


def test_a_joins_options_take_the_place_of_the_decorators_of_its_parts(floor):
    rated, keyed = vega.map(hourly, range(3), throttle="2/h"), vega.map(hourly, range(2), throttle_key="k")
    assert floor.work() == floor.branches(rated)[:2] + floor.branches(keyed)[:1]


def test_the_throttle_of_then_holds_neither_the_join_nor_its_branches(floor):
    use_up(floor)
    join = vega.wait_all([echo.s(), echo.s()], then=hourly.s())
    assert floor.work() == floor.branches(join)
    assert state(join) != "success"
    assert len(floor.later().work()) == 1
    assert state(join) == "success"


def test_a_compensation_counts(floor):
    use_up(floor)
    join = vega.wait_all([echo.s(), echo.s()], compensate=hourly.s())
    by_hand.succeed(floor.claim())
    by_hand.fail(floor.claim())
    [compensation] = [it for it in children(join) if it.name == "tasks.hourly"]
    assert floor.hours(2) == [[], [compensation.id]]


def test_a_message_with_no_row_gets_the_decorators_throttle_and_overtakes_nobody(floor):
    first = floor.send_task("tasks.hourly")
    assert floor.work() == [first]
    waiting = hourly.delay()
    floor.later()
    rowless = floor.send_task("tasks.hourly")
    assert floor.is_refused()
    assert floor.hours(2) == [[waiting.id], [rowless]]


def test_a_message_with_no_row_that_comes_twice_waits_once(floor):
    use_up(floor)
    rowless = floor.send_task("tasks.hourly")
    message = floor.take()
    assert (floor.deliver(message), floor.deliver(message)) == ([], [])
    assert floor.hours(3) == [[], [rowless], []]


def sleeps():
    current_context().sleep(9000)


def test_a_workflow_counts_when_an_attempt_begins_and_not_when_it_wakes(floor):
    handle, younger = (process.apply_async(**SHARED) for _ in range(2))
    claimed = floor.claim()
    by_hand.end(claimed, by_hand.stretch(claimed, sleeps))
    floor.later(3000)
    by_hand.reach_timers(handle)
    assert floor.work() == [handle.id]
    assert floor.later(601).work() == [younger.id]


@pytest.mark.parametrize("end", [retry, lose])
def test_a_workflow_that_has_woken_counts_again_for_its_next_attempt(floor, end):
    handle = process.apply_async(**SHARED)
    claimed = floor.claim()
    by_hand.end(claimed, by_hand.stretch(claimed, sleeps))
    by_hand.reach_timers(handle)
    end(floor.claim())
    assert floor.hours(2) == [[], [handle.id]]


# With other options.


@pytest.mark.parametrize("option", ["countdown", "eta", "after"])
def test_a_task_that_waits_for_something_else_takes_no_share_until_that_is_met(floor, option):
    gate = echo.apply_async(queue="unserved")
    values = {"countdown": 9000, "eta": datetime.now(timezone.utc) + timedelta(days=1), "after": gate}
    gated, younger, youngest = hourly.apply_async(**{option: values[option]}), hourly.delay(), hourly.delay()
    assert floor.work() == [younger.id]
    by_hand.succeed(floor.claim(gate))
    by_hand.reach_timers(gated)
    assert floor.hours(3) == [[], [gated.id], [youngest.id]]


def test_tasks_that_expired_while_they_waited_are_cancelled_and_use_no_share(floor):
    use_up(floor)
    past = datetime.now(timezone.utc) - timedelta(seconds=1)
    expired, fresh = [hourly.apply_async(expires=past) for _ in range(3)], hourly.delay()
    assert floor.later().work() == [fresh.id]
    assert floor.states(expired) == ["cancelled"] * 3


def test_tasks_of_a_transaction_count_once_it_commits_and_never_if_it_is_rolled_back(floor):
    engine = floor.site.engine()
    with engine.connect() as connection:
        with pytest.raises(ZeroDivisionError), connection.begin(), vega.transaction(connection):
            hourly.delay()
            raise ZeroDivisionError
        with connection.begin(), vega.transaction(connection):
            handles = [hourly.delay(), hourly.delay()]
            join = vega.map(thrice, range(WIDE))
            assert floor.out == []
    engine.dispose()
    by_hand.reach_timers(*handles, join)
    items = floor.branches(join)
    assert [set(begun) for begun in floor.hours(2)] == [{handles[0].id, *items[:3]}, {handles[1].id, *items[3:6]}]


@pytest.mark.parametrize("max_parallel", [2, 5])
def test_max_parallel_and_a_throttle_both_hold(floor, max_parallel):
    join = vega.map(thrice, range(7), max_parallel=max_parallel)
    assert len(floor.out) == min(max_parallel, 3)
    assert [len(it) for it in floor.hours(3)] == [3, 3, 1]
    assert state(join) == "success"


def test_a_deadline_cancels_the_branches_that_wait_and_frees_their_share(floor):
    join, outsider = vega.map(hourly, range(3), deadline=9000), hourly.delay()
    by_hand.reach_timers(join)
    assert floor.states([join, *floor.branches(join)]) == ["error", *["cancelled"] * 3]
    assert floor.work() == [outsider.id]


def test_the_losers_of_a_race_leave_their_line(floor):
    join, outsider = vega.wait_one([hourly.s()] * 3, cancel_rest=True), hourly.delay()
    assert floor.hours(2) == [floor.branches(join)[:1], [outsider.id]]


def test_a_task_waits_for_its_key_before_it_takes_a_share(floor):
    holder = echo.apply_async(key="k", queue="unserved")
    keyed, free = hourly.apply_async(key="k"), hourly.delay()
    assert floor.work() == [free.id]
    by_hand.succeed(floor.claim(holder))
    behind = echo.apply_async(key="k")
    assert floor.hours(2) == [[], ids([keyed, behind])]
    assert path(keyed) == ["idle", HELD, "queued", "running", "success"]


@pytest.mark.parametrize(
    ("policy", "survivors"), [("queue", [0, 1]), ("drop", [0]), ("replace", [1]), ("latest", [0, 1]), ("share", [0])]
)
def test_a_task_that_is_held_back_is_the_holder_of_its_key(floor, policy, survivors):
    use_up(floor)
    handles = [hourly.apply_async(key="k", on_conflict=policy) for _ in range(2)]
    with pytest.raises(KeyHeld) as held:
        hourly.apply_async(key="k", on_conflict="raise")
    assert held.value.holder.id == handles[survivors[0]].id
    first, *later = floor.hours(3)
    assert (first, flat(later)) == ([], [handles[number].id for number in survivors])


def test_waiting_for_a_throttle_with_a_key_is_no_cycle(floor):
    use_up(floor)
    held = hourly.apply_async(key="k", key_limit=2)
    sibling = echo.apply_async(key="k", key_limit=2)
    join = vega.wait_all([held])
    by_hand.follow(floor.claim(sibling), held)
    assert floor.later().work() == [held.id]
    assert floor.states([sibling, join]) == ["success"] * 2


def test_a_cycle_through_a_key_is_still_found_for_a_throttled_task(floor):
    holder = echo.apply_async(key="k")
    waiter = hourly.apply_async(key="k")
    by_hand.follow(floor.claim(), waiter)
    assert isinstance(holder.snapshot().error, WaitCycle)
    assert floor.work() == [waiter.id]


# Several queues.


def test_queues_share_one_limit_and_none_is_starved(floor):
    floor.staff(queues=["celery", "other"])
    handles = [thrice.apply_async(queue=queue) for queue in ["celery"] * 4 + ["other"] * 4]
    begun = floor.hours(3)
    assert [len(it) for it in begun] == [3, 3, 2]
    assert sorted(flat(begun)) == sorted(ids(handles))


@pytest.mark.parametrize("is_paused", [True, False], ids=["paused", "unserved"])
def test_a_queue_that_stands_still_keeps_no_share_from_another(floor, is_paused):
    stuck = [thrice.apply_async(queue="other") for _ in range(5)]
    if is_paused:
        vega.pause("other")
    moving = [thrice.delay() for _ in range(4)]
    assert floor.later(10).work() + floor.later(10).work() == ids(moving[:3])
    # Its messages were out all along, and are refused now.
    vega.unpause("other")
    floor.staff(queues=["celery", "other"])
    assert floor.work() == []
    assert floor.states(stuck) == [HELD] * 5
    assert [len(floor.later().work() + floor.later(10).work()) for _ in range(2)] == [3, 3]


def test_messages_that_sit_in_a_busy_worker_keep_no_share_from_a_free_one(floor):
    handles = [thrice.delay() for _ in range(6)]
    prefetched, floor.messages = floor.messages, []
    outbox.hold(vega.runtime.database, "busy", ids(prefetched))
    assert floor.later(3).work() == ids(handles[3:])
    assert [floor.deliver(message) for message in prefetched] == [[], [], []]
    assert floor.later().work() == ids(handles[:3])
