"""`adelay`, `aapply_async` and `async with vega.transaction`."""

import asyncio
import threading
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar

import pytest
from celery import Celery, signals
from sqlalchemy import NullPool, make_url, text
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session

from tests.support import PATIENCE, by_hand, current, probe, task, until, vega
from tests.support.current import workflow
from tests.support.stock import add, echo, record
from vega_celery import Aborted, KeyHeld, SetupError, UnknownTask, Vega, current_context
from vega_celery.calls import starter
from vega_celery.runtime import offloading

tenant = ContextVar("tenant", default=None)
of_thread = threading.local()


@signals.before_task_publish.connect(sender="whose")
def add_tenant(headers, **_):
    headers["tenant"] = tenant.get() or getattr(of_thread, "tenant", None)


@task(bind=True, name="whose")
def whose(self):
    return self.request.tenant, self.request.parent_id


@task
async def starts_children():
    of_thread.tenant = "of the body"
    try:
        return [handle.id for handle in await asyncio.gather(whose.adelay(), whose.adelay())]
    finally:
        del of_thread.tenant


@task
async def cleans_up():
    try:
        probe.note("began")
        await asyncio.sleep(PATIENCE)
    except (Aborted, asyncio.CancelledError):
        await record.adelay("cleaned", name="clean-up")
        raise


@workflow
async def adds_twice(number):
    handles = await asyncio.gather(add.adelay(number, 1), add.aapply_async([number, 2]))
    return [await handle for handle in handles], len(handles)


@task
async def in_a_transaction():
    async with opened(current.site, "session", None) as session, session.begin(), vega.transaction(session):
        handle = await echo.adelay(current_context().id)
        with pytest.raises(RuntimeError, match="adelay"):
            echo.delay()
    return handle


@asynccontextmanager
async def opened(site, kind, driver):
    name = f"postgresql+{driver or 'asyncpg'}" if site.is_postgres else "sqlite+aiosqlite"
    engine = create_async_engine(make_url(site.url).set(drivername=name))
    try:
        async with AsyncSession(engine) if kind == "session" else engine.connect() as target:
            yield target
    finally:
        await engine.dispose()


@pytest.fixture(params=[("session", "asyncpg"), ("connection", "psycopg")], ids=lambda it: it[0])
def run(request, site):
    """Runs a coroutine function with a session or a connection."""

    async def main(function):
        async with opened(site, *request.param) as target:
            return await function(target)

    return lambda function: asyncio.run(main(function))


def exists(handle):
    with suppress(UnknownTask):
        return bool(vega.handle(handle.id))
    return False


def test_each_of_many_calls_keeps_its_own_context(site):
    async def call(name):
        tenant.set(name)
        with vega.scope() as scope:
            handle = await whose.adelay()
        return (await handle)[0], handle.snapshot().parent_id == scope.id

    async def main():
        return await asyncio.gather(*(call(f"tenant {number}") for number in range(20)))

    assert asyncio.run(main()) == [(f"tenant {number}", True) for number in range(20)]


def test_options_and_refusals_are_those_of_apply_async(site):
    async def main():
        holder = await add.aapply_async([1], {"other": 2}, key="k", countdown=60, label="held")
        assert (await add.aapply_async([1, 2], key="k", on_conflict="share")).id == holder.id
        with pytest.raises(KeyHeld):
            await add.aapply_async([1, 2], key="k", on_conflict="raise")
        with pytest.raises(TypeError, match="other"):
            await add.adelay(1)
        return holder.snapshot().label

    assert asyncio.run(main()) == "held"


@pytest.mark.parametrize("where", ["a server", "a body"])
def test_the_loop_and_other_calls_go_on_while_starts_hang(site, monkeypatch, where):
    commit, may_go_on = starter._commit, threading.Event()

    def hanging(runtime, draft, *rest):
        assert draft.label is None or may_go_on.wait(PATIENCE)
        return commit(runtime, draft, *rest)

    async def main():
        stuck = [asyncio.ensure_future(echo.aapply_async(label="hangs")) for _ in range(offloading._PLACES)]
        await asyncio.sleep(0)
        await echo.adelay()
        assert not any(call.done() for call in stuck)
        may_go_on.set()
        return await asyncio.gather(*stuck)

    monkeypatch.setattr(offloading, "_SLOW_SECONDS", 0.01)
    monkeypatch.setattr(starter, "_commit", hanging)
    if where == "a server":
        assert all(map(exists, asyncio.run(main())))
        return
    by_hand.report_for_duty()
    claimed = by_hand.claim(echo.apply_async(queue="nobody"))
    with by_hand.body_of(claimed):
        handles = asyncio.run(main())
    by_hand.succeed(claimed)
    assert {handle.snapshot().parent_id for handle in handles} == {claimed.id}


