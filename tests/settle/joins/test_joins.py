"""When each kind of join fires, what it merges, and how it fails."""

import pytest
from celery import chain
from celery.exceptions import ChordError

from tests.support import PATIENCE, path, probe, reaches, task, until, vega
from tests.support.joined import child, children, counted, counts, failure_of, plain, redundant, states, stopped
from tests.support.stock import add, die, echo, fail, gated, record
from vega_celery import Failure, current_context

CONF = {"accept_content": ["json", "pickle", "msgpack"], "vega_max_payload_bytes": 20_000}


@task(ignore_result=True)
def forgetful(value):
    return value


@task(max_recoveries=0)
def dies_for_good(name):
    return die(name)


@task(bind=True)
def retries_once(self, value):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return plain(value)


@task
def passes_on(value, serializer):
    return echo.apply_async([value], serializer=serializer)


@task
def repeats(size):
    return "x" * size


@task
def tells_meta(_):
    return current_context().meta


@task
def fans_out(items):
    return vega.wait_all([add.s(item, 1) | add.s(10) for item in items], then=record.s())


def test_values_come_in_branch_order_whatever_the_order_of_arrival(site):
    join = vega.wait_all([gated.s(name) for name in "abc"], then=record.s())
    assert (join.snapshot().state, counts(join)) == ("parked:deps", (0, 0, 3))
    for done, name in enumerate("cba", 1):
        assert probe.notes("record") == []
        probe.release(name)
        counted(join, done, 0, 3 - done)
    assert join.get(PATIENCE) == ["a", "b", "c"]
    assert probe.notes("record") == [["a", "b", "c"]]
    assert path(join) == ["idle", "parked:deps", "queued", "running", "success"]
    assert [(it.branch, it.parent_id, it.root_id) for it in children(join)] == [(n, join.id, join.id) for n in range(3)]


def test_without_then_the_join_succeeds_with_the_merged_value(site):
    join = vega.wait_all({"z": echo.s(1), 7: echo.s(None), "7": echo.s([3])})
    assert list(join.get(PATIENCE).items()) == [("z", 1), (7, None), ("7", [3])]
    assert path(join) == ["idle", "parked:deps", "success"]


def test_branches_may_be_any_iterable(site):
    assert vega.wait_all(echo.s(number) for number in range(3)).get(PATIENCE) == [0, 1, 2]


def test_joins_of_no_branch_and_of_one_call_back_once(site):
    for branches in ([], {}, [echo.s(1)]):
        vega.wait_all(branches, then=record.s()).get(PATIENCE)
    assert probe.notes("record") == [[], {}, [1]]
    assert vega.wait_all([], merge="flat").get(PATIENCE) == {}


def test_then_takes_the_merged_value_first_unless_it_is_immutable(site):
    assert vega.wait_all([echo.s(1)], then=add.s([2])).get(PATIENCE) == [1, 2]
    assert vega.wait_all([echo.s(1)], then=add.si(3, 4)).get(PATIENCE) == 7


def test_then_that_fails_is_the_joins_error(site):
    assert str(failure_of(vega.wait_all([echo.s()], then=fail.si("no ink")), ValueError)) == "no ink"


def test_then_that_retries_or_is_lost_keeps_its_value(site):
    assert vega.wait_all([echo.s(1)], then=retries_once.s()).get(PATIENCE) == [1]
    assert vega.wait_one([echo.s("then")], then=die.s()).get(PATIENCE) == "then"
    assert probe.notes("then") == [1, 2]


def test_label_and_meta_belong_to_the_joins_node(site):
    join = vega.wait_all([tells_meta.s(0)], then=tells_meta.s(), label="order", meta={"id": 4})
    assert (join.get(PATIENCE), join.snapshot().label) == ({"id": 4}, "order")
    assert [(it.data, it.label) for it in children(join)] == [(None, None)]


def test_starting_a_join_again_by_its_id_returns_it(site):
    first = vega.wait_all([record.s(1)], task_id="the join")
    assert vega.wait_all([record.s(2)], task_id="the join").get(PATIENCE) == first.get(PATIENCE) == [1]
    assert probe.notes("record") == [1]


