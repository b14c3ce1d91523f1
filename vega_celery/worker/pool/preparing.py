"""Fits a worker's pool, before it starts, with shared memory, fair time limits and an orderly end."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from celery.concurrency import prefork
from kombu.utils import functional

from vega_celery.runtime import celery_private
from vega_celery.worker import shared_memory
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.pool import shutdown
from vega_celery.worker.pool.limits import GreenLimits, ProcessLimits
from vega_celery.worker.requests import TrackedRequest

if TYPE_CHECKING:
    from celery.concurrency.base import BasePool
    from celery.worker import WorkController

_GOODBYE_SECONDS = 0.1


def prepare(worker: WorkController, main: MainProcess, stop_upkeep: Callable[[], None]) -> None:
    pool: Any = worker.pool
    has_processes = isinstance(pool, prefork.TaskPool)
    shared_memory.create(main.id, has_processes)
    if has_processes:
        limits = ProcessLimits(main.id, pool.options)
        pool.Pool = partial(_start_processes, pool.Pool, main, limits)
        pool.BlockingPool = partial(_start_processes, pool.BlockingPool, main, limits)
        _time_tracked_tasks(pool, limits.apply)
    elif any(base.__module__ == "celery.concurrency.gevent" for base in type(pool).__mro__):
        _time_tracked_tasks(pool, GreenLimits(pool.timeout).apply)
        # gevent's patching imports this module before it has replaced `sleep`. kombu's waits between its tries to
        # reconnect would block the process, and so the heartbeat.
        functional.sleep = time.sleep  # type: ignore[attr-defined]
    shutdown.watch(worker, main, stop_upkeep)


def _start_processes(
    pool_class: Any, main: MainProcess, limits: ProcessLimits, *, initializer: Any, **options: Any
) -> Any:
    """Creates the pool of processes that Celery would create from `pool_class`, with the changes of this module."""
    initializer = partial(shared_memory.attach, main.id, shared_memory.of(main.id), initializer)
    timeout_handler = limits.handler(pool_class.TimeoutHandler)
    timed_class = type(pool_class.__name__, (pool_class,), {"TimeoutHandler": timeout_handler})
    processes = timed_class(initializer=initializer, **options)
    limits.pipe_lock = celery_private.pipe_lock(processes)
    if limits.pipe_lock is not None:
        celery_private.wrap_exit_handler(processes, partial(_end_once_unlocked, limits.pipe_lock))
    original_shrink = processes.shrink

    def shrink(n: int = 1) -> None:
        """Notes which processes the pool ends, since it may end a busy process.

        A process counts as idle until the pool has read that the process took a task.
        """
        before = celery_private.ended_by_pool(processes)
        try:
            original_shrink(n)
        finally:
            main.deliveries.dismiss(celery_private.ended_by_pool(processes) - before)

    processes.shrink = shrink
    return processes


def _end_once_unlocked(pipe_lock: Any, end: Callable[[int, int], object], pid: int, code: int) -> None:
    """Ends a process that has told the pool of its exit, once the pipe's lock is free.

    The process may still hold the lock under which it wrote. Ended then, it would block every other's results.
    A process that is not ended here exits by itself, a second later.
    """
    if pipe_lock.acquire(True, _GOODBYE_SECONDS):
        pipe_lock.release()
        end(pid, code)


def _time_tracked_tasks(pool: BasePool, timed: Callable[..., Any]) -> None:
    """Submits the pool's tracked tasks through `timed`, and its other tasks as before."""
    original = pool.apply_async

    def apply_async(*args: Any, **options: Any) -> Any:
        request = getattr(options.get("accept_callback"), "__self__", None)
        if isinstance(request, TrackedRequest):
            return timed(original, *args, **options)
        return original(*args, **options)

    pool.apply_async = apply_async  # type: ignore[method-assign]
