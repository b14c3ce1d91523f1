"""Callers who wait are woken, and only their tasks notify. No worker runs."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from celery.exceptions import TimeoutError

from tests.support import PATIENCE, by_hand, until, vega
from tests.support.postgres import changed, holding, on_postgres, through
from tests.support.servers import Databases
from tests.support.stock import echo
from vega_celery import TaskCancelled, UnknownTask
from vega_celery.runtime import waiters, waiting, waking
from vega_celery.store import claims


@pytest.fixture(autouse=True)
def _on_duty(bare):
    by_hand.report_for_duty()


@pytest.fixture
def aside():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


@pytest.fixture
def no_own_polls(monkeypatch):
    """A waiter looks only when its waker tells it to."""
    monkeypatch.setattr(waiters.LiveWaiter, "_least_pause", lambda *_, **__: 3600)


@pytest.fixture
def no_polls(monkeypatch, no_own_polls):
    """Nor does the waker poll, so only a notification ends a wait."""
    monkeypatch.setattr(waking, "pause_after", lambda _: 3600)
    monkeypatch.setattr(waking, "LONGEST_PAUSE", 3600)


def sleepers(count=1):
    """Until that many wait, and the waker has read their rows."""
    waker = waking.of(vega.runtime.database)
    until(lambda: sum(sleeper.is_covered for sleeper in list(waker._sleepers)) == count, "the waiters")


def marks(site):
    return dict(site.sql("SELECT id, notifies FROM vega_tasks WHERE notifies IS NOT NULL"))


def in_time(future):
    """Sooner than the wait's own timeout, at which it would look once more."""
    return future.result(PATIENCE / 2)


def report_progress(claimed, done):
    claims.write(vega.runtime.database, claimed, progress=b"[%d, 3, null, {}]" % done)


@on_postgres
@pytest.mark.parametrize("how", ["succeeds", "fails", "is cancelled from above", "is a join"])
def test_a_notification_ends_the_wait(bare, no_polls, aside, how):
    parent = echo.delay()
    task = echo.apply_async(parent=parent)
    handle = vega.wait_all([task]) if how == "is a join" else task
    waited = aside(handle.get, PATIENCE, propagate=False)
    sleepers()
    if how == "is cancelled from above":
        parent.cancel()
    else:
        (by_hand.fail if how == "fails" else by_hand.succeed)(by_hand.claim(task))
    expected = {"succeeds": type(None), "fails": ValueError, "is a join": list}.get(how, TaskCancelled)
    assert type(in_time(waited)) is expected


@on_postgres
def test_the_start_and_progress_notify_those_who_follow(bare, no_polls, aside):
    handle = echo.delay()
    waits = [aside(handle.get, PATIENCE)]
    sleepers()
    started = aside(handle.started, PATIENCE)
    sleepers(2)
    claimed = by_hand.claim(handle)
    in_time(started)
    snapshots = handle.watch(PATIENCE)
    assert next(snapshots).state == "running"
    for done in (1, 2):
        waits.append(aside(next, snapshots))
        sleepers(2)
        report_progress(claimed, done)
        assert in_time(waits.pop()).progress.done == done
    by_hand.succeed(claimed, 7)
    assert (in_time(waits[0]), [it.data for it in snapshots]) == (7, [7])


@on_postgres
def test_only_the_end_of_an_awaited_task_notifies(bare, aside):
    other, awaited = echo.delay(), echo.delay()
    waited = aside(awaited.get, PATIENCE)
    until(lambda: marks(bare) == {awaited.id: "end"})
    with psycopg.connect(bare.url, autocommit=True) as listener:
        listener.execute("LISTEN vega_tasks")
        for handle in (other, awaited):
            claimed = by_hand.claim(handle)
            report_progress(claimed, 1)
            by_hand.succeed(claimed)
        bare.sql("NOTIFY vega_tasks, 'that was all'")
        heard = [notice.payload for notice in listener.notifies(timeout=PATIENCE, stop_after=2)]
    [(seq,)] = bare.sql("SELECT seq FROM vega_tasks WHERE id = :id", id=awaited.id)
    assert (heard, in_time(waited)) == ([str(seq), "that was all"], None)


