"""What `resume()` and `self.retry()` run again, and what they reuse."""

import pytest

from tests.support import probe
from tests.support.current import task, vega, workflow
from tests.support.stock import echo, gated
from tests.support.waits import PATIENCE, until
from tests.workflows.bodies import at_rest, break_, do, effects, keyed, mend, parked, undo, work
from vega_celery import NotResumable, WaitTimeout, current_context

MODULES = ["tests.workflows.bodies"]


def fail_then_resume(site, handle, *broken):
    """The effects of the resumed run, which must succeed."""
    at_rest(site, handle)
    assert handle.failed(), handle.snapshot()
    before = len(effects())
    for what in broken:
        mend(what)
    handle.resume().get(PATIENCE)
    return effects()[before:]


@workflow
def ten(as_tasks):
    for number in range(1, 11):
        work.delay(str(number)).get() if as_tasks else current_context().step(keyed, str(number))


@pytest.mark.parametrize("as_tasks", [False, True])
def test_a_failure_in_step_8_of_10_repeats_step_8_alone(site, as_tasks):
    break_("8")
    assert fail_then_resume(site, ten.delay(as_tasks), "8") == ["8", "9", "10"]
    if not as_tasks:
        assert len(probe.notes("8")) == 2
        assert len({key for number in range(1, 11) for key in probe.notes(str(number))}) == 10


def test_a_run_that_is_resumed_twice_and_cancelled_unbegun_between_keeps_what_the_first_did(site):
    break_("3")
    break_("6")
    first = ten.delay(False)
    at_rest(site, first)
    mend("3")
    holder = gated.apply_async(["holder"], key="line")
    site.sql("UPDATE vega_tasks SET key = 'line', key_policy = 'queue' WHERE id = :id", id=first.id)
    unbegun = first.resume()
    assert unbegun.cancel() == "cancelled"
    probe.release("holder")
    holder.get(PATIENCE)
    third = unbegun.resume()
    at_rest(site, third)
    vega.prune(3600)
    assert fail_then_resume(site, third, "6") == ["6", "7", "8", "9", "10"]
    assert effects() == [str(number) for number in range(1, 11)]


@workflow
def order():
    ctx = current_context()
    ctx.step(keyed, "greet")
    charged = ctx.step(keyed, "charge", undo=undo.s())
    reserved = work.apply_async(["reserve"], undo=undo.s())
    ctx.step(do, "receipt", charged)
    vega.wait_all([work.s("invoice"), work.s("label", reserved.get()), reserved], then=work.si("then")).get()
    try:
        ctx.step(do, "ship")
    except ValueError:
        ctx.step(do, "apologise")
        work.delay("report").get()
        raise


def test_undone_calls_and_those_that_took_their_values_run_again_and_clean_up_is_dropped(site):
    break_("ship")
    first = order.delay()
    at_rest(site, first)
    assert effects()[-4:] == ["apologise", "report", "undo reserve 1", "undo charge 1"]
    before = len(effects())
    second = first.resume()
    at_rest(site, second)
    again = ["charge", "label", "receipt", "reserve"]
    assert sorted(effects()[before:]) == sorted([*again, "apologise", "report", "undo reserve 2", "undo charge 2"])

    assert sorted(fail_then_resume(site, second, "ship")) == sorted([*again, "ship"])
    assert (len(set(probe.notes("charge"))), len(probe.notes("greet"))) == (3, 1)


@workflow
def falls_back(as_task, slip):
    ctx = current_context()
    try:
        work.delay("primary").get() if as_task else ctx.step(do, "primary")
    except ValueError:
        ctx.step(do, "backup")
        do("receipt") if slip else ctx.step(do, "receipt")


@pytest.mark.parametrize("as_task", [False, True])
@pytest.mark.parametrize("slip", [False, True])
def test_a_failure_that_the_body_went_on_from_stands_so_its_fallback_is_not_doubled(site, as_task, slip):
    break_("primary")
    break_("receipt")
    assert fail_then_resume(site, falls_back.delay(as_task, slip), "primary", "receipt") == ["receipt"]


