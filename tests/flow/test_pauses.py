"""No tracked task of a paused queue begins."""

from datetime import datetime, timedelta, timezone

import pytest
from kombu import Queue

from tests.flow.floor import HELD, ids, lose, retry, state
from tests.flow.tasks import hourly, process, serve, thrice
from tests.support import by_hand, path, vega
from tests.support.joined import WIDE, child
from tests.support.stock import echo
from vega_celery import current_context
from vega_celery.settle.attempts import Ending, How

MODULES = ["tests.flow.tasks"]


def parked_workflow(floor, body=lambda: current_context().sleep(9000), **options):
    handle = process.apply_async(**options)
    claimed = floor.claim()
    by_hand.end(claimed, by_hand.stretch(claimed, body))
    return handle


def work_after_unpausing(floor):
    assert floor.work() == []
    assert vega.unpause("celery")
    return floor.work()


def test_each_call_says_whether_it_changed_anything(floor):
    assert (vega.paused(), vega.unpause("celery")) == ([], False)
    assert [vega.pause("other"), vega.pause("celery"), vega.pause(Queue("celery"))] == [True, True, False]
    assert vega.paused() == ["celery", "other"]
    assert [vega.unpause("celery"), vega.unpause("celery"), vega.paused()] == [True, False, ["other"]]


@pytest.mark.parametrize("queue", [None, "", 7, ["celery"], "a\0b"])
def test_what_is_no_name_of_a_queue_is_refused(floor, queue):
    for call in (vega.pause, vega.unpause):
        with pytest.raises((TypeError, ValueError), match="queue"):
            call(queue)
    assert vega.paused() == []


def test_a_start_is_accepted_and_waits_in_the_store_while_other_queues_go_on(floor):
    vega.pause("celery")
    waiting, elsewhere = [echo.delay() for _ in range(3)], echo.apply_async(queue="other")
    assert (floor.states(waiting), floor.out) == ([HELD] * 3, [elsewhere.id])
    vega.unpause("celery")
    assert floor.out == ids([elsewhere, *waiting])
    assert floor.work() == ids(waiting)
    assert path(waiting[0]) == ["idle", HELD, "queued", "running", "success"]


@pytest.mark.parametrize("task", [echo, hourly])
def test_a_message_that_is_out_is_refused_and_its_task_keeps_its_place_and_uses_no_limit(floor, task):
    sent = task.delay()
    vega.pause("celery")
    younger = echo.delay()
    assert floor.is_refused()
    assert (state(sent), sent.snapshot().attempt) == (HELD, 0)
    assert work_after_unpausing(floor) == ids([sent, younger])


def test_a_message_that_outlasts_the_pause_runs_once(floor):
    untouched, refused = echo.delay(), echo.delay()
    vega.pause("celery")
    assert floor.deliver(floor.messages[1]) == []
    vega.unpause("celery")
    assert floor.out == ids([untouched, refused, refused])
    assert floor.work() == ids([untouched, refused])


def test_a_message_with_no_row_waits(floor):
    vega.pause("celery")
    rowless = floor.send_task("stock.echo")
    assert work_after_unpausing(floor) == [rowless]


def test_a_running_task_finishes_and_what_it_sets_off_waits(floor):
    running = echo.apply_async(key="k")
    dependent, next_holder = echo.apply_async(after=running), echo.apply_async(key="k")
    claimed = floor.claim()
    vega.pause("celery")
    with by_hand.body_of(claimed):
        started = echo.delay()
    by_hand.succeed(claimed)
    assert floor.states([running, dependent, next_holder, started]) == ["success", HELD, HELD, HELD]
    assert work_after_unpausing(floor) == ids([dependent, next_holder, started])


@pytest.mark.parametrize("end", [retry, lose])
def test_a_retry_or_a_recovery_waits(floor, end):
    handle = echo.delay()
    claimed = floor.claim()
    vega.pause("celery")
    end(claimed)
    assert (state(handle), floor.out) == (HELD, [])
    assert work_after_unpausing(floor) == [handle.id]


def test_the_tasks_of_a_callers_transaction_wait(floor):
    engine = floor.site.engine()
    with engine.begin() as connection, vega.transaction(connection):
        single, join = echo.delay(), vega.map(echo, range(WIDE))
    engine.dispose()
    vega.pause("celery")
    by_hand.reach_timers(single, join)
    assert floor.work() == []
    assert floor.states([single, *floor.branches(join)]) == [HELD] * (WIDE + 1)


def test_a_resumed_run_waits(floor):
    failed = echo.delay()
    by_hand.fail(floor.claim())
    vega.pause("celery")
    resumed = failed.resume()
    assert work_after_unpausing(floor) == [resumed.id]


@pytest.mark.parametrize("is_out", [False, True])
def test_a_backup_waits(floor, is_out):
    branch = child(vega.wait_all([echo.s()], backup_after=9000), 0)
    floor.claim()
    if is_out:
        by_hand.reach_timers(branch)
    vega.pause("celery")
    assert floor.work() == []
    by_hand.reach_timers(branch)
    assert (floor.out, state(branch)) == ([], "running")
    vega.unpause("celery")
    by_hand.reach_timers(branch)
    assert floor.claim().attempt == 2


