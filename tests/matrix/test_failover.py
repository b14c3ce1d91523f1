"""A `broker_url` that names several servers."""

from contextlib import closing

import pytest
from kombu import Connection

from tests.matrix import rabbitmq
from tests.support import PATIENCE, faults, probe, servers, task, until, vega
from tests.support.stock import add, echo, record


@task
def joins():
    return vega.wait_all([add.s(1, 2), add.s(3, 4)])


@pytest.fixture
def doomed(on_both):
    """A second server of the site's kind."""
    with closing(servers.Redis().start()) if on_both.redis else rabbitmq.own_server() as server:
        yield server


def put_first(site, url):
    """Gives the URL that is now second."""
    second = site.conf["broker_url"]
    site.configure(broker_url=f"{url};{second}")
    return second


def nobody_there(site):
    port = servers.free_port()
    return f"redis://127.0.0.1:{port}/0" if site.redis else f"amqp://guest:guest@127.0.0.1:{port}//"


def waiting_on(url, site):
    with Connection(url) as connection:
        return site.app.amqp.queues[site.queue](connection.default_channel).queue_declare().message_count


def every_sender_gets_through(site):
    """A caller, a pool process, a timer and upkeep."""
    with faults.losing_messages(site):
        lost = record.delay("lost")
    handles = [echo.delay("now"), joins.delay(), echo.apply_async(["later"], countdown=0.2), lost]
    assert [it.get(PATIENCE) for it in handles] == ["now", [3, 7], "later", "lost"]
    assert probe.notes("record") == ["lost"]


def test_a_caller_passes_over_a_server_that_is_down(on_both):
    second = put_first(on_both, nobody_there(on_both))
    echo.delay()
    until(lambda: waiting_on(second, on_both) == 1, "the message, with no worker to send it")


def test_a_worker_passes_over_a_server_that_is_down(on_both):
    put_first(on_both, nobody_there(on_both))
    on_both.start_worker(concurrency=2)
    every_sender_gets_through(on_both)


def test_a_caller_moves_on_when_the_first_server_dies(on_both, doomed):
    second = put_first(on_both, doomed.url)
    echo.delay()
    until(lambda: waiting_on(doomed.url, on_both) == 1)
    doomed.stop()
    # RabbitMQ confirms nothing by default, so the first message may go into the dead socket unnoticed.
    until(lambda: echo.delay() and waiting_on(second, on_both), "a message, with no worker to send it")


def test_a_worker_moves_on_when_the_first_server_dies(on_both, doomed):
    put_first(on_both, doomed.url)
    on_both.start_worker(concurrency=2)
    every_sender_gets_through(on_both)
    probe.empty()
    doomed.stop()
    every_sender_gets_through(on_both)