def test_flat_lets_the_later_declared_branch_overwrite(site):
    join = vega.wait_all([gated.s("a", {"x": 1, "y": 1}), echo.s({"y": 2}), fail.s()], merge="flat", tolerate=1)
    counted(join, 1, 1, 1)
    probe.release("a")
    assert join.get(PATIENCE) == {"x": 1, "y": 2}


def test_flat_names_the_branch_that_gave_no_dict(site):
    join = vega.wait_all({"good": echo.s({}), "odd": echo.s([1])}, then=record.s(), merge="flat")
    assert "'odd'" in str(failure_of(join))
    assert path(join) == ["idle", "parked:deps", "error"]


def test_merge_none_gives_none(site):
    assert vega.wait_all([echo.s(1), fail.s()], then=record.s(), merge="none", tolerate=1).get(PATIENCE) is None
    assert probe.notes("record") == [None]


def test_branch_keeps_a_result_that_its_task_ignores(site):
    assert vega.wait_all([forgetful.s(1), forgetful.s(2) | add.s(1)]).get(PATIENCE) == [1, 3]


def test_merged_value_may_pass_the_payload_limit(site):
    assert vega.wait_all([repeats.s(15_000)] * 2).get(PATIENCE) == ["x" * 15_000] * 2
    assert vega.wait_all([repeats.s(15_000)] * 2, then=tells_meta.s(), meta=1).get(PATIENCE) == 1


def test_failed_join_lets_every_branch_end_and_names_the_first_cause(site):
    join = vega.wait_all({"late": gated.s("late", fails=True), "card": fail.s("declined")}, then=record.s())
    counted(join, 0, 1, 1)
    assert join.snapshot().state == "parked:deps"
    probe.release("late")
    error = failure_of(join)
    assert isinstance(error, ChordError)
    assert "'card'" in str(error) and "declined" in str(error) and "late broke" not in str(error)
    assert [(it.branch, it.task_id, it.reason) for it in error.failures] == [
        (it.branch, it.id, None) for it in children(join)
    ]
    assert plain(error.failures) == ["ValueError('late broke')", "ValueError('declined')"]
    assert path(join) == ["idle", "parked:deps", "error"]


def test_first_cause_is_not_a_later_cancel_that_is_still_stopping(site):
    join = vega.wait_all({"deaf": gated.s("deaf", heed=False), "card": fail.s("declined")})
    probe.noted("deaf")
    counted(join, 0, 1, 1)
    child(join, 0).cancel()
    assert "declined" in str(failure_of(join))


def test_cancel_rest_decides_at_the_first_failure_past_tolerance(site):
    join = vega.wait_all([fail.s(), gated.s("b", fails=True), gated.s("c")], tolerate=1, cancel_rest=True)
    probe.noted("c")
    counted(join, 0, 1, 2)
    probe.release("b")
    assert [it.branch for it in failure_of(join).failures] == [0, 1]
    assert (child(join, 2).when_cancelled(PATIENCE), children(join)[2].cause_id) == ("parent", join.id)
    assert (counts(join), redundant(join)) == ((0, 3, 0), [])


@pytest.mark.parametrize(("tolerate", "end"), [(1, "error"), (2, "success"), ("all", "success")])
def test_tolerate_counts_the_branches_without_success(site, tolerate, end):
    reaches(vega.wait_all([fail.s(), echo.s(), fail.s()], tolerate=tolerate), end)


@pytest.mark.parametrize("serializer", ["json", "pickle", "msgpack"])
def test_failure_holds_its_place_under_any_serialiser(site, serializer):
    branches = {"ok": echo.s(1), "bad": fail.s("no"), "cut": echo.s().set(countdown=600)}
    join = vega.wait_all(branches, then=passes_on.s(serializer), tolerate=2, serializer=serializer)
    child(join, 2).cancel()
    value, (_, bad, cut, _) = join.get(PATIENCE), children(join)
    assert value["ok"] == 1
    assert value["cut"] == Failure("cut", cut.id, None, "abort")
    assert (value["bad"].branch, value["bad"].task_id, plain(value["bad"])) == ("bad", bad.id, "ValueError('no')")
    again = vega.wait_all([fail.s("no")], then=retries_once.s(), tolerate=1, serializer=serializer)
    assert again.get(PATIENCE) == ["ValueError('no')"]