@on_postgres
def test_a_store_in_a_schema_notifies(bare, no_polls, aside):
    bare.configure(vega_schema='Odd "100%" {schema}')
    handle = echo.delay()
    waited = aside(handle.when_cancelled, PATIENCE)
    sleepers()
    handle.cancel()
    assert in_time(waited) == "abort"


@on_postgres
def test_a_locked_row_holds_up_no_other_waiter_and_is_marked_later(bare, no_own_polls, aside):
    locked, free = echo.delay(1), echo.delay(2)
    with holding(bare.url, f"SELECT FROM vega_tasks WHERE id = '{locked.id}' FOR UPDATE"):
        waits = [aside(handle.when_cancelled, PATIENCE) for handle in (locked, free)]
        sleepers(2)
        assert list(marks(bare)) == [free.id]
    until(lambda: locked.id in marks(bare))
    for handle in (locked, free):
        handle.cancel()
    assert [in_time(it) for it in waits] == ["abort"] * 2


@on_postgres
def test_the_listener_comes_back_after_it_is_cut_off_and_goes_when_nobody_waits(bare, monkeypatch, aside):
    monkeypatch.setattr(waking, "_IDLE_SECONDS", 0.1)
    monkeypatch.setattr(waking, "_REST_SECONDS", 0.01)
    server, handle = Databases(bare.url), echo.delay()
    waited = aside(handle.when_cancelled, PATIENCE)
    sleepers()
    listener = waking.of(vega.runtime.database).listener
    old = listener._raw.info.backend_pid
    server.execute("SELECT pg_terminate_backend(%s)", old)
    until(lambda: listener.socket is not None and listener._raw.info.backend_pid != old, "a new listener")
    new = listener._raw.info.backend_pid
    handle.cancel()
    assert in_time(waited) == "abort"
    until(lambda: not server.execute("SELECT FROM pg_stat_activity WHERE pid = %s", new), "the listener to go")


def await_in_a_thread(aside, handle):
    async def wait():
        return await asyncio.wait_for(handle, PATIENCE)

    return aside(asyncio.run, wait())


@on_postgres
def test_behind_a_pooler_nothing_is_marked_and_the_waker_polls(bare, no_own_polls, aside):
    with through("pgbouncer", bare) as url:
        bare.configure(vega_database_url=url)
        handle = echo.delay()
        waited = await_in_a_thread(aside, handle)
        sleepers()
        by_hand.succeed(by_hand.claim(handle), 7)
        assert (in_time(waited), marks(bare)) == (7, {})


@on_postgres
def test_a_reader_who_may_not_mark_rows_polls(bare, aside):
    handle, owner, url = echo.delay(), Databases(bare.url), bare.url
    reader = f"reader_{handle.id[:8]}"
    owner.execute(f"CREATE ROLE {reader} LOGIN; GRANT SELECT ON ALL TABLES IN SCHEMA public TO {reader}")
    bare.configure(vega_database_url=changed(url, username=reader))
    waited = aside(vega.handle(handle.id).when_cancelled, PATIENCE)
    until(lambda: not waking.of(vega.runtime.database).listener.can_listen)
    bare.configure(vega_database_url=url)
    vega.handle(handle.id).cancel()
    assert (in_time(waited), marks(bare)) == ("abort", {})


