"""A worker that was told to stop gives back the tasks that it cuts off, at no cost to them."""

import threading
from collections.abc import Callable
from typing import Any

from celery import signals

from vega_celery.worker import leases
from vega_celery.worker.main_process import MainProcess

_PATIENCE = 10
"""A cold shutdown waits this long for the store. What is left is recovered after the lease."""


def watch(worker: Any, main: MainProcess, stop_upkeep: Callable[[], None], ends_its_tasks: bool) -> None:
    pool, celerys_wait = worker.pool, worker.wait_for_soft_shutdown
    celerys_close, celerys_terminate = pool.close, pool.terminate

    def on_signal(sender: Any = None, **_: Any) -> None:
        # In a signal handler, so it takes no lock. Upkeep tells the store.
        if sender == worker.hostname:
            main.deliveries.is_stopping = True
            leases.stop_waiting(main.id)

    def wait_for_soft_shutdown() -> None:
        """The first step of a cold shutdown, whose `worker_shutting_down` comes after its tasks are cut off."""
        on_signal(worker.hostname)
        celerys_wait()
        leases.give_up(main.id)  # a message may still arrive, even that of a task which was just cut off

    def close() -> None:
        leases.stop_waiting(main.id)
        celerys_close()

    def terminate() -> None:
        """The last step of a cold shutdown, which sends no `worker_shutdown`."""
        celerys_terminate()
        if not ends_its_tasks:
            pool.stop()  # Python waits for these threads before it exits, and they need the lease
        leaving = threading.Thread(target=stop_upkeep, name="vega-leaving", daemon=True)
        leaving.start()
        leaving.join(_PATIENCE)

    worker.vega_on_signal = on_signal  # the signal holds it weakly
    signals.worker_shutting_down.connect(on_signal)
    worker.wait_for_soft_shutdown, pool.close, pool.terminate = wait_for_soft_shutdown, close, terminate
