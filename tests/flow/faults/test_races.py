"""Two connections at the same instant: claims, releases, cancels and pauses."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest

from tests.flow.floor import HELD, Floor, ids, retry, state
from tests.support import by_hand, until, vega
from tests.support.joined import WIDE
from tests.support.postgres import holding, on_postgres, someone_waits
from tests.support.races import race  # noqa: F401
from tests.support.stock import echo
from vega_celery.store.flow.lines import stripe_of_queue

ROUNDS = 10


@pytest.fixture
def floor(bare, race):  # noqa: F811
    vega.runtime.has_broker = True
    with Floor(bare).as_broker() as floor:
        floor.staff()
        floor.race = race
        yield floor
        floor.assert_lines_are_whole()


def is_waiting_for_a_stripe(site):
    return site.sql("SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'")


def rivals(floor, key, size, rate="1/h"):
    """Tasks of one key whose messages are all out, since each has long been in a queue of its own."""
    handles = []
    for number in range(size):
        handles.append(echo.apply_async(throttle=rate, throttle_key=key, queue=f"{key} {number}"))
        floor.sql("UPDATE vega_passes SET at = at - 60")
    assert floor.states(handles) == ["queued"] * size
    return handles


@pytest.mark.parametrize("ways", [(True, True), (True, False), (False, False)], ids=["shortcuts", "mixed", "steps"])
def test_of_two_claims_for_the_last_slot_one_wins_and_the_other_waits(floor, ways):
    for key in map(str, range(ROUNDS)):
        handles = rivals(floor, key, 2)
        one, other = floor.race.run(
            *(by_hand.delivery(it, has_throttle=way) for it, way in zip(handles, ways, strict=True))
        )
        assert floor.states(handles) == (["running", HELD] if one else [HELD, "running"])
        assert bool(one) != bool(other)
        floor.race.score(one)


def test_two_claims_with_room_for_both_both_win(floor):
    for number in range(ROUNDS):
        handles = [echo.apply_async(throttle="2/h", throttle_key=number) for _ in range(2)]
        assert all(floor.race.run(*(by_hand.delivery(it, has_throttle=it is handles[0]) for it in handles)))
        floor.race.score(handles[0].snapshot().started_at < handles[1].snapshot().started_at or number == 0)
        assert state(echo.apply_async(throttle="2/h", throttle_key=number)) == HELD


def test_two_deliveries_of_one_message_use_one_slot(floor):
    for key in map(str, range(ROUNDS)):
        handle = echo.apply_async(throttle="2/h", throttle_key=key)
        one, other = floor.race.run(*(by_hand.delivery(handle, has_throttle=True) for _ in range(2)))
        assert bool(one) != bool(other)
        assert floor.sql("SELECT count(*) FROM vega_claim_log WHERE throttle_key = :key", key=key) == [(1,)]
        floor.race.score(one)


def test_two_starts_for_the_last_place_send_one_message(floor):
    for queue in map(str, range(ROUNDS)):  # a queue with no worker has one place
        handles = floor.race.run(*(partial(echo.apply_async, fair_key=key, queue=queue) for key in "ab"))
        assert sorted(floor.states(handles)) == [HELD, "queued"]
        floor.race.score(state(handles[0]) == "queued")


def test_two_releases_send_each_waiter_once_and_fill_the_places_once(floor):
    join = vega.map(echo, range(3 * ROUNDS + 3), fair_key="a")
    order = count()

    def release():
        vega.runtime.release("celery")
        return next(order)

    begun = []
    for _ in range(ROUNDS):
        begun += [floor.claim().id for _ in range(3)]
        one, other = floor.race.run(release, release)
        assert len(floor.out) == 3
        floor.race.score(one < other)
    assert begun + floor.out == floor.branches(join)


def test_a_waiter_that_is_cancelled_as_it_is_released_passes_its_share_on(floor):
    for number in range(ROUNDS):
        first, doomed, last = (echo.apply_async(throttle="1/h", throttle_key=number) for _ in range(3))
        assert floor.work() == [first.id]
        floor.later()
        floor.race.run(partial(vega.runtime.release, "celery"), doomed.cancel)
        floor.race.score(doomed.id in floor.out)
        assert floor.work() == [last.id]


def test_a_start_that_meets_the_release_of_its_lines_last_waiter_is_not_left_behind(floor):
    for number in range(ROUNDS):
        start = partial(echo.apply_async, throttle="1/h", throttle_key=number, fair_key="a")
        first, second = start(), start()
        assert floor.work() == [first.id]
        floor.later()
        order = count()
        (_, one), (third, other) = floor.race.run(
            lambda order=order: (vega.runtime.release("celery"), next(order)),
            lambda order=order, start=start: (start(), next(order)),
        )
        floor.race.score(one < other)
        assert floor.hours(2) == [[second.id], [third.id]]


@pytest.mark.parametrize("options", [{}, {"throttle": "1000/s"}], ids=["plain", "throttled"])
def test_no_claim_commits_after_pause_has_returned(floor, options):
    for _ in range(ROUNDS // 2):
        handle = echo.apply_async(**options)
        claims, seen = floor.race.run(
            partial(floor.deliver, floor.take()), lambda handle=handle: vega.pause("celery") and state(handle)
        )
        assert bool(claims) == (seen == "running")
        floor.race.score(claims)
        vega.unpause("celery")
        assert floor.work() == ([] if claims else [handle.id])


def test_a_message_that_meets_the_unpause_runs_once(floor):
    for _ in range(ROUNDS // 2):
        handle = echo.delay()
        vega.pause("celery")
        claims, _ = floor.race.run(partial(floor.deliver, floor.take()), partial(vega.unpause, "celery"))
        floor.race.score(not claims)
        assert [it.id for it in claims] + floor.work() == [handle.id]


def test_a_parcel_that_meets_the_unpause_loses_no_item(floor):
    join = vega.map(echo, range(WIDE))
    messages, floor.messages = floor.messages, []
    begun = []
    for message in messages[: ROUNDS // 2]:
        vega.pause("celery")
        claims, _ = floor.race.run(partial(floor.deliver, message), partial(vega.unpause, "celery"))
        floor.race.score(not claims)
        begun += ids(claims)
    floor.upkeep()
    begun += [it.id for message in messages + floor.messages for it in floor.deliver(message)]
    assert Counter(begun) == Counter(floor.branches(join))


@on_postgres
@pytest.mark.parametrize("has_shortcut", [True, False])
@pytest.mark.parametrize("is_new_key", [True, False])
def test_a_claim_that_has_not_seen_the_last_one_is_refused_once_that_commits(bare, has_shortcut, is_new_key):
    by_hand.report_for_duty()
    handle = echo.apply_async(throttle="1/h", throttle_key="k")
    at = "extract(epoch FROM now())"
    if not is_new_key:
        bare.sql("INSERT INTO vega_last_claims VALUES ('k', 6, 0, 0)")
    another_claim = (
        f"WITH taken AS (INSERT INTO vega_last_claims VALUES ('k', 7, {at}, {at} + 3600) ON CONFLICT (throttle_key)"
        " DO UPDATE SET number = 7, at = excluded.at, until = excluded.until RETURNING *)"
        " INSERT INTO vega_claim_log SELECT * FROM taken"
    )
    with ThreadPoolExecutor(1) as thread:
        with holding(bare.url, another_claim):
            claim = thread.submit(by_hand.delivery(handle, has_throttle=has_shortcut))
            someone_waits(bare.url)
        assert (claim.result(), state(handle)) == (None, HELD)


@on_postgres
@pytest.mark.parametrize("has_shortcut", [True, False])
def test_pause_waits_for_a_claim_that_is_under_way(bare, has_shortcut):
    by_hand.report_for_duty()
    handle = echo.apply_async(throttle="2/h", throttle_key="k")
    with ThreadPoolExecutor(2) as threads:
        with holding(bare.url, "INSERT INTO vega_last_claims VALUES ('k', 1, 0, 0)"):
            claim = threads.submit(by_hand.delivery(handle, has_throttle=has_shortcut))
            someone_waits(bare.url)
            seen = threads.submit(lambda: vega.pause("celery") and state(handle))
            until(lambda: seen.done() or is_waiting_for_a_stripe(bare))
            assert not seen.done()
        assert bool(claim.result()) == (seen.result() == "running")


@on_postgres
def test_a_retry_joins_its_line_only_once_a_release_that_may_delete_the_line_is_over(bare):
    by_hand.report_for_duty()
    handle = echo.apply_async(throttle="1/h")
    claimed = by_hand.claim(handle)
    releasing = vega.runtime.database.locking("pg_advisory_xact_lock", [stripe_of_queue("celery")])
    with ThreadPoolExecutor(1) as thread:
        with holding(bare.url, releasing):
            retrying = thread.submit(retry, claimed)
            until(lambda: retrying.done() or is_waiting_for_a_stripe(bare))
            assert state(handle) == "running"
        assert (retrying.result() is not None, state(handle)) == (True, HELD)
