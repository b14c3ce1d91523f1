"""The broker delivers a message twice or late, and waits that it would get wrong are kept from it."""

from datetime import datetime, timedelta, timezone

import pytest

from tests.support import PATIENCE, faults, path, probe, reaches, task, until, vega
from tests.support.faults import WIDE
from tests.support.stock import echo, fail, gated, record

CONF = {"vega_lease_seconds": 3600}
HELD = "held"  # no worker serves it, so the test takes its messages and delivers them as it likes


@task(bind=True)
def retries_after(self, seconds):
    probe.note("runs", self.request.retries)
    if not self.request.retries:
        raise self.retry(countdown=seconds, queue="celery")


@task(acks_late=True)
def acknowledged_late():
    probe.note("late")
    probe.hold("late")


def deliver_to_no_effect(site, message):
    site.deliver(message)
    probe.noted("skipped")


def test_a_duplicate_does_not_start_a_body_or_disturb_the_live_attempt(site):
    handle = gated.apply_async(["a"], queue=HELD)
    [message] = site.take_messages(HELD)
    site.deliver(message)
    probe.noted("a")
    deliver_to_no_effect(site, message)
    probe.release("a")
    assert handle.get(PATIENCE) == "a"
    assert path(handle) == ["idle", "queued", "running", "success"]
    assert (probe.notes("a"), until(lambda: faults.hooks(handle))) == ([1], ["success"])


@pytest.mark.parametrize("hook", ["success", "failure"])
def test_a_duplicate_after_the_end_fires_no_hook_and_no_link(site, hook):
    body = echo if hook == "success" else fail
    handle = body.apply_async(queue=HELD, link=record.si("success"), link_error=record.si("failure"))
    [message] = site.take_messages(HELD)
    site.deliver(message)
    until(lambda: faults.hooks(handle) and probe.notes("record"))
    deliver_to_no_effect(site, message)
    assert faults.hooks(handle) == probe.notes("record") == [hook]


def test_a_message_whose_row_is_gone_is_dropped(site):
    handle = record.apply_async(queue=HELD)
    [message] = site.take_messages(HELD)
    site.sql("DELETE FROM vega_tasks WHERE id = :id", id=handle.id)
    deliver_to_no_effect(site, message)
    assert (probe.notes("record"), faults.hooks(handle)) == ([], [])
    assert site.sql("SELECT 1 FROM vega_tasks WHERE id = :id", id=handle.id) == []


def test_a_member_that_is_delivered_twice_counts_once(site):
    first = record.apply_async([1, "first"], queue=HELD)
    join = vega.wait_all([first, gated.s("second")], then=record.s())
    [message] = site.take_messages(HELD)
    site.deliver(message)
    first.get(PATIENCE)
    deliver_to_no_effect(site, message)
    assert (join.snapshot().state, join.snapshot().counts.succeeded) == ("parked:deps", 1)
    assert [event.reason for event in join.events() if event.type == "join:redundant"] == ["duplicate"]
    probe.release("second")
    assert [join.get(PATIENCE)] == probe.notes("record") == [[1, "second"]]
    assert probe.notes("first") == [1]


def test_items_that_travel_together_run_once_though_every_message_comes_twice(site):
    queue = "held-parcels"  # of its own, since a carrier may send a parcel on after its last item has ended
    join = vega.map(record.s().set(queue=queue), range(WIDE))

    def deliver_all_twice():
        for message in site.take_messages(queue) * 2:
            site.deliver(message)
        return join.ready()

    until(deliver_all_twice)
    assert join.get(PATIENCE) == sorted(probe.notes("record")) == list(range(WIDE))


def test_a_message_from_before_a_retry_does_not_start_the_retry_early(site):
    handle = retries_after.apply_async([3600], queue=HELD)
    [message] = site.take_messages(HELD)
    site.deliver(message)
    until(lambda: path(handle).count("queued") == 2)
    deliver_to_no_effect(site, message)
    assert (handle.snapshot().state, probe.notes("runs")) == ("queued", [0])
    assert probe.notes("sent") == []


@pytest.mark.parametrize("wait", ["countdown", "eta"])
def test_a_long_wait_is_held_in_the_database_and_not_in_the_broker(site, wait):
    due = datetime.now(timezone.utc) + timedelta(days=30)
    handle = echo.apply_async(queue=HELD, **{wait: due if wait == "eta" else 30 * 86400})
    snapshot = handle.snapshot()
    assert snapshot.state == "queued"
    assert abs(snapshot.due_at - due) < timedelta(hours=1)
    assert site.take_messages(HELD) == []


def test_a_countdown_outlives_every_worker(site, fleet):
    fleet.worker.kill()
    handle = record.apply_async([1], countdown=0.5)
    assert site.queue_length() == 0
    fleet.add()
    snapshot = reaches(handle, "success")
    assert snapshot.started_at >= snapshot.due_at
    assert probe.notes("record") == [1]


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_waits_and_bodies_longer_than_the_visibility_timeout_run_once_and_not_early(bare):
    redelivery = {"visibility_timeout": 0.3, "unacked_restore_interval": 0.1, "unacked_restore_throttle": 1}
    bare.configure(broker_transport_options={**bare.conf.get("broker_transport_options", {}), **redelivery})
    for _ in range(2):
        bare.start_worker(concurrency=2, prelude=faults.instrument)
    late, timed, retried = acknowledged_late.delay(), record.apply_async([1], countdown=1.5), retries_after.delay(1.5)
    probe.noted("skipped")
    for handle in (timed, retried):
        snapshot = reaches(handle, "success")
        assert snapshot.started_at >= snapshot.due_at
    probe.release("late")
    assert reaches(late, "success").attempt == 1
    assert (probe.notes("late"), probe.notes("record"), probe.notes("runs")) == ([None], [1], [0, 1])
