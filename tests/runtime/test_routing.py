"""Which queue a composed message goes to."""

import pytest
from celery import Celery
from kombu import Exchange, Queue
from kombu.common import Broadcast

from vega_celery.runtime.broker import routing

TOPIC, FANOUT = Exchange("events", "topic"), Exchange("news", "fanout")

app = Celery(set_as_current=False)
app.conf.task_queues = [
    Queue("eu", TOPIC, "order.*.eu"),
    Queue("audit", TOPIC, "audit.#"),
    Queue("reader", FANOUT),
    Broadcast("everyone"),
]


@pytest.mark.parametrize(
    ("exchange", "routing_key", "queue"),
    [
        ("", "mail", "mail"),
        ("events", "order.paid.eu", "eu"),
        ("events", "order.paid.late.eu", routing.ANY_QUEUE),
        ("events", "audit", "audit"),
        ("events", "audit.one.two", "audit"),
        ("events", "auditor", routing.ANY_QUEUE),
        ("news", "anything", "reader"),
        ("unknown", "mail", routing.ANY_QUEUE),
    ],
)
def test_the_destination(exchange, routing_key, queue):
    assert routing.destination(app, {"exchange": exchange, "routing_key": routing_key}) == queue


def test_a_fanout_with_one_ordinary_queue_is_a_broadcast_except_on_amqp():
    assert [routing.is_broadcast(app, "news", driver) for driver in ("amqp", "redis")] == [False, True]
    assert [routing.is_broadcast(app, "everyone", driver) for driver in ("amqp", "redis")] == [True, True]
    assert not routing.is_broadcast(app, "events", "redis")


@pytest.mark.parametrize(("served", "others"), [("eu", {"audit"}), ("mail", {"copy"}), ("sms", set()), ("", set())])
def test_the_queues_that_may_share_a_message(served, others):
    direct, wide = Exchange("direct"), Celery(set_as_current=False)
    keys = {"mail": "mail", "copy": "mail", "sms": "sms"}
    wide.conf.task_queues = [*app.conf.task_queues, *(Queue(name, direct, key) for name, key in keys.items())]
    assert routing.overlapping(wide, [served]) == others
