"""Messages that wait are not sent again, however they were routed, and those that are lost still are."""

import pytest
from kombu import Exchange, Queue

from tests.matrix import sqs
from tests.matrix.conftest import CommandLineWorker
from tests.support import PATIENCE, faults, probe, until
from tests.support.stock import echo, gated, record

BACKLOG = 20
ONE_AT_A_TIME = {"concurrency": 1, "worker_prefetch_multiplier": 1, "prelude": faults.instrument}


def build_a_backlog(**route):
    gated.apply_async(["busy"], **route)
    probe.noted("busy")
    return [record.apply_async([number], **route) for number in range(BACKLOG)]


def it_runs_once_and_a_lost_message_is_sent_again(site, backlog, **route):
    probe.release("busy")
    assert [it.get(PATIENCE) for it in backlog] == probe.notes("record") == list(range(BACKLOG))
    with faults.losing_messages(site):
        lost = echo.apply_async(["lost"], **route)
    assert lost.get(PATIENCE) == "lost"


def test_a_backlog_does_not_grow_under_a_key_prefix(on_redis):
    on_redis.configure(broker_transport_options={"global_keyprefix": "shop:"})
    on_redis.start_worker("--queues", f"{on_redis.queue},left,right", **ONE_AT_A_TIME)
    backlog = build_a_backlog()
    lost = [faults.round_of_resending(on_redis, side).id for side in ("left", "right")]
    assert BACKLOG - 2 <= on_redis.redis.client().llen(f"shop:{on_redis.queue}") <= BACKLOG
    assert set(probe.notes("sent")) == set(lost)
    it_runs_once_and_a_lost_message_is_sent_again(on_redis, backlog)


@pytest.mark.parametrize("named", ["queue", "exchange"])
def test_a_backlog_does_not_grow_under_topic_routing(on_both, named):
    other, feeds = on_both.queue, f"{on_both.queue}-feeds"
    topic = Exchange(feeds, type="topic")
    on_both.configure(task_queues=[Queue(other, topic, "task.#"), Queue(feeds, topic, "feed.#")])
    on_both.start_worker("--queues", feeds, **ONE_AT_A_TIME)
    on_both.start_worker("--queues", other, **ONE_AT_A_TIME)
    route = {named: feeds, "routing_key": "feed.import"}
    backlog = build_a_backlog(**route)
    lost = [faults.round_of_resending(on_both, other).id for _ in range(2)]
    assert BACKLOG - 2 <= on_both.queue_length(feeds) <= BACKLOG
    assert set(probe.notes("sent")) == set(lost)
    it_runs_once_and_a_lost_message_is_sent_again(on_both, backlog, **route)


def test_each_row_backs_off_where_its_queue_cannot_be_known(on_rabbitmq):
    """The binding is the broker's alone, so a message that waits there cannot be told from one that was lost."""
    site, elsewhere = on_rabbitmq, f"{on_rabbitmq.queue}-elsewhere"
    site.configure(vega_lease_seconds=1)
    with site.app.connection_for_write() as connection:
        Queue(elsewhere, Exchange(elsewhere, type="topic"), "#")(connection.default_channel).declare()
    site.start_worker(**ONE_AT_A_TIME)

    def resent(handle):
        return probe.notes("sent").count(handle.id)

    old = echo.apply_async(exchange=elsewhere, routing_key="feed.import")
    until(lambda: resent(old))
    for _ in range(4):
        faults.leases_pass(site, 5)
    assert (before := resent(old)) <= 7  # a wait that doubles from a third of a lease gives 6
    new = echo.apply_async(exchange=elsewhere, routing_key="feed.import")
    until(lambda: resent(new) >= 2)
    assert resent(old) <= before + 1


def test_messages_that_sqs_delays_are_not_sent_again_though_later_ones_overtake_them(on_sqs):
    CommandLineWorker(on_sqs)
    for _ in range(BACKLOG):
        echo.apply_async(DelaySeconds=900)
    assert sqs.delayed(on_sqs) == BACKLOG
    for _ in range(2):
        with faults.losing_messages(on_sqs):
            lost = echo.delay()
        until(lambda lost=lost: echo.delay("later").get(PATIENCE) and lost.ready(), "the lost message")
    assert sqs.delayed(on_sqs) == BACKLOG


def test_messages_in_an_sqs_delay_queue_are_not_sent_again(on_sqs):
    with sqs.queue_of(on_sqs) as (client, url):
        client.set_queue_attributes(QueueUrl=url, Attributes={"DelaySeconds": "900"})
    side = f"{on_sqs.queue}-side"
    CommandLineWorker(on_sqs, "--queues", f"{on_sqs.queue},{side}")
    for _ in range(BACKLOG):
        echo.delay()
    for _ in range(2):
        with faults.losing_messages(on_sqs):
            lost = echo.apply_async(queue=side)
        lost.get(PATIENCE)
    assert sqs.delayed(on_sqs) == BACKLOG


def test_a_lost_message_that_sqs_was_to_delay_is_sent_again(on_sqs):
    CommandLineWorker(on_sqs)
    with faults.losing_messages(on_sqs):
        lost = record.apply_async(["lost"], DelaySeconds=1)
    assert (lost.get(PATIENCE), probe.notes("record")) == ("lost", ["lost"])
