"""A broker that refuses a message: for good, which fails that task alone, or for now, which fails none."""

import pytest
from kombu import Exchange, Queue

from tests.matrix import rabbitmq, sqs
from tests.matrix.conftest import CommandLineWorker, site_on
from tests.support import PATIENCE, faults, probe, until
from tests.support.stock import echo, gated, record

LIMIT = 50_000
CONFIRMS = {"confirm_publish": True}


@pytest.fixture(scope="module")
def strict_url():
    with rabbitmq.own_server(max_message_size=LIMIT) as server:
        yield server.url


@pytest.fixture(params=[CONFIRMS, {}], ids=["confirmed", "unconfirmed"])
def strict(request, tmp_path, strict_url):
    with site_on(strict_url, request, tmp_path, broker_transport_options=request.param) as site:
        site.start_worker(concurrency=2)
        yield site


@pytest.fixture
def proxy(moto):
    with sqs.proxy(moto) as proxy:
        yield proxy


@pytest.mark.xdist_group("strict")
@pytest.mark.parametrize("sender", ["caller", "worker"])
def test_a_message_over_the_size_limit_fails_its_own_task_and_no_other(strict, sender):
    """Without confirms the broker closes the channel later, under whichever message is then being sent."""
    options = {"after": gated.delay("all at once")} if sender == "worker" else {}
    earlier = [record.apply_async([number], **options) for number in range(5)]
    large = record.apply_async(["x" * 2 * LIMIT], **options)
    later = [record.apply_async([number], **options) for number in range(5, 10)]
    probe.release("all at once")

    assert [it.get(PATIENCE) for it in earlier + later] == list(range(10))
    with pytest.raises(Exception, match=f"larger than configured max size {LIMIT}"):
        large.get(PATIENCE)
    assert large.snapshot().state == "error"
    assert echo.delay("afterwards").get(PATIENCE) == "afterwards"
    assert sorted(probe.notes("record")) == list(range(10))


def test_a_task_waits_for_room_in_a_full_queue(on_rabbitmq):
    site, name = on_rabbitmq, on_rabbitmq.queue
    small = Queue(name, Exchange(name), name, queue_arguments={"x-max-length": 2, "x-overflow": "reject-publish"})
    site.configure(task_queues=[small], broker_transport_options=CONFIRMS)
    site.start_worker(concurrency=1, worker_prefetch_multiplier=1)
    gated.delay("busy")
    probe.noted("busy")
    handles = [record.delay(number) for number in range(6)]
    until(lambda: site.queue_length(name) == 2)
    faults.leases_pass(site, 2)
    assert [it.snapshot().state for it in handles] == ["queued"] * 6

    probe.release("busy")
    assert [it.get(PATIENCE) for it in handles] == sorted(probe.notes("record")) == list(range(6))


@pytest.mark.parametrize("refused", ["sending", "connecting too"])
def test_messages_wait_while_sqs_answers_503(proxy, on_sqs, refused):
    """ReceiveMessage is spared, since with kombu 5.7.0 any Celery worker exits when that is refused."""
    on_sqs.configure(**sqs.conf(proxy.server_port))
    CommandLineWorker(on_sqs)
    echo.delay("the caller connects").get(PATIENCE)
    echo.apply_async(["the worker connects"], countdown=1).get(PATIENCE)

    if refused == "sending":
        proxy.refuses = lambda action: action == "SendMessage"
    else:
        on_sqs.configure()  # a caller with no connection yet
        proxy.refuses = lambda action: action != "ReceiveMessage"
    handles = [record.delay(0), record.apply_async([1], countdown=0.2)]
    faults.leases_pass(on_sqs, 2)
    assert [it.snapshot().state for it in handles] == ["queued"] * 2
    assert proxy.refused

    proxy.refuses = lambda action: False
    assert [it.get(PATIENCE) for it in handles] == sorted(probe.notes("record")) == [0, 1]
