"""A scope puts the tasks started in a block under one handle that runs nothing."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import PATIENCE, path, probe, reaches, task, vega
from tests.support.stock import echo, fail, gated, record
from vega_celery import Counts, Handle


@task
def cancels(task_id):
    return vega.handle(task_id).cancel()


@task
def opens_a_scope(then):
    with vega.scope("inner") as scope:
        gated.delay("inside")
        if then == "cancels it":
            scope.cancel()
        if then == "holds":
            gated("body")
    gated.delay("outside")
    return scope if then == "returns it" else "done"


@task
def leaves_a_child():
    return gated.delay("grandchild").id


def later(**options):
    return record.apply_async(countdown=3600, **options)


def below(handle):
    return [vega.handle(child.snapshot.id) for child in handle.tree().children]


def test_a_scope_holds_what_was_started_inside_and_nothing_else(site):
    other = later()
    with vega.scope("batch") as scope, ThreadPoolExecutor(1) as thread:
        inside = [later(), vega.wait_all([gated.s("a")])]
        outside = [later(parent=None), later(parent=other), thread.submit(later).result()]
    outside.append(later())
    assert isinstance(scope, Handle)
    assert (scope.snapshot().label, below(scope)) == ("batch", inside)
    scope.cancel()
    assert [it.snapshot().reason for it in (scope, *inside, *outside)] == ["abort", "parent", "parent", *[None] * 4]


def test_the_sentinel_succeeds_when_the_block_and_its_tasks_have_ended(site):
    with vega.scope() as scope:
        echo.delay().get(PATIENCE)
        assert scope.snapshot().state == "parked:deps"
        gated.delay("slow")
    dependent = echo.apply_async([1], after=scope)
    assert scope.snapshot().state == "parked:deps"
    probe.release("slow")
    assert (scope.get(PATIENCE), dependent.get(PATIENCE)) == (None, 1)
    assert path(scope) == ["idle", "parked:deps", "success"]


def test_an_empty_scope_succeeds_and_sends_no_message(bare):
    with vega.scope() as scope:
        pass
    assert (scope.snapshot().state, scope.snapshot().attempt, bare.take_messages()) == ("success", 0, [])


def test_a_task_that_fails_or_is_cancelled_has_ended_too(site):
    with vega.scope() as scope:
        survivor = gated.delay("survivor")
        reaches(fail.delay(), "error")
        later().cancel()
    probe.release("survivor")
    assert reaches(scope, "success").counts == Counts(total=3, succeeded=1, failed=2, pending=0)
    assert survivor.get(0) == "survivor"


def test_the_sentinel_waits_for_a_task_that_is_still_cancelling(site):
    with vega.scope() as scope:
        heedless = gated.delay("a", heed=False)
    probe.noted("a")
    heedless.cancel()
    assert scope.snapshot().state == "parked:deps"
    probe.release("a")
    reaches(scope, "success")


def test_another_process_can_cancel_it_after_the_block(site):
    with vega.scope() as scope:
        tasks = [gated.delay("a"), later()]
    probe.noted("a")
    assert cancels.delay(scope.id).get(PATIENCE) == "cancelled"
    assert [it.when_cancelled(PATIENCE) for it in (scope, *tasks)] == ["abort", "parent", "parent"]
    assert {it.snapshot().cause_id for it in tasks} == {scope.id}


def test_a_task_started_after_the_cancel_is_born_cancelled(site):
    with vega.scope() as scope:
        scope.cancel()
        late = echo.delay()
    assert (path(late), scope.snapshot().state) == (["idle", "cancelled"], "cancelled")


def test_a_scope_that_has_succeeded_still_cancels_what_its_tasks_left_running(site):
    with vega.scope() as scope:
        child = leaves_a_child.delay()
    scope.get(PATIENCE)
    assert scope.cancel() == "too-late"
    assert vega.handle(child.get(0)).when_cancelled(PATIENCE) == "parent"


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_the_block_cancels_them_and_goes_on(site, error):
    with pytest.raises(error), vega.scope() as scope:
        inside = later()
        raise error
    assert (scope.snapshot().state, inside.snapshot().reason) == ("cancelled", "parent")
    assert later().snapshot().parent_id is None


@pytest.mark.parametrize("which", ["inner", "outer"])
def test_scopes_nest(site, which):
    with vega.scope() as outer:
        with vega.scope() as inner:
            deep = later()
        shallow = gated.delay("shallow")
    assert below(outer) == [inner, shallow]
    {"inner": inner, "outer": outer}[which].cancel()
    assert deep.snapshot().reason == "parent"
    assert (shallow.snapshot().reason == "parent") is (which == "outer")
    probe.release("shallow")
    reaches(outer, "success" if which == "inner" else "cancelled")


def test_coroutines_keep_their_own_scopes(site):
    async def batch():
        with vega.scope() as scope:
            await asyncio.sleep(0)
            inside = later()
            await asyncio.sleep(0)
        return scope, inside

    async def main():
        return await asyncio.gather(batch(), batch())

    for scope, inside in asyncio.run(main()):
        assert (below(scope), scope.snapshot().parent_id) == ([inside], None)


def test_a_body_can_cancel_its_scope_and_go_on(site):
    handle = opens_a_scope.delay("cancels it")
    assert handle.get(PATIENCE) == "done"
    scope, outside = below(handle)
    probe.release("outside")
    assert (below(scope)[0].when_cancelled(PATIENCE), outside.get(PATIENCE)) == ("parent", "outside")


def test_a_scope_outlives_the_task_that_closed_it(site):
    handle = opens_a_scope.delay("returns")
    handle.get(PATIENCE)
    scope = below(handle)[0]
    assert scope.snapshot().state == "parked:deps"
    probe.release("inside")
    reaches(scope, "success")


def test_a_task_that_returns_its_scope_ends_with_it(site):
    handle = opens_a_scope.delay("returns it")
    reaches(handle, "parked:deps")
    probe.release("inside")
    assert handle.get(PATIENCE) is None


def test_cancelling_the_task_cancels_its_open_scope(site):
    handle = opens_a_scope.delay("holds")
    probe.noted("body")
    handle.cancel()
    assert handle.when_cancelled(PATIENCE) == "abort"
    (scope,) = below(handle)
    assert [it.when_cancelled(PATIENCE) for it in (scope, *below(scope))] == ["parent", "parent"]


def test_clearing_a_queue_takes_a_scopes_tasks_and_not_the_scope(site):
    with vega.scope() as scope:
        later()
        assert vega.clear("celery") == 1
    assert scope.snapshot().state == "success"
