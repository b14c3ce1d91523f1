"""A retry or a resumed run is held where it would have to guess whether to reuse a call or to make it again."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from uuid import uuid4

import pytest

from tests.support import commands, probe
from tests.support.current import vega, workflow
from tests.support.stock import echo
from tests.support.waits import PATIENCE, until
from tests.workflows.bodies import at_rest, break_, do, effects, held, keyed, mend, undo, work
from tests.workflows.faults.resumes import allocated, deployed, failed_at_ship, outcome
from vega_celery import Aborted, NotResumable, ReplayMismatch, current_context

MODULES = ["tests.workflows.bodies"]


@workflow
def child(given):
    current_context().step(do, "charge")
    current_context().step(do, "ship")


@workflow
def changes(how):
    ctx = current_context()
    ctx.step(do, "reserve", undo=undo.s())
    given = [work.delay("count").get(), deployed()]
    if how == "step":
        ctx.step(do, "charge", *given)
    elif how == "closure":
        currency = deployed() or "EUR"
        ctx.step(lambda: do("charge", currency), name="do")
    elif how == "task":
        work.delay("charge", *given).get()
    elif how == "join":
        vega.wait_all([work.s("charge", *given), work.s("same")]).get()
    elif how == "failed join":
        charge = work.s("charge", *given)
        vega.wait_all([charge, work.si("ship")], cancel_rest=False).get()
        return
    elif how == "open join":
        with vega.open_join() as join:
            join.add(work.s("charge", *given))
        join.get()
    else:
        child.delay(given).get()
        return
    ctx.step(do, "ship")


NAMES = {
    "step": "do",
    "closure": "do",
    "task": "bodies.work",
    "join": "vega.wait_all",
    "failed join": "vega.wait_all",
    "open join": "bodies.work",
    "failed child": "test_doubts.child",
}


@pytest.mark.parametrize("ruling", ["reuse", "repeat"])
@pytest.mark.parametrize("how", NAMES)
def test_a_success_that_a_deploy_has_changed_is_not_made_again_until_somebody_says_so(site, how, ruling):
    first = failed_at_ship(site, lambda: changes.delay(how))
    probe.note("deploy", "USD")
    before = len(effects())
    error = held(first.resume())
    assert isinstance(error, ReplayMismatch)
    assert f"--{ruling} {NAMES[how]}`" in str(error) and "test_doubts.py:" in str(error)
    assert effects()[before:] == ["reserve"]
    # The id that the order began with will do.
    assert sorted(outcome(first, **{ruling: NAMES[how]})) == (["ship"] if ruling == "reuse" else ["charge", "ship"])


def pay(*given):
    return do("charge")


def charge(ctx):
    ctx.step(lambda: do("charge"))


REFACTORS = {
    "rename": (lambda ctx: ctx.step(pay, "EUR"), "pay", ["charge"]),
    "task": (lambda ctx: work.delay("charge").get(), "bodies.work", ["charge"]),
    "join": (lambda ctx: vega.wait_all([work.s("charge")]).get(), "vega.wait_all", ["charge"]),
    "insert": (lambda ctx: [ctx.step(keyed, "check"), charge(ctx)], "keyed", ["check"]),
    "lambda": (lambda ctx: [ctx.step(lambda: keyed("check")), charge(ctx)], "lambda: keyed", ["check"]),
}


@workflow
def is_refactored():
    ctx = current_context()
    if ctx.step(do, "reserve", undo=undo.s()) == "reserve 1":
        ctx.step(do, "welcome")  # a new answer leaves this out, which does not excuse the deploy
    REFACTORS[deployed()][0](ctx) if deployed() else charge(ctx)
    ctx.step(do, "ship")


@pytest.mark.parametrize("how", REFACTORS)
def test_other_work_in_the_place_of_a_success_is_never_given_its_outcome(site, how):
    _, name, expected = REFACTORS[how]
    first = failed_at_ship(site, is_refactored.delay)
    probe.note("deploy", how)
    run = first.resume()
    assert "--reuse" not in str(held(run))
    assert "--repeat" in str(held(run.resume(reuse=name)))
    assert outcome(run, repeat=name) == [*expected, "ship"]


def reserve():
    if probe.notes("slow"):
        probe.note("reserving")
        probe.hold("reserve", heed=False)
    return do("reserve")


@workflow
def cleans_up():
    ctx = current_context()
    try:
        reservation = ctx.step(reserve, undo=undo.s())
    except (ValueError, Aborted):
        ctx.step(keyed, "clean up")
        raise
    ctx.step(do, "receipt", reservation.upper())
    ctx.step(pay, deployed())
    ctx.step(do, "ship")


@pytest.mark.parametrize("is_deployed", [False, True])
def test_a_run_that_failed_early_passes_on_what_the_next_needs_to_tell_a_new_value_from_a_deploy(site, is_deployed):
    first = failed_at_ship(site, cleans_up.delay)
    break_("reserve")
    second = first.resume()
    at_rest(site, second)
    assert effects()[-1] == "clean up"
    mend("reserve")
    if is_deployed:
        probe.note("deploy", "USD")
        assert "the step pay with other arguments" in str(held(second.resume()))
        assert effects()[-2:] == ["reserve", "receipt"]
    else:
        assert outcome(second) == ["reserve", "receipt", "ship"]


def test_the_clean_up_after_a_cancel_is_never_in_doubt(site):
    first = failed_at_ship(site, cleans_up.delay)
    probe.note("slow")
    second = first.resume()
    probe.noted("reserving")
    second.cancel()
    probe.release("reserve")
    at_rest(site, second)
    assert effects()[-3:] == ["reserve", "clean up", "undo reserve 2"]


def test_a_plain_resume_holds_it_again_until_the_deploy_is_rolled_back(site):
    first = failed_at_ship(site, lambda: changes.delay("step"))
    with pytest.raises(NotResumable, match="is not held"):
        first.resume(repeat="do")
    probe.note("deploy", "USD")
    run = first.resume()
    held(run)
    with pytest.raises(NotResumable, match="no call named 'charge'"):
        run.resume(repeat="charge")
    with pytest.raises(ValueError, match="both"):
        run.resume(repeat="do", reuse=["do"])
    held(run.resume())
    probe.note("deploy", None)
    assert outcome(run) == ["ship"]


@workflow(autoretry_for=(ValueError,), default_retry_delay=0, max_retries=1)
def random_reference():
    ctx = current_context()
    ctx.step(do, "charge", str(uuid4()), undo=undo.s())
    ctx.step(keyed, "ship")


@pytest.mark.parametrize(
    ("ruling", "expected"), [("reuse", ["undo charge 1"]), ("repeat", ["charge", "undo charge 1", "undo charge 2"])]
)
def test_a_retry_does_not_charge_again_for_a_random_argument_and_every_charge_keeps_its_undo(site, ruling, expected):
    break_("ship")
    run = random_reference.delay()
    held(run)
    assert effects() == ["charge"]
    run.resume(**{ruling: "do"})
    at_rest(site, run)
    assert sorted(effects()[1:]) == expected


@workflow
def falls_back():
    ctx = current_context()
    try:
        ctx.step(do, "primary", deployed())
    except ValueError:
        ctx.step(keyed, "backup")
    ctx.step(keyed, "ship")


def test_a_changed_call_whose_failure_led_to_a_fallback_is_in_doubt_too(site):
    break_("primary")
    first = failed_at_ship(site, falls_back.delay)
    mend("primary")
    probe.note("deploy", "USD")
    held(first.resume())
    assert outcome(first, reuse="do") == ["ship"]


class Mailer:
    """Outlives each stretch, and remembers."""

    def __init__(self):
        self.sent = []

    def send(self, *given):
        self.sent.append(do("send"))


mailer = Mailer()


@workflow
def takes_new_values():
    ctx = current_context()
    reservation = ctx.step(lambda: {"id": ctx.step_id}, name="reserve", undo=undo.si("reserve"))
    label = work.apply_async(["label"], undo=undo.si("label"))
    ctx.step(do, "mail", f"Reserved as ...{reservation['id'][-9:].upper()}.")
    ctx.step(mailer.send, "Thank you.", ctx)
    ctx.step(lambda: mailer.send(ctx.step_id))
    if ctx.step(do, "choose", undo=undo.si("choose")) == "choose 1":
        ctx.step(keyed, "one way")
    else:
        work.delay("another way").get()
    ctx.step(lambda task_id: do("log"), label.id)
    with vega.open_join(undo=undo.si("join")) as join:
        join.add(work.s("branch"))
    join.get()
    label.get()
    vega.wait_all([work.s("same"), work.s("ship", deployed())], cancel_rest=False).get()
    ctx.step(do, "mail", "Shipped.")
    ctx.step(do, "mail", "Delivered.")


def test_a_call_that_takes_a_new_value_or_that_failed_may_change_however_often_it_is_resumed(site):
    break_("ship")
    run = takes_new_values.delay()
    for deploy in (None, "express"):
        at_rest(site, run)
        probe.note("deploy", deploy)
        run = run.resume()
        until(lambda run=run: run.snapshot().error)
        assert str(run.snapshot().error).count("ship is broken") == 1
    at_rest(site, run)
    mend("ship")
    assert sorted(outcome(run)) == ["branch", "choose", "label", "log", "mail", "mail", "mail", "ship"]


@workflow(bind=True)
def pages(self, page):
    current_context().step(do, f"page {page}")
    current_context().step(lambda: do(f"closed over {page}"))
    current_context().step(do, "once")
    if page < 2:
        raise self.retry(args=[page + 1], countdown=0)


def test_a_retry_with_other_arguments_may_make_other_calls(site):
    pages.delay(1).get(PATIENCE)
    assert effects() == ["page 1", "closed over 1", "once", "page 2", "closed over 2"]


@workflow(autoretry_for=(KeyError,), default_retry_delay=0, max_retries=1)
def refunds_by_hand(as_tasks, error):
    ctx = current_context()
    customer = ctx.step(do, "look up")
    payment = work.delay("charge", customer).get() if as_tasks else ctx.step(keyed, "charge")
    try:
        ctx.step(do, "ship", customer)
    except ValueError:
        ctx.step(do, "apologise", customer)
        work.delay("refund", {"payment": payment}).get() if as_tasks else ctx.step(do, "refund", payment)
        if error == "retry":
            mend("ship")
            raise KeyError from None
        raise


@pytest.mark.parametrize("as_tasks", [False, True])
@pytest.mark.parametrize("by", ["resume", "retry"])
def test_a_charge_that_the_clean_up_was_handed_is_not_taken_for_paid(site, as_tasks, by):
    break_("ship")
    run = refunds_by_hand.delay(as_tasks, by)
    if by == "resume":
        at_rest(site, run)
        mend("ship")
        run = run.resume()
    assert "clean-up" in str(held(run))
    assert effects() == ["look up", "charge", "apologise", "refund"]
    assert outcome(run, repeat=work.name if as_tasks else "keyed") == ["charge", "ship"]
    assert len(set(probe.notes("charge"))) == (0 if as_tasks else 2)


@workflow(bind=True)
def charges_by_attempt(self):
    ctx = current_context()
    attempt = ctx.attempt
    ctx.step(lambda: do("charge", attempt), name="charge", undo=undo.s())
    raise self.retry(countdown=0, max_retries=1)


def test_a_call_that_is_repeated_leaves_the_earlier_one_its_undo(site):
    run = charges_by_attempt.delay()
    held(run)
    at_rest(site, run.resume(repeat="charge"))
    assert sorted(effects()) == ["charge", "charge", "undo charge 1", "undo charge 2"]


@workflow(autoretry_for=(ValueError,), default_retry_delay=0, max_retries=1)
def cleans_up_with_an_undo():
    ctx = current_context()
    try:
        ctx.step(keyed, "ship")
    except ValueError:
        ctx.step(do, "pause the account", undo=undo.s())
        mend("ship")
        raise
    ctx.step(do, "thank")


def test_clean_up_that_is_kept_for_its_undo_is_not_taken_for_a_later_call(site):
    break_("ship")
    cleans_up_with_an_undo.delay().get(PATIENCE)
    assert effects() == ["pause the account", "ship", "thank"]


@workflow
async def pays_and_thanks():
    ctx = current_context()
    await ctx.step(do, "receipt", await ctx.step(keyed, "reserve", undo=undo.s()))
    await ctx.step(pay, deployed())
    await ctx.step(keyed, "ship")
    await ctx.step(pay, "for the postage")


def test_a_call_that_was_repeated_is_not_in_doubt_again_in_a_later_run(site):
    first = failed_at_ship(site, pays_and_thanks.delay)
    probe.note("deploy", "USD")
    break_("ship")
    second = first.resume()
    assert "the step pay" in str(held(second))
    at_rest(site, second.resume(repeat="pay"))
    mend("ship")
    assert outcome(second) == ["reserve", "receipt", "ship", "charge"]


@workflow(autoretry_for=(ValueError,), default_retry_delay=0, max_retries=1)
def notes_a_task():
    shipping = work.delay("ship")
    current_context().step(do, "note", shipping.id)
    try:
        shipping.get()
    except ValueError:
        mend("ship")
        raise


def test_a_retry_tells_a_new_answer_from_a_deploy_too_and_counts_no_attempt_for_that(site):
    break_("ship")
    handle = notes_a_task.delay()
    handle.get(PATIENCE)
    assert (sorted(effects()), handle.snapshot().attempt) == (["note", "note", "ship"], 2)
    assert [step.name for step in handle.steps()] == ["do"]


@workflow
def captures_in_a_join():
    ctx = current_context()
    account = ctx.step(lambda: "account 7", undo=undo.si("capture"))
    slot = ctx.step(do, "slot", undo=undo.s())
    vega.wait_all([work.s("capture", account), work.s("label", slot), work.s("invoice")]).get()
    ctx.step(do, "ship")


@pytest.mark.parametrize(("ruling", "expected"), [("reuse", []), ("repeat", ["capture"])])
def test_a_branch_that_took_the_value_of_an_undone_call_is_in_doubt_when_its_join_has_changed(site, ruling, expected):
    run = failed_at_ship(site, captures_in_a_join.delay).resume()
    assert "undo may have reversed" in str(held(run))
    assert sorted(outcome(run, **{ruling: "vega.wait_all"})) == [*expected, "label", "ship"]


class Unbound:
    """As a proxy may be."""

    __module__ = __dict__ = property(lambda self: 1 / 0)


@workflow
def has_a_client():
    current_context().step(lambda client: do("charge"), SimpleNamespace(token=str(uuid4()), request=Unbound()))
    current_context().step(do, "ship")


def test_objects_are_not_compared_before_any_call_has_answered_anew(site):
    assert outcome(failed_at_ship(site, has_a_client.delay)) == ["ship"]


@dataclass(slots=True)
class Payment:
    key: str

    def charge(self):
        do("charge")


@workflow
def pays_under_a_key(how):
    ctx = current_context()
    key = ctx.step(lambda: "order-42" if how == "fixed key" else ctx.step_id, undo=undo.si("charge"))
    if how == "fixed key":
        ctx.step(do, "charge", key, name="charge")
    elif how == "closure":
        ctx.step(lambda: do("charge", key), name="charge")
    elif how == "method":
        ctx.step(Payment(key).charge, name="charge")
    elif how == "deep":
        request = SimpleNamespace(headers={"key": Payment(f"pay-{key}")})
        ctx.step(lambda: request.headers["key"].charge(), name="charge")
    else:
        ctx.step(lambda payment: payment.charge(), Payment(key), name="charge")
    ctx.step(do, "ship")


@pytest.mark.parametrize("how", ["fixed key", "closure", "method", "deep", "object"])
def test_a_call_that_looks_the_same_and_took_the_value_of_an_undone_call_is_not_taken_for_done(site, how):
    run = failed_at_ship(site, lambda: pays_under_a_key.delay(how)).resume()
    held(run)
    # The doubt outlives the run that was held over it.
    run.cancel()
    at_rest(site, run)
    run = run.resume()
    held(run)
    assert outcome(run, repeat="charge") == ["charge", "ship"]


def create(name=None):
    return name


@workflow
def names_a_customer(how):
    ctx = current_context()
    if how == "works":
        return [ctx.step(create, "Ann", name="first"), ctx.step(partial(create, name="Bob"), name="second")]
    return ctx.step(create if how == "parameter" else lambda **fields: fields, name="Ann")


def test_a_name_that_may_be_meant_for_the_steps_function_is_refused(site):
    assert names_a_customer.delay("works").get(PATIENCE) == ["Ann", "Bob"]
    for how in ("parameter", "keywords"):
        with pytest.raises(TypeError, match="names the step"):
            names_a_customer.delay(how).get(PATIENCE)


@pytest.mark.parametrize(("option", "expected"), [("--reuse", ["ship"]), ("--repeat", ["charge", "ship"])])
def test_the_command_that_the_error_gives_settles_the_doubt(site, option, expected):
    first = failed_at_ship(site, lambda: changes.delay("step"))
    probe.note("deploy", "USD")
    resumed = first.resume()
    assert f"{option} do" in str(held(resumed))
    before = len(effects())
    assert commands.run(site, "resume", first.id, option, "do") == f"Replaying {resumed.id}, which was held.\n"
    resumed.get(PATIENCE)
    assert effects()[before:] == expected


@workflow
def falls_back_for_a_parcel(as_task, has_undo):
    ctx = current_context()
    (parcel,) = allocated()
    try:
        work.delay("primary", parcel).get() if as_task else ctx.step(do, "primary", parcel)
    except ValueError:
        ctx.step(keyed, "backup", undo=undo.s() if has_undo else None)
    ctx.step(keyed, "ship")


@pytest.mark.parametrize("as_task", [False, True])
@pytest.mark.parametrize("has_undo", [False, True])
def test_a_failure_that_a_new_answer_has_changed_runs_again_only_if_its_fallback_was_undone(site, as_task, has_undo):
    break_("primary")
    probe.note("parcels", "a")
    run = failed_at_ship(site, lambda: falls_back_for_a_parcel.delay(as_task, has_undo))
    mend("primary")
    probe.note("parcels", "b")
    if has_undo:
        assert outcome(run) == ["allocate", "primary", "ship"]
    else:
        assert "went on from its failure" in str(held(run.resume()))
        assert outcome(run, reuse=work.name if as_task else "do") == ["ship"]


@workflow
def charges_under_an_id(whose):
    ctx = current_context()
    allocated()
    started = work.delay("invoice")
    with vega.open_join() as join:
        branch = join.add(work.s("branch"))
    ctx.step(pay, "for " + {"task": started, "join": join, "branch": branch}[whose].id)
    started.get(), join.get()
    ctx.step(do, "ship")


@pytest.mark.parametrize("whose", ["task", "join", "branch"])
def test_the_new_id_of_a_task_that_is_reused_is_no_new_answer(site, whose):
    probe.note("parcels", "a")
    run = failed_at_ship(site, lambda: charges_under_an_id.delay(whose))
    assert "the step pay with other arguments" in str(held(run.resume()))
    assert outcome(run, reuse="pay") == ["ship"]


def with_id(how, what, task_id, **options):
    branch = work.s(what).set(task_id=task_id)
    if how == "branch":
        return vega.wait_all([branch], **options).get()[0]
    if how == "nested":
        return vega.wait_all([vega.wait_all.s([branch | echo.s()])], **options).get()[0][0]
    with vega.open_join(**options) as join:
        join.add(branch)
    return join.get()[0]


@workflow
def labels_under_an_id(how, task_id):
    (parcel,) = allocated()
    if how == "task":
        value = work.apply_async([f"label {parcel}"], task_id=task_id).get()
    elif how == "join":
        (value,) = vega.wait_all([work.s(f"label {parcel}")], task_id=task_id).get()
    else:
        value = with_id(how, f"label {parcel}", task_id)
    probe.note("labels", value)
    current_context().step(do, "ship")


@pytest.mark.parametrize(("ruling", "label"), [("reuse", "label a 1"), ("repeat", "label b 1")])
@pytest.mark.parametrize("how", ["task", "join", "branch", "added"])
def test_a_task_id_that_is_given_to_other_arguments_is_in_doubt(site, how, ruling, label):
    probe.note("parcels", "a")
    run = failed_at_ship(site, lambda: labels_under_an_id.delay(how, str(uuid4())))
    break_("ship")
    probe.note("parcels", "b")
    run = run.resume()
    assert "task_id" in str(held(run))
    at_rest(site, run.resume(**{ruling: "vega.wait_all" if how in ("join", "branch") else work.name}))
    mend("ship")
    assert outcome(run) == ["allocate", "ship"]
    assert probe.notes("labels") == ["label a 1", label, label]


@workflow
def undoes_a_join(how, task_id):
    value = with_id(how, "charge", task_id, undo=undo.si("charge"))
    current_context().step(do, "ship")
    return value


@pytest.mark.parametrize("how", ["branch", "nested", "added"])
def test_a_branch_of_a_join_that_was_undone_runs_again_whatever_its_task_id(site, how):
    run = failed_at_ship(site, lambda: undoes_a_join.delay(how, str(uuid4())))
    assert run.resume().get(PATIENCE) == "charge 2"


@workflow(bind=True)
def retries_under_an_id(self, what, task_id):
    try:
        return work.apply_async([what], task_id=task_id).get()
    except ValueError:
        raise self.retry(args=["second", task_id], countdown=0, max_retries=1)  # noqa: B904


def test_the_task_id_of_a_failure_does_not_keep_other_arguments_from_running(site):
    break_("first")
    assert retries_under_an_id.delay("first", str(uuid4())).get(PATIENCE) == "second 1"


@workflow
def has_two_lines():
    ctx = current_context()
    for parcel in "ab":
        ctx.step(do, f"postage {parcel}", deployed())
    ctx.step(do, "charge", deployed())
    ctx.step(keyed, "ship")


def test_a_decision_covers_the_calls_of_one_line(site):
    run = failed_at_ship(site, has_two_lines.delay)
    probe.note("deploy", "USD")
    first = held(run.resume())
    assert str(held(run.resume(repeat="do"))) != str(first)
    assert outcome(run, reuse="do") == ["ship"]
    assert effects() == [*("postage a", "postage b", "charge"), *("postage a", "postage b"), "ship"]
