"""Celery routes a countdown through RabbitMQ's delay queues when it finds a quorum queue. A row has waited already."""

import time

import pytest
from kombu import Exchange, Queue

from tests.support import PATIENCE, probe, task

COUNTDOWN = 2


@task(bind=True)
def arrives(self, retries):
    delays = [it["queue"] for it in (self.request.headers or {}).get("x-death", [])]
    probe.note("arrived", [time.time(), self.request.delivery_info["routing_key"], delays])
    if self.request.retries < retries:
        raise self.retry(countdown=COUNTDOWN)
    return "ran"


@pytest.mark.parametrize("retries", [0, 1])
def test_a_countdown_waits_once(on_rabbitmq, retries):
    name = on_rabbitmq.queue
    quorum = Queue(name, Exchange(name, type="topic"), name, queue_arguments={"x-queue-type": "quorum"})
    on_rabbitmq.configure(task_queues=[quorum], broker_transport_options={"confirm_publish": True})
    on_rabbitmq.start_worker(concurrency=1)
    called_at = time.time()
    handle = arrives.apply_async([retries], countdown=COUNTDOWN)
    assert handle.snapshot().due_at is not None
    assert handle.get(PATIENCE) == "ran"
    arrivals = probe.notes("arrived")
    assert [route for _, *route in arrivals] == [[name, []]] * (1 + retries)
    assert arrivals[-1][0] - called_at >= COUNTDOWN * (1 + retries) - 0.01  # never early, however slow the machine
