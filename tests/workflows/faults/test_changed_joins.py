"""A retry or a resumed run gives its joins other branches. None runs twice, and none that was undone is reused."""

from collections import Counter
from uuid import uuid4

import pytest

from tests.support import probe
from tests.support.current import task, vega, workflow
from tests.support.waits import PATIENCE
from tests.workflows.bodies import at_rest, break_, do, effects, held, keyed, mend, undo, work
from tests.workflows.faults.resumes import allocated, deployed, failed_again, failed_at_ship, outcome
from vega_celery import JoinFailed, current_context

MODULES = ["tests.workflows.bodies"]


@task
def bill(values):
    do("bill " + ", ".join(values))
    return values


def labelled(how, parcels, *more, **options):
    branches = [*(work.s(f"label {parcel}") for parcel in parcels), *more]
    if how == "closed":
        return vega.wait_all(branches, **options).get()
    with vega.open_join(**options) as join:
        for branch in branches:
            join.add(branch)
    return join.get()


@workflow
def labels_in_twos(how, then):
    parcels = allocated()
    twos = [parcels[at : at + 2] for at in range(0, len(parcels), 2)]
    values = [labelled(how, two, work.s("log"), then=bill.s() if then else None) for two in twos]
    current_context().step(do, "ship")
    return values


@pytest.mark.parametrize("then", [False, True])
@pytest.mark.parametrize("how", ["closed", "open"])
@pytest.mark.parametrize("parcels", [("abcd", "cd", "dcba"), ("abcd", "bcde", "ea"), ("ab", "a", "acb")], ids="-".join)
def test_a_branch_is_reused_in_whichever_join_it_is_now(site, how, then, parcels):
    probe.note("parcels", parcels[0])
    run = failed_at_ship(site, lambda: labels_in_twos.delay(how, then))
    break_("ship")
    run = failed_again(site, run, parcels[1])
    mend("ship")
    probe.note("parcels", parcels[2])
    values = run.resume().get(PATIENCE)
    assert [label for value in values for label in value[:-1]] == [f"label {parcel} 1" for parcel in parcels[2]]
    assert len({value[-1] for value in values}) == len(values)
    counts = Counter(effects())
    assert {counts[f"label {parcel}"] for parcel in "".join(parcels)} == {1}
    assert counts["log"] == 2


@pytest.mark.parametrize("then", [False, True])
def test_a_join_is_not_taken_whole_once_a_new_one_has_taken_its_branch(site, then):
    probe.note("parcels", "ab")
    run = failed_at_ship(site, lambda: labels_in_twos.delay("closed", then))
    probe.note("parcels", "xyab")
    if then:
        assert "taken one of its branches" in str(held(run.resume()))
        assert outcome(run, reuse="vega.wait_all") == ["ship"]
    else:
        assert sorted(outcome(run)) == ["allocate", "label x", "label y", "log", "ship"]


@workflow
def bills_and_ships():
    labelled("closed", allocated(), then=bill.s() | work.si("ship"))


def test_nor_is_a_then_that_had_begun_run_again_unasked(site):
    probe.note("parcels", "a")
    run = failed_at_ship(site, bills_and_ships.delay)
    break_("ship")
    run = failed_again(site, run, "ab")
    mend("ship")
    probe.note("parcels", "a")
    held(run.resume())
    assert outcome(run, reuse="vega.wait_all") == ["ship"]


@workflow
def bills():
    value = labelled("open", deployed() or allocated(), then=bill.s())
    current_context().step(do, "ship")
    return value


@pytest.mark.parametrize("parcels", ["ab", "ba", "a", "", "abc", "ax", "xb"])
def test_an_open_join_that_has_run_its_then_runs_it_again_only_for_other_branches(site, parcels):
    probe.note("parcels", "ab")
    run = failed_at_ship(site, bills.delay)
    break_("ship")
    run = failed_again(site, run, parcels)
    mend("ship")
    labels = [f"label {parcel} 1" for parcel in parcels]
    assert run.resume().get(PATIENCE) == labels
    counts = Counter(effect for effect in effects() if "allocate" not in effect)
    bills_ = ["bill label a 1, label b 1", "bill " + ", ".join(labels)]
    assert counts == dict.fromkeys([*(f"label {parcel}" for parcel in "ab" + parcels), *bills_, "ship"], 1)