@workflow
def gives_up(how):
    ctx = current_context()
    ctx.step(do, "first")
    if how == "tries":
        for _ in range(3):
            try:
                return ctx.step(do, "flaky")
            except ValueError:
                ctx.sleep(0)
    elif how == "looks":
        child = work.delay("flaky")
        child.get(propagate=False)
        if child.successful():
            return None
    else:
        try:
            return ctx.step(do, "flaky")
        except ValueError:
            ctx.step(do, "apologise")
            raise RuntimeError("in its own words")  # noqa: B904
    raise RuntimeError("it gave up")


@pytest.mark.parametrize("how", ["tries", "looks", "translates"])
def test_a_failure_that_the_body_gave_up_on_with_an_error_of_its_own_runs_again(site, how):
    break_("flaky")
    assert fail_then_resume(site, gives_up.delay(how), "flaky") == ["flaky"]


@workflow
def reminds(name):
    payment = vega.promise(name)
    try:
        return payment.get(timeout=0.01)
    except WaitTimeout:
        current_context().step(do, "remind")
        return payment.get(timeout=0.01 if probe.notes("hurry") == [True] else None)


def test_a_wait_that_ended_the_run_waits_afresh_and_the_reminder_is_not_sent_again(site):
    probe.note("hurry", True)
    handle = reminds.delay("late")
    at_rest(site, handle)
    probe.note("hurry", False)
    resumed = handle.resume()
    parked(resumed)
    vega.promise("late").resolve("paid")
    assert (resumed.get(PATIENCE), effects()) == ("paid", ["remind"])


@workflow
def abandons():
    slow = work.apply_async(["abandoned"], countdown=3600)
    slow.cancel()
    current_context().step(do, "instead")
    current_context().step(lambda: gated.delay("from a step").id)
    other = gated.delay("cut short")
    current_context().step(do, "last")
    return other.get()


def test_what_the_failure_cancelled_runs_again_and_what_the_body_cancelled_does_not(site):
    break_("last")
    handle = abandons.delay()
    at_rest(site, handle)
    mend("last")
    probe.release("from a step", "cut short")
    resumed = handle.resume()
    assert resumed.get(PATIENCE) == "cut short"
    at_rest(site, resumed)
    assert effects() == ["instead", "last"]
    assert [(it.snapshot.name, it.snapshot.state) for it in resumed.tree().children] == [("stock.gated", "success")] * 2


@workflow
def fans_out(is_open):
    if not is_open:
        return vega.map(work, ["a", "b", "c"]).get()
    with vega.scope(), vega.open_join() as join:
        for what in "abc":
            join.add(work.s(what)).get(propagate=False)
        join.add(echo.delay("borrowed"))
    return join.get()


@pytest.mark.parametrize("is_open", [False, True])
def test_the_branches_of_a_failed_join_are_reused(site, is_open):
    break_("c")
    handle = fans_out.delay(is_open)
    at_rest(site, handle)
    done = effects()
    assert sorted(done + fail_then_resume(site, handle, "c")) == ["a", "b", "c"]


@workflow(bind=True, max_retries=3)
def retries(self, as_task):
    ctx = current_context()
    ctx.step(keyed, "charge", undo=undo.s())
    try:
        work.delay("ship").get() if as_task else ctx.step(keyed, "ship")
    except ValueError as error:
        ctx.step(do, "complain")
        if self.request.retries == 1 and probe.notes("mends"):
            mend("ship")
        raise self.retry(exc=error, countdown=0) from error


@pytest.mark.parametrize("as_task", [False, True])
def test_a_retry_goes_on_in_the_same_way_and_undoes_nothing(site, as_task):
    break_("ship")
    probe.note("mends")
    handle = retries.delay(as_task)
    handle.get(PATIENCE)
    assert (effects(), handle.snapshot().attempt) == (["charge", "complain", "complain", "ship"], 3)
    assert len(set(probe.notes("ship"))) == (0 if as_task else 1)


