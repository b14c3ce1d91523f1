"""An option of a task or a join does not change the join's answer."""

import time

import pytest

from tests.support import PATIENCE, by_hand, probe, reaches, task, until, vega
from tests.support.joined import child, children, failure_of, plain, states, stopped, written
from tests.support.stock import echo, fail, gated, record
from vega_celery import TaskCancelled


@task(ignore_result=True)
def quiet(value=None):
    return object() if value == "unstorable" else value


@task(ignore_result=True)
def delegates(how, value):
    if how == "join":
        return vega.wait_all([quiet.s(value)], then=quiet.s())
    if how == "twice":
        return passes_on.delay(value)
    handle = quiet.delay(value)
    if how == "ended":
        until(lambda: handle.snapshot().state.is_final)
    return handle


@task
def passes_on(value):
    return quiet.delay(value)


@task
def returns(task_id):
    return vega.handle(task_id)


@task(expires=0.2)
def refund(outcomes):
    probe.note("refund", plain(outcomes))


@task
def undo(_, name):
    probe.note("undo", f"{name} begins")
    probe.hold(f"undo {name}")
    probe.note("undo", f"{name} ends")


@task
def orders():
    return vega.wait_all([gated.s("charge", heed=False)], compensate=undo.s("inner"))


@pytest.mark.parametrize(("how", "value"), [("handle", 7), ("ended", 7), ("twice", 7), ("join", [7])])
def test_ignore_result_does_not_take_a_branchs_value(site, how, value):
    assert vega.wait_all([delegates.s(how, 7), delegates.s(how, 7) | echo.s()]).get(PATIENCE) == [value, value]
    assert (delegates.s(how, 7) | echo.s()).delay().get(PATIENCE) == value


def test_a_value_that_is_kept_for_a_join_is_still_ignored_by_its_own_handle(site):
    join = vega.wait_all([delegates.s("handle", 7)])
    assert join.get(PATIENCE) == [7]
    assert child(child(join, 0), 0).get(PATIENCE) is None


def test_a_task_that_feeds_no_join_keeps_nothing(site):
    handle = passes_on.delay(7)
    assert handle.get(PATIENCE) is None
    assert site.sql("SELECT result FROM vega_tasks WHERE parent_id = :id", id=handle.id) == [(None,)]


def test_a_value_that_was_not_kept_fails_the_join_that_needs_it(site):
    elsewhere = quiet.delay(7)
    for branch in (returns.s(elsewhere.id), returns.s(elsewhere.id) | echo.s(), passes_on.delay(7)):
        assert "was not kept" in str(failure_of(vega.wait_all([branch])))
    join = vega.wait_all([delegates.s("handle", "unstorable")])
    assert "was not kept" in str(failure_of(join))
    assert child(child(join, 0), 0).snapshot().state == "success"
    assert vega.wait_all([returns.s(elsewhere.id)], merge="none").get(PATIENCE) is None


def test_borrowing_a_task_that_keeps_no_result_is_refused(bare):
    lent = quiet.delay(7)
    for options in ({}, {"then": echo.s()}, {"merge": "none", "compensate": echo.s()}):
        with pytest.raises(ValueError, match="keeps no result"):
            vega.wait_all([lent], **options)
    with pytest.raises(ValueError, match="keeps no result"):
        vega.wait_all([quiet.s(7).set(task_id=lent.id)])
    assert written(bare) == 1
    for options in ({"merge": "none"}, {"then": echo.si()}, {"merge": "none", "compensate": echo.si()}):
        assert vega.wait_all([lent], **options).snapshot().state == "parked:deps"


@pytest.mark.parametrize("compensation", [lambda: record.s(name="refund"), lambda: refund.s()])
def test_a_compensation_does_not_expire(bare, compensation):
    by_hand.report_for_duty()
    join = vega.wait_all([echo.s(), echo.s()], expires=2, compensate=compensation())
    expired = time.time() + 2
    by_hand.succeed(by_hand.claim(child(join, 0)), "charged")
    until(lambda: time.time() > expired)
    bare.start_worker(concurrency=1)
    assert probe.noted("refund")[0][0] == "charged"
    assert states(stopped(join)) == ["success", "cancelled", "success"]


def test_a_resumed_run_drops_an_expiry_that_has_passed(site):
    single, join = echo.apply_async([1], expires=-1), vega.wait_all([echo.s(2)], echo.s(), expires=-1)
    failure_of(single, TaskCancelled), failure_of(join)
    assert (single.resume().get(PATIENCE), stopped(join).resume().get(PATIENCE)) == (1, [2])


@pytest.mark.parametrize("tolerate", [0, 3, "all"])
def test_only_a_join_that_tolerates_all_fires_at_its_deadline_while_it_is_open(site, tolerate):
    with vega.open_join(deadline=3600, tolerate=tolerate) as join:
        join.add(echo.s(1)).get(PATIENCE)
        site.sql("UPDATE vega_tasks SET wake_at = 1 WHERE id = :id", id=join.id)
        reaches(join, "success", "error")
        for number in range(3):
            join.add(record.s(number))
    if tolerate == "all":
        assert join.get(PATIENCE) == [1]
    else:
        assert str(failure_of(join)) == "its deadline came while its block was still open"
    assert (states(join), probe.notes("record")) == (["success", *["cancelled"] * 3], [])


def inner_join():
    return vega.wait_all.s([gated.s("charge", heed=False)], compensate=undo.s("inner"))


@pytest.mark.parametrize("inner", [inner_join, lambda: orders.s(), lambda: vega.wait_all.s([inner_join()])])
@pytest.mark.parametrize("how", ["cancelled", "a neighbour fails"])
def test_an_inner_compensation_ends_before_the_outer_begins(site, inner, how):
    join = vega.wait_all([inner(), gated.s("other", fails=True)], cancel_rest=True, compensate=undo.s("outer"))
    probe.noted("charge")
    join.cancel() if how == "cancelled" else probe.release("other")
    reaches(join, "error", "cancelled")
    probe.release("charge", "undo outer")
    probe.noted("undo")
    until(lambda: children(join)[1].state.is_final)
    assert len(children(join)) == 2
    probe.release("undo inner")
    assert probe.noted("undo", 4) == ["inner begins", "inner ends", "outer begins", "outer ends"]


def test_the_outer_compensation_runs_after_an_inner_one_that_failed_or_waited_for_a_borrowed_task(site):
    lent = gated.delay("lent")
    probe.noted("lent")
    inner = vega.wait_all.s([lent, fail.s()], cancel_rest=True, compensate=fail.si())
    join = vega.wait_all([inner], compensate=record.si("outer"))
    failure_of(join)
    assert len(children(join)) == 1
    probe.release("lent")
    assert probe.noted("record") == ["outer"]
    assert states(child(join, 0)) == ["error", "error"]
