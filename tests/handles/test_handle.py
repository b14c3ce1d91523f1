"""Reading and waiting through a handle, and finding tasks."""

import asyncio
import copy
import dataclasses
import decimal
import pickle
from datetime import datetime, timezone

import pytest
from celery.exceptions import TaskRevokedError, TimeoutError
from celery.result import AsyncResult, ResultSet

from tests.support import PATIENCE, probe, reaches, task, until, vega
from tests.support.current import workflow
from tests.support.stock import add, echo, fail, gated
from vega_celery import Counts, Handle, TaskCancelled, UnknownTask, current_context


class Declined(Exception):
    def __init__(self, card, *, code):
        super().__init__(f"card {card} declined", code)
        self.code = code


@task
def raises(what):
    class Local(Exception):
        pass

    raise {
        "key": KeyError("sku"),
        "os": FileNotFoundError(2, "No such file", "stock.csv"),
        "own": Declined("4242", code=51),
        "local": Local("only here"),
        "timeout": TimeoutError("the supplier's"),
    }[what]


@task
def grows(shape):
    for label, below in shape:
        grows.apply_async([below], label=label)


@task
def blocks_on_a_child(how):
    child = echo.apply_async(countdown=3600)
    return {
        "get": child.get,
        "wait": child.wait,
        "started": child.started,
        "when_cancelled": child.when_cancelled,
        "subscribe": lambda: list(child.subscribe()),
    }[how]()


@task
async def awaits_a_child():
    return await echo.delay(1)


@task
def joins_a_child():
    return vega.wait_all([echo.s(1)])


@task
def insists_on_waiting():
    return echo.delay(1).get(PATIENCE, disable_sync_subtasks=False)


@task
def peeks():
    return vega.handle(current_context().id).snapshot().state


def test_a_snapshot_tells_all_and_never_changes(site):
    parent = echo.delay()
    handle = gated.apply_async(["a", {"n": 1}], label="Order 7", meta={"user": 3}, parent=parent)
    probe.noted("a")
    running = handle.snapshot()
    probe.release("a")
    ended = reaches(handle, "success")
    assert (running.state, running.data, running.finished_at) == ("running", None, None)
    assert (ended.id, ended.name, ended.label, ended.meta) == (handle.id, "stock.gated", "Order 7", {"user": 3})
    assert (ended.data, ended.error, ended.reason, ended.cause_id) == ({"n": 1}, None, None, None)
    assert (ended.attempt, ended.parent_id, ended.root_id, ended.counts) == (1, parent.id, parent.id, None)
    assert (ended.worker, ended.queue) == ("w0@test", "celery")
    assert ended.created_at <= ended.started_at <= ended.finished_at
    assert ended.created_at.tzinfo is not None
    with pytest.raises(dataclasses.FrozenInstanceError):
        ended.state = "error"


def test_a_joins_snapshot_counts_its_branches(site):
    done, failed = echo.delay(), fail.delay()
    reaches(done, "success"), reaches(failed, "error")
    assert vega.wait_all([done, failed, gated.s("a")]).snapshot().counts == Counts(3, 1, 1, 1)


@pytest.mark.parametrize(
    "value", [None, 0, False, "", [], "nul \0", decimal.Decimal("9.99"), datetime(2030, 1, 1, tzinfo=timezone.utc)]
)
def test_get_gives_the_data(site, value):
    got = echo.delay(value).get(PATIENCE)
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    ("what", "error"),
    [
        ("key", KeyError("sku")),
        ("os", FileNotFoundError(2, "No such file", "stock.csv")),
        ("own", Declined("4242", code=51)),
        ("timeout", TimeoutError("the supplier's")),
    ],
)
def test_get_raises_the_tasks_own_exception_with_its_traceback(site, what, error):
    with pytest.raises(type(error)) as raised:
        raises.delay(what).get(PATIENCE)
    got = raised.value
    assert (type(got), got.args, str(got), vars(got)) == (type(error), error.args, str(error), vars(error))
    assert "in raises" in str(got.__cause__)


def test_an_exception_whose_class_is_not_loaded_keeps_its_name_and_message(site):
    with pytest.raises(Exception, match="only here") as raised:
        raises.delay("local").get(PATIENCE)
    assert type(raised.value).__name__ == "Local"


def test_get_raises_task_cancelled_with_the_reason(site):
    parent = echo.apply_async(countdown=3600)
    child = echo.apply_async(countdown=3600, parent=parent)
    parent.cancel()
    with pytest.raises(TaskRevokedError, match=f"parent.*{parent.id}") as raised:
        child.get(PATIENCE)
    assert isinstance(raised.value, TaskCancelled)
    assert pickle.loads(pickle.dumps(raised.value)).reason == raised.value.reason == "parent"


