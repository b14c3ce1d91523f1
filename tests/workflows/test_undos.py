"""Undos, and the cancel of a workflow."""

from itertools import pairwise

import pytest

from tests.support import probe
from tests.support.current import task, vega, workflow
from tests.support.stock import echo, fail, gated, record
from tests.support.waits import PATIENCE, reaches, until
from tests.workflows.bodies import at_rest, break_, do, effects, mend, parked, undo, work
from vega_celery import Aborted, NotResumable, TaskCancelled, current_context

MODULES = ["tests.workflows.bodies"]


@workflow
def trip(name, fails=True):
    ctx = current_context()
    work.apply_async(["flight"], undo=undo.s()).get()
    ctx.step(do, "hotel", undo=undo)
    vega.wait_all([echo.s("car")], undo=undo.s()).get()
    fail.apply_async(undo=undo.s()).get(propagate=False)
    with pytest.raises(ZeroDivisionError):
        ctx.step(divmod, 1, 0, undo=undo.s())
    vega.promise(name).get()
    return do("finish")


UNDONE = ["flight", "hotel", "undo ['car']", "undo hotel 1", "undo flight 1"]


def waits_for_its_promise(site, handle):
    parked_on = (
        "SELECT s.name FROM vega_steps s JOIN vega_tasks t ON t.id = task_id AND parked_on = number WHERE t.id = :id"
    )
    until(lambda: [name for (name,) in site.sql(parked_on, id=handle.id) if name.startswith("promise")])


@pytest.mark.parametrize("how", ["fails", "is cancelled"])
def test_what_succeeded_is_undone_with_its_value_the_latest_first(site, how):
    handle = trip.delay(how)
    waits_for_its_promise(site, handle)
    if how == "fails":
        vega.promise(how).reject(ValueError("no"))
    else:
        assert handle.cancel() == "cancelled"
        assert vega.promise(how).snapshot().state == "parked:deps"
    at_rest(site, handle)
    assert effects() == UNDONE
    undos = [child.snapshot for child in handle.tree().children if child.snapshot.name == "bodies.undo"]
    assert all(one.finished_at <= other.created_at for one, other in pairwise(undos))


def test_a_success_undoes_nothing_and_keeps_no_undo_or_copy(site):
    vega.promise("succeeds").resolve("secret")
    handle = trip.delay("succeeds")
    assert handle.get(PATIENCE) == "finish 1"
    kept = "SELECT name FROM vega_steps WHERE task_id = :id AND (value IS NOT NULL OR undo IS NOT NULL)"
    assert (effects(), site.sql(kept, id=handle.id)) == (["flight", "hotel", "finish"], [("do",), ("divmod",)])
    handle.forget()
    assert site.sql(kept, id=handle.id) == []


def test_an_undo_that_fails_stops_no_other_and_must_succeed_before_a_resume(site):
    break_("undo hotel 1")
    vega.promise("broken undo").reject(ValueError("no"))
    handle = trip.delay("broken undo")
    at_rest(site, handle)
    assert effects() == [effect for effect in UNDONE if effect != "undo hotel 1"]
    (failed,) = [
        it.snapshot for it in handle.tree().children if it.snapshot.name == "bodies.undo" and it.snapshot.error
    ]
    with pytest.raises(NotResumable, match=f"its undo .*{failed.id}.* is error"):
        handle.resume()

    mend("undo hotel 1")
    vega.handle(failed.id).resume().get(PATIENCE)
    assert effects()[-1] == "undo hotel 1"
    at_rest(site, handle.resume())
    assert effects()[5:] == ["flight", "hotel", "undo ['car']", "undo hotel 2", "undo flight 2"]


@workflow
def inner():
    current_context().step(do, "inner", undo=slow_undo.s())
    vega.promise("never").get()


@task
def slow_undo(value):
    probe.note("slow undo")
    probe.hold("slow undo")
    do(f"undo {value}")


@workflow(key="order")
def outer():
    ctx = current_context()
    ctx.step(do, "outer", undo=undo.s().set(key="order"))
    gated.apply_async(["deaf", None, False], undo=undo.s())
    inner.delay().get()


def test_undos_wait_for_descendants_and_theirs_and_keep_the_key_whatever_is_cancelled_or_cleared(site):
    handle = outer.delay()
    probe.noted("deaf")
    until(lambda: "inner" in effects())
    rival = work.apply_async(["rival"], key="order")
    handle.cancel()
    probe.noted("slow undo")
    assert handle.cancel() == "too-late"
    with pytest.raises(NotResumable):
        handle.resume()
    probe.release("slow undo")
    until(lambda: "undo inner 1" in effects())
    assert (effects(), rival.snapshot().state) == (["outer", "inner", "undo inner 1"], "parked:coordinator")

    probe.release("deaf")  # it succeeds despite its cancel
    rival.get(PATIENCE)
    assert effects()[3:] == ["undo deaf", "undo outer 1", "rival"]


@workflow
def waits_in_a_queue(name):
    current_context().step(do, "held back", undo=undo.s().set(queue="nobody", expires=0.01))
    vega.promise(name).get()


def test_clear_and_expiry_reach_neither_a_workflow_that_has_begun_nor_its_undo(site):
    woken = waits_in_a_queue.delay("cleared")
    parked(woken)
    site.sql("UPDATE vega_tasks SET queue = 'nobody' WHERE id = :id", id=woken.id)
    unbegun = waits_in_a_queue.apply_async(["cleared"], queue="nobody")
    assert (vega.clear("nobody"), unbegun.snapshot().reason, woken.snapshot().state) == (
        1,
        "queue-clear",
        "parked:deps",
    )
    woken.cancel()
    assert vega.clear("nobody") == 0
    assert [child.snapshot.state for child in woken.tree().children] == ["queued"]


