"""A join has changed, and its `then`, a step of its chain or a nested task has not. That one does not run twice."""

import re
from collections import Counter

import pytest

from tests.support import probe
from tests.support.current import task, vega, workflow
from tests.support.waits import PATIENCE, until
from tests.workflows.bodies import at_rest, break_, do, effects, held, mend, undo, work
from tests.workflows.faults.resumes import allocated, deployed, failed_again, failed_at_ship, outcome
from vega_celery import NotResumable, current_context

MODULES = ["tests.workflows.bodies"]


@task
def price(parcel):
    do(f"price {parcel}")
    return 20 if parcel == "z" else 10


@task
def charge(*given):
    probe.note("keys", current_context().idempotency_key)
    return do("charge")


@workflow
def charge_in_steps(*given):
    charged = current_context().step(do, "charge")
    current_context().step(do, "ship")
    return charged


def joined(how, branches, **options):
    if how == "closed":
        return vega.wait_all(branches, **options)
    with vega.open_join(**options) as join:
        for branch in branches:
            join.add(branch)
    return join


def priced(parcels):
    return [price.s(parcel) for parcel in parcels]


SHAPES = {
    "immutable then": lambda how, parcels: joined(how, priced(parcels), then=charge.si("order")),
    "then with a key": lambda how, parcels: joined(how, priced(parcels), then=charge.si("order").set(key="till")),
    "later step of then": lambda how, parcels: joined(how, priced(parcels), then=work.si(parcels[0]) | charge.si()),
    "first step of then": lambda how, parcels: joined(how, [], then=charge.si() | price.si(parcels[0])),
    "join as then": lambda how, parcels: joined(how, priced(parcels), then=vega.wait_one.si([charge.s()])),
    "first step of a chain": lambda how, parcels: joined(how, [charge.s() | price.si(parcels[0])]),
    "nested branch": lambda how, parcels: joined(how, [vega.wait_all.s([charge.s(), *priced(parcels)])]),
    "nested then": lambda how, parcels: joined(how, [vega.wait_all.s(priced(parcels), then=charge.si())]),
    "fed then": lambda how, parcels: joined(how, priced(parcels), then=charge.s()),
    "fed step of a chain": lambda how, parcels: joined(how, [price.s(parcels[0]) | charge.s()]),
    "fed nested branch": lambda how, parcels: joined(how, [price.s(parcels[0]) | vega.wait_all.s([charge.s()])]),
}


@workflow
def order(shape, how):
    value = SHAPES[shape](how, allocated()).get()
    current_context().step(do, "ship")
    return value


