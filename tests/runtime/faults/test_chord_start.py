"""A native chord's body starts, whatever befalls the process that counts its last member."""

import os
import signal
from contextlib import closing

import celery
import pytest
from celery import chord
from celery.signals import before_task_publish

from tests.support import probe, servers, until
from tests.support.stock import echo

CONF = {"vega_lease_seconds": 1}


def hold_the_first_start():
    @before_task_publish.connect(weak=False)
    def hold(headers, **_):
        if headers["id"] == "body" and not probe.notes("starting"):
            probe.note("starting", os.getpid())
            probe.hold("start", heed=False)


@pytest.fixture
def held(own_servers):
    """The site, once a pool process is about to start the body."""
    with closing(servers.Redis()) as results:
        own_servers.configure(result_backend=results.start().url)
        own_servers.start_worker(concurrency=1, prelude=hold_the_first_start)
        with celery.result.denied_join_result():
            chord([echo.s(1), echo.s(2)], echo.s().set(task_id="body")).delay()
        probe.noted("starting")
        yield own_servers


def value_of_body(site):
    until(lambda: site.app.backend.get_state("body") in celery.states.READY_STATES, "the body to end")
    return site.app.backend.get_result("body")


def test_the_database_goes_down(held):
    held.postgres.stop()
    probe.release("start")
    held.workers[0].logged("waiting for it")
    held.postgres.start()
    assert value_of_body(held) == [1, 2]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda it: it.name)
def test_the_process_ends(held, how):
    if how == signal.SIGTERM and celery.VERSION < (5, 7):
        pytest.skip("Celery 5.6 erases the chord's parts as the process exits")
    os.kill(probe.notes("starting")[0], how)
    assert value_of_body(held) == [1, 2]
