"""Fits a worker's pool, before it starts, with shared memory, fair time limits and an orderly end."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery.concurrency import prefork

from vega_celery.runtime import celery_private
from vega_celery.worker import shared_memory
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.pool import shutdown
from vega_celery.worker.pool.limits import GreenLimits, ProcessLimits
from vega_celery.worker.requests import TrackedRequest

_GOODBYE_SECONDS = 0.1


def prepare(worker: Any, main: MainProcess, stop_upkeep: Callable[[], None]) -> None:
    pool = worker.pool
    has_processes = isinstance(pool, prefork.TaskPool)
    shared_memory.create(main.id, has_processes)
    if has_processes:
        limits = ProcessLimits(main.id, pool.options)
        pool.Pool, pool.BlockingPool = (partial(_start, it, main, limits) for it in (pool.Pool, pool.BlockingPool))
        _time_tracked_tasks(pool, limits.apply)
    elif any(it.__module__ == "celery.concurrency.gevent" for it in type(pool).__mro__):
        _time_tracked_tasks(pool, GreenLimits(pool.timeout).apply)
    shutdown.watch(worker, main, stop_upkeep, ends_its_tasks=has_processes or pool.is_green)


def _start(celerys: Any, main: MainProcess, limits: ProcessLimits, *, initializer: Any, **options: Any) -> Any:
    initializer = partial(shared_memory.attach, main.id, shared_memory.of(main.id), initializer)
    timed = type(celerys.__name__, (celerys,), {"TimeoutHandler": limits.handler(celerys.TimeoutHandler)})
    processes = timed(initializer=initializer, **options)
    limits.pipe_lock = celery_private.pipe_lock(processes)
    if limits.pipe_lock is not None:
        celery_private.wrap_goodbye(processes, partial(_end_once_unlocked, limits.pipe_lock))
    celerys_shrink = processes.shrink

    def shrink(n: int = 1) -> None:
        """A process counts as idle until the pool has read that it took a task, so a busy one may be ended."""
        before = celery_private.ended_by_pool(processes)
        try:
            celerys_shrink(n)
        finally:
            main.deliveries.dismiss(celery_private.ended_by_pool(processes) - before)

    processes.shrink = shrink
    return processes


def _end_once_unlocked(pipe_lock: Any, end: Callable[[int, int], object], pid: int, code: int) -> None:
    """The process may still hold the lock under which it wrote, and ended then it would silence all the others.

    One that is not ended here exits by itself, a second later.
    """
    if pipe_lock.acquire(True, _GOODBYE_SECONDS):
        pipe_lock.release()
        end(pid, code)


def _time_tracked_tasks(pool: Any, timed: Callable[..., Any]) -> None:
    celerys = pool.apply_async

    def apply_async(*args: Any, **options: Any) -> Any:
        request = getattr(options.get("accept_callback"), "__self__", None)
        return timed(celerys, *args, **options) if isinstance(request, TrackedRequest) else celerys(*args, **options)

    pool.apply_async = apply_async
