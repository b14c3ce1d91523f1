"""Workflows on DBOS, with default settings. No timing includes the poll of the queue that starts them."""

import os
import signal
import statistics
import sys
import uuid
from functools import cache, partial

from dbos import DBOS, DBOSClient

from benchmarks import systems
from benchmarks.systems import waiters
from benchmarks.systems.waiters import REPLAYS, WARM_UPS

# The last thing that `recv` does before it waits is to record its timeout, as a sleep.
_WAITING = """SELECT count(*) FROM dbos.operation_outputs JOIN dbos.workflow_status USING (workflow_uuid)
WHERE function_name = 'DBOS.sleep' AND status = 'PENDING'"""


@DBOS.step()
def empty(number):
    return number


@DBOS.workflow(name="item")
def item(number):
    return number


@DBOS.workflow(name="stepper")
def stepper(size, is_mixed=False):
    began = systems.now()
    waiters.make_calls(size, is_mixed, empty, partial(DBOS.start_workflow, item), _result)
    return systems.now() - began


@DBOS.workflow(name="waiter")
def waiter():
    value = DBOS.recv(timeout_seconds=86400)
    waiters.tell("woke", systems.now())
    return value


@DBOS.workflow(name="async_waiter")
async def async_waiter():
    return await DBOS.recv_async(timeout_seconds=86400)


def launch():
    config = {"name": "bench", "system_database_url": systems.DATABASE, "log_level": "ERROR"}
    DBOS(config={**config, "application_version": "1", "executor_id": str(os.getpid())})
    DBOS.launch()
    DBOS.register_queue("bench")


def prepare():
    launch()
    DBOS.destroy()


def workers():
    return [[sys.executable, "-m", __name__]] * systems.PROCESSES


def steps(size):
    """Steps a second, from the body's first line to its last."""
    for handle in [_start("stepper", 10 * WARM_UPS) for _ in range(systems.PROCESSES)]:
        _result(handle)
    return {"steps a second": size / _result(_start("stepper", size))}


def wake_ups(times):
    """Milliseconds from `send` in another process to the line after `recv`."""
    took = []
    for handle in _waiting("waiter", WARM_UPS + times):
        value = uuid.uuid4().hex
        took.append(waiters.milliseconds_to_wake(partial(_client().send, handle.workflow_id, value)))
        assert _result(handle) == value
    return waiters.percentiles("wake-up", took[WARM_UPS:])


def replays(calls):
    """A fork from beyond the last call replays them all, as a recovery would. Each call reads its own record."""
    took = {}
    for case, is_mixed in (("steps", False), ("a mix", True)):
        original = _start("stepper", calls, is_mixed)
        _result(original)
        seconds = [_seconds_of_replay(original, calls) for _ in range(REPLAYS)]
        took[f"replay of {case}"] = 1000 * statistics.median(seconds)
    return took


def park(size):
    _waiting("waiter", size)


def park_async(size):
    _waiting("async_waiter", size)


def at_rest(_):
    return waiters.footprint()


@cache
def _client():
    return DBOSClient(system_database_url=systems.DATABASE)


def _start(name, *arguments):
    return _client().enqueue({"workflow_name": name, "queue_name": "bench"}, *arguments)


def _result(handle):
    return handle.get_result(polling_interval_sec=0.05)


def _seconds_of_replay(original, calls):
    fork = _client().fork_workflow(original.workflow_id, calls + 1)
    seconds = _result(fork)
    assert _ends_of_calls(fork) == _ends_of_calls(original), "the fork has made a call again"
    return seconds


def _ends_of_calls(handle):
    return [call["completed_at_epoch_ms"] for call in _client().list_workflow_steps(handle.workflow_id)]


def _waiting(name, count):
    handles = [_start(name) for _ in range(count)]
    waiters.await_count(_WAITING, count)
    return handles


if __name__ == "__main__":
    launch()
    signal.pause()
