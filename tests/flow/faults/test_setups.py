"""Two apps in one store, a schema of its own, and a map too wide for one transaction."""

from contextlib import closing

import pytest

from tests.flow.floor import HELD, Floor, ids, state
from tests.support import by_hand, vega
from tests.support.joined import WIDE
from tests.support.postgres import on_postgres
from tests.support.sites import Site, embedded_conf
from tests.support.stock import echo
from vega_celery.store import workers
from vega_celery.store.unit_of_work import BUDGET

SHARED = {"throttle": "2/h", "throttle_key": "shared"}


@pytest.fixture
def billing(floor, tmp_path):
    """Another app on the floor's store, with a broker of its own."""
    conf = {**embedded_conf(tmp_path), "vega_database_url": floor.site.url, "app_name": "billing"}
    with closing(Site(tmp_path, [], conf)) as site:
        site.activate()
        other = Floor(site)
        other.staff(name="billing")
        floor.site.activate()
        yield other


def as_app(floor, call):
    floor.site.activate()
    with floor.as_broker():
        return call()


def test_two_apps_share_a_throttle_key_and_each_sends_only_its_own_tasks(floor, billing):
    ours = [echo.apply_async(**SHARED) for _ in range(3)]
    theirs = as_app(billing, lambda: [echo.apply_async(**SHARED) for _ in range(3)])
    begun = {floor: [], billing: []}
    for hour in range(1, 4):
        for app in (floor, billing) * 2:
            begun[app] += as_app(app, app.later(5).work)
        assert len(begun[floor] + begun[billing]) == 2 * hour
        floor.later()
    assert (begun[floor], begun[billing]) == (ids(ours), ids(theirs))


def test_an_app_with_no_worker_keeps_no_share_or_place_from_another(floor, billing):
    as_app(billing, lambda: [echo.apply_async(**SHARED, fair_key="a") for _ in range(4)])
    as_app(billing, lambda: vega.map(echo, range(9), fair_key="b"))
    floor.site.activate()
    fair = vega.map(echo, range(4), fair_key="a")
    assert floor.out == floor.branches(fair)[:3]
    throttled = [echo.apply_async(**SHARED) for _ in range(3)]
    assert sorted(floor.work() + floor.later(5).work()) == sorted(floor.branches(fair) + ids(throttled[:2]))


def test_a_pause_holds_the_queue_of_every_app_and_each_releases_its_own(floor, billing):
    vega.pause("celery")
    ours = echo.delay()
    single, wide = as_app(billing, lambda: (echo.delay(), vega.map(echo, range(WIDE))))
    theirs = [single.id, *floor.branches(wide)]
    assert set(floor.states([ours, *theirs])) == {HELD}
    as_app(floor, lambda: vega.unpause("celery"))
    assert floor.work() == [ours.id]
    as_app(billing, billing.upkeep)
    assert set(floor.states(theirs)) == {"queued"}


def test_a_task_that_another_apps_worker_sets_off_is_throttled_and_sent_by_its_own_app(floor, billing):
    gate = echo.delay()
    theirs = as_app(billing, lambda: [echo.apply_async(**SHARED, after=gate.id) for _ in range(3)])
    assert as_app(floor, floor.work) == [gate.id]
    assert as_app(billing, lambda: billing.hours(2)) == [ids(theirs[:2]), ids(theirs[2:])]


@pytest.mark.parametrize("how", ["throttle", "fair_key", "pause"])
def test_a_map_that_is_written_and_cancelled_in_several_transactions_is_held_back_whole(floor, how):
    if how == "pause":
        vega.pause("celery")
    options = {"throttle": {"throttle": "3/h"}, "fair_key": {"fair_key": "a"}, "pause": {}}[how]
    join = vega.map(echo, range(2 * BUDGET + 100), **options)
    sent = 0 if how == "pause" else 3
    items = floor.branches(join)
    assert floor.states(items) == ["queued"] * sent + [HELD] * (2 * BUDGET + 100 - sent)
    join.cancel()
    vega.unpause("celery")
    new = echo.apply_async(**options)
    assert floor.work() == [new.id]
    assert "waiters" not in floor.leftovers()


@on_postgres
def test_every_control_works_in_a_schema_of_its_own(bare):
    bare.configure(vega_schema='Flow "%s')
    workers.beat(vega.runtime.database, by_hand.WORKER_ID, "host", ["celery"])
    with Floor(bare).as_broker() as floor:
        floor.queues = ["celery"]
        throttled = [echo.apply_async(**SHARED) for _ in range(3)]
        fair = [echo.apply_async(fair_key="a") for _ in range(4)]
        assert sorted(floor.work()) == sorted(ids(throttled[:2] + fair))
        sent = echo.delay()
        vega.pause("celery")
        started, join = echo.delay(), vega.wait_all([echo.s()])
        assert (floor.work(), state(sent), state(started)) == ([], HELD, HELD)
        vega.unpause("celery")
        assert len(floor.work()) == 3
        assert (state(join), state(throttled[2])) == ("success", HELD)
        assert vega.prune(0) == 10
