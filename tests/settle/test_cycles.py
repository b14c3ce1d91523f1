"""A call or a returned handle that would close a cycle of waits is an error that names the cycle."""

import pytest

from tests.support import PATIENCE, probe, task, vega
from tests.support.joined import failure_of, written
from tests.support.stock import echo, gated
from vega_celery import WaitCycle, current_context


@task
def returns(task_id, gate=None):
    if gate:
        probe.hold(gate)
    return vega.handle(task_id)


@task
def returns_its(what):
    own = current_context().id
    if what == "dependent":
        return echo.apply_async(after=own)
    if what == "borrower":
        return vega.wait_all([vega.handle(own)])
    if what == "join with its key":
        return vega.wait_all([echo.s()], key="k")
    return echo.apply_async([1], key="k", key_limit=2 if what == "second holder" else None)


@task
def takes(key, gate):
    probe.hold(gate)
    return echo.apply_async([key], key=key)


def test_task_that_returns_its_own_handle(site):
    assert "[own]" in str(failure_of(returns.apply_async(["own"], task_id="own"), WaitCycle))


@pytest.mark.parametrize("what", ["dependent", "borrower", "successor", "join with its key"])
def test_task_that_returns_what_waits_for_it(site, what):
    handle = returns_its.apply_async([what], key="k")
    message = str(failure_of(handle, WaitCycle))
    assert handle.id in message and handle.tree().children[0].snapshot.id in message
    assert echo.apply_async([1], key="k").get(PATIENCE) == 1


def test_two_tasks_that_return_each_other(site):
    pair = [returns.apply_async([other, "both"], task_id=own) for own, other in (("one", "two"), ("two", "one"))]
    probe.release("both")
    for handle in pair:
        message = str(failure_of(handle, WaitCycle))
        assert "[one]" in message and "[two]" in message


def test_branch_that_returns_its_join(site):
    error = failure_of(vega.wait_all([returns.s("parent")], task_id="parent"))
    assert isinstance(error.failures[0].error, WaitCycle)


def test_holders_that_wait_for_each_others_key(site):
    pair = [takes.apply_async([other, "both"], key=own) for own, other in ("AB", "BA")]
    probe.release("both")
    outcomes = [handle.get(PATIENCE, propagate=False) for handle in pair]
    [error] = [it for it in outcomes if isinstance(it, WaitCycle)]
    assert "'A'" in str(error) and "'B'" in str(error)


def test_waiting_for_a_key_that_another_holder_will_free_is_no_cycle(site):
    gated.apply_async(["other"], key="k", key_limit=2)
    handle = returns_its.apply_async(["second holder"], key="k", key_limit=2)
    handle.started(PATIENCE)
    next(event for event in handle.subscribe(PATIENCE) if event.state != "running" and event.attempt)
    probe.release("other")
    assert handle.get(PATIENCE) == 1


@pytest.mark.parametrize("waits", [{"key": "k"}, {"after": "join"}])
def test_join_whose_branch_waits_for_it_is_refused_at_the_call(site, waits):
    before = written(site)
    with pytest.raises(WaitCycle, match=r"\[join\]"):
        vega.wait_all([echo.s(), vega.wait_all.s([echo.s().set(**waits)])], key="k", task_id="join")
    assert written(site) == before


def test_cycle_that_closes_when_a_gate_opens_fails_the_join(site):
    join = vega.wait_all([echo.s().set(key="k")], key="k", after=gated.delay("first"))
    probe.release("first")
    assert "cycle" in str(join.get(PATIENCE, propagate=False))


def test_then_that_waits_for_its_joins_key_fails(site):
    assert "'k'" in str(failure_of(vega.wait_all([echo.s()], then=echo.s().set(key="k"), key="k"), WaitCycle))


def test_join_that_borrows_a_task_behind_it_in_line(site):
    gated.apply_async(["holder"], key="k")
    with vega.open_join(key="k") as join:
        behind = join.add(echo.apply_async([1], key="k"))
    probe.release("holder")
    assert behind.id in str(failure_of(join, WaitCycle))
    assert behind.get(PATIENCE) == 1


@pytest.mark.parametrize("what", ["itself", "its dependent", "a dependent branch"])
def test_adding_what_waits_for_the_open_join_is_refused_at_the_call(site, what):
    with vega.open_join() as join:
        dependent = echo.s().set(after=join)
        branch = {"itself": join, "its dependent": dependent.delay(), "a dependent branch": dependent}[what]
        with pytest.raises(WaitCycle, match=join.id):
            join.add(branch)
        join.add(echo.s(1))
    assert join.get(PATIENCE) == [1]


def test_diamond_is_no_cycle(site):
    top = gated.delay("top")
    sides = [echo.apply_async([number], after=top) for number in range(2)]
    join = vega.wait_all([*sides, top], key="k")
    last = echo.apply_async([1], after=[join, *sides], key="k")
    probe.release("top")
    assert (join.get(PATIENCE), last.get(PATIENCE)) == ([0, 1, "top"], 1)


@pytest.mark.parametrize("awaited", ["by a dependent", "by its key"])
def test_chain_as_then_is_no_cycle(site, awaited):
    join = vega.wait_all([gated.s("a")], then=echo.s() | echo.s(), key="k" if awaited == "by its key" else None)
    echo.apply_async(after=join if awaited == "by a dependent" else None)
    probe.release("a")
    assert join.get(PATIENCE) == ["a"]
