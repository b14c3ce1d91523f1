"""Many workflows at once in one process, on the threads and gevent pools."""

import asyncio
import sys
import time

import pytest
from celery.exceptions import TimeLimitExceeded

from tests.conftest import BACKENDS, open_site
from tests.support import PATIENCE, any_pool, probe, reaches, until
from tests.support.current import task, vega, workflow
from tests.workflows.bodies import at_rest, held, parked
from tests.workflows.faults import runs
from vega_celery import Aborted, ReplayMismatch, current_context

MODULES = ["tests.workflows.faults.runs"]
AT_ONCE = 10
SET_UPS = [(pool, backend) for pool in ("threads", "gevent") for backend in BACKENDS]
on_gevent = pytest.mark.parametrize("pooled", SET_UPS[2:], ids="-".join, indirect=True)


@pytest.fixture(scope="module", params=SET_UPS, ids="-".join)
def pooled(request, tmp_path_factory):
    pool, backend = request.param
    with open_site(request, tmp_path_factory.mktemp("site"), backend) as site:
        any_pool.start(site, pool, concurrency=AT_ONCE + 2)
        yield site


@pytest.fixture
def site(pooled):
    pooled.activate()
    yield pooled
    pooled.settle_down()
    assert pooled.rescues() == []


def test_each_kind_of_call_beside_the_others(site):
    for run, handle in runs.start(site, list(runs.CASES)).items():
        runs.check(site, run, handle, lost_its_process=False)


def where():
    ctx = current_context()
    return [ctx.id, ctx.step_id]


def have_all_come(place):
    return len(probe.notes(place)) >= AT_ONCE


def meet(place):
    """A step that all the workflows are inside at one time."""
    entered = where()
    probe.note(place)
    until(lambda: have_all_come(place))
    return {"entered": entered, "left": where(), "child": whose.delay().id}


async def meet_async(place):
    entered = where()
    probe.note(place)
    while not have_all_come(place):
        await asyncio.sleep(0.01)
    return {"entered": entered, "left": where(), "child": whose.delay().id}


@task
def whose():
    """A plain task beside the workflows is in none of them."""
    with pytest.raises(RuntimeError, match=r"@vega\.workflow"):
        current_context().now()
    return current_context().claim.parent_id


@task
def undo(met):
    probe.note(f"undone {met['entered'][0]}", met)


@workflow
def meets():
    ctx = current_context()
    first = ctx.step(meet, "first", undo=undo.s())
    parent = vega.handle(first["child"]).get()
    vega.promise("go on").get()
    raise ValueError(parent, first, ctx.step(meet, "second", undo=undo.s()))


@workflow
async def meets_async():
    ctx = current_context()
    first = await ctx.step(meet_async, "first", undo=undo.s())
    parent = await vega.handle(first["child"])
    await ctx.sleep(0.01)
    await vega.promise("go on")
    raise ValueError(parent, first, await ctx.step(meet_async, "second", undo=undo.s()))


