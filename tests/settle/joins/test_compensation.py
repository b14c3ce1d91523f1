"""A compensation runs once, after a join has ended without success and its branches have stopped."""

import pytest

from tests.support import PATIENCE, probe, reaches, task, until, vega
from tests.support.joined import WIDE, child, children, counted, failure_of, plain, stopped
from tests.support.stock import add, die, echo, fail, gated, record


@task
def undo(outcomes, name="undo"):
    probe.note(name, plain(outcomes))
    return plain(outcomes)


@task
def delegates_failure(_):
    return fail.delay("delegated")


@task
def orders():
    return vega.wait_all([echo.s("paid"), gated.s("ship")], compensate=undo.s() | gated.si("refund"))


@task
def third_fails(number):
    if number == 3:
        raise ValueError("three")
    return number


def undone(join):
    stopped(join)
    return probe.notes("undo")


def test_gets_each_branchs_outcome_as_a_list_or_a_dict(site):
    listed = vega.wait_all([echo.s("paid"), fail.s("no stock")], compensate=undo.s())
    assert undone(listed) == [["paid", "ValueError('no stock')"]]
    named = vega.wait_all({"pay": echo.s("paid"), "stock": fail.s("none")}, merge="none", compensate=undo.s())
    assert undone(named)[1:] == [{"pay": "paid", "stock": "ValueError('none')"}]
    assert len(failure_of(named).failures) == 1


def test_does_not_run_after_success(site):
    join = vega.wait_all([echo.s(1), fail.s()], then=echo.si(2), tolerate=1, compensate=undo.s())
    assert (join.get(PATIENCE), undone(join), len(children(join))) == (2, [], 2)


@pytest.mark.parametrize("then", ["a task", "a chain", "a handle"])
def test_runs_when_then_fails(site, then):
    step = {"a task": fail.si(), "a chain": echo.s() | fail.si(), "a handle": delegates_failure.s()}[then]
    join = vega.wait_all([echo.s("paid")], then=step, compensate=undo.s())
    failure_of(join, ValueError)
    assert undone(join) == [["paid"]]


def test_runs_when_then_is_cancelled(site):
    join = vega.wait_one([echo.s("then")], then=gated.s(), compensate=undo.s())
    probe.noted("then")
    join.cancel()
    assert undone(join) == [["then"]]


@pytest.mark.parametrize("width", [1, WIDE])
def test_does_not_run_if_no_branch_began(site, width):
    for waits in ({"countdown": 600}, {"queue": "unserved"}):
        join = vega.map(echo, range(width), compensate=undo.s().set(queue="celery"), **waits)
        join.cancel()
        assert len(children(join)) == width


@pytest.mark.parametrize("how", ["cancel", "cancel_rest"])
def test_waits_for_branches_to_stop_and_gets_their_real_outcomes(site, how):
    branches = [gated.s("deaf", heed=False), gated.s("heeds"), gated.s("bad", fails=True)]
    join = vega.wait_all(branches, cancel_rest=True, compensate=undo.s())
    for name in ("deaf", "heeds", "bad"):
        probe.noted(name)
    join.cancel() if how == "cancel" else probe.release("bad")
    reaches(child(join, 1), "cancelled")
    assert len(children(join)) == 3
    probe.release("deaf")
    assert undone(join) == [["deaf", "<parent>", "<parent>" if how == "cancel" else "ValueError('bad broke')"]]


def test_runs_after_a_deadline(site):
    paid = echo.delay("paid")
    paid.get(PATIENCE)
    join = vega.wait_all([paid, echo.s().set(countdown=600)], deadline=0, compensate=undo.s())
    assert undone(join) == [["paid", "<parent>"]]


def test_waits_for_a_borrowed_branch(site):
    lent = gated.delay("lent")
    probe.noted("lent")
    join = vega.wait_all([lent, fail.s("no")], cancel_rest=True, compensate=undo.s())
    failure_of(join)
    assert len(children(join)) == 1
    probe.release("lent")
    assert probe.noted("undo") == [["lent", "ValueError('no')"]]


def test_only_a_direct_cancel_stops_it(site):
    order = orders.delay()
    until(lambda: children(order))
    join = child(order, 0)
    counted(join, 1, 0, 1)
    order.cancel()
    probe.noted("refund")
    order.cancel(), join.cancel()
    refund = child(join, -1)
    assert refund.snapshot().state == "running"
    refund.cancel()
    assert (refund.when_cancelled(PATIENCE), undone(order)) == ("abort", [["paid", "<parent>"]])


def test_outlives_a_cancel_that_comes_after_the_failure(site):
    join = vega.wait_all([fail.s()], compensate=gated.si("refund", "refunded"))
    outer = vega.wait_all([vega.wait_all.s([fail.s()], compensate=gated.si("refund", "refunded")), gated.s("b")])
    probe.noted("refund", 2)
    join.cancel(), outer.cancel()
    probe.release("refund")
    assert [child(it, -1).get(PATIENCE) for it in (join, child(outer, 0))] == ["refunded"] * 2


def test_may_be_a_chain_and_is_recovered_like_any_task(site):
    join = vega.wait_one([fail.s("no")], compensate=undo.s() | add.s(["!"]) | record.s() | die.si("lost"))
    assert (len(undone(join)), probe.notes("record")) == (1, [["ValueError('no')", "!"]])
    assert (probe.notes("lost"), join.snapshot().state) == ([1, 2], "error")


def test_nested_joins_each_run_their_own(site):
    inner = vega.wait_all.s([echo.s(1), fail.s("deep")], compensate=undo.s("inner"))
    [[paid, failed]] = undone(vega.wait_all([echo.s("paid"), inner], compensate=undo.s()))
    assert (paid, failed.startswith("JoinFailed")) == ("paid", True)
    assert probe.notes("inner") == [[1, "ValueError('deep')"]]


def test_runs_for_an_open_join_whose_block_raised(site):
    with pytest.raises(KeyError), vega.open_join(compensate=undo.s()) as join:
        join.add(echo.s("paid")).get(PATIENCE)
        raise KeyError
    assert undone(join) == [["paid"]]


def test_wide_join_hands_over_every_outcome(site):
    join = vega.map(third_fails, range(WIDE), compensate=undo.s())
    assert undone(join) == [[0, 1, 2, "ValueError('three')", *range(4, WIDE)]]


def test_wide_join_cut_short_hands_over_all_the_work_that_happened(site):
    join = vega.map(record, range(800), compensate=undo.s())
    probe.noted("record", 30)
    join.cancel()
    ran = (stopped(join), sorted(probe.notes("record")))[1]
    if join.snapshot().state == "cancelled":
        [outcomes] = probe.notes("undo")
        assert [value for value in outcomes if value != "<parent>"] == ran
    else:
        assert (ran, probe.notes("undo")) == (list(range(800)), [])


def test_waiting_for_a_borrowed_branch_does_not_keep_the_key_that_it_needs(site):
    lent = echo.apply_async(["lent"], key="k", after=gated.delay("first"))
    join = vega.wait_all([lent, fail.s("no")], key="k", cancel_rest=True, compensate=undo.s())
    failure_of(join)
    probe.release("first")
    assert lent.get(15) == "lent"
    assert probe.noted("undo") == [["lent", "ValueError('no')"]]


def test_may_take_the_key_of_its_join(site):
    join = vega.wait_all([fail.s("no")], key="k", compensate=undo.s().set(key="k"))
    assert undone(join) == [["ValueError('no')"]]
