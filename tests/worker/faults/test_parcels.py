"""Branches that travel together are treated as if each had a message of its own."""

import os
import signal
import time
from collections import Counter
from contextlib import suppress
from datetime import timedelta

import pytest
from celery import Task, signals
from celery.fixups.django import DjangoWorkerFixup
from celery.worker.consumer import Events
from celery.worker.request import Request

from tests.support import PATIENCE, app, observed, probe, task, until, vega
from tests.support.joined import WIDE, children, plain
from tests.support.stock import echo
from tests.support.whole_parcels import claim_whole_parcels
from vega_celery.worker.parcel import carrier, successes

ITEMS = list(range(WIDE))
ODD = 43  # the fourth of its parcel
FIRST_OF_EACH = set(ITEMS[::5])
"""A message that the worker has handed to its pool runs, whatever comes after. So does a parcel's first branch."""
BACKLOG = 40
on_redis = pytest.mark.parametrize("bare", ["postgres"], indirect=True)


def crash_once(number):
    probe.note("ran", number)
    if number == ODD and probe.notes("ran").count(ODD) == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return number


def same(number):
    return number


class OnSuccess(Task):
    def on_success(self, value, task_id, args, kwargs):
        probe.note("told", [task_id, observed.stored_state(task_id)])


class AfterReturn(Task):
    def after_return(self, state, value, task_id, args, kwargs, einfo):
        probe.note("told", [task_id, observed.stored_state(task_id)])


class Inherited(OnSuccess):
    pass


class Counted(Request):
    def on_accepted(self, *args):
        probe.note("accepted", self.id)
        super().on_accepted(*args)


WATCHED = {
    "on_success": task(crash_once, name="on_success", base=Inherited),
    "after_return": task(crash_once, name="after_return", base=AfterReturn),
    "task_success": task(crash_once, name="task_success"),
    "task_postrun": task(crash_once, name="task_postrun"),
}
unwatched = task(crash_once, name="unwatched")
with_request = task(same, name="with_request", Request=Counted)
limited = task(same, name="limited")
_shared = []


@task
def pid(_=None):
    return os.getpid()


@task
def grows(_):
    _shared.append(None)
    return os.getpid()


@task
def reuses_its_result(number):
    _shared[:] = [number]
    return _shared


@task(bind=True)
def changes_its_headers(self, number):
    self.request.headers["seen"].append(number)
    return self.request.headers["seen"]


@task
def waits_its_turn(number, seconds):
    probe.note("order", "item")
    time.sleep(seconds)


@task(tracked=False)
def goes_round():
    probe.note("order", "other")
    if not probe.notes("stop"):
        goes_round.delay()


@task
def held(number):
    probe.note("ran", number)
    probe.hold("held", heed=False)
    return number


def note_signal(sender, **_):
    probe.note("told", [sender.request.id, observed.stored_state(sender.request.id)])


def with_receivers():
    claim_whole_parcels()
    signals.task_success.connect(note_signal, sender=app.tasks["task_success"])
    signals.task_postrun.connect(note_signal, sender=app.tasks["task_postrun"])


def with_djangos_receivers():
    def write_together(runtime, some, events):
        probe.note("together", len(some))
        write(runtime, some, events)

    with_receivers()
    write, successes.write_together = successes.write_together, write_together
    app.fixup = fixup = DjangoWorkerFixup.__new__(DjangoWorkerFixup)
    fixup.close_database = fixup.close_cache = lambda **_: None
    signals.task_prerun.connect(fixup.on_task_prerun)
    signals.task_postrun.connect(fixup.on_task_postrun)


def with_a_megabyte_for_each_body():
    from billiard import compat, pool

    claim_whole_parcels()
    compat.mem_rss = pool.mem_rss = lambda: 1 + 1000 * len(_shared)


def with_long_turns():
    carrier._TURN_SECONDS = PATIENCE


def with_short_turns():
    carrier._TURN_SECONDS = 0.0


def with_a_rate_limit():
    app.tasks["limited"].rate_limit = "1000/s"


