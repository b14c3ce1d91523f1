"""A worker that was told to stop gives back the tasks that it cuts off, at no cost to them."""

import threading
from typing import TYPE_CHECKING, Any

from celery import signals

from vega_celery.worker import leases

if TYPE_CHECKING:
    from vega_celery.worker.node import Node

_PATIENCE = 10
"""A cold shutdown waits this long for the store. What is left is recovered after the lease."""


def watch(worker: Any, node: "Node", ends_its_tasks: bool) -> None:
    pool, celerys_wait = worker.pool, worker.wait_for_soft_shutdown
    celerys_close, celerys_terminate = pool.close, pool.terminate

    def on_signal(sender: Any = None, **_: Any) -> None:
        # In a signal handler, so it takes no lock. Upkeep tells the store.
        if sender == worker.hostname:
            node.deliveries.is_stopping = True
            leases.stop_waiting(node.id)

    def wait_for_soft_shutdown() -> None:
        """The first step of a cold shutdown, whose `worker_shutting_down` comes after its tasks are cut off."""
        on_signal(worker.hostname)
        celerys_wait()
        leases.give_up(node.id)  # a message may still arrive, even that of a task which was just cut off

    def close() -> None:
        leases.stop_waiting(node.id)
        celerys_close()

    def terminate() -> None:
        """The last step of a cold shutdown, which sends no `worker_shutdown`."""
        celerys_terminate()
        if not ends_its_tasks:
            pool.stop()  # Python waits for these threads before it exits, and they need the lease
        leaving = threading.Thread(target=node.stop, name="vega-leaving", daemon=True)
        leaving.start()
        leaving.join(_PATIENCE)

    worker.vega_on_signal = on_signal  # the signal holds it weakly
    signals.worker_shutting_down.connect(on_signal)
    worker.wait_for_soft_shutdown, pool.close, pool.terminate = wait_for_soft_shutdown, close, terminate
