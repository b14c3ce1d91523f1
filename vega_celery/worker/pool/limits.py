"""Holds back Celery's time limits until the task's stopwatch has reached them. Celery then ends the task as usual."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from kombu.asynchronous import get_event_loop  # type: ignore[attr-defined,unused-ignore]

from vega_celery.runtime import background
from vega_celery.store import stopwatch
from vega_celery.store.stopwatch import Stopwatch
from vega_celery.worker import shared_memory
from vega_celery.worker.processes import is_alive
from vega_celery.worker.shared_memory import STOPWATCHES

_TICK = 0.05
_NEVER = 1e9
_PIPE_SECONDS = 1.0


@dataclass
class _Limits:
    """Those of a job that have yet to strike."""

    watch: Stopwatch
    soft: float | None
    hard: float | None
    has_timer: bool = False


class ProcessLimits:
    """For prefork. The pool's own timers say when a limit may be due, and the pool's own handlers strike."""

    _strike_soft: Callable[[Any], object]
    _strike_hard: Callable[[Any], object]

    def __init__(self, worker_id: str, options: dict[str, Any]) -> None:
        self._worker_id, self._options, self._cells = worker_id, options, shared_memory.of(worker_id)
        self._limits: WeakKeyDictionary[Any, _Limits] = WeakKeyDictionary()
        self._jobs: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by slot
        self._slots = cycle(STOPWATCHES)  # in turn, since a process that is being killed may still write to its own
        self._lock = threading.Lock()
        self.pipe_lock: Any = None

    def handler(self, celerys: Any) -> type:
        """The pool's `TimeoutHandler`, with the stopwatch between its timers and its strikes."""
        limits = self

        class Handler(celerys):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)
                limits._strike_soft, limits._strike_hard = super().on_soft_timeout, super().on_hard_timeout

            def on_soft_timeout(self, job: Any) -> None:
                (limits._check if job in limits._limits else limits._strike_soft)(job)

            def on_hard_timeout(self, job: Any) -> None:
                (limits._check if job in limits._limits else limits._kill)(job)

        return Handler

    def apply(self, apply: Callable[..., Any], target: Any, *args: Any, **options: Any) -> Any:
        soft, hard = (options.get(name) or self._options.get(name) for name in ("soft_timeout", "timeout"))
        slot = self._free_slot() if soft or hard else None
        if slot is None:
            return apply(target, *args, **options)
        self._cells[slot] = 0.0
        job = apply(partial(_timed_in_process, self._worker_id, slot, target), *args, **options)
        if job is not None:
            self._jobs[slot], self._limits[job] = job, _Limits(Stopwatch(self._cells, slot), soft, hard)
        return job

    def _free_slot(self) -> int | None:
        slots = islice(self._slots, len(STOPWATCHES))
        return next((slot for slot in slots if (job := self._jobs.get(slot)) is None or job.ready()), None)

    def _check(self, job: Any, by_timer: bool = False) -> None:
        limits = self._limits[job]
        strike: Callable[[Any], object] | None = None
        if job.ready():
            return
        with self._lock:
            used = limits.watch.read()
            if limits.hard and used >= limits.hard:
                limits.soft, limits.hard, strike = None, None, self._kill_if_alive
            elif limits.soft and used >= limits.soft:
                limits.soft, strike = None, self._strike_soft
            left = [limit - used for limit in (limits.soft, limits.hard) if limit]
            if left and (by_timer or not limits.has_timer):
                limits.has_timer = True
                # The event loop is gone during a shutdown.
                timers: Any = (not self._options.get("threads", True) and get_event_loop()) or background
                timers.call_later(max(min(left), _TICK), partial(self._check, job, True))
        if strike is not None:
            strike(job)

    def _kill_if_alive(self, job: Any) -> None:
        """The stopwatch of a process that died runs on, and the pool will find that its task was lost."""
        if all(map(is_alive, job.worker_pids())):
            self._kill(job)

    def _kill(self, job: Any) -> None:
        """A process that is killed while it holds the pipe's lock would silence all the others."""
        has_lock = self.pipe_lock is not None and self.pipe_lock.acquire(True, _PIPE_SECONDS)
        pids = job.worker_pids()
        try:
            self._strike_hard(job)
            # A release wakes one waiter. If that is the dying process, the others sleep on.
            give_up = time.monotonic() + _PIPE_SECONDS
            while has_lock and any(map(is_alive, pids)) and time.monotonic() < give_up:
                time.sleep(0.005)
        finally:
            if has_lock:
                self.pipe_lock.release()


def _timed_in_process(worker_id: str, slot: int, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return stopwatch.timed(Stopwatch(shared_memory.of(worker_id), slot), target, *args, **kwargs)


class GreenLimits:
    """For gevent, where Celery has only a hard limit, and takes a `gevent.Timeout` from the task as that."""

    def __init__(self, default: float | None) -> None:
        import gevent  # type: ignore[import-untyped,import-not-found,unused-ignore]

        self._gevent, self._default = gevent, default
        self._limits: dict[Any, tuple[Stopwatch, float]] = {}  # by greenlet
        self._hub = gevent.get_hub()
        self._ticker = self._hub.loop.timer(_TICK, _TICK)
        stopwatch.around_waits = self._sparing_others

    def apply(self, apply: Callable[..., Any], target: Any, *args: Any, **options: Any) -> Any:
        if hard := options.get("timeout") or self._default:
            on_timeout, target = options["timeout_callback"], partial(self._timed, hard, target)
            options.update(timeout=_NEVER, timeout_callback=lambda soft, _: on_timeout(soft, hard))
        return apply(target, *args, **options)

    def _timed(self, hard: float, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        greenlet, watch = self._gevent.getcurrent(), Stopwatch()
        if not self._limits:
            self._ticker.start(self._tick)
        self._limits[greenlet] = watch, hard
        try:
            return stopwatch.timed(watch, target, *args, **kwargs)
        finally:
            self._limits.pop(greenlet, None)
            if not self._limits:
                self._ticker.stop()

    def _tick(self) -> None:
        for greenlet, (watch, hard) in list(self._limits.items()):
            if greenlet in self._limits and watch.read() >= hard:
                del self._limits[greenlet]
                greenlet.throw(self._gevent.Timeout(hard))

    @contextmanager
    def _sparing_others(self) -> Iterator[None]:
        """A driver that does not yield, such as SQLite's, makes every greenlet wait with it."""
        if not self._limits or self._gevent.get_hub() is not self._hub:
            yield
            return
        own, began, hubs_turn = stopwatch.current(), time.monotonic(), self._hub.loop.run_callback(lambda: None)
        try:
            yield
        finally:
            if hubs_turn.pending and (took := time.monotonic() - began) > _TICK:
                for watch, _ in self._limits.values():
                    if watch is not own:
                        watch.take_off(took)
