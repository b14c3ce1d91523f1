"""No lock of celery-singleton or celery-once outlives its task, and a part of a join or an undo has none."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import ContextVar
from unittest import mock
from uuid import uuid4

import pytest
from celery import Task, signals
from celery.exceptions import WorkerLostError
from celery_once import AlreadyQueued, QueueOnce
from celery_singleton import Singleton
from redis import Redis

from tests.conftest import open_site
from tests.support import PATIENCE, any_pool, app, probe, task, until, vega
from tests.support.current import workflow
from tests.support.stock import echo, fail
from vega_celery import UnknownTask, current_context

tenant = ContextVar("tenant", default=None)


class Tenanted(Task):
    """Adds the tenant's header. For the order `pause ...`, it also waits, and for `nest ...` it makes another call."""

    def apply_async(self, args=None, kwargs=None, **options):
        order = kwargs["order"]
        if order.startswith("pause") and tenant.get():
            probe.note(f"composing {order}")
            probe.hold(order, heed=False)
        if order.startswith("nest") and self.name == singleton.name:
            once.apply_async(kwargs={"order": order}, countdown=3600)
        headers = {"tenant": tenant.get(), **(options.get("headers") or {})}
        return super().apply_async(args, kwargs, **{**options, "headers": headers})


def note_end(task, kwargs, **_):
    """This signal follows the hooks in which the packages free their locks."""
    if isinstance(task, Tenanted):
        probe.note(f"ended {kwargs['order']}")


class TenantedSingleton(Tenanted, Singleton):
    """The tenant's override comes before the lock's."""


class TenantedOnce(QueueOnce, Tenanted):
    """The tenant's override comes after the lock's."""


def refund(self, order):
    signals.task_postrun.connect(note_end)  # not at import: a receiver would change how other tests' parcels run
    probe.note(order, self.request.headers["tenant"])
    if order.startswith("retry") and self.request.retries < 2:
        raise self.retry(countdown=0)


@task(bind=True, base=TenantedSingleton, unique_on="order")
def singleton(self, value=None, *, order):
    refund(self, order)


@task(bind=True, base=TenantedOnce, once={"keys": ["order"]})
def once(self, value=None, *, order):
    refund(self, order)


@task(bind=True, base=TenantedOnce, once={"keys": ["order"], "graceful": True, "unlock_before_run": True})
def graceful(self, value=None, *, order):
    refund(self, order)


@workflow
def with_undo(name, order, fails):
    token = tenant.set("ash")
    try:
        current_context().step(int, undo=app.tasks[name].s(order=order))
    finally:
        tenant.reset(token)
    if fails:
        raise ValueError("it broke")


@task
def with_compensation(name, order, fails):
    token = tenant.set("ash")
    try:
        branches = [echo.s(1), fail.s() if fails else echo.s(2)]
        return vega.wait_all(branches, compensate=app.tasks[name].s(order=order))
    finally:
        tenant.reset(token)


def part(name, order, fails):
    """It runs only if `fails`, as an undo does."""
    return app.tasks[name].si(order=order).set(headers={"tenant": "ash"}, countdown=None if fails else 3600)


@task
def with_branch(name, order, fails):
    if fails:
        return vega.wait_all([part(name, order, fails)], then=fail.si())
    return vega.wait_one([part(name, order, fails), echo.s(1)])


@task
def with_then(name, order, fails):
    if fails:
        return vega.wait_all([echo.s(1)], then=part(name, order, fails) | fail.si())
    return vega.wait_one([vega.wait_all.s([echo.s(1).set(countdown=3600)], then=part(name, order, True)), echo.s(1)])


@task
def call_directly(name, order):
    return hold_lock(app.tasks[name], order).id


def hold_lock(locking, order):
    return locking.apply_async(kwargs={"order": order}, countdown=3600)


def is_locked(locking, order):
    kwargs = {"order": order}
    is_singleton = isinstance(locking, Singleton)
    key = locking.generate_lock(locking.name, [], kwargs) if is_singleton else locking.get_key([], kwargs)
    with closing(Redis.from_url(app.conf.broker_url)) as redis:
        return bool(redis.exists(key))


@pytest.fixture(scope="module", params=["prefork", "threads", "gevent"])
def _site_with_locks(request, tmp_path_factory):
    with (
        open_site(request, tmp_path_factory.mktemp("locks"), "postgres") as site,
        # Each package keeps its first connection for the life of the process.
        mock.patch("celery_singleton.backends._backend", None),
        mock.patch("celery_once.backends.redis.redis", None),
    ):
        site.configure(ONCE={"backend": "celery_once.backends.Redis", "settings": {"url": site.conf["broker_url"]}})
        any_pool.start(site, request.param)
        yield site


@pytest.fixture(autouse=True)
def site(_site_with_locks):
    yield _site_with_locks
    _site_with_locks.settle_down()


@pytest.fixture(params=["singleton", "once", "graceful"])
def locking(request, site):
    return site.app.tasks[f"test_locks.{request.param}"]


@pytest.fixture(params=["with_undo", "with_compensation", "with_branch", "with_then"])
def start(request, site, locking):
    return lambda order, fails=False: site.app.tasks[f"test_locks.{request.param}"].delay(locking.name, order, fails)