def test_an_open_join_is_found_again_after_one_that_stood_in_for_it_has_failed(site):
    probe.note("parcels", "ab")
    run = failed_at_ship(site, bills.delay)
    break_("label x")
    probe.note("parcels", "axb")
    at_rest(site, run := run.resume())
    probe.note("parcels", "ab")
    assert outcome(run) == ["allocate", "ship"]


@workflow
def compensates_a_chain():
    chain = work.si("reserve") | work.si("charge")
    with vega.open_join(then=work.si("bill"), compensate=undo.si("join"), cancel_rest=False) as join:
        for branch in (chain, *(work.s(f"label {parcel}") for parcel in allocated())):
            join.add(branch)
    join.get()
    current_context().step(do, "ship")


def test_a_chain_that_a_stand_in_has_compensated_runs_again_from_its_first_step(site):
    probe.note("parcels", "")
    run = failed_at_ship(site, compensates_a_chain.delay)
    break_("label x")
    probe.note("parcels", "x")
    at_rest(site, run := run.resume())
    probe.note("parcels", "")
    assert outcome(run) == ["allocate", "reserve", "charge", "ship"]


@workflow
def bills_what_is_deployed():
    labelled("open", deployed() or "ab", then=bill.s())
    current_context().step(do, "ship")


@pytest.mark.parametrize(
    ("parcels", "ruling", "expected"),
    [
        ("ax", {"repeat": "bodies.work"}, ["label x", "bill label a 1, label x 1"]),
        ("ax", {"reuse": "bodies.work"}, []),
        ("a", {"repeat": "vega.open_join"}, ["bill label a 1"]),
    ],
)
def test_a_deploy_that_changes_the_branches_of_such_a_join_is_in_doubt(site, parcels, ruling, expected):
    run = failed_at_ship(site, bills_what_is_deployed.delay)
    probe.note("deploy", parcels)
    held(run.resume())
    assert outcome(run, **ruling) == [*expected, "ship"]


@task
def collect(values):
    probe.note("keys", current_context().idempotency_key)
    return do("collect")


@workflow
def collects(has_chain, has_undo):
    then = bill.s() | collect.s() if has_chain else collect.s()
    labelled("open", allocated(), then=then, undo=undo.si("join") if has_undo else None)
    current_context().step(do, "ship")


@pytest.mark.parametrize("has_chain", [False, True])
@pytest.mark.parametrize("has_undo", [False, True])
@pytest.mark.parametrize("parcels", ["a", "ab"])
def test_an_open_join_whose_then_failed_goes_on_from_there(site, has_chain, has_undo, parcels):
    break_("collect")
    break_("ship")
    probe.note("parcels", "a")
    at_rest(site, first := collects.delay(has_chain, has_undo))
    at_rest(site, second := first.resume())
    assert probe.notes("failures") == ["collect"] * 2
    mend("collect")
    third = failed_again(site, second, parcels)
    counts = Counter(effects())
    assert (counts["label a"], counts["bill label a 1"], counts["undo join"]) == (1, has_chain, has_undo)
    assert len(set(probe.notes("keys"))) == len(parcels)
    mend("ship")
    again = [effect for effect in outcome(third) if effect in ("label a", "collect")]
    assert again == (["label a", "collect"] if has_undo else [])


@workflow
def tolerates_before_then(how):
    labelled(how, "ab", tolerate=1, then=work.si("bill") | work.si("ship"))


@pytest.mark.parametrize("how", ["closed", "open"])
def test_a_tolerated_failure_stands_once_then_has_done_work(site, how):
    break_("label b")
    run = failed_at_ship(site, lambda: tolerates_before_then.delay(how))
    mend("label b")
    break_("ship")
    at_rest(site, run := run.resume())
    mend("ship")
    assert (outcome(run), effects()) == (["ship"], ["label a", "bill", "ship"])


@task
def bill_by_name(values):
    do("bill")
    return values


@workflow
def labels_by_name(how):
    branches = {parcel: work.s(f"label {parcel}") for parcel in allocated()}
    if how == "closed":
        join = vega.wait_all(branches, then=bill_by_name.s(), cancel_rest=False)
    else:
        with vega.open_join(then=bill_by_name.s(), cancel_rest=False) as join:
            for name, branch in branches.items():
                join.add(branch, name)
    value = join.get()
    current_context().step(do, "ship")
    return value


