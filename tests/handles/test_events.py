"""A task's history, the stream of all tasks' events, and progress."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice

import pytest

from tests.support import PATIENCE, probe, reaches, task, until, vega
from tests.support.stock import echo, fail, gated
from vega_celery import Progress, current_context
from vega_celery.lifecycle.drafts import Draft
from vega_celery.settle import starting


@task
def reports(*steps):
    for number, (arguments, extra) in enumerate(steps):
        current_context().progress(*arguments, **extra)
        probe.hold(f"step {number}")


@task
def reports_and_leaves(how):
    for done in range(101):
        current_context().progress(done, 100)
    if how == "error":
        raise ValueError
    if how == "cancelled":
        probe.note("reported")
        probe.hold("never")


@task
def reports_awkwardly(what):
    extra = {"an object": {"at": object()}, "odd keys": {"by": {(1, 2): 3}}, "too much": {"log": "x" * (1 << 20)}}
    current_context().progress(1, 2, "nul \0 and \ud800", **extra[what])


def streamed(cursor=None):
    return list(vega.subscribe(cursor, follow=False))


def test_events_name_each_state_entered(site):
    first = gated.delay("first")
    gated.apply_async(["holder"], key="k")
    handle = gated.apply_async(["own"], key="k", after=first)
    probe.release("first")
    reaches(handle, "parked:coordinator")
    probe.release("holder")
    probe.noted("own")
    handle.cancel()
    reaches(handle, "cancelled")
    events = handle.events()
    assert [(it.type, it.state, it.reason, it.attempt) for it in events] == [
        ("task:idle", "idle", None, 0),
        ("task:parked", "parked:deps", "deps", 0),
        ("task:parked", "parked:coordinator", "coordinator", 0),
        ("task:queued", "queued", None, 0),
        ("task:running", "running", None, 1),
        ("task:cancelling", "cancelling", "abort", 1),
        ("task:cancelled", "cancelled", "abort", 1),
    ]
    assert {it.task_id for it in events} == {handle.id}
    assert [it.at for it in events] == sorted(it.at for it in events)
    assert (events[0].at, events[-1].at) == (handle.snapshot().created_at, handle.snapshot().finished_at)


def test_an_event_that_enters_no_state_has_none(site):
    loser = gated.delay("loser")
    join = vega.wait_one([echo.s(), loser])
    join.get(PATIENCE)
    probe.release("loser")
    loser.get(PATIENCE)
    assert [(it.type, it.state) for it in join.events()[-2:]] == [("task:success", "success"), ("join:redundant", None)]
    assert list(join.subscribe()) == join.events()


@pytest.mark.parametrize("end", ["success", "error", "cancelled"])
def test_a_subscription_gives_the_past_and_the_coming_and_ends_with_the_task(site, end):
    handle = gated.delay("a", fails=end == "error")
    coming = handle.subscribe(PATIENCE)
    seen = list(islice(coming, 3))
    assert seen[-1].state == "running"
    handle.cancel() if end == "cancelled" else probe.release("a")
    seen += coming
    assert seen[-1].state == end
    assert seen == handle.events() == list(handle.subscribe())


def test_the_stream_follows_every_task(site):
    echo.delay().get(PATIENCE)
    stream = vega.subscribe(streamed()[-1].cursor)
    good, bad = echo.delay(), fail.delay()
    seen = list(islice(stream, 8))
    for handle in (good, bad):
        assert [event for event in seen if event.task_id == handle.id] == handle.events()


def test_the_stream_goes_on_from_any_cursor_over_many_pages(bare):
    vega.map(echo, range(700))
    events = streamed()
    assert len(events) == bare.sql("SELECT count(*) FROM vega_events")[0][0] > 1400
    for at in (0, 998, 999, 1000, len(events) - 1):
        assert streamed(events[at].cursor) == events[at + 1 :]


class RollBack(Exception):
    pass


@contextmanager
def uncommitted(task_id, commits=True):
    """A task whose events have their numbers during the block, and are committed after it."""
    written, may_end = threading.Event(), threading.Event()

    def write(work):
        starting.start(work, Draft("stock.echo", task_id, queue="celery", delay=3600), starting.Origin())
        work.flush()
        work.flush_events()
        written.set()
        may_end.wait(PATIENCE)
        if not commits:
            raise RollBack

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(vega.runtime.apply, write)
        try:
            assert written.wait(PATIENCE)
            yield
        finally:
            may_end.set()
        with suppress(RollBack):
            writing.result()


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_the_stream_skips_no_event_that_commits_late(bare):
    live = vega.subscribe()
    with uncommitted("slowest"):
        with uncommitted("slow"):
            echo.apply_async(task_id="quick")
            seen = list(islice(live, 2))
            assert streamed(seen[-1].cursor) == []
        seen += islice(live, 2)
        assert streamed(seen[-1].cursor) == []
    vega.handle("slowest").cancel()
    seen += islice(live, 3)
    assert [event.task_id for event in seen] == ["quick"] * 2 + ["slow"] * 2 + ["slowest"] * 3
    assert seen[4:] == vega.handle("slowest").events()
    assert streamed(seen[3].cursor) == seen[4:]
    assert streamed(seen[5].cursor) == seen[6:]


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_a_cursor_forgets_numbers_that_were_rolled_back(bare):
    with uncommitted("never", commits=False):
        echo.delay()
        waiting = streamed()[-1].cursor
    assert not waiting.isdigit()
    until(lambda: echo.delay() and streamed(waiting)[-1].cursor.isdigit())


def test_the_stream_has_each_event_once_and_in_its_tasks_order_under_many_writers(site):
    echo.delay().get(PATIENCE)
    cursor, seen = streamed()[-1].cursor, []

    def read_on():
        seen.extend(streamed(seen[-1].cursor if seen else cursor))
        return sum(event.state == "success" for event in seen) >= 60

    with ThreadPoolExecutor(4) as threads:
        starts = [threads.submit(echo.apply_async, countdown=-(number % 2)) for number in range(60)]
        until(read_on)
    for handle in (start.result() for start in starts):
        assert [event for event in seen if event.task_id == handle.id] == handle.events()


def test_progress_shows_while_the_body_runs(site):
    handle = reports.delay([[0], {}], [[3, 10, "packing"], {"sku": "A7"}], [[0.5, 1], {}])
    for step, shown in enumerate([Progress(0), Progress(3, 10, "packing", {"sku": "A7"}), Progress(0.5, 1)]):
        until(lambda shown=shown: handle.snapshot().progress == shown)
        assert handle.snapshot().state == "running"
        probe.release(f"step {step}")


@pytest.mark.parametrize("end", ["success", "error", "cancelled"])
def test_the_last_report_is_kept_however_the_task_ends(site, end):
    handle = reports_and_leaves.delay(end)
    if end == "cancelled":
        probe.noted("reported")
        handle.cancel()
    assert reaches(handle, end).progress == Progress(100, 100)


@pytest.mark.parametrize("what", ["an object", "odd keys", "too much"])
def test_awkward_progress_does_not_fail_the_task(site, what):
    progress = reaches(reports_awkwardly.delay(what), "success").progress
    assert (progress.done, progress.total, progress.message) == (1, 2, "nul \0 and \ud800")