def new_order(kind="order"):
    return f"{kind} {uuid4()}"


def test_one_that_never_runs_leaves_no_lock(locking, start):
    order = new_order()
    for _ in range(2):
        start(order).get(PATIENCE)
        assert not is_locked(locking, order)
    locking.delay(order=order).get(PATIENCE)
    assert probe.notes(order) == [None]


@pytest.mark.parametrize(("kind", "runs", "is_held"), [("order", 1, True), ("retry", 3, True), ("retry", 3, False)])
def test_one_that_is_owed_runs_with_its_headers_and_leaves_the_lock_as_it_was(locking, start, kind, runs, is_held):
    order = new_order(kind)
    if is_held:
        hold_lock(locking, order)
    with pytest.raises(Exception, match="it broke"):
        start(order, fails=True).get(PATIENCE)
    probe.noted(f"ended {order}", runs)
    assert probe.notes(order) == ["ash"] * runs
    assert is_locked(locking, order) == is_held


def test_a_call_that_is_made_while_one_is_composed_takes_its_lock(locking):
    order = new_order("pause")
    started = with_undo.delay(locking.name, order, False)
    probe.noted(f"composing {order}")
    holder = call_directly.delay(locking.name, order).get(PATIENCE)
    probe.release(order)
    started.get(PATIENCE)
    assert is_locked(locking, order)
    assert vega.handle(holder).snapshot().name == locking.name


def test_a_call_that_its_override_makes_takes_its_lock():
    order = new_order("nest")
    with_undo.delay(singleton.name, order, False).get(PATIENCE)
    assert (is_locked(app.tasks[singleton.name], order), is_locked(once, order)) == (False, True)


def test_other_calls_take_and_free_their_locks():
    order = new_order()
    assert hold_lock(singleton, order).id == hold_lock(singleton, order).id
    hold_lock(once, order)
    with pytest.raises(AlreadyQueued):
        hold_lock(once, order)
    order = new_order()
    for locking in (app.tasks[singleton.name], app.tasks[once.name]):
        locking.delay(order=order).get(PATIENCE)
        until(lambda locking=locking: not is_locked(locking, order), "the lock to be freed")


def holders_after_a_rush(locking, order):
    def call(_):
        with suppress(AlreadyQueued):
            return hold_lock(locking, order).id

    with ThreadPoolExecutor(8) as pool:
        return set(pool.map(call, range(8))) - {None}


def test_a_task_that_was_cancelled_does_not_keep_its_lock(locking):
    order = new_order()
    holder_id = hold_lock(locking, order).id
    for _ in range(10):
        assert holders_after_a_rush(locking, order) <= {holder_id}
        assert vega.handle(holder_id).cancel() == "cancelled"
        (holder_id,) = holders_after_a_rush(locking, order) - {holder_id}


def test_its_resumed_run_frees_no_other_calls_lock(locking):
    order = new_order()
    cancelled = locking.apply_async(kwargs={"order": order}, after=vega.promise(order))
    cancelled.cancel()
    hold_lock(locking, order)
    vega.promise(order).resolve()
    cancelled.resume().get(PATIENCE)
    probe.noted(f"ended {order}")
    assert is_locked(locking, order)


def test_a_task_that_was_cancelled_does_not_keep_its_lock_file(site, tmp_path):
    locking, order = site.app.tasks[graceful.name], new_order()
    in_files = {"backend": "celery_once.backends.File", "settings": {"location": str(tmp_path)}}
    with mock.patch.object(QueueOnce, "once_config", in_files):
        cancelled = hold_lock(locking, order)
        assert holders_after_a_rush(locking, order) == set()
        cancelled.cancel()
        assert len(holders_after_a_rush(locking, order)) == 1
    assert len(list(tmp_path.iterdir())) == 1


def test_a_call_that_is_refused_keeps_no_lock(locking):
    order = new_order()
    with pytest.raises(UnknownTask):
        locking.apply_async(kwargs={"order": order}, after="no such task")
    locking.delay(order=order).get(PATIENCE)
    assert probe.notes(order) == [None]


def test_nor_does_one_that_is_given_a_task_that_has_ended(locking):
    order = new_order()
    for _ in range(2):
        locking.apply_async(kwargs={"order": order}, task_id=order).get(PATIENCE)
        probe.noted(f"ended {order}")
    assert not is_locked(locking, order)


@task
def dies_after_its_child(order):
    app.tasks[once.name].delay(order=order)
    if current_context().attempt == 1:
        probe.noted(f"ended {order}")
        os._exit(1)


@task(base=QueueOnce, max_recoveries=0)
def dies():
    os._exit(1)


@pytest.mark.parametrize("_site_with_locks", ["prefork"], indirect=True)
def test_nor_one_that_a_recovered_parent_repeats_nor_a_task_that_was_lost(site):
    order = new_order()
    dies_after_its_child.delay(order).get(PATIENCE)
    once.delay(order=order).get(PATIENCE)
    assert probe.notes(order) == [None] * 2
    for _ in range(2):
        with pytest.raises(WorkerLostError):
            dies.delay().get(PATIENCE)