def test_workflows_that_are_inside_their_steps_together_each_keep_their_own_context(site):
    handles = [each.delay() for each in (meets, meets_async) * (AT_ONCE // 2)]
    for handle in handles:
        parked(handle)
    vega.promise("go on").resolve()
    step_ids = set()
    for handle in handles:
        parent, first, second = handle.get(PATIENCE, propagate=False).args
        at_rest(site, handle)
        for met in (first, second):
            assert met["entered"] == met["left"]
            assert [met["entered"][0], vega.handle(met["child"]).snapshot().parent_id, parent] == [handle.id] * 3
            step_ids.add(met["entered"][1])
        assert probe.notes(f"undone {handle.id}") == [second, first]
    assert len(step_ids) == len(probe.notes("first") + probe.notes("second")) == 2 * AT_ONCE


@workflow
def waits_for(name):
    return vega.promise(name).get()


def test_more_workflows_wait_than_the_pool_has_places(site):
    handles = [waits_for.delay("many") for _ in range(2 * AT_ONCE)]
    for handle in handles:
        parked(handle)
    vega.promise("many").resolve(1)
    assert [handle.get(PATIENCE) for handle in handles] == [1] * len(handles)


def charge(run):
    runs.effect("charge", run)
    probe.hold("charge", heed=False)
    return "charge"


@workflow
def charges(run):
    ctx = current_context()
    try:
        ctx.step(charge, run, undo=runs.undo.s(run=run))
        ctx.step(runs.effect, "ship", run)
    except Aborted:
        ctx.step(runs.effect, "aborted", run)
        raise


def test_a_cancel_lets_the_step_be_recorded_and_then_aborts_only_its_own_workflow(site):
    handles = {run: charges.delay(run) for run in ("cancelled", "beside")}
    for run in handles:
        probe.noted(f"effects {run}")
    assert handles["cancelled"].cancel() == "requested"
    probe.release("charge")
    for handle in handles.values():
        at_rest(site, handle)
    assert [[what for what, _ in probe.notes(f"effects {run}")] for run in handles] == [
        ["charge", "aborted", "undo charge"],
        ["charge", "ship"],
    ]


@workflow
def differs():
    ctx = current_context()
    probe.note("stretches")
    ctx.step(int, len(probe.notes("stretches")), undo=runs.undo.s(run="differs"))
    ctx.sleep(0.01)


def test_a_replay_that_differs_is_held(site):
    handle = differs.delay()
    assert isinstance(held(handle), ReplayMismatch)
    assert (handle.snapshot().state, handle.tree().children) == ("parked:deps", [])


@workflow(time_limit=2)
def outsleeps_its_limit():
    current_context().sleep(2.1)
    return "in time"


@workflow(time_limit=2)
def hangs():
    ctx = current_context()
    ctx.step(runs.effect, "reserve", "hangs", undo=runs.undo.s(run="hangs"))
    try:
        ctx.step(time.sleep, PATIENCE, undo=runs.undo.s(run="hangs"))
    except Exception:
        ctx.step(runs.effect, "went on", "hangs")


@workflow(time_limit=2)
async def hangs_async():
    ctx = current_context()
    await ctx.step(runs.effect, "reserve", "hangs async", undo=runs.undo.s(run="hangs async"))
    await ctx.step(asyncio.sleep, PATIENCE, undo=runs.undo.s(run="hangs async"))


@on_gevent  # Celery's threads pool has no time limits
def test_a_time_limit_covers_one_stretch_and_ends_only_its_own_workflow(site):
    healthy, hanging = outsleeps_its_limit.delay(), {"hangs": hangs.delay(), "hangs async": hangs_async.delay()}
    for run, handle in hanging.items():
        assert isinstance(reaches(handle, "error").error, TimeLimitExceeded)
        at_rest(site, handle)
        assert [what for what, _ in probe.notes(f"effects {run}")] == ["reserve", "undo reserve"]
    assert healthy.get(PATIENCE) == "in time"


async def answers_slowly_once(run):
    runs.effect("first provider", run)
    await asyncio.sleep(PATIENCE if len(probe.notes(f"effects {run}")) == 1 else 0)


@workflow
async def falls_back(run, has_undo):
    ctx = current_context()
    try:
        async with asyncio.timeout(0.05):
            await ctx.step(answers_slowly_once, run, undo=runs.undo.s(run=run) if has_undo else None)
    except TimeoutError:
        await ctx.step(runs.effect, "second provider", run)
    await ctx.sleep(0.01)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs asyncio.timeout")
@pytest.mark.parametrize("has_undo", [False, True])
def test_a_step_that_the_body_gave_up_on_is_not_run_again_by_a_replay(site, has_undo):
    handle = falls_back.delay("fallback", has_undo)
    until(lambda: handle.ready() or handle.snapshot().error)
    assert [what for what, _ in probe.notes("effects fallback")].count("first provider") == 1
    assert handle.ready(), handle.snapshot().error
