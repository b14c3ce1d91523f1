"""Hooks into a worker's shutdown, so that the tasks it cuts off are given back without using up a recovery."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from celery import signals
from celery.concurrency import prefork

from vega_celery.worker import leases
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.pool import watchdog

if TYPE_CHECKING:
    from celery.worker import WorkController

_PATIENCE = 10
"""A cold shutdown waits this many seconds for the store. Other workers recover the rest once the lease ends."""


def watch(worker: WorkController, main: MainProcess, stop_upkeep: Callable[[], None]) -> None:
    """Wraps the stages of a shutdown."""
    pool: Any = worker.pool
    has_processes = isinstance(pool, prefork.TaskPool)
    original_wait = worker.wait_for_soft_shutdown
    original_close, original_terminate = pool.close, pool.terminate

    def on_signal(sender: Any = None, **_: Any) -> None:
        # This runs in a signal handler, so it takes no lock. The heartbeat tells the store of the shutdown.
        if sender == worker.hostname:  # type: ignore[attr-defined]
            main.deliveries.is_stopping = True
            leases.stop_waiting(main.id)

    def wait_for_soft_shutdown() -> None:
        """The first stage of a cold shutdown, which sends `worker_shutting_down` only after it cuts off its tasks."""
        on_signal(worker.hostname)  # type: ignore[attr-defined]
        original_wait()
        leases.give_up(main.id)  # a message may still arrive, even that of a task which was just cut off
        if has_processes:
            watchdog.start(worker.blueprint.shutdown_complete)  # type: ignore[union-attr]

    def close() -> None:
        leases.stop_waiting(main.id)
        original_close()

    def terminate() -> None:
        """The last stage of a cold shutdown, which sends no `worker_shutdown`."""
        original_terminate()
        if not (has_processes or pool.is_green):
            pool.stop()  # Python waits for the pool's threads before it exits, and their tasks need the lease
        leaving = threading.Thread(target=stop_upkeep, name="vega-leaving", daemon=True)
        leaving.start()
        leaving.join(_PATIENCE)

    # The signal holds its receivers weakly, so the worker keeps this receiver alive.
    worker.vega_on_signal = on_signal  # type: ignore[attr-defined]
    signals.worker_shutting_down.connect(on_signal)
    worker.wait_for_soft_shutdown = wait_for_soft_shutdown  # type: ignore[method-assign,assignment]
    pool.close = close
    pool.terminate = terminate