def test_what_was_done_before_the_retries_is_undone_once_when_they_run_out(site):
    break_("ship")
    at_rest(site, retries.delay(False))
    assert effects() == ["charge", *["complain"] * 4, "undo charge 1"]


@task
def slow_undo(value):
    probe.note("undoing")
    probe.hold("undo")
    do(f"undo {value}")


@workflow
def child():
    ctx = current_context()
    ctx.step(do, "look up")
    ctx.step(do, "charge", undo=slow_undo.s())
    ctx.step(do, "ship")


@workflow(autoretry_for=(ValueError,), default_retry_delay=0, max_retries=1)
def parent(in_a_join):
    probe.note("parent", current_context().attempt)
    return (vega.wait_all([child.s()]) if in_a_join else child.delay()).get()


def test_a_retry_restarts_a_failed_child_workflow_only_after_its_undos(site):
    break_("ship")
    handle = parent.delay(False)
    probe.noted("undoing")
    until(lambda: 2 in probe.notes("parent") and handle.snapshot().state == "parked:deps")
    assert len(handle.tree().children) == 1
    mend("ship")
    probe.release("undo")
    handle.get(PATIENCE)
    assert effects() == ["look up", "charge", "undo charge 1", "charge", "ship"]


@workflow(bind=True)
def retries_when_told(self):
    try:
        return child.delay().get()
    except ValueError:
        probe.hold("retry")
        raise self.retry(countdown=0)  # noqa: B904


def test_a_retry_also_waits_for_an_undo_that_was_resumed(site):
    break_("ship")
    break_("undo charge 1")
    probe.release("undo")
    handle = retries_when_told.delay()
    probe.noted("failures", 2)
    (failed,) = until(lambda: vega.find(name=slow_undo.name, state="error"))
    holder = gated.apply_async(["holder"], key="line")
    site.sql("UPDATE vega_tasks SET key = 'line', key_policy = 'queue' WHERE id = :id", id=failed.id)
    mend("ship")
    mend("undo charge 1")
    vega.handle(failed.id).resume()
    probe.release("retry")
    until(lambda: (now := handle.snapshot()).attempt == 2 and now.state not in ("queued", "running"))
    probe.release("holder")
    handle.get(PATIENCE)
    assert (effects(), holder.get()) == (["look up", "charge", "undo charge 1", "charge", "ship"], "holder")


@workflow
def is_cancelled_before_it_hears(looks):
    child = gated.delay("child")
    probe.note("started")
    probe.hold("gap", heed=False)
    current_context().signal._ask = lambda: None  # the cancel is committed, and the worker has yet to hear of it
    if looks and child.state == "REVOKED":
        return current_context().step(do, "fallback")
    return child.get()


@pytest.mark.parametrize("looks", [False, True])
def test_a_child_that_the_workflows_own_cancel_ended_is_no_failure_that_it_went_on_from(site, looks):
    handle = is_cancelled_before_it_hears.delay(looks)
    probe.noted("started")
    handle.cancel()
    until(lambda: handle.tree().children[0].snapshot.state == "cancelled")
    probe.release("gap")
    at_rest(site, handle)
    probe.release("child")
    assert (handle.resume().get(PATIENCE), effects()) == ("child", [])


@workflow
def sums_up(values):
    current_context().step(do, "sum", undo=undo.s())
    current_context().sleep(0.01)
    return current_context().step(do, "report")


def test_a_workflow_as_then_is_undone_and_resumed_apart_from_its_join(site):
    break_("report")
    join = vega.wait_all([work.s("branch")], then=sums_up.s())
    assert fail_then_resume(site, join, "report") == ["sum", "report"]
    assert [child.snapshot.name for child in join.tree().children] == [work.name, sums_up.name]