def with_a_heartbeat():
    """As a worker has by default. With neither that nor gossip, it cannot be told to send events."""
    claim_whole_parcels()
    celerys = Events.__init__
    Events.__init__ = lambda *args, **options: celerys(*args, **{**options, "without_heartbeat": False})


def noting_the_shutdown():
    def on_ready(**_):
        signals.worker_shutting_down.connect(lambda **_: probe.note("stopping"), weak=False)  # after the product's
        probe.note("ready")

    with_long_turns()
    signals.worker_ready.connect(on_ready, weak=False)


def hearing_revokes():
    with_long_turns()
    observed.hear_other_signals()


def test_what_follows_a_success_runs_once_and_after_it_is_stored(bare):
    bare.start_worker(concurrency=2, prelude=with_receivers)
    for name, watched in WATCHED.items():
        join = vega.map(watched, ITEMS)
        assert join.get(PATIENCE) == ITEMS
        assert sorted(probe.noted("told", WIDE)) == sorted([it.id, "success"] for it in children(join)), name
        assert sorted(probe.notes("ran")) == sorted([*ITEMS, ODD]), name
        probe.empty()


def test_the_backend_is_told_once_and_after_successes_are_stored_together(bare):
    bare.configure(result_backend=observed.backend_in(bare.folder))
    bare.start_worker(concurrency=2, prelude=with_djangos_receivers)
    for each, expected in ((unwatched, ITEMS), (reuses_its_result, [[number] for number in ITEMS])):
        join = vega.map(each, ITEMS)
        assert join.get(PATIENCE) == expected
        until(lambda: not bare.sql("SELECT id FROM vega_tasks WHERE report_at IS NOT NULL"))
        told = [it for it in probe.notes("backend") if it[0] != join.id]
        assert sorted(told) == sorted([it.id, it.data, "success"] for it in children(join))
        assert max(probe.notes("together")) > 1
        probe.empty()


def test_a_branch_does_not_see_what_its_neighbour_did_to_its_headers(bare):
    bare.start_worker(concurrency=1, prelude=claim_whole_parcels)
    assert vega.map(changes_its_headers, ITEMS, headers={"seen": []}).get(PATIENCE) == [[it] for it in ITEMS]


@pytest.mark.parametrize(("bare", "by"), [("sqlite", "setting"), ("postgres", "flag")], indirect=["bare"])
def test_a_process_runs_no_more_bodies_than_max_tasks_per_child(bare, by):
    flag, setting = (["--max-tasks-per-child=5"], {}) if by == "flag" else ([], {"worker_max_tasks_per_child": 5})
    bare.start_worker(*flag, concurrency=6, prelude=claim_whole_parcels, **setting)
    pids = [pid.delay().get(PATIENCE) for _ in range(9)]
    pids += vega.map(pid, range(66)).get(3 * PATIENCE)
    pids += [pid.delay().get(PATIENCE) for _ in range(6)]
    bodies = sorted(Counter(pids).values())
    assert set(bodies[6:]) == {5}  # the other six processes may still be up


def test_a_process_starts_no_body_once_it_has_passed_max_memory_per_child(bare):
    bare.start_worker("--max-memory-per-child=7500", concurrency=4, prelude=with_a_megabyte_for_each_body)
    assert max(Counter(vega.map(grows, ITEMS).get(3 * PATIENCE)).values()) == 8


def trips(site, size, seconds, prelude, **options):
    """How often the queue went round until the map's last item began. A message for each item makes one."""
    for _ in range(BACKLOG):
        goes_round.delay()
    join = vega.map(waits_its_turn.s(seconds), range(size), **options)
    site.start_worker("--prefetch-multiplier=1", concurrency=1, prelude=prelude)
    join.get(3 * PATIENCE)
    probe.note("stop")
    order = probe.notes("order")
    return order[: len(order) - order[::-1].index("item")].count("other") / BACKLOG


@pytest.mark.parametrize(("size", "seconds"), [(64, 0), (64, 0.06), (3000, 0)])
def test_a_map_behind_a_backlog_goes_through_the_queue_once(bare, size, seconds):
    assert trips(bare, size, seconds, with_long_turns) == 1