def test_a_handle_speaks_celerys_words(site):
    def words(handle):
        return handle.state, handle.status, handle.ready(), handle.successful(), handle.failed()

    waiting, running, good, bad = echo.apply_async(countdown=3600), gated.delay("a"), add.delay(1, 2), fail.delay("no")
    parked = echo.apply_async(after=running)
    probe.noted("a"), reaches(good, "success"), reaches(bad, "error")
    assert words(waiting) == words(parked) == ("PENDING", "PENDING", False, False, False)
    assert words(running) == ("STARTED", "STARTED", False, False, False)
    assert words(good) == ("SUCCESS", "SUCCESS", True, True, False)
    assert words(bad) == ("FAILURE", "FAILURE", True, False, True)
    assert (waiting.result, good.result, good.info, repr(bad.result)) == (None, 3, 3, "ValueError('no')")
    assert repr(bad.get(propagate=False)) == "ValueError('no')"
    assert "in fail" in bad.traceback
    assert good.date_done == good.snapshot().finished_at
    assert waiting.revoke() == "cancelled"
    assert words(waiting) == ("REVOKED", "REVOKED", True, False, False)
    assert isinstance(waiting.result, TaskRevokedError)


def test_a_handle_goes_wherever_an_async_result_does(site):
    handles = [echo.delay(number) for number in range(3)]
    first = handles[0]
    assert ResultSet(handles).get(PATIENCE) == [0, 1, 2]
    assert first == AsyncResult(first.id) == first.id == str(first)
    assert len({first, vega.handle(first.id)}) == 1
    assert first.get(PATIENCE, True, 0.5) == 0
    assert [value for _, value in first.collect()] == [0]
    for twin in (pickle.loads(pickle.dumps(first)), copy.copy(first), copy.deepcopy(first), echo.AsyncResult(first.id)):
        assert isinstance(twin, Handle)
        assert twin.snapshot() == first.snapshot()


def test_an_invented_id_is_unknown_and_a_new_task_is_waiting(site):
    with pytest.raises(UnknownTask, match="invented"):
        vega.handle("invented")
    for read in ("snapshot", "events", "tree"):
        with pytest.raises(UnknownTask, match="invented"):
            getattr(echo.AsyncResult("invented"), read)()
    assert vega.handle(echo.apply_async(queue="unserved").id).snapshot().state == "queued"


@pytest.mark.parametrize("wait", ["get", "started", "when_cancelled"])
@pytest.mark.parametrize("timeout", [0, 0.02])
def test_a_wait_that_times_out_leaves_the_task_alone(site, wait, timeout):
    handle = echo.apply_async(countdown=3600)
    with pytest.raises(TimeoutError):
        getattr(handle, wait)(timeout)
    assert handle.snapshot().state == "queued"


def test_started_returns_once_the_body_has_begun_whatever_comes_of_it(site):
    handle, failed = gated.apply_async(["a"], after=echo.delay()), fail.delay()
    handle.started(PATIENCE)
    assert handle.snapshot().state == "running"
    handle.cancel()
    reaches(handle, "cancelled"), reaches(failed, "error")
    assert handle.started(0) is failed.started(0) is None


def test_started_raises_if_the_body_never_will(site):
    with pytest.raises(TaskCancelled) as raised:
        echo.apply_async(after=fail.delay()).started(PATIENCE)
    assert raised.value.reason == "dep-failure"


def test_when_cancelled_is_none_for_any_other_end(site):
    heedless = gated.delay("a", heed=False)
    probe.noted("a")
    heedless.cancel()
    probe.release("a")
    assert [it.when_cancelled(PATIENCE) for it in (echo.delay(), fail.delay(), heedless)] == [None] * 3


def test_the_tree_has_children_in_the_order_started(site):
    def shape(node):
        return [[child.snapshot.label, shape(child)] for child in node.children]

    wanted = [["z", [["y", []], ["b", [["x", []]]]]], ["a", []], ["m", []]]
    root = grows.delay(wanted)
    while not all(node.snapshot.state == "success" for node in root.tree().walk()):
        for node in root.tree().walk():
            vega.handle(node.snapshot.id).get(PATIENCE)
    assert shape(root.tree()) == wanted
    assert shape(vega.handle(root.tree().children[0].snapshot.id).tree()) == wanted[0][1]


