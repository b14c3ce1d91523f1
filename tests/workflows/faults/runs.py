"""A small workflow for each kind of write, with what it must come to whatever befalls it."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest

from tests.support import PATIENCE, path, probe, reaches, until
from tests.support.current import task, vega, workflow
from tests.support.faults import WIDE
from tests.support.stock import echo
from tests.workflows.bodies import at_rest
from tests.workflows.faults.mishaps import struck
from vega_celery import WaitTimeout, current_context

SIDES = ("before", "during", "committed")
ONE_STATEMENT = ("before", "committed")  # on PostgreSQL it has no transaction to be struck in
SENDING = (*SIDES, "after")


class Case(NamedTuple):
    calls: Callable[[Any, str], Any]
    answer: Any
    effects: list[str]  # in order
    tasks: int  # below the workflow
    writes: dict[str, tuple[str, ...]]  # the sides of each write at which it is struck
    repeats: dict[str, str]  # by a write, the effect that is made again if the write is lost with its process
    fails: bool


CASES: dict[str, Case] = {}


def case(answer, effects=(), tasks=0, repeats=None, fails=False, writes=None, **more_writes):
    def define(calls):
        all_writes = {**more_writes, **(writes or {})}
        CASES[calls.__name__] = Case(calls, answer, list(effects), tasks, all_writes, repeats or {}, fails)

    return define


def effect(what, run):
    """Notes the effect, with the id by which another system would tell a repeat."""
    ctx = current_context()
    probe.note(f"effects {run}", [what, ctx.step_id if ctx.workflow else ctx.id])
    return what


def decline(run):
    raise ValueError(effect("decline", run))


@task
def work(what, run):
    return effect(what, run)


@task
def then(values, run):
    effect("then", run)
    return values


@task
def undo(value, run):
    effect(f"undo {value}", run)


@case("charge", ["charge"], repeats={"step": "charge"}, step=ONE_STATEMENT, end=SIDES)
def a_step(ctx, run):
    return ctx.step(effect, "charge", run)


@case("decline", ["decline"], repeats={"step": "decline"}, step=ONE_STATEMENT)
def a_step_that_raises(ctx, run):
    try:
        return ctx.step(decline, run)
    except ValueError as error:
        return str(error)


@case(
    ["charge", "reserve"],
    ["charge", "reserve", "undo reserve", "undo charge"],
    tasks=3,
    repeats={"step": "charge", "end of undo": "undo reserve"},
    fails=True,
    writes={"end of undo": SENDING},
    beginning=ONE_STATEMENT,
    step=ONE_STATEMENT,
    start=("committed",),
    end=SENDING,
)
def undos(ctx, run):
    charged = ctx.step(effect, "charge", run, undo=undo.s(run=run))
    return [charged, work.apply_async(["reserve"], {"run": run}, undo=undo.s(run=run)).get()]


@case("ship", ["ship"], tasks=1, start=SENDING)
def a_start(ctx, run):
    return work.delay("ship", run=run).get()


@case("ship", ["ship"], 1, {"end of work": "ship"}, writes={"end of work": SENDING}, wait=SIDES, park=SIDES)
def a_wait(ctx, run):
    """`start` lets the child go once the workflow has come to its wait."""
    return work.apply_async(["ship"], {"run": run}, after=vega.promise(run)).get()


@case("ship", ["ship"], tasks=1, step=ONE_STATEMENT)
def a_start_in_a_step(ctx, run):
    return vega.handle(ctx.step(lambda: work.delay("ship", run=run).id)).get()


@case(["pack", "pack"], ["pack", "pack", "then"], tasks=3, start=SENDING)
def a_join(ctx, run):
    return vega.wait_all([work.s("pack", run=run), work.s("pack", run=run)], then=then.s(run=run)).get()


@case(WIDE, ["item"] * WIDE, tasks=WIDE + 1, start=("committed",))
def a_map(ctx, run):
    return len(vega.map(work.s(run=run), ["item"] * WIDE).get())


@case("timed out", promise=SIDES, wait=SIDES)
def a_timeout(ctx, run):
    try:
        return vega.promise(run).get(timeout=0.01)
    except WaitTimeout:
        return "timed out"


@case(True, sleep=SIDES, park=SIDES, now=ONE_STATEMENT)
def a_sleep(ctx, run):
    began = ctx.now()
    ctx.sleep(0.05)
    probe.note(f"times {run}", began.isoformat())
    return (ctx.now() - began).total_seconds() >= 0.05 and len(set(probe.notes(f"times {run}"))) == 1


@case(True, ["new"], patch=ONE_STATEMENT)
def a_patch(ctx, run):
    is_patched = ctx.patched("new")
    ctx.step(effect, "new" if is_patched else "old", run)
    return is_patched


@case([False, True, True], look=SIDES, act=SIDES)
def a_look_and_a_resolve(ctx, run):
    promise = vega.promise(run)
    return [promise.ready(), promise.resolve(1), promise.ready()]


@case("cancelled", tasks=1, act=SIDES)
def a_cancel(ctx, run):
    return echo.apply_async(after=vega.promise(run)).cancel()


@case(None, ["pack"], tasks=2, open=SIDES, close=SIDES)
def a_scope(ctx, run):
    with vega.scope() as scope:
        work.delay("pack", run=run)
        ctx.sleep(0.01)
    return scope.get()


@case(["pack", "pack"], ["pack", "pack", "then"], tasks=3, open=("committed",), add=SENDING, borrow=SIDES, close=SIDES)
def an_open_join(ctx, run):
    with vega.open_join(then=then.s(run=run)) as join:
        join.add(work.s("pack", run=run))
        join.add(work.delay("pack", run=run))
    return join.get()


@case(["charge", "ship"], ["charge", "ship"], tasks=1, writes={"carry-over": SIDES}, retry=SENDING, reuse=SIDES)
def a_retry(ctx, run):
    done = [ctx.step(effect, "charge", run), work.delay("ship", run=run).get()]
    if not plays.request.retries:
        raise plays.retry(countdown=0)
    return done


@case(
    ["book", "ship", "charge"],
    ["book", "ship", "charge", "undo charge", "charge"],
    tasks=1,
    writes={"carry-over": SIDES},
    reuse=SIDES,
)
def a_resume(ctx, run):
    done = [ctx.step(effect, "book", run), work.delay("ship", run=run).get()]
    done.append(ctx.step(effect, "charge", run, undo=undo.s(run=run)))
    if ctx.claim.origin_id is None:
        raise ValueError("the first run")
    return done


@workflow
def plays(run):
    ctx = current_context()
    found = case_of(run)
    answer = found.calls(ctx, run)
    probe.note(f"answers {run}", answer)
    ctx.sleep(0.01)  # so that each call is replayed
    if found.fails:
        raise ValueError("at its end")
    return answer


def case_of(run):
    return CASES[run.partition(",")[0]]


def named(*sides):
    """The name of a run for each write that has one of these sides."""
    return [
        f"{name}, {side} {write}"
        for name, found in CASES.items()
        for write, its_sides in found.writes.items()
        for side in its_sides
        if side in sides
    ]


def start(site, runs, at_once=None):
    """The handles, by run. With `at_once`, a run starts when the one that many before it has ended."""
    handles = []
    for run in runs:
        if at_once and len(handles) >= at_once:
            reaches(handles[-at_once], "success", "error")
        handles.append(_start(site, run))
    return dict(zip(runs, handles, strict=True))


def _start(site, run):
    handle = plays.delay(run=run)
    if run.startswith("a_wait"):
        until(lambda: struck(run) or handle.snapshot().state == "parked:deps", run)
        vega.promise(run).resolve()
    if run.startswith("a_resume"):
        at_rest(site, handle)
        return handle.resume()
    return handle


def check(site, run, handle, lost_its_process):
    """The run comes to what it would have undisturbed, but that work whose record was lost is done again."""
    found = case_of(run)
    if found.fails:
        with pytest.raises(ValueError, match="at its end"):
            handle.get(PATIENCE)
    else:
        assert handle.get(PATIENCE) == found.answer
    at_rest(site, handle)
    answers = probe.notes(f"answers {run}")
    assert answers[1:]
    assert answers == [found.answer] * len(answers)

    side, _, write = run.partition(", ")[2].partition(" ")
    noted = Counter(map(tuple, probe.notes(f"effects {run}")))
    assert [what for what, _ in noted] == found.effects, "one was lost, or was repeated under another id"
    is_repeated = lost_its_process and side in ("before", "during") and write in found.repeats
    assert {what: times for (what, _), times in noted.items() if times > 1} == (
        {found.repeats[write]: 2} if is_repeated else {}
    )
    assert len(list(handle.tree().walk())) == 1 + found.tasks
    assert sum(state in ("success", "error") for state in path(handle)) == 1
