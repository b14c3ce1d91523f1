"""What a workflow may not do is refused at the call, with what to write instead. Also `async def`, and the limits."""

import asyncio
import re
import sys
import threading
from contextvars import copy_context
from datetime import datetime

import pytest
from celery import chord, group
from sqlalchemy import create_engine

from tests.support import probe
from tests.support.current import app, task, vega, workflow
from tests.support.stock import echo, gated, record
from tests.support.waits import PATIENCE, reaches
from tests.workflows.bodies import at_rest, do, effects, held, undo, work
from vega_celery import ReplayMismatch, current_context
from vega_celery.lifecycle.workflows import MOST_CALLS, MOST_PARKS

MODULES = ["tests.workflows.bodies"]


@task(tracked=False)
def untracked():
    probe.note("untracked")


@task(key="one", on_conflict="share")
def shared():
    pass


def in_a_transaction():
    with vega.transaction(None):
        pass


def from_a_thread_during_a_step(ctx):
    context, errors = copy_context(), []

    def second():
        try:
            ctx.now()
        except RuntimeError as error:
            errors.append(error)

    def first():
        thread = threading.Thread(target=context.run, args=[second])
        thread.start()
        thread.join()

    ctx.step(first)
    raise errors[0]


async def fetch(value):
    await asyncio.sleep(0)
    return do(value)


REFUSED = {
    "an untracked task": (lambda ctx: untracked.delay(), "RuntimeError.*decorate the task with @vega.task"),
    "send_task": (lambda ctx: app.send_task("stock.record"), "RuntimeError.*stock.record.*inside ctx.step"),
    "apply": (lambda ctx: record.apply(), "RuntimeError.*delay"),
    "a plain call": (lambda ctx: record.s()(), "RuntimeError.*plain call of stock.record.*delay"),
    "a chain": (lambda ctx: (record.s() | record.s()).delay(), "RuntimeError.*a chain.*in turn"),
    "a group": (lambda ctx: group([record.s()])(), "RuntimeError.*a group.*vega.wait_all"),
    "a chord": (lambda ctx: chord([record.s()])(record.s()), "RuntimeError.*a chord.*then="),
    "a transaction": (lambda ctx: in_a_transaction(), "RuntimeError.*vega.transaction.*ctx.step"),
    "watch": (lambda ctx: vega.promise("watch").watch(), "RuntimeError.*inside ctx.step"),
    "tree": (lambda ctx: vega.promise("tree").tree(), "RuntimeError.*inside ctx.step"),
    "a wait in a step": (lambda ctx: ctx.step(vega.promise("x").get), "RuntimeError.*wait for promise 'x' is refused"),
    "a sleep in a step": (lambda ctx: ctx.step(ctx.sleep, 1), "RuntimeError.*ctx.sleep is refused inside the step"),
    "a step in a step": (lambda ctx: ctx.step(ctx.step, do, "inner"), "RuntimeError.*step do is refused inside"),
    "step_id outside a step": (lambda ctx: ctx.step_id, "RuntimeError.*inside the function given to ctx.step"),
    "a value as a step": (lambda ctx: ctx.step(str(1)), "TypeError.*takes a function"),
    "an async step": (lambda ctx: ctx.step(fetch, 1), "TypeError.*fetch is `async def`"),
    "a naive datetime": (lambda ctx: ctx.sleep(datetime(2030, 1, 1)), "ValueError.*aware datetime"),
    "a negative sleep": (lambda ctx: ctx.sleep(-1), "ValueError.*ctx.sleep must be 0 or more"),
    "a sleep in words": (lambda ctx: ctx.sleep("1h"), "TypeError.*seconds or a timedelta"),
    "a negative timeout": (lambda ctx: vega.promise("x").get(timeout=-1), "ValueError.*timeout must be 0 or more"),
    "a function as undo": (lambda ctx: ctx.step(do, "x", undo=do), "TypeError.*undo must be.*tracked task"),
    "an untracked undo": (
        lambda ctx: record.apply_async(undo=untracked.s()),
        "TypeError.*undo must be a tracked task, and .*untracked is not",
    ),
    "a chain as undo": (lambda ctx: ctx.step(do, "x", undo=undo.s() | undo.s()), "TypeError.*one tracked task"),
    "an undo with no room": (lambda ctx: ctx.step(do, "x", undo=undo.s(1)), "TypeError.*1 positional argument.*\\.si"),
    "an undo with after": (lambda ctx: ctx.step(do, "x", undo=undo.s().set(after="id")), "ValueError.*after="),
    "undo on a shared task": (lambda ctx: shared.apply_async(undo=undo.s()), "ValueError.*shared or detached"),
    "undo on a detached task": (lambda ctx: record.apply_async(parent=None, undo=undo.s()), "ValueError.*detached"),
    "undo on another's task": (lambda ctx: echo.apply_async(task_id="theirs", undo=undo.s()), "ValueError.*shared"),
    "undo on a branch": (lambda ctx: vega.wait_all([record.s().set(undo=undo.s())]), "TypeError.*compensate="),
    "undo in a step": (lambda ctx: ctx.step(lambda: record.apply_async(undo=undo.s())), "TypeError.*@vega.workflow"),
}


@workflow
def tries(case):
    """Catches the refusal and parks, so that it is met again in a replay."""
    ctx = current_context()
    try:
        REFUSED[case][0](ctx)
    except Exception as error:
        ctx.sleep(0.001)
        return f"{type(error).__name__}: {error}"


def test_each_refusal_names_its_cause_and_does_nothing(site):
    echo.apply_async(task_id="theirs")
    handles = {case: tries.delay(case) for case in REFUSED}
    for case, handle in handles.items():
        assert re.match(REFUSED[case][1], str(handle.get(PATIENCE))), case
        assert handle.tree().children == [], case
    assert (effects(), probe.notes("record"), probe.notes("untracked")) == ([], [], [])