@pytest.mark.parametrize("broken", ["ship", "label b"])
@pytest.mark.parametrize("how", ["closed", "open"])
def test_the_order_of_named_branches_is_no_difference(site, how, broken):
    break_(broken)
    probe.note("parcels", "ab")
    at_rest(site, run := labels_by_name.delay(how))
    mend(broken)
    probe.note("parcels", "ba")
    assert run.resume().get(PATIENCE) == {"a": "label a 1", "b": "label b 1"}
    assert [effects().count(it) for it in ("label a", "label b", "bill")] == [1, 1, 1]


@workflow
def has_baskets(name):
    parcels = allocated()
    values = [labelled("open", [parcel + it for it in parcels], task_id=name + parcel) for parcel in parcels]
    current_context().step(do, "ship")
    return values


def test_open_joins_with_ids_take_other_branches(site):
    probe.note("parcels", "b")
    run = failed_at_ship(site, lambda: has_baskets.delay(str(uuid4())))
    probe.note("parcels", "ab")
    assert run.resume().get(PATIENCE) == [["label aa 1", "label ab 1"], ["label ba 1", "label bb 1"]]


@workflow(bind=True)
def retries_a_basket(self, task_id):
    try:
        return labelled("open", "a", task_id=task_id)
    except JoinFailed:
        mend("label a")
        raise self.retry(countdown=0, max_retries=1)  # noqa: B904


def test_a_retry_runs_a_failed_open_join_with_an_id_again(site):
    break_("label a")
    assert retries_a_basket.delay(str(uuid4())).get(PATIENCE) == ["label a 1"]


@workflow
def has_two_kinds_of_join():
    if allocated() == ["a"]:
        labelled("open", "ax", tolerate=1, merge="none")
    else:
        labelled("open", "b", undo=undo.s())
    current_context().step(do, "ship")


def test_an_undo_is_not_given_the_open_join_of_another_line(site):
    break_("label x")
    probe.note("parcels", "a")
    run = failed_at_ship(site, has_two_kinds_of_join.delay)
    break_("ship")
    failed_again(site, run, "b")
    assert [it for it in effects() if "undo" in it and "allocate" not in it] == ["undo ['label b 1']"]


@workflow(bind=True)
def retries_what_was_undone(self, parcels=None):
    labelled("closed", parcels or allocated(), undo=undo.si("join"))
    current_context().step(do, "ship")
    if parcels is None:
        raise self.retry(args=["ab"], countdown=0)


def test_a_join_that_is_like_an_undone_one_still_reuses_later_branches(site):
    probe.note("parcels", "ab")
    run = failed_at_ship(site, retries_what_was_undone.delay)
    probe.note("parcels", "b")
    assert "both undos" in str(held(run.resume()))
    assert outcome(run, repeat="vega.wait_all") == ["label a"]


@workflow
def bills_each_customer():
    customers, extras = allocated()
    values = []
    for customer in customers:
        parcels = [customer, *(customer + extra for extra in extras)]
        values.append(labelled("open", parcels, then=bill_by_name.s()))
    current_context().step(do, "ship")
    return values


def test_an_open_join_that_a_run_left_out_still_knows_its_branches(site):
    probe.note("parcels", ["ab", "1"])
    run = failed_at_ship(site, bills_each_customer.delay)
    break_("ship")
    run = failed_again(site, run, [["b1"], ""])
    mend("ship")
    probe.note("parcels", ["ab", ""])
    assert run.resume().get(PATIENCE) == [["label a 1"], ["label b 1"]]


@workflow(bind=True)
def reorders(self, parcels):
    values = []
    for parcel in parcels:
        current_context().step(do, f"weigh {parcel}")
        values += labelled("open", parcel)
    if parcels == "ab":
        raise self.retry(args=["b"], countdown=0)
    current_context().step(keyed, "ship")
    return values


def test_a_wait_that_an_attempt_left_behind_does_not_answer_for_a_join_that_is_made_again(site):
    run = failed_at_ship(site, lambda: reorders.delay("ab"))
    assert run.resume().get(PATIENCE) == ["label b 1"]


@workflow
def pays_and_ships():
    branches = [work.s("charge", deployed()), work.s("label"), work.s("ship")]
    return vega.wait_all(branches[::-1] if deployed() else branches, cancel_rest=False).get()


