"""The main paths, on every pool and broker."""

import asyncio

import pytest

from tests.matrix.conftest import CommandLineWorker
from tests.support import PATIENCE, faults, path, probe, task, vega
from tests.support.stock import add, echo, gated, record
from vega_celery import current_context


@task
def total(values):
    return sum(values)


@task
def order():
    return vega.wait_all([add.s(1, 2), add.s(3, 4) | add.s(5)], then=total.s())


@task
def parent():
    return gated.delay("child")


@task(bind=True)
def retries_once(self):
    if current_context().attempt == 1:
        raise self.retry(countdown=0.1)
    return self.request.retries


@task
async def waits_for_company(name, company):
    probe.note("async", name)
    try:
        while len(probe.notes("async")) < company:
            await asyncio.sleep(0.01)
    except asyncio.CancelledError:
        probe.note("cancelled", name)
        raise
    return [name, current_context().id]


@task
def finds_a_loop():
    return asyncio._get_running_loop() is not None


def test_a_join_fires(site):
    assert order.delay().get(PATIENCE) == 15


def test_a_running_body_sees_the_cancel_of_its_parent(site):
    handle = parent.delay()
    probe.noted("child")
    [child] = handle.tree().children
    handle.cancel()
    assert vega.handle(child.snapshot.id).when_cancelled(PATIENCE) == "parent"
    assert path(vega.handle(child.snapshot.id))[-3:] == ["running", "cancelling", "cancelled"]


def test_a_retry_runs_again(site):
    handle = retries_once.delay()
    assert handle.get(PATIENCE) == 1
    assert path(handle) == ["idle", "queued", "running", "queued", "running", "success"]


def test_a_wide_map_keeps_its_order(site):
    assert vega.map(echo, range(500)).get(PATIENCE) == list(range(500))


def test_async_bodies_run_side_by_side(site):
    names = ["a"] if site.pool == "solo" else ["a", "b"]
    handles = [waits_for_company.delay(name, len(names)) for name in names]
    assert [it.get(PATIENCE) for it in handles] == [[name, it.id] for name, it in zip(names, handles, strict=True)]


def test_an_async_body_keeps_its_loop_to_itself_and_is_cancelled(site):
    handle = waits_for_company.delay("alone", 2)
    probe.noted("async")
    if site.pool != "solo":
        assert finds_a_loop.delay().get(PATIENCE) is False
    handle.cancel()
    assert (handle.when_cancelled(PATIENCE), probe.notes("cancelled")) == ("abort", ["alone"])


@pytest.mark.faults
def test_a_lost_message_is_sent_again(site):
    with faults.losing_messages(site):
        handle = record.delay("lost")
    assert (handle.get(PATIENCE), probe.notes("record")) == ("lost", ["lost"])


@pytest.mark.faults
def test_a_join_outlives_its_killed_worker(site):
    join = vega.wait_all([gated.s("held"), echo.s("other")])
    probe.noted("held")
    site.workers[-1].teardown()
    probe.release("held")
    CommandLineWorker(site)
    assert (join.get(PATIENCE), probe.notes("held")) == (["held", "other"], [1, 2])