def test_many_coroutines_share_a_few_threads(bare, no_own_polls, aside):
    count = 100
    join = vega.map(echo, range(count))
    handles = [vega.handle(node.snapshot.id) for node in join.tree().children]

    async def follow(handle):
        return [snapshot.state async for snapshot in handle.watch()]

    async def wait():
        waits = [*handles[::2], *map(follow, handles[1::2])]
        return await asyncio.gather(*waits, return_exceptions=True)

    before = threading.active_count()
    waited = aside(asyncio.run, asyncio.wait_for(wait(), PATIENCE))
    sleepers(count)
    assert threading.active_count() - before < 20
    join.cancel()
    outcomes = in_time(waited)
    assert {type(it) for it in outcomes[: count // 2]} == {TaskCancelled}
    assert outcomes[count // 2 :] == [["queued", "cancelled"]] * (count // 2)
    assert len(waking.of(vega.runtime.database)) == 0


def test_a_coroutine_hears_of_each_report_of_progress(bare, no_own_polls):
    async def follow():
        snapshots, seen = handle.watch(PATIENCE), []
        await anext(snapshots)
        for done in (1, 2):
            step = asyncio.ensure_future(anext(snapshots))
            await asyncio.to_thread(sleepers)
            report_progress(claimed, done)
            seen.append((await asyncio.wait_for(step, PATIENCE / 2)).progress.done)
        by_hand.succeed(claimed)
        return seen, [snapshot.state async for snapshot in snapshots]

    handle = echo.delay()
    claimed = by_hand.claim(handle)
    assert asyncio.run(follow()) == ([1, 2], ["success"])


def test_a_coroutine_hears_of_a_joins_counts_and_of_a_row_that_comes_later(bare, no_own_polls):
    async def follow():
        snapshots = echo.AsyncResult("later").watch(PATIENCE)
        first = asyncio.ensure_future(anext(snapshots))
        await asyncio.to_thread(until, lambda: len(waking.of(vega.runtime.database)))
        join = vega.wait_all([echo.s(1), echo.s(2)], task_id="later")
        seen = [await asyncio.wait_for(first, PATIENCE / 2)]
        for node in join.tree().children:
            step = asyncio.ensure_future(anext(snapshots))
            await asyncio.to_thread(sleepers)
            by_hand.succeed(by_hand.claim(node.snapshot))
            seen.append(await asyncio.wait_for(step, PATIENCE / 2))
        return [(it.state, it.counts.succeeded) for it in seen], await anext(snapshots, "the end")

    assert asyncio.run(follow()) == ([("parked:deps", 0), ("parked:deps", 1), ("success", 2)], "the end")


@pytest.mark.parametrize("follow", ["watch", "subscribe"])
def test_following_times_out_goes_on_and_lets_go_when_dropped(bare, follow):
    handle = echo.delay()
    waker, feed = waking.of(vega.runtime.database), getattr(handle, follow)(timeout=0.1)

    async def until_quiet(feed):
        states = []
        with pytest.raises(TimeoutError):
            async for item in feed:
                states.append(item.state)
        return states

    assert asyncio.run(until_quiet(feed))[-1] == "queued"
    by_hand.claim(handle)
    assert (next(feed).state, len(waker)) == ("running", 1)
    del feed
    gc.collect()
    assert len(waker) == 0


def test_a_wait_that_is_cancelled_during_its_read_loses_no_event(bare, monkeypatch):
    feed, look_once = echo.delay().subscribe(0.1), waiting.look_once
    has_read, may_return = threading.Event(), threading.Event()

    def held(look):
        found = look_once(look)
        has_read.set()
        may_return.wait(PATIENCE)
        return found

    async def cancel_one():
        step = asyncio.ensure_future(anext(feed))
        await asyncio.to_thread(has_read.wait, PATIENCE)
        step.cancel()
        await asyncio.wait([step])
        may_return.set()
        return await anext(feed)

    monkeypatch.setattr(waiting, "look_once", held)
    assert asyncio.run(cancel_one()).state == "idle"


@pytest.mark.parametrize("follow", ["watch", "subscribe"])
def test_following_ends_if_the_task_is_pruned_or_will_never_start(bare, follow):
    pruned = echo.delay()
    pruned.cancel()
    vega.prune(0)
    with pytest.raises(UnknownTask):
        next(getattr(pruned, follow)(PATIENCE))
    last = (echo.s() | echo.s()).delay()
    by_hand.fail(by_hand.claim(last.parent), KeyError("first"))
    with pytest.raises(KeyError, match="first"):
        next(getattr(last, follow)(PATIENCE))
