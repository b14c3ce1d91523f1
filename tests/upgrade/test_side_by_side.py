"""A released worker and caller run on while this code migrates their store and writes to it."""

from contextlib import closing

import pytest

from tests.conftest import BACKENDS
from tests.support import PATIENCE, probe, reaches, until, vega
from tests.support.faults import losing_messages
from tests.support.stock import add, echo, fail, gated, record
from tests.upgrade import work
from tests.upgrade.released import Released
from tests.upgrade.work import AS_ASKED, CHILD_RUNS, OPTIONS, RICH, WIDE

CONF = {"vega_lease_seconds": 3}


@pytest.fixture(scope="module", params=BACKENDS)
def _mixed(request, released_site):
    with released_site(request.param, "--concurrency", "2", "--queues", "celery,mail,released") as site:
        # By then its connections have prepared their statements, for the tables as they were.
        for _ in range(6):
            assert site.released.call(work.value_of, site.released.call(work.order)) == 8
        site.vega.migrate()
        yield site


@pytest.fixture
def site(_mixed):
    """The only worker is the released one, so it also sends whatever has waited."""
    _mixed.activate()
    yield _mixed
    try:
        assert _mixed.released.call(work.findings) == []
    finally:
        _mixed.settle_down()
        for worker in _mixed.workers:
            worker.kill()


def ends_with(site, handle, value):
    """For both releases, which also read its tree alike."""
    assert handle.get(timeout=PATIENCE) == value
    assert site.released.call(work.value_of, handle.id) == value
    assert site.released.call(work.read, [handle.id]) == work.read([handle.id])


def test_a_plain_call(site):
    handle = work.packs.apply_async(label="Order 42", meta={"user": 7})
    ends_with(site, handle, RICH)
    assert handle.snapshot().worker == "released@test"


def test_options_hold_however_a_task_waits(site):
    holder = gated.apply_async(["holder"], key="printer")
    with losing_messages(site):
        lost = work.describes.apply_async(**OPTIONS)
    handles = [
        lost,
        work.describes.apply_async(**OPTIONS),
        work.describes.apply_async(countdown=0.1, **OPTIONS),
        work.describes.apply_async(after=holder, **OPTIONS),
        work.describes.apply_async(key="printer", **OPTIONS),
        vega.wait_all([holder], then=work.describes.s().set(**OPTIONS)),
        vega.wait_one([work.describes.s().set(**OPTIONS)], after=holder),
    ]
    probe.release("holder")
    for handle in handles:
        ends_with(site, handle, AS_ASKED)


def test_arguments_hold_while_a_task_waits(site):
    ends_with(site, echo.apply_async([RICH], countdown=0.1), RICH)
    ends_with(site, echo.apply_async(kwargs={"value": RICH}, countdown=0.1), RICH)


def test_joins(site):
    ends_with(site, vega.handle(work.order()), 8)
    nested = echo.s(1) | vega.wait_all.s([add.s(1), add.s(2)], then=work.total.s())
    ends_with(site, vega.wait_all([nested, echo.s(4)], then=work.total.s() | add.s(10), countdown=0.1), 19)


def test_a_compensation(site):
    undo = work.undoes.s("undone") | record.si("second step", "undone")
    reaches(vega.wait_all({"charge": echo.s(59), "stock": fail.s()}, then=echo.s(), compensate=undo), "error")
    assert probe.noted("undone", 2) == [{"charge": 59, "stock": "failed"}, "second step"]


def test_a_wide_map(site):
    ends_with(site, vega.map(add.s(1), range(WIDE), then=work.total.s(), countdown=0.1), sum(range(WIDE)) + WIDE)
    described = vega.map(work.describes, range(WIDE), headers={"customer": "ash"}).get(timeout=PATIENCE)
    assert [it["customer"] for it in described] == ["ash"] * WIDE


def test_a_retry(site):
    ends_with(site, work.retries.apply_async(headers={"customer": "ash"}), [1, "ash"])


def test_a_chain_with_a_link_behind_a_returned_handle(site):
    first = work.follows.s(gated.delay("gate", 5).id).set(link=record.s("link"), countdown=0.1)
    (first | add.s(1) | record.s("last")).delay()
    until(lambda: vega.find(name=work.follows.name, state="parked:deps"), "the handle to be returned")
    probe.release("gate")
    assert (probe.noted("link"), probe.noted("last")) == ([5], [6])


def test_a_failed_run_is_resumed_by_the_released_code(site):
    failed = vega.wait_all(
        [record.s(1, "charges"), work.fails_until.s("mended")], then=work.describes.s().set(**OPTIONS)
    )
    reaches(failed, "error")
    probe.note("mended")
    ends_with(site, vega.handle(site.released.call(work.resume, failed.id)), AS_ASKED)
    assert probe.notes("charges") == [1]


def both_see_a_custom_state(site, queue):
    handle, status = work.updates_its_state.apply_async([queue], queue=queue), ("PACKING", {"done": 1, "total": 4})
    until(lambda: work.status_of(handle.id) == status, lambda: f"{status}: it is {work.status_of(handle.id)}")
    assert site.released.call(work.status_of, handle.id) == status
    probe.release(queue)
    ends_with(site, handle, None)


def test_a_custom_state(site):
    both_see_a_custom_state(site, "released")


def test_work_passes_between_the_workers_of_both_releases(site):
    new = site.start_worker("--queues", "celery,new", concurrency=2).hostname()
    both_see_a_custom_state(site, "new")
    hosts = {"released": "released@test", "new": new}
    for here, there in (("released", "new"), ("new", "released")):
        holder_id = site.released.call(work.start_gated, f"key {here}", {"queue": here, "key": "printer"})
        waiter = echo.apply_async([RICH], queue=there, key="printer")
        steps = add.s(1, 2).set(queue=here) | add.s(3).set(queue=there)
        join = vega.wait_all([steps, echo.s(4).set(queue=here)], then=work.total.s().set(queue=there), after=holder_id)
        probe.release(f"key {here}")
        ends_with(site, waiter, RICH)
        ends_with(site, join, 10)
        assert (waiter.snapshot().worker, join.snapshot().worker) == (hosts[there], hosts[there])

        retried = work.retries.apply_async(kwargs={"queue": there}, queue=here, headers={"customer": "ash"})
        ends_with(site, retried, [1, "ash"])
        assert retried.snapshot().worker == hosts[there]

        failed = fail.apply_async(["no stock"], queue=here)
        reaches(failed, "error")
        assert site.released.call(work.read, [failed.id]) == work.read([failed.id])

    for queue, cancel in (("released", work.cancel), ("new", lambda it: site.released.call(work.cancel, it))):
        running = gated.apply_async([f"cancel {queue}"], queue=queue)
        reaches(running, "running")
        cancel(running.id)
        reaches(running, "cancelled")

    assert vega.map(record, range(WIDE)).get(timeout=PATIENCE) == list(range(WIDE))
    assert sorted(probe.notes("record")) == list(range(WIDE))


def test_a_released_worker_recovers_a_parent_from_a_killed_new_one(site, installed):
    """As when a deploy is rolled back."""
    with closing(Released(installed, site, "successor")) as successor:
        new = site.start_worker("--queues", "rollback", concurrency=1)
        parent = work.starts_children.apply_async(["parent"], queue="rollback")
        probe.noted("parent")
        new.kill()
        probe.release("parent")
        successor.serve("--concurrency", "1", "--queues", "rollback")
        reaches(parent, "success")
    first, second = probe.notes("parent")
    assert second == first
    assert len(probe.notes("parent's children")) == CHILD_RUNS