@workflow
def two_threads():
    from_a_thread_during_a_step(current_context())


def test_a_second_thread_is_refused(site):
    with pytest.raises(RuntimeError, match=r"one call at a time.*join"):
        two_threads.delay().get(PATIENCE)


@workflow
def sends_from_a_step(url):
    def send():
        untracked.delay()
        (record.s(1) | record.s()).delay()
        engine = create_engine(url)
        with engine.begin() as connection, vega.transaction(connection):
            work.delay("staged")
        engine.dispose()

    current_context().step(send)
    current_context().sleep(0.01)


def test_inside_a_step_they_are_all_allowed_and_happen_once(site):
    handle = sends_from_a_step.delay(site.engine().url.render_as_string(hide_password=False))
    handle.get(PATIENCE)
    assert (probe.noted("untracked"), probe.noted("record", 2), probe.noted("effects")) == ([None], [1, 1], ["staged"])


OUTSIDE = {
    "step": lambda ctx: ctx.step(int),
    "step_id": lambda ctx: ctx.step_id,
    "sleep": lambda ctx: ctx.sleep(1),
    "now": lambda ctx: ctx.now(),
    "patched": lambda ctx: ctx.patched("v2"),
    "undo": lambda ctx: echo.apply_async(undo=undo.s()),
}


@task
def plain(case):
    return OUTSIDE[case](current_context()) if case in OUTSIDE else echo.delay().get()


def test_outside_a_workflow_each_call_names_the_decorator(site):
    for case in (*OUTSIDE, "wait"):
        with pytest.raises((RuntimeError, TypeError), match=r"@vega\.workflow"):
            plain.delay(case).get(PATIENCE)
    for call in OUTSIDE.values():
        with pytest.raises((RuntimeError, TypeError), match=r"@vega\.workflow"):
            call(current_context())


@workflow
async def awaits():
    ctx = current_context()
    values = [await work.delay("task"), await ctx.step(fetch, "async"), await ctx.step(do, "plain", undo=undo.s())]
    await ctx.sleep(0.01)
    return [*values, await vega.wait_all([echo.s(1)]), echo.delay(2).get(timeout=60), await vega.promise("awaited")]


def test_an_async_workflow_awaits_handles_steps_and_sleeps(site):
    vega.promise("awaited").resolve(3)
    assert awaits.delay().get(PATIENCE) == ["task 1", "async 1", "plain 1", [1], 2, 3]
    assert effects() == ["task", "async", "plain"]


async def forgets_to_await(ctx):
    ctx.step(do, "skipped")


AT_ONCE = {
    "handles": lambda ctx: asyncio.gather(vega.promise("a"), vega.promise("b")),
    "steps": lambda ctx: asyncio.gather(ctx.step(fetch, "a"), ctx.step(fetch, "b")),
    "wait_for": lambda ctx: asyncio.wait_for(vega.promise("a"), 5),
    "create_task": lambda ctx: asyncio.ensure_future(ctx.sleep(5)),
    "no await": forgets_to_await,
}


@workflow
async def at_once(case):
    await AT_ONCE[case](current_context())


def test_a_second_await_at_once_is_refused_and_joins_are_named(site):
    for case in AT_ONCE:
        with pytest.raises(RuntimeError, match=r"one call at a time.*join"):
            at_once.delay(case).get(PATIENCE)
    assert effects() == []


@workflow
async def waits_under_a_timer(case):
    async with asyncio.timeout(3600):
        await (vega.promise("never") if case == "wait" else current_context().sleep(3600))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs asyncio.timeout")
@pytest.mark.parametrize("case", ["wait", "sleep"])
def test_a_park_under_asyncio_timeout_is_refused_since_that_would_never_fire(site, case):
    handle = waits_under_a_timer.delay(case)
    assert "handle.get(timeout=...)" in str(reaches(handle, "error", "parked:deps").error)


@workflow
async def cancelled_in_a_step():
    async def charge():
        probe.note("charging")
        while not current_context().signal.aborted:
            await asyncio.sleep(0.005)
        await asyncio.sleep(0.05)  # longer than a plain task's body would be left running
        return do("charge")

    await current_context().step(charge, undo=undo.s())


def test_a_cancel_lets_an_async_step_finish_so_that_it_is_undone(site):
    handle = cancelled_in_a_step.delay()
    probe.noted("charging")
    handle.cancel()
    at_rest(site, handle)
    assert (handle.snapshot().state, effects()) == ("cancelled", ["charge", "undo charge 1"])


@workflow
def loops():
    ctx = current_context()
    ctx.step(do, "first", undo=undo.s())
    gated.delay("loop").get()
    for _ in range(2):
        ctx.sleep(0.01)
    return "ended"


def test_a_run_that_has_parked_too_often_is_held(site):
    assert (MOST_CALLS, MOST_PARKS) == (10_000, 1_000)
    handle = loops.delay()
    reaches(handle, "parked:deps")
    site.sql("UPDATE vega_tasks SET parks = :most - 1 WHERE id = :id", most=MOST_PARKS, id=handle.id)
    probe.release("loop")
    error = held(handle)
    assert isinstance(error, ReplayMismatch)
    assert re.search(r"parked 1,000 times.*test_refusals.py:\d+.*loop.delay\(state\)", str(error))
    assert (handle.snapshot().state, effects(), len(handle.events())) == ("parked:deps", ["first"], 10)
    handle.cancel()
    at_rest(site, handle)
    assert (effects(), handle.snapshot().error) == (["first", "undo first 1"], None)