def test_wait_one_takes_the_first_success_and_the_losers_run_on(site):
    join = vega.wait_one({"slow": gated.s("slow"), "bad": fail.s(), "fast": gated.s("fast")}, then=record.s())
    counted(join, 0, 1, 2)
    probe.release("fast")
    assert join.get(PATIENCE) == "fast"
    probe.release("slow")
    assert child(join, 0).get(PATIENCE) == "slow"
    assert redundant(join) == [("late", child(join, 0).id)]
    assert (probe.notes("record"), join.snapshot().data, counts(join)) == (["fast"], "fast", (2, 1, 0))


def test_wait_one_with_cancel_rest_cancels_the_losers_and_not_then(site):
    join = vega.wait_one([gated.s("a") | record.s(), gated.s("b")], then=add.s("!") | add.s("?"), cancel_rest=True)
    probe.noted("a")
    probe.release("b")
    assert join.get(PATIENCE) == "b!?"
    assert [it.reason for it in children(stopped(join))] == ["parent", "parent", None, None, None]


def test_wait_one_fails_when_no_branch_succeeds(site):
    assert plain(failure_of(vega.wait_one([fail.s("a"), fail.s("b")])).failures) == [
        "ValueError('a')",
        "ValueError('b')",
    ]


@pytest.mark.parametrize("named", [False, True])
def test_wait_n_gives_the_first_successes_in_branch_order(site, named):
    branches = {name: gated.s(name) for name in "abc"}
    join = vega.wait_n(2, branches if named else branches.values())
    probe.release("c")
    counted(join, 1, 0, 2)
    probe.release("a")
    value = join.get(PATIENCE)
    assert (list(value.items()) if named else value) == ([("a", "a"), ("c", "c")] if named else ["a", "c"])
    reaches(child(join, 1), "running")


@pytest.mark.parametrize("cancel_rest", [False, True])
def test_hopeless_wait_n_fails_early_only_with_cancel_rest(site, cancel_rest):
    join = vega.wait_n(2, [fail.s(), fail.s(), gated.s("c")], cancel_rest=cancel_rest)
    if not cancel_rest:
        counted(join, 0, 2, 1)
        assert join.snapshot().state == "parked:deps"
        probe.release("c")
    assert len(failure_of(join).failures) == 2
    assert states(stopped(join))[2] == ("cancelled" if cancel_rest else "success")


def test_branch_that_kills_its_process_is_run_again_or_failed(site):
    value = vega.wait_all([die.s("a"), dies_for_good.s("b"), echo.s(1)], tolerate=1).get(PATIENCE)
    assert (value[0], type(value[1].error).__name__, value[2]) == ("a", "WorkerLostError", 1)


def test_branch_that_never_starts_is_an_arrival(site):
    branches = [
        echo.s().set(after=fail.delay()),
        echo.s().set(key="taken", on_conflict="drop"),
        echo.s().set(queue="unserved"),
        echo.s().set(expires=0.001, countdown=0.01),
    ]
    gated.apply_async(["holder"], key="taken")
    join = vega.wait_all(branches, tolerate="all")
    assert vega.clear("unserved") == 1
    assert plain(join.get(PATIENCE)) == ["<dep-failure>", "<dedupe>", "<queue-clear>", "<abort>"]


def test_cancelled_branch_counts_as_failed_though_its_body_succeeds(site):
    join = vega.wait_all([gated.s("deaf", heed=False), gated.s("b")], tolerate=1)
    probe.noted("deaf")
    assert child(join, 0).cancel() == "requested"
    assert counts(join) == (0, 1, 1)
    probe.release("deaf")
    reaches(child(join, 0), "success")
    probe.release("b")
    assert plain(join.get(PATIENCE)) == ["<abort>", "b"]
    assert redundant(join) == [("late", child(join, 0).id)]
    assert plain(vega.wait_all([child(join, 0)], tolerate=1).get(PATIENCE)) == ["<abort>"]


def test_cancelling_a_join_cancels_its_branches_and_then_never_runs(site):
    join = vega.wait_all([gated.s("a"), echo.s(1)], then=record.s() | record.s(), tolerate="all")
    counted(join, 1, 0, 1)
    assert join.cancel() == "cancelled"
    assert [it.reason for it in children(stopped(join))] == ["parent", None, "parent", "parent"]
    assert probe.notes("record") == []