def test_a_body_keeps_its_request_and_its_threads_context(site):
    parent = starts_children.delay()
    ids = parent.get(PATIENCE)
    assert len(set(ids)) == 2
    assert [vega.handle(it).get(PATIENCE) for it in ids] == [["of the body", parent.id]] * 2


def test_a_call_from_an_except_block_is_clean_up(site):
    handle = cleans_up.delay()
    probe.noted("began")
    handle.cancel()
    assert probe.noted("clean-up") == ["cleaned"]

    async def main():
        with suppress(ValueError), vega.scope():
            try:
                raise ValueError
            except ValueError:
                handles.append(await echo.aapply_async(["kept"], countdown=0.1))
                raise

    handles = []
    asyncio.run(main())
    assert handles[0].get(PATIENCE) == "kept"


def test_a_workflow_records_its_calls(site):
    handle = adds_twice.delay(1)
    assert (handle.get(PATIENCE), len(handle.tree().children)) == ([[2, 3], 2], 2)


def test_tasks_run_only_after_the_commit(run):
    async def main(target):
        async with target.begin(), vega.transaction(target):
            plain = add.delay(1, 2)
            awaited = await asyncio.gather(*(echo.aapply_async([number], after=plain) for number in range(3)))
            handles = [plain, *awaited, vega.map(echo, range(70)), vega.wait_all([echo.s(1)], then=echo.s())]
            await target.scalar(text("SELECT 1"))
            assert not any(map(exists, handles))
        return await asyncio.wait_for(asyncio.gather(*handles), PATIENCE)

    assert run(main) == [3, 0, 1, 2, list(range(70)), [1]]


@pytest.mark.parametrize("is_awaited", [True, False], ids=["awaited", "plain"])
def test_each_task_shares_the_fate_of_its_transaction_or_savepoint(run, is_awaited):
    async def main(target):
        handles = {}

        async def start(name):
            handles[name] = await echo.adelay(name) if is_awaited else echo.delay(name)

        async with vega.transaction(target):
            await start("lost in the block")
            await target.rollback()
            await start("kept in the block")
            await target.commit()
            assert exists(handles["kept in the block"])
            await start("kept outside a savepoint")
            await target.execute(text("UPDATE vega_pauses SET at = at"))  # sqlite3 begins only at a write
            with suppress(KeyError):
                async with target.begin_nested():
                    await start("lost with a savepoint")
                    async with target.begin_nested():
                        await start("lost with the savepoint above")
                    await echo.adelay()
                    await start("lost last")
                    raise KeyError
            async with target.begin_nested():
                await start("kept with a savepoint")
        await target.commit()
        with suppress(KeyError):
            async with vega.transaction(target):
                await start("kept though its block raised")
                raise KeyError
        await target.commit()
        async with vega.transaction(target):
            await start("lost after the block")
        await target.rollback()
        await target.commit()
        return handles

    handles = run(main)
    assert [name for name in handles if exists(handles[name])] == [name for name in handles if "kept" in name]
    assert all(handle.get(PATIENCE) == name for name, handle in handles.items() if "kept" in name)


def test_a_commit_over_open_savepoints_keeps_the_plain_calls_of_every_level(run):
    async def main(target):
        async with target.begin(), vega.transaction(target):
            handles = [echo.delay(0)]
            for number in (1, 2):
                await target.begin_nested()
                handles.append(echo.delay(number))
        return handles

    handles = run(main)
    assert list(map(exists, handles)) == [True] * 3
    assert [handle.get(PATIENCE) for handle in handles] == [0, 1, 2]


