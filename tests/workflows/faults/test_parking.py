"""What a park does to the body and to the task's options, and the times that a run is given."""

import time
from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import pytest

from tests.cli.flows import lines
from tests.support import PATIENCE, by_hand, faults, probe, reaches
from tests.support.current import task, vega, workflow
from tests.support.stock import echo
from tests.workflows.bodies import at_rest, do, effects, parked, undo
from vega_celery import current_context

MODULES = ["tests.workflows.bodies"]
DAY = timedelta(days=1)


@workflow
def tidies_up():
    with ExitStack() as stack:
        stack.callback(do, "with")
        try:
            for name in ("first", "second"):
                vega.promise(name).get()
        except Exception:
            do("except")
        finally:
            do("finally")


def test_plain_code_in_finally_and_with_runs_at_every_park_which_except_exception_misses(site):
    handle = tidies_up.delay()
    for parks, name in enumerate(("first", "second"), 1):
        parked(handle, parks)
        assert effects() == ["finally", "with"] * parks
        vega.promise(name).resolve()
    handle.get(PATIENCE)
    assert effects() == ["finally", "with"] * 3


@workflow
def waits_again():
    try:
        current_context().sleep(DAY)
    finally:
        vega.promise("decided").get()
        do("went on")


def test_a_wait_after_a_park_writes_nothing_and_raises_though_it_has_an_answer(site):
    vega.promise("decided").resolve()
    handle = waits_again.delay()
    parked(handle)
    assert (effects(), site.sql("SELECT kind FROM vega_steps WHERE task_id = :id", id=handle.id)) == ([], [("sleep",)])


@workflow
def takes_a_day(how):
    ctx = current_context()
    ctx.step(do, "first", undo=undo.s())
    probe.note("stretches")
    ctx.sleep(DAY) if how == "sleep" else vega.promise(how).get(timeout=DAY)


@pytest.mark.parametrize(
    ("how", "shown", "until"),
    [("sleep", "└─ ◐ sleep", "wakes in T"), ("paid", "└─ ◐ wait for promise 'paid'", "times out in T")],
)
def test_a_timedelta_parks_for_that_long_and_the_timeline_says_for_what(site, how, shown, until):
    before = faults.clock(site)
    handle = takes_a_day.delay(how)
    parked(handle)
    assert before <= handle.snapshot().waits_for.until.timestamp() - DAY.total_seconds() <= faults.clock(site)
    drawn = "\n".join(lines(site, "timeline", handle.id))
    assert shown in drawn and until in drawn


def test_a_cancel_after_the_wake_also_keeps_the_body_from_running_again(site):
    handle = takes_a_day.apply_async(["sleep"], queue="aside")
    site.deliver(*site.take_messages("aside"))
    parked(handle)
    by_hand.reach_timers(handle)
    (woken,) = site.take_messages("aside")
    assert handle.cancel() == "cancelled"
    site.deliver(woken)
    at_rest(site, handle)
    assert (effects(), len(probe.notes("stretches"))) == (["first", "undo first 1"], 1)


def test_a_run_that_expires_before_its_first_stretch_never_begins(site):
    handle = takes_a_day.apply_async(["sleep"], countdown=0.2, expires=0.1)
    assert (reaches(handle, "cancelled", "parked:deps").state, effects()) == ("cancelled", [])


@workflow
def has_a_wrong_clock():
    with mock.patch("time.time", return_value=time.time() - DAY.total_seconds()):
        return current_context().now().timestamp()


@pytest.mark.parametrize("_fleet", ["postgres"], indirect=True)  # SQLite has no clock but its process's
def test_now_is_the_databases_time_and_not_the_workers(site):
    assert faults.clock(site) <= has_a_wrong_clock.delay().get(PATIENCE) <= faults.clock(site)


@workflow(key="order-{number}", on_conflict="share")
def is_shared(number):
    current_context().step(do, "charge")
    return vega.promise(f"paid-{number}").get()


def test_a_parked_run_is_shared_by_its_key_like_any_task(site):
    first = is_shared.delay(1)
    parked(first)
    second = is_shared.delay(1)
    vega.promise("paid-1").resolve("paid")
    assert (second.get(PATIENCE), second.id, effects()) == ("paid", first.id, ["charge"])


@task(ignore_result=True)
def modest(value):
    return value


@workflow
def ignores_results():
    started = [
        echo.apply_async(["call"], ignore_result=True),
        vega.wait_all([modest.s("branch")]),
        vega.wait_all([echo.s("then")], then=modest.s()),
    ]
    current_context().sleep(0.01)
    return [handle.get() for handle in started]


def test_ignore_result_drops_nothing_of_a_call_or_a_join(site):
    assert ignores_results.delay().get(PATIENCE) == ["call", ["branch"], ["then"]]


@workflow
def loop(rounds):
    ctx = current_context()
    ctx.step(do, f"round {rounds}")
    ctx.sleep(0.01)
    if rounds > 1:
        loop.delay(rounds - 1)


def test_a_successor_outlives_the_run_that_started_it_and_has_a_record_of_its_own(site):
    handle = loop.delay(3)
    at_rest(site, handle)
    runs = [it.snapshot for it in handle.tree().walk()]
    assert effects() == ["round 3", "round 2", "round 1"]
    assert [(run.state, len(vega.handle(run.id).steps())) for run in runs] == [("success", 1)] * 3


@task
def names_a_promise(name):
    return vega.promise(name).snapshot().parent_id


def test_a_promise_has_no_parent_though_a_body_is_the_first_to_name_it(site):
    parked(takes_a_day.delay("by a workflow"))
    assert vega.promise("by a workflow").snapshot().parent_id is None
    assert names_a_promise.delay("by a task").get(PATIENCE) is None