def test_a_workflow_does_not_wake_and_is_not_cleared(floor):
    handle = parked_workflow(floor)
    vega.pause("celery")
    by_hand.reach_timers(handle)
    assert (state(handle), vega.clear("celery")) == (HELD, 0)
    assert work_after_unpausing(floor) == [handle.id]
    assert handle.snapshot().attempt == 1


def test_a_wake_up_that_is_refused_is_still_no_new_attempt_and_uses_no_limit(floor):
    handle = parked_workflow(floor, throttle="1/h")
    by_hand.reach_timers(handle)
    vega.pause("celery")
    assert work_after_unpausing(floor) == [handle.id]
    assert handle.snapshot().attempt == 1


def test_a_workflow_that_is_cancelled_before_it_may_wake_is_undone_after_the_pause(floor):
    handle = parked_workflow(floor, lambda: echo.apply_async(undo=echo.s()).get())
    claimed = floor.claim()
    vega.pause("celery")
    by_hand.succeed(claimed)
    assert state(handle) == HELD
    handle.cancel()
    [undo] = work_after_unpausing(floor)
    assert (state(handle), undo in (handle.id, claimed.id)) == ("cancelled", False)


@pytest.mark.parametrize("call", ["pause", "unpause"])
def test_a_workflows_body_may_not_pause_or_unpause(floor, call):
    process.delay()
    with pytest.raises(RuntimeError, match=r"call it with ctx\.step"):
        by_hand.stretch(floor.claim(), lambda: getattr(vega, call)("celery"))
    assert vega.paused() == []


def test_a_join_is_decided_and_its_then_waits(floor):
    bare, with_then = vega.wait_all([echo.s()]), vega.wait_all([echo.s()], then=echo.s(), key="k")
    claims = [floor.claim(), floor.claim()]
    vega.pause("celery")
    for claimed in claims:
        by_hand.succeed(claimed)
    assert floor.states([bare, with_then]) == ["success", HELD]
    assert work_after_unpausing(floor) == [with_then.id]


def test_a_join_with_one_paused_queue_starts_its_other_branches(floor):
    vega.pause("celery")
    join = vega.wait_all([echo.s(), echo.s().set(queue="other")])
    here, elsewhere = floor.branches(join)
    assert floor.out == [elsewhere]
    assert work_after_unpausing(floor) == [here]


@pytest.mark.parametrize("size", [2, WIDE])
def test_a_deadline_runs_on(floor, size):
    vega.pause("celery")
    join = vega.map(echo, range(size), deadline=9000)
    by_hand.reach_timers(join)
    assert (state(join), set(floor.states(floor.branches(join)))) == ("error", {"cancelled"})
    assert work_after_unpausing(floor) == []


def test_a_countdown_runs_on(floor):
    due, not_due = (echo.apply_async(countdown=9000) for _ in range(2))
    vega.pause("celery")
    by_hand.reach_timers(due)
    assert floor.states([due, not_due]) == [HELD, "queued"]
    assert work_after_unpausing(floor) == [due.id]


@pytest.mark.parametrize("size", [2, WIDE])
def test_a_task_that_has_expired_is_cancelled_when_it_is_released(floor, size):
    vega.pause("celery")
    past = datetime.now(timezone.utc) - timedelta(seconds=1)
    join, fresh = vega.map(echo.s().set(expires=past), range(size)), echo.delay()
    assert set(floor.states(floor.branches(join))) == {HELD}
    assert work_after_unpausing(floor) == [fresh.id]
    assert set(floor.states(floor.branches(join))) == {"cancelled"}


ROUTES = {"no queue": {"exchange": "elsewhere", "routing_key": "x"}, "another queue": {"queue": "x"}}


@pytest.mark.parametrize("options", [{}, {"throttle": "1/h"}, {"fair_key": "a"}], ids=str)
@pytest.mark.parametrize("names", ROUTES)
def test_the_queue_that_a_message_comes_from_holds_it_whatever_its_row_names(floor, names, options):
    floor.route("x", "celery")
    vega.pause("celery")
    handle = echo.apply_async(**ROUTES[names], **options)
    assert floor.is_refused()
    assert (state(handle), handle.snapshot().queue) == (HELD, "celery")
    assert work_after_unpausing(floor) == [handle.id]


@pytest.mark.parametrize("names", ROUTES)
def test_the_queue_that_they_come_from_holds_the_items_of_a_wide_map(floor, names):
    floor.route("x", "celery")
    vega.pause("celery")
    join = vega.map(echo.s().set(**ROUTES[names]), range(WIDE))
    assert floor.work() == []
    assert (set(floor.states(floor.branches(join))), set(floor.column("queue", floor.branches(join)))) == (
        {HELD},
        {"celery"},
    )
    assert sorted(work_after_unpausing(floor)) == sorted(floor.branches(join))


