"""DBOS: a workflow enqueues the branches and collects their results, as its queue tutorial does."""

import os
import signal
import sys

from dbos import DBOS, DBOSClient

from benchmarks import systems


@DBOS.workflow(name="item")
def item(number):
    return number


@DBOS.workflow(name="fan_out")
def fan_out(size):
    queue = DBOS.retrieve_queue("bench")
    handles = [queue.enqueue(item, number) for number in range(size)]
    return sum(handle.get_result() for handle in handles), systems.now()


def launch():
    config = {"name": "bench", "system_database_url": systems.DATABASE, "log_level": "ERROR"}
    DBOS(config={**config, "application_version": "1", "executor_id": str(os.getpid())})
    DBOS.launch()
    DBOS.register_queue("bench", polling_interval_sec=0.1)


def prepare():
    launch()
    DBOS.destroy()


def workers():
    return [[sys.executable, "-m", __name__]] * systems.PROCESSES


def join(size):
    client = DBOSClient(system_database_url=systems.DATABASE)
    options = {"workflow_name": "fan_out", "queue_name": "bench"}
    return systems.rate_of_join(size, lambda: client.enqueue(options, size).get_result())


if __name__ == "__main__":
    launch()
    signal.pause()