def test_a_plain_call_that_cannot_be_written_keeps_its_transaction_from_committing(run):
    async def main(target):
        with pytest.raises(UnknownTask):
            async with vega.transaction(target):
                good = echo.delay()
                echo.apply_async(after="nothing")
        with pytest.raises(UnknownTask):
            await target.commit()
        await target.rollback()
        async with vega.transaction(target):
            later = echo.delay()
        await target.commit()
        return exists(good), exists(later)

    assert run(main) == (False, True)


def test_a_promise_is_decided_with_the_commit_of_a_scoped_session(site):
    async def main():
        async with opened(site, "session", "psycopg") as plain:
            session = async_scoped_session(async_sessionmaker(plain.bind), asyncio.current_task)
            async with vega.transaction(session):
                promise = vega.promise("paid")
                assert promise.resolve(7) is None
            assert not promise.ready()
            await session.commit()
            await session.remove()
            return await asyncio.wait_for(promise, PATIENCE)

    assert asyncio.run(main()) == 7


def test_a_body_starts_children_in_its_transaction(site):
    handle = in_a_transaction.delay()
    assert (handle.get(PATIENCE), len(handle.tree().children)) == (handle.id, 1)


def test_the_first_use_of_a_store_may_be_in_a_transaction(bare):
    async def main():
        async with opened(bare, "session", None) as session, vega.transaction(session):
            handle = await echo.adelay()
            await session.commit()
        return handle

    handle = asyncio.run(main())
    until(lambda: handle.snapshot().state == "queued")


def test_the_wrong_kind_of_block_engine_or_database_is_refused(site, tmp_path):
    async def main():
        async with opened(site, "session", None) as session:
            with pytest.raises(TypeError, match="write `async with"), vega.transaction(session):
                pass
            with pytest.raises(SetupError, match="not an AsyncEngine"):
                Vega(Celery(set_as_current=False), session.bind)
            with pytest.raises(ValueError, match="not open"):
                await vega.transaction(session.bind.connect()).__aenter__()
        with pytest.raises(TypeError, match="write `with`"):
            await vega.transaction(Session()).__aenter__()
        other = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/other")
        async with other.begin() as connection:
            with pytest.raises(SetupError, match="not to vega's database"):
                await vega.transaction(connection).__aenter__()
        async with AsyncSession(other) as session, vega.transaction(session):
            with pytest.raises(SetupError, match="not to vega's database"):
                await echo.adelay()
        await other.dispose()

    asyncio.run(main())


@pytest.mark.parametrize("is_async", [True, False], ids=["async with", "with"])
def test_an_asyncio_task_that_outlives_the_block_is_no_longer_in_it(site, is_async):
    async def later(has_ended):
        await has_ended.wait()
        return [await echo.adelay(1), echo.delay(2)]

    async def main():
        has_ended = asyncio.Event()
        async with opened(site, "session", None) as session:
            if is_async:
                async with session.begin(), vega.transaction(session):
                    spawned = asyncio.create_task(later(has_ended))
            else:
                with Session(site.engine(poolclass=NullPool)) as plain, plain.begin(), vega.transaction(plain):
                    spawned = asyncio.create_task(later(has_ended))
            has_ended.set()
            return await spawned

    assert list(map(exists, asyncio.run(main()))) == [True, True]


@pytest.mark.parametrize("run", [("session", "psycopg")], indirect=True)
def test_the_block_begins_no_transaction_of_a_session_until_it_has_a_task(run):
    async def main(target):
        async with vega.transaction(target):
            assert not target.in_transaction()
            async with target.begin():
                handle = echo.delay(1)
        return target.in_transaction(), await asyncio.wait_for(handle, PATIENCE)

    assert run(main) == (False, 1)


def test_a_wait_is_not_held_up_by_a_backlog_of_starts_that_hang(site, monkeypatch):
    ended, may_go_on = echo.delay(7), threading.Event()

    async def main():
        starts = [asyncio.ensure_future(echo.adelay()) for _ in range(2 * offloading._MOST_THREADS)]
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(ended, PATIENCE / 2)
        finally:
            may_go_on.set()
            await asyncio.gather(*starts)

    monkeypatch.setattr(offloading, "_SLOW_SECONDS", 0.01)
    monkeypatch.setattr(starter, "_commit", lambda *_: may_go_on.wait(PATIENCE) and "started")
    assert asyncio.run(main()) == 7