def test_a_failed_join_that_is_told_to_reuse_gives_each_branch_its_own_outcome(site):
    run = failed_at_ship(site, pays_and_ships.delay)
    probe.note("deploy", "USD")
    held(run.resume())
    assert run.resume(reuse="vega.wait_all").get(PATIENCE) == ["ship 1", "label 1", "charge 1"]


@workflow
def labels_under_ids(name):
    parcels = allocated()
    for parcel in parcels:
        branches = [work.s(f"label {parcel}{other}").set(task_id=name + parcel + other) for other in parcels]
        probe.note("labels", vega.wait_all(branches, undo=undo.si("join")).get())
    current_context().step(do, "ship")


def test_no_join_gets_a_branch_of_an_undone_one_by_its_id(site):
    probe.note("parcels", "a")
    run = failed_at_ship(site, lambda: labels_under_ids.delay(str(uuid4())))
    probe.note("parcels", "ba")
    outcome(run)
    assert probe.notes("labels")[-1] == ["label ab 1", "label aa 2"]


@workflow
def bills_under_ids(name):
    branches = [work.s(f"label {parcel}").set(task_id=name + parcel) for parcel in allocated()]
    value = labelled("open", "", *branches, then=collect.s(), undo=undo.si("join"))
    current_context().step(do, "ship")
    return value


def test_nor_one_that_a_stand_in_has_undone(site):
    break_("collect")
    break_("ship")
    probe.note("parcels", "a")
    at_rest(site, run := bills_under_ids.delay(str(uuid4())))
    mend("collect")
    run = failed_again(site, run, "ab")
    mend("ship")
    assert sorted(outcome(run)) == ["allocate", "collect", "label a", "label b", "ship"]


@workflow
def charges_under(task_id):
    return work.apply_async(["charge"], task_id=task_id).get()


@workflow
def undoes_its_child(task_id):
    charged = charges_under.apply_async([task_id], undo=undo.s()).get()
    current_context().step(do, "ship")
    return charged


def test_a_child_that_was_undone_does_not_get_its_earlier_tasks_by_their_ids(site):
    run = failed_at_ship(site, lambda: undoes_its_child.delay(str(uuid4())))
    assert run.resume().get(PATIENCE) == "charge 2"


@workflow(bind=True)
def borrows(self, parcels):
    borrowed = work.delay("borrowed")
    with vega.open_join(then=bill_by_name.s()) as join:
        join.add(borrowed)
        for parcel in parcels:
            join.add(work.s(f"label {parcel}"))
    join.get()
    if not parcels:
        raise self.retry(args=["a"], countdown=0)
    current_context().step(do, "ship")


def test_a_join_that_stood_in_for_another_is_found_again_though_a_borrowed_task_has_a_new_id(site):
    assert outcome(failed_at_ship(site, lambda: borrows.delay(""))) == ["ship"]


@workflow(bind=True)
def retries_with_other_parcels(self, how, parcels, others):
    labelled(how, parcels, undo=undo.s())
    raise self.retry(args=[how, others, None], countdown=0, max_retries=1)


@pytest.mark.parametrize("how", ["closed", "open"])
@pytest.mark.parametrize("others", ["ac", "ca", "cd"])
def test_no_branch_goes_to_two_undos_unasked(site, how, others):
    run = retries_with_other_parcels.delay(how, "ab", others)
    if "a" in others:
        assert "both undos" in str(held(run))
        run.resume(repeat="vega.wait_all" if how == "closed" else "vega.open_join")
    at_rest(site, run)
    undos = [f"undo {[f'label {parcel} 1' for parcel in parcels]}" for parcels in ("ab", others)]
    assert sorted(effects()) == sorted([*{f"label {parcel}" for parcel in "ab" + others}, *undos])


@workflow
def tolerates(how):
    labelled(how, "ab", tolerate="all", merge="none")
    current_context().step(do, "ship")


@pytest.mark.parametrize("how", ["closed", "open"])
def test_a_failed_branch_that_its_join_tolerated_stands(site, how):
    break_("label b")
    run = failed_at_ship(site, lambda: tolerates.delay(how))
    mend("label b")
    assert outcome(run) == ["ship"]


@workflow
def adds_in_a_step():
    with vega.open_join() as join:
        current_context().step(lambda: join.add(work.s("label")).id)


def test_a_step_cannot_add_to_the_bodys_join_since_a_resume_would_leave_the_branch_out(site):
    with pytest.raises(RuntimeError, match="refused inside the step"):
        adds_in_a_step.delay().get(PATIENCE)