@pytest.mark.parametrize("how", ["closed", "open"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_part_runs_again_only_for_other_arguments(site, shape, how):
    probe.note("parcels", "a")
    run = failed_at_ship(site, lambda: order.delay(shape, how))
    break_("ship")
    run = failed_again(site, run, "b")
    assert (effects().count("price b"), effects().count("charge")) == (1, 1)
    run = failed_again(site, run, "z")
    mend("ship")
    probe.note("parcels", "a")
    assert "charge 2" not in str(run.resume().get(PATIENCE))
    assert (effects().count("price a"), effects().count("charge")) == (1, 2 if "fed" in shape else 1)


@workflow
def pays_the_first_bidder():
    late = [price.s(parcel).set(countdown=3600) for parcel in allocated()]
    charged = vega.wait_one([work.s("bid"), *late], then=charge.s()).get()
    current_context().step(do, "ship")
    return charged


def test_a_race_with_the_same_winner_reuses_its_then(site):
    probe.note("parcels", "a")
    run = failed_at_ship(site, pays_the_first_bidder.delay)
    probe.note("parcels", "bc")
    assert outcome(run) == ["allocate", "ship"]


@pytest.mark.parametrize("how", ["closed", "open"])
@pytest.mark.parametrize("shape", ["immutable then", "fed step of a chain"])
def test_a_part_that_failed_keeps_its_idempotency_key(site, shape, how):
    break_("charge")
    probe.note("parcels", "a")
    at_rest(site, run := order.delay(shape, how))
    failed = [it.snapshot.id for it in run.tree().walk() if it.snapshot.name == charge.name][-1]
    mend("charge")
    probe.note("parcels", "b")
    assert outcome(run) == ["allocate", "price b", "charge", "ship"]
    assert len(set(probe.notes("keys"))) == 1
    with pytest.raises(NotResumable, match="has taken over"):
        vega.handle(failed).resume()


@workflow
def hands_over(how):
    return joined(how, priced(allocated()), then=charge_in_steps.s()).get()


@pytest.mark.parametrize("how", ["closed", "open"])
def test_a_workflow_as_then_goes_on_from_where_it_failed(site, how):
    probe.note("parcels", "a")
    run = failed_at_ship(site, lambda: hands_over.delay(how))
    probe.note("parcels", "b")
    assert outcome(run) == ["allocate", "price b", "ship"]


@workflow
def charges_each(shape, how, waits):
    joins = []
    for parcel in allocated():
        joins.append(SHAPES[shape](how, parcel))
        if waits:
            joins[-1].get()
    values = [str(join.get()) for join in joins]
    current_context().step(do, "ship")
    return values


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("how", ["closed", "open"])
@pytest.mark.parametrize("shape", ["fed then", "fed step of a chain"])
def test_each_join_of_a_loop_that_has_grown_has_a_charge_of_its_own(site, shape, how, waits):
    probe.note("parcels", "a")
    run = failed_at_ship(site, lambda: charges_each.delay(shape, how, waits))
    break_("ship")
    run = failed_again(site, run, "ba")
    mend("ship")
    probe.note("parcels", "acb")
    run.resume().get(PATIENCE)
    counts = Counter(effects())
    assert [counts[it] for it in ("price a", "price b", "price c", "charge")] == [1, 1, 1, 3]
    assert len(set(probe.notes("keys"))) == 3


@task
def label(price, item=None):
    probe.note("labels", [price, item])


@workflow
def labels_many(is_fed):
    parcels = allocated()
    many = vega.map.s(label, [*range(70), *parcels])
    vega.wait_all([price.s(parcels[0]) | many if is_fed else many]).get()
    current_context().step(do, "ship")


@pytest.mark.parametrize("is_fed", [False, True])
def test_so_are_the_items_of_a_wide_nested_map(site, is_fed):
    probe.note("parcels", "a")
    run = failed_at_ship(site, lambda: labels_many.delay(is_fed))
    probe.note("parcels", "b")
    outcome(run)
    assert len(probe.notes("labels")) == 72


@task
def starts_a_receipt():
    do("charge")
    send_receipt.delay()


@task
def send_receipt():
    probe.hold("receipt")
    do("receipt")


@workflow
def leaves_a_receipt():
    vega.wait_all(priced(allocated()), then=starts_a_receipt.si()).get()
    current_context().step(do, "ship")


def test_what_was_cancelled_below_a_reused_part_is_started_again(site):
    probe.note("parcels", "a")
    run = failed_at_ship(site, leaves_a_receipt.delay)
    probe.note("parcels", "b")
    probe.release("receipt")
    outcome(run)
    until(lambda: "receipt" in effects())
    assert effects().count("charge") == 1


def make_bucket():
    return "the bucket"


@task
def make_bucket_as_task():
    return make_bucket()


@workflow
def may_be_reversed(why):
    ctx = current_context()
    branches, then = priced(allocated()), charge.si()
    if why == "given":
        then = charge.si(ctx.step(make_bucket, undo=undo.s()))
    elif why == "fed":
        branches, then = [*branches, make_bucket_as_task.apply_async(undo=undo.s())], charge.s()
    charged = vega.wait_all(branches, then=then).get()
    try:
        ctx.step(do, "ship")
    except ValueError:
        if why == "clean-up":
            ctx.step(do, "refund", charged)
        raise


@pytest.mark.parametrize("ruling", ["repeat", "reuse"])
@pytest.mark.parametrize("why", ["given", "fed", "clean-up"])
def test_a_part_that_may_have_been_reversed_is_in_doubt(site, why, ruling):
    probe.note("parcels", "a")
    run = failed_at_ship(site, lambda: may_be_reversed.delay(why))
    probe.note("parcels", "b")
    assert "reversed" in str(held(run.resume()))
    again = ["charge"] if ruling == "repeat" else []
    assert outcome(run, **{ruling: "vega.wait_all"}) == ["price b", *again, "ship"]


@task
def slowly(what):
    probe.note("began", what)
    probe.hold(what)
    return do(what)


@workflow(bind=True)
def retries(self, case, parcel="a"):
    branch = slowly.s("price a") if case == "unfed" and parcel == "a" else price.s(parcel)
    then = slowly.si("charge") if case == "running" else charge.si()
    join = vega.wait_all([branch], then=then, undo=undo.s() if case == "undo" else None)
    if parcel == "b":
        return join.get()
    if case == "running":
        current_context().step(probe.noted, "began")
    elif case == "undo":
        join.get()
    raise self.retry(args=[case, "b"], countdown=0)


def test_a_retry_waits_for_a_part_that_is_running(site):
    run = retries.delay("running")
    until(lambda: site.sql("SELECT id FROM vega_tasks WHERE likeness = 'lent' AND root_id = :id", id=run.id))
    probe.release("charge")
    assert (run.get(PATIENCE), effects().count("charge")) == ("charge 1", 1)


def test_a_retry_is_held_until_the_earlier_join_has_come_to_that_part(site):
    run = retries.delay("unfed")
    assert "yet to run it" in str(held(run))
    probe.release("price a")
    until(lambda: "charge" in effects())
    assert outcome(run) == ["price b"]


def test_a_retry_gives_no_part_to_two_undos_unasked(site):
    run = retries.delay("undo")
    assert "both undos" in str(held(run))
    assert outcome(run, repeat="vega.wait_all") == ["price b"]


@workflow(bind=True)
def starts_all_first(self, how, turns):
    joins = [joined(how, [branch], then=charge.si()) for branch in (price.s("a"), slowly.s("price b"))]
    try:
        joins[0].get()
    except Exception:
        mend("price a")
        raise self.retry(args=[how, turns and turns + 1], countdown=0)  # noqa: B904
    probe.release("price b")
    joins[1].get()


@pytest.mark.parametrize(("how", "turns"), [("closed", None), ("closed", 1), ("open", None)])
def test_joins_that_have_not_changed_keep_to_their_own_parts(site, how, turns):
    break_("price a")
    starts_all_first.delay(how, turns).get(PATIENCE)
    assert effects() == ["price a", "charge", "price b", "charge"]


@workflow
def nests_a_race():
    bids = [slowly.s("late bid"), slowly.s("first bid")]
    race = vega.wait_one.si(bids, then=charge.s(), cancel_rest=False)
    vega.wait_all([price.s(allocated()[0]) | race]).get()
    current_context().step(probe.release, "late bid")
    current_context().step(probe.noted, "late bid has ended")
    current_context().step(do, "ship")


def test_a_nested_race_keeps_its_winner(site):
    probe.note("parcels", "a")
    probe.release("first bid")
    break_("ship")
    run = nests_a_race.delay()
    until(
        lambda: (
            site.sql(
                "SELECT count(*) FROM vega_tasks WHERE root_id = :id AND name = :name AND state = 'success'",
                id=run.id,
                name=slowly.name,
            )[0][0]
            == 2
        )
    )
    probe.note("late bid has ended")
    at_rest(site, run)
    mend("ship")
    probe.note("parcels", "b")
    assert outcome(run) == ["allocate", "price b", "ship"]


@workflow
def compensates():
    chain = charge.s() | work.si(f"label {allocated()[0]}")
    vega.wait_all([chain, work.s("reserve")], compensate=undo.si("join"), cancel_rest=False).get()


def test_a_compensation_spends_the_same_steps_as_in_a_join_that_has_not_changed(site):
    probe.note("parcels", "a")
    break_("label a")
    at_rest(site, run := compensates.delay())
    probe.note("parcels", "b")
    assert [it for it in outcome(run) if it != "reserve"] == ["allocate", "label b"]


def added_as(name):
    with vega.open_join() as join:
        join.add(charge.s("order"), name)
    return join


FORMS = {
    "n": lambda: added_as("one name"),
    "m": lambda: added_as("another"),
    "s": lambda: charge.delay("order"),
    "b": lambda: vega.wait_all([charge.s("order")]),
    "a": lambda: joined("open", [charge.s("order")]),
    "t": lambda: vega.wait_all(priced("a"), then=charge.si("order")),
}


@workflow
def charges_somehow():
    for form in allocated():
        FORMS[form]().get()
    current_context().step(do, "ship")


@pytest.mark.parametrize("forms", ["sbat", "tabs", "bsta", "nma"])
def test_a_task_is_reused_however_it_is_started(site, forms):
    probe.note("parcels", forms[0])
    run = failed_at_ship(site, charges_somehow.delay)
    break_("ship")
    for form in forms[1:]:
        run = failed_again(site, run, form)
    assert effects().count("charge") == 1
    failed_again(site, run, forms[:2])
    assert effects().count("charge") == 2


def pay():
    return charge.si("order", deployed())


DEPLOYED = {
    "then chain": lambda: vega.wait_all(priced("a"), then=pay() | work.si("ship")),
    "then join": lambda: vega.wait_all([], then=vega.wait_all.si([pay()], then=work.si("ship"))),
    "added chain": lambda: joined("open", [pay() | work.si("ship")]),
    "nested": lambda: vega.wait_all([vega.wait_all.s([pay()], then=work.si("ship"))]),
    "and a branch": lambda: vega.wait_all(priced("ab" if deployed() else "a"), then=pay() | work.si("ship")),
}


@workflow
def is_deployed(shape):
    DEPLOYED[shape]().get()


@pytest.mark.parametrize("ruling", ["repeat", "reuse"])
@pytest.mark.parametrize("shape", DEPLOYED)
def test_a_deploy_that_changes_a_success_inside_a_failed_join_is_in_doubt(site, shape, ruling):
    run = failed_at_ship(site, lambda: is_deployed.delay(shape))
    probe.note("deploy", "EUR")
    name = re.search(r"--repeat (.+?)`", str(held(run.resume())))[1].strip("'")
    done = [effect for effect in outcome(run, **{ruling: name}) if effect != "price b"]
    assert done == (["charge", "ship"] if ruling == "repeat" else ["ship"])


@workflow(bind=True)
def shares_with_an_undone_join(self, shape, parcel):
    shared, own = charge.si(), work.si(f"label {parcel}")
    branches, then = {"branch": ([shared, own], None), "chain": ([shared | own], None), "then": ([], shared | own)}[
        shape
    ]
    vega.wait_all(branches, then=then, undo=undo.si("join")).get()
    if parcel == "a":
        raise self.retry(args=[shape, "b"], countdown=0)


@pytest.mark.parametrize("shape", ["branch", "chain", "then"])
def test_a_task_that_two_joins_share_is_undone_with_either(site, shape):
    break_("label b")
    run = shares_with_an_undone_join.delay(shape, "a")
    held(run)
    at_rest(site, run.resume(repeat="vega.wait_all"))
    assert (effects().count("charge"), effects()[-1]) == (1, "undo join")
    mend("label b")
    assert sorted(outcome(run)) == ["charge", "label b"]


@workflow
def tolerates_a_chain():
    branches = [charge.s() | work.si("label"), *priced(allocated())]
    vega.wait_all(branches, tolerate=1, then=work.si("bill") | work.si("ship")).get()


def test_a_tolerated_chain_keeps_its_first_step_through_an_unchanged_run(site):
    break_("label")
    probe.note("parcels", "a")
    run = failed_at_ship(site, tolerates_a_chain.delay)
    break_("ship")
    at_rest(site, run := run.resume())
    mend("ship")
    probe.note("parcels", "ab")
    assert outcome(run) == ["allocate", "price b", "ship"]


@workflow
def charges_for_what_it_gets(how, is_chain):
    then = charge.s() | work.si("ship") if is_chain else charge.s()
    joined(how, priced("ab"), tolerate=1, then=then).get()


@pytest.mark.parametrize("how", ["closed", "open"])
@pytest.mark.parametrize("is_chain", [False, True])
def test_a_then_that_failed_has_its_key_for_as_long_as_it_has_its_value(site, is_chain, how):
    break_("price b")
    break_("charge")
    at_rest(site, run := charges_for_what_it_gets.delay(how, is_chain))
    at_rest(site, run := run.resume())
    mend("price b")
    mend("charge")
    outcome(run)
    first, second, third = probe.notes("keys")
    assert first == second != third


@workflow
def compensates_before_then(how, is_nested, branch):
    first = vega.wait_all.s([charge.s()]) if is_nested else charge.s()
    branches = [price.s("a") if branch == "price" else work.s("reserve")]
    joined(how, branches, then=first | work.si("ship"), compensate=undo.si("join")).get()


@pytest.mark.parametrize(("branch", "charges"), [("price", 1), ("reserve", 2)])
@pytest.mark.parametrize(("how", "is_nested"), [("closed", False), ("closed", True), ("open", False)])
def test_after_a_compensation_then_runs_again_only_for_another_value(site, how, is_nested, branch, charges):
    run = failed_at_ship(site, lambda: compensates_before_then.delay(how, is_nested, branch))
    break_("price a")
    break_("reserve")
    at_rest(site, run := run.resume())
    mend("price a")
    mend("reserve")
    outcome(run)
    assert effects().count("charge") == charges


@workflow
def undoes_each():
    for parcel in "ab":
        then = work.si(f"label {parcel}") | work.si("ship" if parcel == "b" else "pack")
        vega.wait_all([price.s(parcel), work.s("log")], then=then, undo=undo.si("join")).get()


def test_a_join_that_was_undone_takes_no_branch_of_the_next(site):
    run = failed_at_ship(site, undoes_each.delay)
    assert sorted(outcome(run)) == ["label a", "log", "pack", "price a", "ship"]


@task
def charge_through_a_cancel(*given):
    probe.note("charging")
    probe.hold("charge", heed=False)
    return do("charge")


@workflow
def is_cancelled_in_then(how, is_nested):
    then = charge_through_a_cancel.s()
    joined(how, priced("ab"), tolerate=1, then=vega.wait_all.s([then | work.si("ship")]) if is_nested else then).get()


@pytest.mark.parametrize("how", ["closed", "open"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_tolerated_failure_stands_once_then_has_worked_despite_a_cancel(site, how, is_nested):
    break_("price b")
    run = is_cancelled_in_then.delay(how, is_nested)
    probe.noted("charging")
    run.cancel()
    probe.release("charge")
    at_rest(site, run)
    mend("price b")
    assert outcome(run) == ["ship"] * is_nested


@workflow(bind=True)
def retries_another_parcel(self, parcel):
    try:
        joined("open", priced(parcel), undo=undo.si(parcel)).get()
    except Exception:
        raise self.retry(args=["b"], countdown=0)  # noqa: B904
    current_context().step(do, "ship")


def test_an_open_join_that_is_made_again_has_its_new_undo(site):
    break_("price a")
    failed_at_ship(site, lambda: retries_another_parcel.delay("a"))
    assert effects() == ["price b", "undo b"]


@workflow
def lends_before_it_repeats():
    if allocated() == ["b"]:
        charge.delay("order").get()
    bucket = current_context().step(make_bucket, undo=undo.s())
    vega.wait_all([charge.s("order"), work.s("fill", bucket)]).get()
    current_context().step(do, "ship")


def test_a_join_that_is_repeated_does_not_get_back_what_it_has_lent(site):
    probe.note("parcels", "a")
    run = failed_at_ship(site, lends_before_it_repeats.delay)
    probe.note("parcels", "b")
    held(run.resume())
    assert sorted(outcome(run, repeat="vega.wait_all")) == ["charge", "fill", "ship"]


@task
def straggles():
    probe.note("straggling")
    probe.hold("straggler", heed=False)


@task
def packs():
    probe.noted("straggling")
    do("pack")


@workflow(bind=True)
def retries_a_compensated_block(self, fails_in):
    failing = vega.wait_all.si([straggles.s(), packs.s()], cancel_rest=True)
    with vega.open_join(then=failing if fails_in == "then" else None, compensate=undo.si("join")) as join:
        charged = join.add(charge.s())
        if fails_in == "branch":
            join.add(failing.set(after=charged))
    try:
        join.get()
    except Exception:
        mend("pack")
        raise self.retry(countdown=0)  # noqa: B904
    probe.note("charged", charged.get())
    current_context().step(do, "ship")


@pytest.mark.parametrize("fails_in", ["then", "branch"])
def test_a_retry_that_comes_before_an_open_joins_compensation_reuses_no_branch_of_it(site, fails_in):
    break_("pack")
    break_("ship")
    run = retries_a_compensated_block.delay(fails_in)
    retry_waits = "SELECT id FROM vega_tasks WHERE id = :id AND retries = 1 AND state = 'parked:deps'"
    until(lambda: site.sql(retry_waits, id=run.id))
    probe.release("straggler")
    at_rest(site, run)
    mend("ship")
    outcome(run)
    assert effects() == ["charge", "undo join", "charge", "pack", "ship"]
    assert set(probe.notes("charged")) == {"charge 2"}


@workflow
def tolerates_before_a_nested_workflow():
    vega.wait_all(priced("ab"), tolerate=1, then=vega.wait_all.s([charge_in_steps.s()])).get()


def test_a_tolerated_failure_stands_once_a_workflow_inside_then_has_made_a_step(site):
    break_("price b")
    run = failed_at_ship(site, tolerates_before_a_nested_workflow.delay)
    mend("price b")
    assert outcome(run) == ["ship"]


@workflow(bind=True)
def inserts_a_branch(self, parcels):
    joined("open", priced(parcels), undo=undo.si("join")).get()
    if parcels == "ab":
        raise self.retry(args=["axb"], countdown=0)


def test_a_branch_is_undone_with_the_join_that_ran_it_though_another_has_added_it(site):
    break_("price x")
    held(run := inserts_a_branch.delay("ab"))
    at_rest(site, run.resume(repeat="vega.open_join"))
    mend("price x")
    assert sorted(outcome(run)) == ["price a", "price b", "price x"]


@workflow
def charges_and_labels(how, is_chain):
    labels = [work.si(f"label {parcel}") for parcel in allocated()]
    branches = [charge.s() | labels[0]] if is_chain else [charge.s(), *labels]
    joined(how, branches, undo=undo.si("join"), cancel_rest=False).get()
    current_context().step(do, "ship")


@pytest.mark.parametrize(("how", "is_chain"), [("closed", False), ("closed", True), ("open", True)])
def test_a_join_that_is_like_an_undone_one_reuses_the_work_of_the_run_between(site, how, is_chain):
    probe.note("parcels", "a")
    run = failed_at_ship(site, lambda: charges_and_labels.delay(how, is_chain))
    break_("label b")
    probe.note("parcels", "b")
    at_rest(site, run := run.resume())
    probe.note("parcels", "a")
    assert outcome(run) == ["allocate", "label a", "ship"]


@workflow(bind=True)
def shares_without_an_undo(self, has_undo):
    if has_undo:
        charge.apply_async(undo=undo.si("charge")).get()
        raise self.retry(args=[False], countdown=0)
    vega.wait_all([charge.s(), work.s("label")]).get()
    current_context().step(do, "ship")


def test_a_join_with_no_undo_does_not_run_again_for_another_calls_undo(site):
    break_("ship")
    held(run := shares_without_an_undo.delay(True))
    at_rest(site, run.resume(repeat="vega.wait_all"))
    mend("ship")
    assert outcome(run) == ["ship"]