def test_a_resume_from_above_reaches_into_a_workflow_that_is_a_branch(site):
    break_("ship")
    probe.release("undo")
    assert fail_then_resume(site, parent.delay(True), "ship") == ["charge", "ship"]


@workflow
def gives_ids(task_id):
    work.apply_async(["named"], task_id=task_id, undo=undo.s()).get()
    work.apply_async(["shared"], key=task_id, on_conflict="share").get()
    current_context().step(do, "last")


def test_an_undone_task_with_a_given_id_runs_again_and_a_shared_one_is_reused(site):
    break_("last")
    assert fail_then_resume(site, gives_ids.delay("given"), "last") == ["named", "last"]


@task
def charges():
    probe.note("keys", current_context().idempotency_key)
    return do("charge")


@workflow(autoretry_for=(Exception,), default_retry_delay=0, max_retries=1)
def charges_by_a_task(in_a_join):
    if in_a_join:
        vega.wait_all([charges.s()], undo=undo.s()).get()
    else:
        charges.apply_async(undo=undo.s()).get()
    work.delay("ship").get()


@pytest.mark.parametrize("in_a_join", [False, True])
def test_a_restarted_task_keeps_its_idempotency_key_until_it_is_undone(site, in_a_join):
    break_("charge")
    break_("ship")
    first = charges_by_a_task.delay(in_a_join)
    at_rest(site, first)
    mend("charge")
    second = first.resume()
    assert fail_then_resume(site, second, "ship") == ["charge", "ship"]
    *before_the_undo, after = probe.notes("keys")
    assert (len(before_the_undo), len(set(before_the_undo))) == (3, 1)
    assert after not in before_the_undo


def test_a_task_below_a_workflow_that_was_undone_is_not_resumed_by_itself(site):
    break_("ship")
    undone = charges_by_a_task.delay(False)
    break_("1")
    with_no_undo = ten.delay(True)
    for handle in (undone, with_no_undo):
        at_rest(site, handle)
    mend("1")
    ship = next(child.snapshot for child in undone.tree().children if child.snapshot.error)
    with pytest.raises(NotResumable, match=f"{undone.id}.*resume that workflow"):
        vega.handle(ship.id if ship.resumed_as is None else ship.resumed_as).resume()
    assert vega.handle(with_no_undo.tree().children[0].snapshot.id).resume().get(PATIENCE) == "1 1"


def test_a_chain_goes_on_from_a_workflow_that_was_resumed(site):
    break_("report")
    last = (sums_up.s(None) | echo.s()).delay()
    assert fail_then_resume(site, vega.handle(last.parent.id), "report") == ["sum", "report"]
    until(last.exists)
    assert vega.handle(last.id).get(PATIENCE) == "report 1"


def is_patched(name):
    return bool(probe.notes("deploy")) and current_context().patched(name)


@workflow
def patches():
    ctx = current_context()
    ctx.step(do, "first")
    ctx.step(do, "new" if is_patched("v2") else "old")
    ctx.step(do, "last")


@pytest.mark.parametrize(("had_patch", "path"), [(False, "old"), (True, "new")])
def test_a_resumed_run_keeps_to_the_side_of_a_patch_whose_work_is_done(site, had_patch, path):
    break_("last")
    if had_patch:
        probe.note("deploy")
    handle = patches.delay()
    at_rest(site, handle)
    probe.note("deploy")
    fail_then_resume(site, handle, "last")
    assert effects() == ["first", path, "last"]


@workflow
def is_mended():
    current_context().step(do, "first")
    current_context().step(do, "mended" if is_patched("mend") else "faulty")


def test_a_patch_can_mend_the_step_that_failed(site):
    break_("faulty")
    handle = is_mended.delay()
    at_rest(site, handle)
    probe.note("deploy")
    assert fail_then_resume(site, handle) == ["mended"]