def test_await_leaves_the_loop_free(site):
    async def main():
        waiting = asyncio.ensure_future(gated.delay("a"))
        await asyncio.to_thread(probe.noted, "a")
        assert not waiting.done()
        probe.release("a")
        return await asyncio.gather(waiting, add.delay(1, 2))

    assert asyncio.run(main()) == ["a", 3]


def test_await_raises_as_get_does_and_may_be_given_up(site):
    async def main():
        with pytest.raises(ValueError, match="no stock"):
            await fail.delay("no stock")
        handle = echo.apply_async(countdown=3600)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(handle, 0.02)
        assert handle.cancel() == "cancelled"
        with pytest.raises(TaskCancelled):
            await handle

    asyncio.run(main())


@pytest.mark.parametrize("how", ["get", "wait", "started", "when_cancelled", "subscribe", "await"])
def test_a_wait_inside_a_body_is_refused(site, how):
    handle = awaits_a_child.delay() if how == "await" else blocks_on_a_child.delay(how)
    with pytest.raises(RuntimeError, match="Return the handle"):
        handle.get(PATIENCE)


def test_a_body_may_read_a_handle_or_insist_on_waiting(site):
    assert (peeks.delay().get(PATIENCE), insists_on_waiting.delay().get(PATIENCE)) == ("running", 1)


def test_on_one_slot_the_wait_is_refused_and_the_join_works(bare):
    bare.start_worker(concurrency=1)
    with pytest.raises(RuntimeError, match="Return the handle"):
        blocks_on_a_child.delay("get").get(PATIENCE)
    assert joins_a_child.delay().get(PATIENCE) == [1]


def test_find_filters_and_lists_the_newest_first(bare):
    def found(**wanted):
        return [ids.index(snapshot.id) for snapshot in vega.find(**wanted)]

    ids = [
        echo.apply_async(label="a", key="k").id,
        add.apply_async([1, 2], label="a", queue="side").id,
        echo.apply_async(label="%", key="k").id,
        echo.apply_async(queue="side").id,
    ]
    vega.handle(ids[3]).cancel()
    assert found() == [3, 2, 1, 0]
    assert (found(limit=2), found(limit=0)) == ([3, 2], [])
    assert (found(state="queued"), found(state=["cancelled", "parked:coordinator"])) == ([1, 0], [3, 2])
    assert (found(name="stock.add"), found(label="a"), found(label="%")) == ([1], [1, 0], [2])
    assert (found(key="k"), found(queue="side"), found(queue="side", label="a")) == ([2, 0], [3, 1], [1])
    assert found(name="stock.ad") == found(label="b") == found(state=[]) == []


@workflow
def pays(name):
    ctx = current_context()
    ctx.step(str.upper, "card", name="charge", undo=echo.s())
    with pytest.raises(ZeroDivisionError):
        ctx.step(divmod, 1, 0)
    with pytest.raises(RuntimeError, match=r"steps\(\)"):
        vega.promise(name).steps()
    vega.promise(name).get(timeout=3600)


def test_a_snapshot_says_what_a_workflow_waits_for_and_steps_say_what_it_did(site):
    handle, promise = pays.delay("paid"), vega.promise("paid")
    awaited = until(lambda: handle.snapshot().waits_for, handle.snapshot)
    assert (awaited.name, awaited.task_id) == ("promise 'paid'", promise.id)
    assert 3600 <= (awaited.until - handle.snapshot().started_at).total_seconds() < 3600 + PATIENCE
    assert handle.tree().snapshot.waits_for == vega.find(name=pays.name)[0].waits_for == awaited
    snapshots = [it.snapshot() for it in (handle, promise, echo.delay())]
    assert [(it.kind, it.is_workflow, it.is_promise) for it in snapshots] == [
        ("task", True, False),
        ("task", False, True),
        ("task", False, False),
    ]

    charge, failed = handle.steps()
    assert (charge.number, charge.name, charge.state, charge.value) == (1, "charge", "success", "CARD")
    assert (failed.state, failed.value, type(failed.error)) == ("error", None, ZeroDivisionError)
    assert charge.started_at <= charge.finished_at and "Traceback" in failed.traceback
    assert (charge.error, charge.undo_id, charge.is_reused) == (None, None, False)
    with pytest.raises(AttributeError):
        charge.name = "other"
    handle.cancel()
    assert (vega.handle(handle.steps()[0].undo_id).get(PATIENCE), handle.snapshot().waits_for) == ("CARD", None)
    assert promise.steps() == []
    with pytest.raises(UnknownTask):
        Handle("nobody", app=site.app).steps()
