"""Workflows in eager mode and under `vega_runtime`, which really park and replay."""

from datetime import timedelta
from itertools import count

import pytest
from celery import group

from tests.app.inline.bakery import add, app, note, vega
from tests.app.inline.bakery import log as noted
from vega_celery import ReplayMismatch, WaitTimeout, current_context, shared_workflow
from vega_celery.runtime.workflows import workflow as workflow_module
from vega_celery.testing import isolated

DAY = timedelta(days=1)


@pytest.fixture
def eager():
    app.conf.update(task_always_eager=True, task_eager_propagates=False)
    yield
    app.conf.task_always_eager = False


@pytest.fixture(params=["eager", "isolated"])
def drain(request):
    """Runs what is due, in either mode."""
    if request.param == "eager":
        request.getfixturevalue("eager")
        yield lambda: None
    else:
        with isolated() as runtime:
            yield runtime.drain


@vega.workflow
def order(name):
    ctx = current_context()
    began = ctx.now()
    add.apply_async([1, 2], undo=note.s()).get()
    try:
        paid = vega.promise(name).get(timeout=DAY)
    except WaitTimeout:
        ctx.step(noted.append, "reminder")
        paid = vega.promise(name).get(timeout=2 * DAY)
    ctx.sleep(timedelta(hours=1))
    return [paid, round((ctx.now() - began) / timedelta(hours=1))]


def test_advance_drives_timeouts_sleeps_and_the_clock(vega_runtime, log):
    paid, unpaid = order.delay("paid"), order.delay("unpaid")
    vega_runtime.advance(DAY - timedelta(minutes=1))
    assert log == []
    vega_runtime.advance(timedelta(minutes=1))
    assert log == ["reminder"] * 2
    vega.promise("paid").resolve(5900)
    vega_runtime.advance(2 * DAY)
    assert paid.get() == [5900, 25]
    assert (type(unpaid.snapshot().error), log[2:]) == (WaitTimeout, [3])


def test_eager_mode_skips_sleeps_and_goes_on_when_a_promise_is_resolved(eager, log):
    handle = order.delay("eager")
    assert handle.snapshot().state == "parked:deps"
    vega.promise("eager").resolve(1)
    assert (handle.get(), log) == ([1, 1], [])


@shared_workflow
def polls():
    ctx = current_context()
    deadline = ctx.now() + 3 * DAY
    rounds = 0
    while ctx.now() < deadline:
        ctx.sleep(ctx.now() + DAY)
        rounds += 1
    return rounds


def test_a_loop_on_the_clock_ends_in_eager_mode(eager):
    assert app.tasks[polls.name].delay().get() == 3


def test_a_loop_on_the_clock_ends_under_advance(vega_runtime):
    vega_runtime.advance(10 * DAY)
    handle = app.tasks[polls.name].delay()
    vega_runtime.advance(2 * DAY)
    assert not handle.ready()
    vega_runtime.advance(DAY + timedelta(minutes=1))
    assert handle.get() == 3


@vega.workflow
def fickle(numbers=count()):  # noqa: B008
    add.apply_async([next(numbers), 1], undo=note.s()).get()


def test_a_body_that_cannot_be_replayed_raises_to_its_first_test(drain, log):
    with pytest.raises(ReplayMismatch, match=r"start of .*add with other arguments, at .*test_workflows.py:\d+"):
        fickle.delay()
        drain()
    assert log == []


@app.task
def untracked():
    noted.append("untracked")


@vega.workflow
def sends(what):
    untracked.delay() if what == "task" else group([note.s()]).delay()


@pytest.mark.parametrize("what", ["task", "group"])
def test_what_a_worker_would_refuse_is_refused(drain, log, what):
    handle = sends.delay(what)
    drain()
    with pytest.raises(RuntimeError, match="each replay"):
        handle.get()
    assert log == []


@vega.workflow
def sends_a_chain():
    current_context().step(lambda: (add.s(1, 2) | note.s()).delay() and None)
    add.delay(add.delay(0, 0).get(), 0).get()  # meanwhile the chain's two steps run
    return current_context().step(lambda: add.delay(1, 2).get())


def test_inside_a_step_a_chain_runs_and_a_wait_is_refused(drain, log):
    handle = sends_a_chain.delay()
    drain()
    with pytest.raises(RuntimeError, match="refused inside the step"):
        handle.get()
    assert log == [3]


@vega.workflow
def steps(number):
    for each in range(number):
        current_context().step(noted.append, each)


def test_a_run_records_only_so_many_calls(vega_runtime, log, monkeypatch):
    monkeypatch.setattr(workflow_module, "MOST_CALLS", 3)
    full, over = steps.delay(3), steps.delay(4)
    with pytest.raises(ReplayMismatch, match=r"recorded 3 calls.*successor"):
        vega_runtime.drain()
    assert (full.state, over.snapshot().state, log) == ("SUCCESS", "parked:deps", [0, 1, 2] * 2)


code = {}


@vega.workflow(bind=True)
def retries(self):
    code["top"]()
    current_context().step(int, 1, undo=note.s())
    if not self.request.retries:
        raise self.retry(countdown=60)


def give_up():
    raise ValueError("on purpose")


def test_a_retry_is_held_by_a_slip_before_its_undos_and_may_give_up_on_purpose(vega_runtime, log):
    code.update(top=int)
    slips = retries.delay()
    vega_runtime.drain()
    code.update(top=None)
    with pytest.raises(ReplayMismatch, match=r"earlier attempt was the step int.*not callable"):
        vega_runtime.advance(60)
    code.update(top=int)
    gives_up = retries.delay()
    slips.resume()
    vega_runtime.drain()
    assert (slips.state, log) == ("SUCCESS", [])
    code.update(top=give_up)
    vega_runtime.advance(60)
    assert (gives_up.state, log) == ("FAILURE", [1])
