"""Ways out of a body other than a return or a plain error. The lease is so long that nothing may be left to upkeep."""

import builtins
import sys

import pytest
from celery import chord
from celery.exceptions import Ignore, Reject, WorkerLostError

from tests.adoption.apps import comes_to_rest, in_backend
from tests.adoption.variants import BY_NAME, EVERY_STORE, each_way, either, in_both_ways, needs_backend, shared_site
from tests.support import PATIENCE, faults, probe, reaches, task, vega
from tests.support.stock import echo, record

CONF = {**BY_NAME, "vega_lease_seconds": 3600}
_shared_site = shared_site(params=EVERY_STORE)


@in_both_ways(bind=True, acks_late=True)
def comes_back(self, ways):
    """Leaves in each of the ways in turn."""
    probe.note("redelivered", bool(self.request.delivery_info["redelivered"]))
    way = [*ways, None][len(probe.notes("redelivered")) - 1]
    if way == "requeue":
        raise Reject(requeue=True)
    if way == "retry":
        raise self.retry(countdown=0)
    return self.request.retries


@in_both_ways(bind=True)
def ends_itself(self, *updates):
    for state, meta in updates:
        self.update_state(state=state, meta=ValueError("by hand") if meta == "an exception" else meta)
    raise Ignore


@task
def ignores(value=None):
    raise Ignore


@in_both_ways(acks_late=True)
def exits(code):
    if code is not None:
        probe.note("exits")
        sys.exit(code)


@in_both_ways()
def raises_a_group():
    inner = builtins.ExceptionGroup("inner", [KeyError("sku"), OSError(2, "gone")])
    raise builtins.ExceptionGroup("outer", [ValueError("bad", 3), inner])


@each_way
@pytest.mark.parametrize(
    ("ways", "redelivered"),
    [(["requeue"], [False, True]), (["retry"], [False, False]), (["requeue", "retry"], [False, True, False])],
    ids=["requeue", "retry", "requeue, then retry"],
)
def test_only_a_requeued_message_is_redelivered(site, way, ways, redelivered):
    assert either(way, comes_back).delay(ways).get(PATIENCE) == ways.count("retry")
    assert probe.notes("redelivered") == redelivered


AS_CELERY_STORES_IT = {"exc_type": "ValueError", "exc_message": ["by hand"], "exc_module": "builtins"}


@each_way
@pytest.mark.parametrize(
    ("state", "meta", "ending"),
    [
        ("FAILURE", None, "error"),
        ("FAILURE", "an exception", "error"),
        ("FAILURE", AS_CELERY_STORES_IT, "error"),
        ("REVOKED", None, "cancelled"),
    ],
    ids=["FAILURE", "FAILURE with an exception", "FAILURE with a dict", "REVOKED"],
)
def test_a_failure_set_by_hand_stands_and_nothing_follows_it(site, way, state, meta, ending):
    handle = either(way, ends_itself).apply_async([[state, meta]], link=record.s())
    dependent = record.apply_async(after=handle)
    reaches(handle, ending)
    assert (handle.state, dependent.when_cancelled(PATIENCE)) == (state, "dep-failure")
    if meta is not None:
        assert repr(handle.result) == "ValueError('by hand')"
    comes_to_rest(site)
    assert probe.notes("record") == []
    if "result_backend" in site.conf:
        assert in_backend(handle).state == state


@each_way
def test_a_success_set_by_hand_has_its_value(site, way):
    handle = either(way, ends_itself).delay(["FAILURE", None], ["SUCCESS", {"by": "hand"}])
    assert vega.wait_all([handle]).get(PATIENCE) == [handle.get(PATIENCE)] == [{"by": "hand"}]
    comes_to_rest(site)
    if "result_backend" in site.conf:
        assert in_backend(handle).result == {"by": "hand"}


@each_way
def test_a_branch_that_fails_by_hand_is_a_failure_in_its_join(site, way):
    branch = either(way, ends_itself).s(["FAILURE", "an exception"])
    (failure,) = vega.wait_all([branch], tolerate=1).get(PATIENCE)
    assert repr(getattr(failure, "error", None)) == "ValueError('by hand')"


@needs_backend
def test_a_chord_hears_at_once_of_a_member_that_raises_ignore(site):
    assert chord([ignores.s(), echo.s(1)], echo.s()).delay().get(PATIENCE) == [None, 1]


@needs_backend
@pytest.mark.parametrize("width", [1, faults.WIDE], ids=["narrow", "wide"])
def test_the_backend_hears_at_once_of_items_that_raise_ignore(site, width):
    join = vega.map(ignores, range(width))
    assert join.get(PATIENCE) == [None] * width
    comes_to_rest(site)
    assert {in_backend(node.snapshot).state for node in join.tree().walk()} == {"SUCCESS"}


def assert_lost_after_one_run(handle):
    with pytest.raises(WorkerLostError):
        handle.get(PATIENCE)
    assert (handle.snapshot().attempt, len(probe.notes("exits"))) == (1, 1)


@each_way
@pytest.mark.parametrize("code", [0, 3])
def test_sys_exit_is_an_error_after_one_run(site, way, code):
    assert_lost_after_one_run(either(way, exits).delay(code))
    assert echo.delay(1).get(PATIENCE) == 1


def test_sys_exit_in_a_wide_map_fails_that_item_alone(site):
    items = [None] * faults.WIDE + [0]
    *others, failure = vega.map(either("decorated", exits), items, tolerate=1).get(PATIENCE)
    assert (others, type(failure.error), len(probe.notes("exits"))) == (items[:-1], WorkerLostError, 1)


def test_sys_exit_on_the_threads_pool_is_an_error_after_one_run(bare):
    bare.start_worker(pool="threads", concurrency=1)
    assert_lost_after_one_run(either("decorated", exits).delay(0))
    assert echo.delay(1).get(PATIENCE) == 1


def members(error):
    if isinstance(error, builtins.ExceptionGroup):
        return {error.message: [members(it) for it in error.exceptions]}
    return type(error), error.args


@pytest.mark.skipif(sys.version_info < (3, 11), reason="ExceptionGroup came with Python 3.11")
@each_way
def test_an_exception_group_keeps_its_members(site, way):
    handle = either(way, raises_a_group).delay()
    (failure,) = vega.wait_all([handle], tolerate=1).get(PATIENCE)
    inner = {"inner": [(KeyError, ("sku",)), (FileNotFoundError, (2, "gone"))]}
    for error in (handle.get(PATIENCE, propagate=False), handle.snapshot().error, failure.error):
        assert members(error) == {"outer": [(ValueError, ("bad", 3)), inner]}
