"""Every way in which Celery drops a message, or kills its body, ends the row truthfully."""

import pytest
from celery.exceptions import NotRegistered, TimeLimitExceeded
from kombu.exceptions import ContentDisallowed, DecodeError

from tests.support import PATIENCE, app, faults, path, probe, reaches, task, until, vega
from tests.support.faults import WIDE
from tests.support.stock import echo, gated, record
from vega_celery import JoinFailed

CONF = {"vega_lease_seconds": 1}
HELD = "held"  # no worker serves it
with_remote_control = pytest.mark.parametrize("_fleet", ["postgres"], indirect=True)


@task
def never_looks(name="runs"):
    probe.note(name)
    probe.hold("never", heed=False)


@task
def first_item_never_looks(item):
    if item == 0:
        never_looks()


def only_the_caller_has():
    @vega.task(name="not.deployed")
    def not_deployed(item=None):
        return item

    return not_deployed


def held_message(site, **options):
    handle = record.apply_async(queue=HELD, **options)
    [message] = site.take_messages(HELD)
    return handle, message


def assert_never_ran(handle, end):
    reaches(handle, end)
    assert path(handle) == ["idle", "queued", end]
    assert probe.notes("record") == []


@with_remote_control
def test_celerys_revoke_cancels_a_task_that_waits_and_what_depends_on_it(site):
    handle, _ = held_message(site)
    dependent = echo.apply_async(after=handle)
    app.control.revoke(handle.id)
    assert (handle.when_cancelled(PATIENCE), dependent.when_cancelled(PATIENCE)) == ("abort", "dep-failure")
    assert_never_ran(handle, "cancelled")


@with_remote_control
def test_celerys_revoke_reaches_a_running_body_as_a_cancel(site):
    handle = gated.delay("a")
    probe.noted("a")
    app.control.revoke(handle.id)
    assert handle.when_cancelled(PATIENCE) == "abort"


@with_remote_control
@pytest.mark.parametrize("signal", ["SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("through", ["handle", "control"])
def test_terminate_kills_the_body_and_is_not_recovered(site, through, signal):
    handle = never_looks.delay()
    probe.noted("runs")
    until(lambda: any(app.control.inspect(timeout=1, limit=1).active().values()), "the worker to know of it")
    if through == "handle":
        handle.revoke(terminate=True, signal=signal)
    else:
        app.control.revoke(handle.id, terminate=True, signal=signal)
    assert handle.when_cancelled(PATIENCE) == "abort"
    assert handle.snapshot().attempt == 1


@with_remote_control
def test_terminate_kills_a_branch_that_shares_its_message(site):
    join = vega.map(first_item_never_looks, range(WIDE), tolerate=1)
    probe.noted("runs")
    branch = vega.handle(join.tree().children[0].snapshot.id)
    until(lambda: any(app.control.inspect(timeout=1, limit=1).active().values()), "the worker to know of it")
    branch.revoke(terminate=True)
    assert branch.when_cancelled(PATIENCE) == "abort"
    assert join.get(PATIENCE)[1:] == [None] * (WIDE - 1)


def test_a_message_that_expires_in_the_queue_cancels_its_task(site):
    handle, message = held_message(site, expires=3600)
    site.deliver(message, headers={**message.headers, "expires": "2001-01-01T00:00:00+00:00"})
    assert handle.when_cancelled(PATIENCE) == "abort"
    assert_never_ran(handle, "cancelled")


def test_a_lost_message_that_has_expired_is_not_sent_again(site):
    with faults.losing_messages(site):
        handle = record.apply_async(expires=0.3)
    assert handle.when_cancelled(PATIENCE) == "abort"
    assert probe.notes("sent") == []


def test_an_expired_duplicate_does_not_cancel_the_live_attempt(site, fleet):
    handle = gated.apply_async(["a"], queue=HELD)
    [message] = site.take_messages(HELD)
    site.deliver(message)
    probe.noted("a")
    site.deliver(message, headers={**message.headers, "expires": "2001-01-01T00:00:00+00:00"})
    until(lambda: fleet.worker.logs().count(f"[{handle.id}] received") == 2)
    faults.round_of_resending(site, "celery")
    probe.release("a")
    assert handle.get(PATIENCE) == "a"


def test_expired_branches_count_as_cancelled_in_their_join(site):
    join = vega.map(record.s().set(expires=0.001), range(WIDE), tolerate="all", countdown=0.05)
    assert [failure.reason for failure in join.get(PATIENCE)] == ["abort"] * WIDE
    assert probe.notes("record") == []


def test_an_unregistered_task_fails(site):
    with pytest.raises(NotRegistered, match=r"not\.deployed"):
        only_the_caller_has().delay().get(PATIENCE)


def test_unregistered_branches_fail_their_join(site):
    with pytest.raises(JoinFailed) as raised:
        vega.map(only_the_caller_has(), range(WIDE)).get(PATIENCE)
    assert [type(failure.error) for failure in raised.value.failures] == [NotRegistered] * WIDE


def test_a_refused_content_type_fails_its_task(site):
    handle, message = held_message(site)
    site.deliver(message, content_type="application/x-yaml")
    assert_never_ran(handle, "error")
    assert isinstance(handle.snapshot().error, ContentDisallowed)


def test_arguments_that_no_worker_may_read_are_not_sent_for_ever(site):
    handle, join = record.apply_async(serializer="pickle"), vega.map(record.s().set(serializer="pickle"), range(WIDE))
    assert_never_ran(handle, "error")
    assert isinstance(handle.snapshot().error, ContentDisallowed)
    reaches(join, "error")


def test_a_header_that_cannot_be_read_fails_its_task(site):
    handle, message = held_message(site)
    site.deliver(message, headers={**message.headers, "eta": "tomorrow"})
    assert_never_ran(handle, "error")


def test_a_hard_time_limit_fails_its_task_and_is_not_recovered(site):
    handle = never_looks.apply_async(time_limit=1, key="k")
    waiter = echo.apply_async([1], key="k")
    with pytest.raises(TimeLimitExceeded):
        handle.get(PATIENCE)
    assert (handle.snapshot().attempt, waiter.get(PATIENCE)) == (1, 1)


def test_a_hard_time_limit_fails_one_branch_of_those_that_travel_together(site):
    failure, *rest = vega.map(first_item_never_looks.s().set(time_limit=2), range(WIDE), tolerate="all").get(PATIENCE)
    assert rest == [None] * (WIDE - 1)
    assert isinstance(failure.error, TimeLimitExceeded)
    assert vega.handle(failure.task_id).snapshot().attempt == 1


@pytest.mark.parametrize(("body", "error"), [(b"{not json", DecodeError), (b"[1]", Exception), (b"7", Exception)])
def test_a_body_that_cannot_be_read_fails_its_task_and_not_the_worker(site, fleet, body, error):
    handle, message = held_message(site)
    site.deliver(message, body=body)
    until(lambda: handle.ready() or not fleet.alive)
    site.take_messages()  # if it did kill the worker, it is kept from the next one
    assert fleet.alive
    assert_never_ran(handle, "error")
    assert isinstance(handle.snapshot().error, error)
    assert echo.delay(1).get(PATIENCE) == 1