def test_a_time_limit_costs_a_map_no_trip(bare):
    assert trips(bare, 64, 0.06, with_long_turns, time_limit=PATIENCE) == 1


def test_a_map_that_outlasts_its_turns_goes_through_the_queue_once_more(bare):
    assert trips(bare, 160, 0, with_short_turns) == 2


def test_slow_items_behind_a_backlog_get_every_process_in_the_first_trip(bare):
    for _ in range(BACKLOG):
        goes_round.delay()
    join = vega.map(held, ITEMS)
    bare.start_worker("--prefetch-multiplier=1", concurrency=4)
    probe.noted("ran", 4)
    assert len(probe.notes("order")) == BACKLOG
    join.cancel()


def test_a_warm_shutdown_starts_no_more_branches(bare):
    join = vega.map(held, ITEMS)
    worker = bare.start_worker("--prefetch-multiplier=1", concurrency=1, prelude=noting_the_shutdown)
    probe.noted("ran"), probe.noted("ready")
    worker.stop(wait=False)
    probe.noted("stopping")
    probe.release("held")
    worker.wait_for_exit()
    assert set(probe.notes("ran")) <= FIRST_OF_EACH
    join.cancel()


@on_redis
@pytest.mark.parametrize("terminate", [False, True])
def test_a_revoke_by_stamp_stops_the_branches_that_have_not_begun(bare, terminate):
    each = held.s()
    each.stamp(order="42")
    join = vega.map(each, ITEMS, tolerate="all")
    bare.start_worker(concurrency=1, prelude=hearing_revokes)
    probe.noted("ran")
    assert app.control.revoke_by_stamped_headers(
        {"order": "42"}, terminate=terminate, reply=True, limit=1, timeout=PATIENCE
    )
    if not terminate:
        probe.release("held")
    assert plain(join.get(PATIENCE)) == ["<abort>" if terminate else 0] + ["<abort>"] * (WIDE - 1)
    assert probe.notes("ran") == [0]
    revoked = [it[0] for it in probe.noted("heard", WIDE - 1 + terminate) if it[1] == "task_revoked"]
    assert sorted(revoked) == sorted(it.id for it in children(join) if it.state == "cancelled")


def test_no_branch_starts_after_it_has_expired(bare):
    bare.start_worker(concurrency=1, prelude=with_long_turns)
    expires = app.now() + timedelta(seconds=4)
    join = vega.map(held.s().set(expires=expires), ITEMS, tolerate="all")
    until(lambda: app.now() > expires)
    probe.release("held")
    assert set(plain(join.get(PATIENCE))) - {"<abort>"} == set(probe.notes("ran"))
    assert len(probe.notes("ran")) <= 2  # the worker may have handed a second message to its pool


def test_a_worker_that_does_something_for_each_message_gets_one_for_each_branch(bare):
    worker = bare.start_worker(concurrency=2, prelude=with_a_rate_limit)
    for each in (with_request, limited):
        join = vega.map(each, ITEMS)
        assert join.get(PATIENCE) == ITEMS
        assert worker.logs().count(f"Task {each.name}[{children(join)[ODD].id}] received") == 1
    assert len(set(probe.notes("accepted"))) == WIDE


@on_redis
def test_a_monitor_that_turns_events_on_hears_of_each_branch(bare):
    bare.start_worker(concurrency=2, prelude=with_a_heartbeat)
    assert app.control.enable_events(reply=True, limit=1, timeout=PATIENCE)
    state = app.events.State()
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": state.event})
        with receiver.consumer_context(wakeup=False) as (listening, *_):
            with suppress(TimeoutError):
                listening.drain_events(timeout=0.1)  # it subscribes when it first reads
            join = vega.map(echo, ITEMS)
            while sum(it.state == "SUCCESS" for it in state.tasks.values()) < WIDE:
                listening.drain_events(timeout=PATIENCE)
    seen = {it.uuid: (it.name, it.args, it.result, it.parent_id, bool(it.started)) for it in state.tasks.values()}
    assert seen == {it.id: (echo.name, f"({it.data},)", str(it.data), join.id, True) for it in children(join)}