@workflow
def busy():
    ctx = current_context()

    def charge():
        probe.note("charging")
        probe.hold("charge", heed=False)
        return do("charge")

    try:
        ctx.step(charge, undo=undo.s())
        ctx.step(do, "ship")
    except Aborted:
        ctx.step(do, "clean up")
        record.delay("spared")
        ctx.sleep(3600)


def test_a_running_workflow_records_its_step_and_then_gets_aborted(site):
    handle = busy.delay()
    probe.noted("charging")
    assert handle.cancel() == "requested"
    probe.release("charge")
    with pytest.raises(TaskCancelled):
        handle.get(PATIENCE)
    at_rest(site, handle)
    assert (effects(), probe.notes("record")) == (["charge", "clean up", "undo charge 1"], ["spared"])


@workflow
def notes_its_stretches():
    probe.note("stretches")
    current_context().sleep(3600)


def test_a_cancel_ends_a_waiting_workflow_and_its_body_does_not_run_again(site):
    handle = notes_its_stretches.delay()
    parked(handle)
    assert (handle.cancel(), handle.snapshot().state) == ("cancelled", "cancelled")
    assert site.sql("SELECT wake_at, sent_at FROM vega_tasks WHERE id = :id", id=handle.id) == [(None, None)]
    assert len(probe.notes("stretches")) == 1


@workflow
def loses_its_value(takes_value):
    def charge():
        do("charge")
        return object()

    current_context().step(charge, undo=undo.s() if takes_value else undo.si("by its id"))


def test_a_step_whose_value_was_lost_is_undone_if_its_undo_needs_no_value(site):
    for takes_value in (True, False):
        at_rest(site, loses_its_value.delay(takes_value))
    assert effects() == ["charge", "charge", "undo by its id"]


@workflow
def follows_a_failure():
    current_context().step(do, "first", undo=undo.s())
    return fail.delay()


@workflow
def cleans_up_slowly():
    try:
        raise ValueError("it broke")
    finally:
        gated.apply_async(["clean-up"], undo=undo.s())


def test_undos_follow_a_returned_handle_that_fails_and_clean_up_that_ends_late(site):
    at_rest(site, follows_a_failure.delay())
    handle = cleans_up_slowly.delay()
    reaches(handle, "error")
    probe.release("clean-up")
    at_rest(site, handle)
    assert effects() == ["first", "undo first 1", "undo clean-up"]


@workflow(key="kept", cascade_errors=False)
def leaves_a_child_in_line():
    current_context().step(do, "first", undo=undo.s())
    echo.apply_async(key="kept")
    raise ValueError("it broke")


def test_a_child_that_needs_the_key_which_is_kept_for_the_undos_does_not_hang_them(site):
    handle = leaves_a_child_in_line.delay()
    at_rest(site, handle)
    assert (effects(), type(handle.tree().children[0].snapshot.error).__name__) == (
        ["first", "undo first 1"],
        "WaitCycle",
    )


@workflow
def many_undos(count):
    for number in range(count):
        current_context().step(int, number, undo=record.s())
    for number in range(count, 4 * count):
        with pytest.raises(ZeroDivisionError):
            current_context().step(divmod, number, 0, undo=record.s())
    raise ValueError("it broke")


def test_many_undos_keep_their_order_past_the_budget_of_a_transaction(site):
    at_rest(site, many_undos.delay(80))
    assert probe.notes("record") == list(range(80))[::-1]


def test_a_join_waits_for_the_undos_of_its_branches_before_it_compensates(site):
    join = vega.wait_all([inner.s(), gated.s("rival", fails=True)], compensate=work.si("compensate"))
    until(lambda: "inner" in effects())
    probe.release("rival")
    probe.noted("slow undo")
    probe.release("slow undo")
    at_rest(site, join)
    assert effects() == ["inner", "undo inner 1", "compensate"]


@workflow
def comes_to_a_step():
    probe.note("coming")
    probe.hold("come", heed=False)
    current_context().signal._ask = lambda: None  # the cancel is committed, and the worker has yet to hear of it
    current_context().step(do, "charge", undo=undo.s())


def test_a_step_with_an_undo_does_not_begin_after_a_cancel_and_is_not_taken_for_cut_short(site):
    handle = comes_to_a_step.delay()
    probe.noted("coming")
    handle.cancel()
    probe.release("come")
    reaches(handle, "cancelled")
    assert (effects(), site.sql("SELECT name FROM vega_steps WHERE task_id = :id", id=handle.id)) == ([], [])


@pytest.mark.parametrize("way_out", ["resume", "forget"])
def test_an_undo_that_has_failed_is_not_pruned_until_it_is_made_good_or_forgotten(site, way_out):
    break_("undo first 1")
    handle = follows_a_failure.delay()
    at_rest(site, handle)
    failed = vega.handle(handle.tree().children[-1].snapshot.id)
    vega.prune(0)
    assert (handle.state, failed.state) == ("FAILURE", "FAILURE")
    mend("undo first 1")
    failed.resume().get(PATIENCE) if way_out == "resume" else failed.forget()
    until(lambda: vega.prune(0) == 0 and not handle.exists())
