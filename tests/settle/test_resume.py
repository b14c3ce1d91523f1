"""`resume()` starts a new root that reuses what succeeded and runs the rest."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import PATIENCE, probe, reaches, task, until, vega
from tests.support.joined import WIDE, child, children, counted, failure_of, plain, stopped
from tests.support.stock import echo, gated
from vega_celery import NotResumable


@task
def step(*given, name, fails=0):
    """Fails on its first `fails` runs. Its result tells which run it was, and what it was given."""
    probe.note("ran", name)
    run = probe.notes("ran").count(name)
    if run <= fails:
        raise ValueError(f"{name} broke")
    return f"{name}{run}" + (f"({','.join(str(plain(it)) for it in given)})" if given else "")


@task
def item(number, odd):
    return step(name=number, fails=number == odd) and number


@task
def holds(value, name):
    probe.note(name)
    probe.hold(name)
    return value


@task
def fulfils(how):
    probe.note("ran", "body")
    if how == "wide":
        return vega.map(item.s(3), range(WIDE))
    if how == "open":
        with vega.open_join() as join:
            join.add(does("a"))
            join.add(does("b", 1))
        return join
    if how == "borrowed":
        return vega.wait_all([does("a").delay(), does("b", 1).delay()])
    if how == "named":
        branches = [does("a").set(task_id="named a"), does("b", 1).set(task_id="named b")]
        return vega.wait_all(branches, then=echo.s().set(task_id="named then"))
    return vega.wait_all([does("a"), does("b", 1)], compensate=does("undo") if how == "compensated" else None)


@task
def opens_then_fails():
    with vega.open_join(then=does("invoice")) as join:
        join.add(does("a"))
    return vega.wait_all([join], then=step.si(name="last", fails=1))


@task
def starts(name):
    gated.delay(name)
    return step(name="starter")


def does(name, fails=0):
    return step.s(name=name, fails=fails)


def runs():
    return dict(Counter(probe.notes("ran")))


def resumed(handle):
    assert stopped(handle).snapshot().state != "success"
    return handle.resume()


def test_failed_task_runs_again_as_a_new_root(site):
    join = vega.wait_all([step.s(1, name="a", fails=1).set(label="kept", meta=[2])])
    old = child(stopped(join), 0)
    new = old.resume()
    snapshot = reaches(new, "success")
    assert (snapshot.data, snapshot.label, snapshot.meta) == ("a2(1)", "kept", [2])
    assert (snapshot.parent_id, snapshot.root_id, snapshot.resumed_from) == (None, new.id, old.id)
    assert (old.snapshot().state, old.snapshot().resumed_as) == ("error", new.id)
    assert (join.resume().get(PATIENCE), runs()) == (["a2(1)"], {"a": 2})


def test_join_reuses_what_succeeded_and_runs_the_rest(site):
    join = vega.wait_all({"a": does("a"), "b": does("b", 1)}, then=echo.s())
    assert (resumed(join).get(PATIENCE), runs()) == ({"a": "a1", "b": "b2"}, {"a": 1, "b": 2})


def test_resuming_again_gives_the_same_run(site):
    join = stopped(vega.wait_all([does("a", 1)]))
    with ThreadPoolExecutor(4) as pool:
        assert len({new.id for new in pool.map(lambda _: join.resume(), range(4))}) == 1
    assert (join.resume().get(PATIENCE), runs()) == (["a2"], {"a": 2})


def test_a_resumed_run_that_fails_is_resumed_in_turn(site):
    join = vega.wait_all([vega.wait_all.s([does("a")], then=does("t")), does("b", 1), does("c", 2)])
    assert resumed(resumed(join)).get(PATIENCE) == ["t1(['a1'])", "b2", "c3"]


def test_is_refused_until_the_tree_has_stopped_without_success(site):
    done, join = echo.delay(), vega.wait_all([gated.s("deaf", heed=False)])
    done.get(PATIENCE), probe.noted("deaf")
    for handle in (done, join):
        with pytest.raises(NotResumable, match=handle.id):
            handle.resume()
    join.cancel()
    with pytest.raises(NotResumable, match="not stopped"):
        join.resume()
    probe.release("deaf")
    assert (resumed(join).get(PATIENCE), probe.notes("deaf")) == (["deaf"], [1])


def test_only_then_runs_again_if_it_alone_failed(site):
    assert resumed(vega.wait_all([does("a")], then=does("t", 1))).get(PATIENCE) == "t2(['a1'])"


def test_chains_go_on_from_the_step_that_failed(site):
    join = vega.wait_all([does("a") | does("b", 1) | does("c")], then=does("t") | does("u", 1))
    assert resumed(resumed(join)).get(PATIENCE) == "u2(t1(['c1(b2(a1))']))"


def test_then_chain_runs_anew_when_a_tolerated_branch_changes_its_value(site):
    join = vega.wait_all([does("a", 1)], then=does("t") | does("u", 1), tolerate=1)
    assert resumed(join).get(15) == "u2(t2(['a2']))"


def test_then_chain_of_a_wait_one_goes_on_from_the_step_that_failed(site):
    join = vega.wait_one([does("a"), echo.s().set(countdown=600)], then=does("t") | does("u", 1), cancel_rest=True)
    assert resumed(join).get(15) == "u2(t1(a1))"


def test_join_as_then_gets_the_new_merged_value(site):
    join = vega.wait_all([does("a", 1)], then=vega.wait_all.s([does("t", 1)]), tolerate=1)
    assert resumed(join).get(PATIENCE) == ["t2(['a2'])"]


def test_wait_one_keeps_its_winner(site):
    join = vega.wait_one([gated.s("late"), echo.s("winner")], then=holds.s("then"))
    probe.noted("then")
    probe.release("late")
    counted(join, 2, 0, 0)
    join.cancel()
    new = resumed(join)
    probe.release("then")
    assert new.get(PATIENCE) == "winner"


def test_chain_inside_a_fed_join_keeps_its_own_values(site):
    join = vega.wait_all([does("a") | vega.wait_all.s([does("b") | holds.s("held")])])
    probe.noted("held")
    join.cancel()
    new = resumed(join)
    probe.release("held")
    assert new.get(PATIENCE) == [["b1(a1)"]]


def test_failed_join_in_a_chain_keeps_the_value_that_it_was_fed(site):
    join = vega.wait_all([does("a") | vega.wait_all.s([does("b"), does("c", 1)])])
    assert resumed(join).get(PATIENCE) == [["b1(a1)", "c2(a1)"]]


@pytest.mark.parametrize("how", ["plain", "open", "borrowed", "named"])
def test_parent_runs_again_and_finds_its_children(site, how):
    assert resumed(fulfils.delay(how)).get(PATIENCE) == ["a1", "b2"]
    assert runs() == {"body": 2, "a": 1, "b": 2}


def test_then_of_an_open_join_that_succeeded_is_not_run_twice(site):
    assert resumed(opens_then_fails.delay()).get(PATIENCE) == "last2"
    assert runs() == {"a": 1, "invoice": 1, "last": 2}


def test_children_cut_short_below_a_reused_task_run_again(site):
    join = vega.wait_all([starts.s("kid"), gated.s("b")])
    counted(join, 1, 0, 1)
    probe.noted("kid")
    join.cancel()
    new = resumed(join)
    probe.release("b", "kid")
    assert (stopped(new).get(PATIENCE), children(child(new, 0))[0].data) == (["starter1", "b"], "kid")


@pytest.mark.parametrize("options", [{}, {"max_parallel": 2}, "in a body"])
def test_wide_map_runs_only_the_item_that_failed(site, options):
    join = fulfils.delay("wide") if options == "in a body" else vega.map(item.s(3), range(WIDE), **options)
    assert resumed(join).get(PATIENCE) == list(range(WIDE))
    assert {name for name, times in runs().items() if times > 1} - {"body"} == {3}


def test_map_cut_short_runs_the_items_that_never_started(site):
    join = vega.map(item.s(3), range(WIDE), max_parallel=1, cancel_rest=True)
    assert (resumed(join).get(PATIENCE), sum(runs().values())) == (list(range(WIDE)), WIDE + 1)


def test_borrowed_branch_is_followed_to_its_own_new_run(site):
    lent = does("lent", 1).delay()
    join = vega.wait_all([lent, does("a")])
    failure_of(join)
    lent.resume()
    assert join.resume().get(PATIENCE) == ["lent2", "a1"]


def test_dependent_waits_for_the_new_run_of_its_dependency(site):
    first = does("first", 1).delay()
    second = stopped(does("second").apply_async(after=first))
    first.resume()
    assert second.resume().get(PATIENCE) == "second1"


def test_new_run_keeps_its_key_and_queue(site):
    old = stopped(does("a", 1).apply_async(key="k"))
    gated.apply_async(["holder"], key="k")
    assert old.resume().snapshot().state == "parked:coordinator"
    routed = echo.apply_async(queue="unserved")
    routed.cancel()
    assert routed.resume().snapshot().queue == "unserved"


@pytest.mark.parametrize("in_a_body", [False, True])
def test_results_handed_to_a_compensation_are_not_reused(site, in_a_body):
    old = (
        fulfils.delay("compensated") if in_a_body else vega.wait_all([does("a"), does("b", 1)], compensate=does("undo"))
    )
    assert (resumed(old).get(PATIENCE), runs()["undo"]) == (["a2", "b2"], 1)


def test_wide_map_runs_whole_again_after_its_compensation(site):
    join = vega.map(item.s(3), range(WIDE), compensate=echo.si())
    assert (resumed(join).get(PATIENCE), set(runs().values())) == (list(range(WIDE)), {2})


def test_compensated_chain_feeds_its_join_the_new_value(site):
    join = vega.wait_all([does("a") | vega.wait_all.s([does("b")]), does("c", 1)], compensate=echo.si())
    assert resumed(join).get(PATIENCE) == [["b2(a2)"], "c2"]


def test_results_that_the_compensation_never_saw_are_reused(site):
    branches = [does("charge") | does("ship", 1), vega.wait_all.s([does("a"), does("b", 1)])]
    join = vega.wait_all(branches, compensate=does("undo"))
    assert resumed(join).get(PATIENCE) == ["ship2(charge1)", ["a1", "b2"]]


def test_borrowed_result_that_was_compensated_is_not_reused(site):
    charge = does("charge").delay()
    join = vega.wait_all([charge, does("ship", 1)], compensate=does("refund"))
    until(lambda: "refund" in runs())
    with pytest.raises(NotResumable, match=charge.id):
        resumed(join)


def test_compensation_that_failed_is_resumed_with_its_outcomes(site):
    join = stopped(vega.wait_all([does("a")], then=does("t", 1), compensate=does("undo", 1)))
    assert child(join, -1).resume().get(PATIENCE) == "undo2(['a1'])"


def test_branch_waits_for_the_new_run_of_the_sibling_that_it_depends_on(site):
    join = vega.wait_all([does("a", 1).set(task_id="sibling"), does("b").set(after="sibling")])
    assert resumed(join).get(PATIENCE) == ["a2", "b1"]


def test_cancelled_scope_runs_what_it_cut_short(site):
    with vega.scope() as scope:
        does("a").delay().get(PATIENCE)
        holds.delay(1, "held")
    scope.cancel()
    new = resumed(scope)
    probe.release("held")
    assert [it.data for it in children(stopped(new))] == ["a1", 1]
    assert new.snapshot().state == "success"


@task(bind=True)
def shows_its_options(self):
    probe.note("options", [self.request.headers["tenant"], self.request.delivery_info["priority"]])
    step(name="once", fails=1)


def test_new_run_keeps_its_headers_and_priority(site):
    first = shows_its_options.apply_async(headers={"tenant": "acme"}, priority=3)
    reaches(first, "error")
    first.resume().get(PATIENCE)
    assert probe.notes("options") == [["acme", 3]] * 2


def test_a_step_that_was_cancelled_before_celery_started_it_has_nothing_to_resume(site):
    last = (gated.s("first") | echo.s()).delay()
    last.cancel()
    with pytest.raises(NotResumable, match="nothing to run"):
        last.resume()
