"""Holds back Celery's time limits until the task's stopwatch has reached them.

The stopwatch stands still during calls to the store. Once it reaches a limit, Celery strikes: it interrupts or ends the
task as usual.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from kombu.asynchronous import get_event_loop  # type: ignore[attr-defined,unused-ignore]

from vega_celery.runtime import background
from vega_celery.store import stopwatch
from vega_celery.store.stopwatch import Stopwatch
from vega_celery.worker import shared_memory
from vega_celery.worker.processes import is_alive
from vega_celery.worker.shared_memory import STOPWATCHES

if TYPE_CHECKING:
    from billiard.pool import ApplyResult

_TICK = 0.05
_NEVER_SECONDS = 1e9
_PIPE_SECONDS = 1.0


@dataclass
class _Limits:
    """The time limits of a pool's job. Each becomes None when it strikes."""

    watch: Stopwatch
    soft: float | None
    hard: float | None
    has_timer: bool = False


class ProcessLimits:
    """For prefork. The pool's own timers say when a limit may be due, and the pool's own handlers strike."""

    _strike_soft: Callable[[ApplyResult], object]
    _strike_hard: Callable[[ApplyResult], object]

    def __init__(self, worker_id: str, options: dict[str, Any]) -> None:
        self._worker_id = worker_id
        self._options = options
        self._cells = shared_memory.of(worker_id)
        self._limits: WeakKeyDictionary[ApplyResult, _Limits] = WeakKeyDictionary()
        self._jobs: WeakValueDictionary[int, ApplyResult] = WeakValueDictionary()  # by slot
        # Slots are used in turn, since a process that is being killed may still write to its slot.
        self._slots = cycle(STOPWATCHES)
        self._lock = threading.Lock()
        self.pipe_lock: Any = None  # held by a pool process while it writes to the pool's result pipe

    def handler(self, original: type) -> type:
        """A subclass of the pool's `TimeoutHandler` that checks the stopwatch before it strikes."""
        owner = self

        class Handler(original):  # type: ignore[misc]
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs)
                owner._strike_soft = super().on_soft_timeout
                owner._strike_hard = super().on_hard_timeout

            def on_soft_timeout(self, job: ApplyResult) -> None:
                if job in owner._limits:
                    owner._check(job)
                else:
                    owner._strike_soft(job)

            def on_hard_timeout(self, job: ApplyResult) -> None:
                if job in owner._limits:
                    owner._check(job)
                else:
                    owner._kill(job)

        return Handler

    def apply(self, apply: Callable[..., Any], target: Any, *args: Any, **options: Any) -> Any:
        """Submits `target` through the pool's `apply`, with a stopwatch if the task has a time limit."""
        soft = options.get("soft_timeout") or self._options.get("soft_timeout")
        hard = options.get("timeout") or self._options.get("timeout")
        slot = self._free_slot() if soft or hard else None
        if slot is None:
            return apply(target, *args, **options)
        self._cells[slot] = 0.0
        job = apply(partial(_timed_in_process, self._worker_id, slot, target), *args, **options)
        if job is not None:
            limits = _Limits(Stopwatch(self._cells, slot), soft, hard)
            self._jobs[slot] = job
            self._limits[job] = limits
        return job

    def _free_slot(self) -> int | None:
        for slot in islice(self._slots, len(STOPWATCHES)):
            job = self._jobs.get(slot)
            if job is None or job.ready():
                return slot
        return None

    def _check(self, job: ApplyResult, by_timer: bool = False) -> None:
        """Strikes if the job's stopwatch has reached a limit, and sets a timer for any limit that is left."""
        limits = self._limits[job]
        strike: Callable[[ApplyResult], object] | None = None
        if job.ready():
            return
        with self._lock:
            used = limits.watch.read()
            if limits.hard and used >= limits.hard:
                limits.soft = limits.hard = None
                strike = self._kill_if_alive
            elif limits.soft and used >= limits.soft:
                limits.soft = None
                strike = self._strike_soft
            left = [limit - used for limit in (limits.soft, limits.hard) if limit]
            if left and (by_timer or not limits.has_timer):
                limits.has_timer = True
                event_loop = None if self._options.get("threads", True) else get_event_loop()
                timers: Any = event_loop or background  # the event loop is gone during a shutdown
                timers.call_later(max(min(left), _TICK), partial(self._check, job, by_timer=True))
        if strike is not None:
            strike(job)

    def _kill_if_alive(self, job: ApplyResult) -> None:
        """A dead process's stopwatch runs on. Its task has not timed out: the pool will find that it was lost."""
        if all(map(is_alive, job.worker_pids())):
            self._kill(job)

    def _kill(self, job: ApplyResult) -> None:
        """Strikes under the pipe's lock. A process killed while holding that lock would block every other's results."""
        has_lock = self.pipe_lock is not None and self.pipe_lock.acquire(True, _PIPE_SECONDS)
        pids = job.worker_pids()
        try:
            self._strike_hard(job)
            # Wait for the process to die. A release wakes only one waiter, and if that waiter is the dying process,
            # the other processes sleep on.
            give_up = time.monotonic() + _PIPE_SECONDS
            while has_lock and any(map(is_alive, pids)) and time.monotonic() < give_up:
                time.sleep(0.005)
        finally:
            if has_lock:
                self.pipe_lock.release()


def _timed_in_process(worker_id: str, slot: int, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return stopwatch.timed(Stopwatch(shared_memory.of(worker_id), slot), target, *args, **kwargs)


class GreenLimits:
    """For gevent. Celery has only a hard limit there, and takes a `gevent.Timeout` from the task as that limit."""

    def __init__(self, default: float | None) -> None:
        import gevent  # type: ignore[import-untyped,import-not-found,unused-ignore]

        self._gevent, self._default = gevent, default
        self._limits: dict[Any, tuple[Stopwatch, float]] = {}  # by greenlet
        self._hub = gevent.get_hub()
        self._ticker = self._hub.loop.timer(_TICK, _TICK)
        stopwatch.around_waits = self._crediting_others

    def apply(self, apply: Callable[..., Any], target: Any, *args: Any, **options: Any) -> Any:
        """Submits `target` through the pool's `apply`, with a stopwatch in place of Celery's own timer."""
        if hard := options.get("timeout") or self._default:
            on_timeout = options["timeout_callback"]
            target = partial(self._timed, hard, target)
            options.update(timeout=_NEVER_SECONDS, timeout_callback=lambda soft, _: on_timeout(soft, hard))
        return apply(target, *args, **options)

    def _timed(self, hard: float, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        greenlet = self._gevent.getcurrent()
        watch = Stopwatch()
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
    def _crediting_others(self) -> Iterator[None]:
        """Takes a call to the store off the other greenlets' stopwatches, if the call blocked them.

        A driver that does not yield, such as SQLite's, makes every greenlet wait.
        """
        if not self._limits or self._gevent.get_hub() is not self._hub:
            yield
            return
        own = stopwatch.current()
        began = time.monotonic()
        hubs_turn = self._hub.loop.run_callback(lambda: None)  # stays pending unless the call yields to the hub
        try:
            yield
        finally:
            if hubs_turn.pending and (took := time.monotonic() - began) > _TICK:
                for watch, _ in self._limits.values():
                    if watch is not own:
                        watch.take_off(took)
