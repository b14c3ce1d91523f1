"""`async def` tasks share one event loop in each process or thread, and so what is bound to it."""

import asyncio
import os
import threading
from contextvars import ContextVar

import pytest
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from tests.adoption.variants import shared_site
from tests.support import PATIENCE, current, probe, task, vega
from vega_celery import current_context

POOLS = ["prefork", "threads"]
LEFT_BEHIND = ContextVar("left behind", default=None)
_kept = threading.local()


def a_worker_for_each_pool(site, stack):
    workers = [site.start_worker("--queues", pool, pool=pool, concurrency=2, wait=False) for pool in POOLS]
    for worker in workers:
        worker.wait_until_ready()


_shared_site = shared_site(a_worker_for_each_pool)
pytestmark = pytest.mark.parametrize("pool", POOLS)


def kept(name, make):
    if not hasattr(_kept, name):
        setattr(_kept, name, make())
    return getattr(_kept, name)


@task
async def contends():
    """A lock is bound to the loop on which it is first waited for."""
    lock = kept("lock", asyncio.Lock)

    async def hold():
        async with lock:
            await asyncio.sleep(0)

    await asyncio.gather(hold(), hold())
    return "held"


@task
async def queries():
    url = make_url(current.site.url).set(drivername="postgresql+psycopg")
    engine = kept("engine", lambda: create_async_engine(url, pool_size=1, max_overflow=0))

    async def ask(number):
        async with engine.connect() as connection:
            return await connection.scalar(text(f"SELECT {number}"))

    return await asyncio.gather(ask(1), ask(2))


@task
async def looks_around():
    found = LEFT_BEHIND.get()
    LEFT_BEHIND.set("something")
    await asyncio.sleep(0)
    return [current_context().id, found]


@task
async def waits(name):
    probe.note("loops", [os.getpid(), id(asyncio.get_running_loop())])
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0)
        probe.note("unwound", name)


def six_of(body, pool):
    """More than the pool is wide, so some process or thread runs several."""
    handles = [body.apply_async(queue=pool) for _ in range(6)]
    return handles, [handle.get(PATIENCE, propagate=False) for handle in handles]


def test_tasks_share_an_asyncio_lock(site, pool):
    assert six_of(contends, pool)[1] == ["held"] * 6


@pytest.mark.parametrize("_shared_site", ["postgres"], indirect=True)
def test_tasks_share_an_async_engine(site, pool):
    assert six_of(queries, pool)[1] == [[1, 2]] * 6


def test_each_task_has_its_own_context_variables(site, pool):
    handles, values = six_of(looks_around, pool)
    assert values == [[handle.id, None] for handle in handles]


def test_the_items_of_a_wide_map_share_the_loop(site, pool):
    assert vega.wait_all([contends.s()] * 70, queue=pool).get(PATIENCE) == ["held"] * 70


def test_a_cancel_stops_one_body_and_leaves_its_loop_to_the_next(site, pool):
    first, second = (waits.apply_async([name], queue=pool) for name in "ab")
    one, other = probe.noted("loops", 2)
    assert one != other
    first.cancel()
    assert first.when_cancelled(PATIENCE) == "abort"
    assert six_of(contends, pool)[1] == ["held"] * 6
    assert (probe.notes("unwound"), second.snapshot().state) == (["a"], "running")