def test_chains_are_branches_and_then(site):
    branches = {"x": add.s(1, 2) | add.s(10), "y": chain(echo.s(1), echo.si(5), add.s(1))}
    join = vega.wait_all(branches, then=record.s() | passes_on.s("json"))
    assert (join.get(PATIENCE), counts(join)) == ({"x": 13, "y": 6}, (2, 0, 0))
    assert probe.notes("record") == [{"x": 13, "y": 6}]


def test_chain_that_fails_midway_gives_that_error_and_goes_no_further(site):
    value = vega.wait_all([echo.s("early") | fail.s() | record.s()], tolerate=1).get(PATIENCE)
    assert (value[0].branch, plain(value)) == (0, ["ValueError('early')"])
    assert str(failure_of(vega.wait_all([], then=fail.si("in then") | record.s()), ValueError)) == "in then"
    assert probe.notes("record") == []


def test_parent_fans_out_at_run_time_and_holds_no_worker(site):
    parent = fans_out.delay([1, 2, 3])
    assert parent.get(PATIENCE) == [12, 13, 14]
    assert probe.notes("record") == [[12, 13, 14]]
    assert path(parent) == ["idle", "queued", "running", "parked:deps", "success"]


def test_joins_nest(site):
    join = vega.wait_all(
        {
            "one": vega.wait_one.s([fail.s(), echo.s(1)], then=add.s(1)),
            "n": vega.wait_n.s(1, {"only": echo.s(3)}),
            "map": vega.map.s(add.s(1), [1, 2]),
            "none": vega.wait_all.s([]),
        }
    )
    assert join.get(PATIENCE) == {"one": 2, "n": {"only": 3}, "map": [2, 3], "none": []}
    assert {node.snapshot.root_id for node in join.tree().walk()} == {join.id}


def test_nested_failure_keeps_its_own_failures(site):
    error = failure_of(vega.wait_all({"outer": vega.wait_all.s({"inner": fail.s("deep")})}))
    assert "deep" in str(error)
    assert [(it.branch, plain(it)) for it in error.failures[0].error.failures] == [("inner", "ValueError('deep')")]


def test_join_in_a_chain_gives_the_previous_result_to_each_branch(site):
    inner = vega.wait_all.s([add.s(1) | add.s(1), echo.si(0), vega.wait_one.s([add.s(5)])])
    assert vega.wait_all([echo.s(10) | inner]).get(PATIENCE) == [[12, 0, 15]]


def test_join_that_fires_at_the_call_feeds_joins_nested_in_then(site):
    done = echo.delay(1)
    done.get(PATIENCE)
    assert vega.wait_one([done], then=vega.wait_all.s([vega.wait_all.s([echo.s()])])).get(PATIENCE) == [[1]]


def test_borrowed_handle_stays_in_its_tree_serves_many_joins_and_outlives_them(site):
    lent = gated.delay("lent")
    twice, nested = vega.wait_all([lent, echo.s(1), lent]), vega.wait_all([vega.wait_one.s([lent])])
    cancelled, failed = vega.wait_all([lent]), vega.wait_all([lent, fail.s()], cancel_rest=True)
    won, timed_out = vega.wait_one([lent, echo.s(1)], cancel_rest=True), vega.wait_all([lent], deadline=0)
    cancelled.cancel()
    reaches(failed, "error"), reaches(won, "success"), reaches(timed_out, "error")
    probe.release("lent")
    assert (twice.get(PATIENCE), nested.get(PATIENCE)) == (["lent", 1, "lent"], ["lent"])
    assert (lent.snapshot().parent_id, len(children(twice)), probe.notes("lent")) == (None, 1, [1])
    assert redundant(won) == [("late", lent.id)]


def test_borrowed_handles_that_have_ended_count_at_once(site):
    good, bad = echo.delay(1), fail.delay("old")
    until(lambda: good.ready() and bad.ready())
    join = vega.wait_all({"good": good, "bad": bad}, tolerate=1)
    assert plain(join.snapshot().data) == {"good": 1, "bad": "ValueError('old')"}