@pytest.mark.parametrize("names", ROUTES)
def test_the_queue_that_it_comes_from_holds_a_backup(floor, names):
    floor.route("x", "celery")
    branch = child(vega.wait_all([echo.s().set(**ROUTES[names])], backup_after=9000), 0)
    floor.claim()
    vega.pause("celery")
    by_hand.reach_timers(branch)
    assert floor.is_refused()
    vega.unpause("celery")
    by_hand.reach_timers(branch)
    assert floor.claim().attempt == 2


def test_a_pause_holds_no_task_that_the_same_exchange_gives_to_another_queue(floor):
    floor.route("x", "celery")
    vega.pause("other")
    handle = echo.apply_async(**ROUTES["no queue"])
    assert floor.work() == [handle.id]


def test_unpausing_lets_no_burst_past_a_throttle_or_the_places(floor):
    vega.pause("celery")
    throttled, fair = [thrice.delay() for _ in range(5)], [serve.delay("a") for _ in range(5)]
    floor.later(36000)
    vega.unpause("celery")
    assert sorted(floor.out) == sorted(ids(throttled[:3] + fair[:3]))


def test_a_throttle_that_falls_due_releases_nothing(floor):
    hourly.delay()
    waiting = hourly.delay()
    floor.work()
    vega.pause("celery")
    floor.later()
    vega.runtime.release("celery")
    assert floor.out == []
    assert work_after_unpausing(floor) == [waiting.id]


def test_unpausing_sends_more_waiters_than_one_release_takes_oldest_first(floor):
    vega.pause("celery")
    joins = [vega.map(echo, range(50)) for _ in range(2)]
    vega.unpause("celery")
    floor.upkeep()
    assert floor.out == floor.branches(joins[0]) + floor.branches(joins[1])


# Parcels.


def paused_map(floor, when):
    """A wide map, all of whose items are held back."""
    if when == "out":
        join = vega.map(echo, range(WIDE))
    vega.pause("celery")
    if when == "new":
        join = vega.map(echo, range(WIDE))
    elif when == "gated":
        join = vega.map(echo, range(WIDE), countdown=9000)
        by_hand.reach_timers(join)
    assert floor.work() == []
    assert floor.states(floor.branches(join)) == [HELD] * WIDE
    return join


def claim_all(floor):
    floor.upkeep()
    messages, floor.messages = floor.messages, []
    return [claimed.id for message in messages for claimed in floor.deliver(message)]


@pytest.mark.parametrize("when", ["out", "new", "gated"])
def test_the_items_of_a_wide_map_wait_and_then_travel_in_parcels_again(floor, when):
    join = paused_map(floor, when)
    vega.unpause("celery")
    assert 0 < len(floor.out) < WIDE / 2
    assert sorted(claim_all(floor)) == sorted(floor.branches(join))


@pytest.mark.parametrize("how", ["cancel", "clear"])
def test_a_wide_map_that_is_cancelled_while_it_is_paused_leaves_nothing(floor, how):
    join = paused_map(floor, "out")
    join.cancel() if how == "cancel" else vega.clear("celery")
    assert set(floor.states(floor.branches(join))) == {"cancelled"}
    assert work_after_unpausing(floor) == []
    assert (floor.leftovers(), floor.sql("SELECT id FROM vega_parcels")) == ({}, [])


def test_a_wide_map_is_cancelled_resumed_and_pruned_within_one_pause(floor):
    join = paused_map(floor, "new")
    join.cancel()
    resumed = join.resume()
    assert (floor.states(floor.branches(resumed)), floor.out) == ([HELD] * WIDE, [])
    resumed.cancel()
    vega.prune(0)
    assert floor.sql("SELECT id FROM vega_tasks UNION ALL SELECT id FROM vega_parcels") == []
    assert work_after_unpausing(floor) == []


def test_one_item_of_a_paused_parcel_is_cancelled_and_the_others_run(floor):
    vega.pause("celery")
    join = vega.map(echo, range(WIDE), tolerate=1)
    first, *others = floor.branches(join)
    assert vega.handle(first).cancel() == "cancelled"
    vega.unpause("celery")
    assert sorted(claim_all(floor)) == sorted(others)


def test_a_second_pause_holds_parcels_again_and_their_old_messages_claim_nothing(floor):
    join = vega.map(echo, range(WIDE))
    old = list(floor.messages)
    for _ in range(2):
        vega.pause("celery")
        assert floor.work() == []
        vega.unpause("celery")
    assert [floor.deliver(message) for message in old] == [[]] * len(old)
    assert sorted(claim_all(floor)) == sorted(floor.branches(join))


def test_an_item_whose_parcel_was_claimed_and_lost_waits(floor):
    vega.map(echo, range(WIDE))
    first, *_ = floor.deliver(floor.take())
    floor.messages.clear()
    vega.pause("celery")
    by_hand.end(first, Ending(How.REQUEUES))
    assert work_after_unpausing(floor) == [first.id]


def test_a_wide_map_with_max_parallel_starts_no_further_item(floor):
    join = vega.map(echo, range(WIDE), max_parallel=2)
    claims = floor.deliver(floor.take())
    vega.pause("celery")
    for claimed in claims:
        by_hand.succeed(claimed)
    assert floor.work() == []
    vega.unpause("celery")
    assert sorted(claim_all(floor)) == sorted(floor.branches(join)[len(claims) :][:2])
