"""The broker is down, or takes connections and never answers."""

import os
import signal
import threading
from contextlib import closing

import pytest

from tests.conftest import require
from tests.support import PATIENCE, faults, probe, reaches, servers, until, vega
from tests.support.stock import echo, gated, record

CONF = {"vega_lease_seconds": 2}


@pytest.fixture
def broker(bare):
    require("redis-server")
    with closing(servers.Redis()) as redis:
        bare.configure(broker_url=redis.start().url, broker_transport=None, broker_transport_options={})
        yield redis


def returns(call):
    """The call's result. It is made in a thread, so that one which hangs fails the test."""
    results = []
    threading.Thread(target=lambda: results.append(call()), daemon=True).start()
    return until(lambda: results, "the call to return")[0]


def test_work_goes_on_without_the_broker_and_its_messages_follow(bare, broker):
    bare.start_worker(concurrency=2)
    finishing, cancelled = gated.delay("finishing"), gated.delay("cancelled")
    follower = record.apply_async(["follower"], after=finishing)
    probe.noted("finishing")
    probe.noted("cancelled")
    broker.stop()

    assert returns(cancelled.cancel) == "requested"
    assert cancelled.when_cancelled(PATIENCE) == "abort"
    started = returns(lambda: [record.delay("started"), vega.map(record, ["item"])])
    timed_out = returns(lambda: vega.wait_all([echo.s()], deadline=0.1))
    probe.release("finishing")
    assert reaches(finishing, "success").attempt == 1
    reaches(timed_out, "error")
    assert follower.snapshot().state == "queued"

    broker.start()
    assert [handle.get(PATIENCE) for handle in (follower, *started)] == ["follower", "started", ["item"]]
    assert sorted(probe.notes("record")) == ["follower", "item", "started"]


def test_a_caller_that_never_reached_the_broker_tries_it_once_for_many_tasks(bare, broker, caplog):
    broker.stop()
    handles = returns(lambda: [echo.delay(number) for number in range(20)])
    assert 1 <= caplog.text.count("The broker cannot be reached") < len(handles)
    assert {handle.snapshot().state for handle in handles} == {"queued"}


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_a_broker_that_does_not_answer_does_not_hang_the_caller(bare, broker):
    echo.delay()
    broker.process.send_signal(signal.SIGSTOP)
    assert returns(echo.delay).snapshot().state == "queued"


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_a_body_that_begins_just_as_the_connection_drops_is_not_taken_for_lost(bare, broker):
    worker = bare.start_worker(concurrency=1)
    [pid] = worker.pool_pids()
    faults.freeze(bare, pid)
    handle = gated.delay("a")
    until(lambda: bare.sql("SELECT worker_id FROM vega_tasks")[0][0], "the worker to hold the message")
    broker.client().client_kill_filter(_type="normal")
    worker.logged("Connection to broker lost")
    os.kill(pid, signal.SIGCONT)
    probe.noted("a")
    faults.leases_pass(bare, 1)
    probe.release("a")
    assert reaches(handle, "success").attempt == 1
