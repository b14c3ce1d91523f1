"""A new answer gives a resumed run's loop other items. No call takes another's key."""

from uuid import uuid4

import pytest

from tests.support import crashes, faults, probe
from tests.support.current import vega, workflow
from tests.support.waits import until
from tests.workflows.bodies import at_rest, break_, do, effects, held, keyed, work
from tests.workflows.faults.resumes import allocated, deployed, failed_at_ship, new_key, outcome
from vega_celery import current_context

MODULES = ["tests.workflows.bodies"]


@workflow
def loops(how):
    ctx = current_context()
    parcels = allocated()
    for parcel in parcels:
        if how == "keys":
            ctx.step(lambda *given: probe.note("keys", given), parcel, ctx.step(new_key), name="label")
        elif how == "joins":
            vega.wait_all([work.s("label", parcel), work.s("log")]).get()
        else:
            ctx.step(do, "postage", parcel)
    if how == "keys":
        ctx.step(do, "charge", key := ctx.step(new_key))
        probe.note("keys", ["charge", key])
    elif how == "joins":
        vega.wait_all([work.s("charge"), work.s("manifest", len(parcels)), work.s("log")]).get()
    elif deployed() and ctx.patched("currency"):
        ctx.step(do, "charge", "EUR")
    else:
        ctx.step(do, "charge")
    ctx.step(keyed, "ship")


@pytest.mark.parametrize("how", ["keys", "joins", "patch"])
@pytest.mark.parametrize("lengths", [(1, 2, 3), (3, 1, 4)], ids=["grows", "shrinks"])
def test_a_loop_whose_length_changes_takes_nothing_from_the_calls_after_it(site, how, lengths):
    break_("ship")
    run = None
    for length in lengths:
        probe.note("parcels", "abcd"[:length])
        run = run.resume() if run else loops.delay(how)
        assert str(until(lambda run=run: run.snapshot().error)) == "ship is broken"
        at_rest(site, run)
        probe.note("deploy", "guarded")
    assert effects().count("charge") == 1
    if how == "keys":
        uses = set(map(tuple, probe.notes("keys")))
        assert len(uses) == len({key for _, key in uses}) == max(lengths) + 1


def stamp():
    return current_context().now().isoformat()


def first_release(make_key):
    ctx = current_context()
    for parcel in allocated():
        probe.note("keys", [parcel, make_key()])
    ctx.step(do, "charge", key := make_key())
    probe.note("keys", ["charge", key])


def second_release(make_key):
    parcels = allocated()
    for parcel in parcels:
        probe.note("keys", [parcel, make_key()])
    key = make_key()
    current_context().step(do, "charge", key)
    probe.note("keys", ["charge", key])


@workflow
def makes_keys(how):
    ctx = current_context()
    (second_release if deployed() else first_release)(stamp if how == "now" else lambda: ctx.step(new_key))
    ctx.step(keyed, "ship")


@pytest.mark.parametrize("how", ["step", "now"])
@pytest.mark.parametrize("deploys", [False, True])
@pytest.mark.parametrize("parcels", [("a", "abc"), ("abc", "a"), ("ab", ""), ("", "ab")], ids=" to ".join)
def test_the_charge_keeps_its_key_through_a_deploy_and_a_loop_that_did_not_run(site, how, deploys, parcels):
    probe.note("parcels", parcels[0])
    run = failed_at_ship(site, lambda: makes_keys.delay(how))
    probe.note("parcels", parcels[1])
    probe.note("deploy", deploys)
    if how == "step" and not parcels[0]:
        assert "another line" in str(held(run.resume()))
        assert outcome(run, repeat="new_key") == ["ship"]
    else:
        assert outcome(run) == ["allocate", "ship"]
    uses = set(map(tuple, probe.notes("keys")))
    assert len(uses) == max(map(len, parcels)) + 1
    if how == "step":  # two calls of `now` may get the same time
        assert len({key for _, key in uses}) == len(uses)


def stamps(make_key):
    for parcel in allocated():
        current_context().step(do, f"label {parcel}", make_key())
    current_context().step(do, "charge", make_key())


@workflow
def stamps_in_either_release():
    if deployed():
        (lambda: stamps(stamp))()
    else:
        stamps(stamp)
    current_context().step(keyed, "ship")


def test_the_charge_keeps_its_time_though_the_run_before_the_deploy_did_not_come_to_it(site):
    probe.note("parcels", "")
    run = failed_at_ship(site, stamps_in_either_release.delay)
    break_("label a")
    probe.note("parcels", "a")
    at_rest(site, run := run.resume())
    probe.note("parcels", "")
    probe.note("deploy", "moved")
    assert outcome(run) == ["allocate", "ship"]


@workflow
def charges_on_either_side():
    ctx = current_context()
    if allocated() == ["a"]:
        ctx.step(do, "charge")
    else:
        ctx.step(do, "charge")
    ctx.step(keyed, "ship")


def test_a_call_that_has_moved_to_another_line_can_be_reused(site):
    probe.note("parcels", "a")
    run = failed_at_ship(site, charges_on_either_side.delay)
    probe.note("parcels", "b")
    held(run.resume())
    assert outcome(run, reuse="do") == ["ship"]


def random_key():
    return str(uuid4())


@workflow
def pays_for_each(how):
    ctx = current_context()
    for parcel in allocated():
        key = (
            ctx.step(lambda _: new_key(), parcel)
            if how == "tied"
            else ctx.step(random_key if how == "random" else new_key)
        )
        ctx.step(do, f"pay {parcel}", key)
    ctx.step(keyed, "ship")


@pytest.mark.parametrize(("how", "parcels"), [("tied", "ab"), ("random", "ab"), ("step_id", "ab"), ("step_id", "a")])
def test_an_item_is_not_paid_for_under_the_key_of_another(site, how, parcels):
    probe.note("parcels", parcels)
    run = failed_at_ship(site, lambda: pays_for_each.delay(how))
    probe.note("parcels", "ba")
    if how == "tied":
        assert outcome(run) == ["allocate", "ship"]
    else:
        assert "is given a key" in str(held(run.resume()))
        assert effects()[-2:] == ["undo allocate", "allocate"]


@workflow
def dies_in_its_check():
    ctx = current_context()
    parcels = allocated()
    if parcels == ["a"] and probe.notes("parcels")[-1] == "b":  # only a check has the earlier answer
        crashes.die_once("check")
    ctx.step(do, "label", parcels)
    ctx.step(do, "charge")
    ctx.step(keyed, "ship")


def test_a_check_that_is_cut_short_is_made_again(site):
    probe.note("parcels", "a")
    run = failed_at_ship(site, dies_in_its_check.delay)
    probe.note("parcels", "b")
    assert outcome(run) == ["allocate", "label", "ship"]
    assert len(faults.recoveries(run.resume())) == 1
