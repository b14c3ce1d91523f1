"""A caller's wait for one task, on a thread or in a coroutine."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from vega_celery.lifecycle.waits import Wanted
from vega_celery.runtime import offloading, waiting
from vega_celery.runtime.mode import Waiter
from vega_celery.runtime.waking import Sleeper, Waker

T = TypeVar("T")

_BRIEF = 0.025  # seconds. Such a wait only polls, which costs less than the commit that makes its task notify.
_COVERED_PAUSE = 1.0
# Seconds of pause for each waiter in the process, which bounds their own looks together at 20 and at 200 a second.
_COVERED_SHARE = 0.05
_UNCOVERED_SHARE = 0.005


class LiveWaiter(Waiter):
    """Looks when its waker says so, and by itself after each pause. With no waker, it only polls."""

    def __init__(self, waker: Waker | None, task_id: str, wanted: Wanted) -> None:
        self._waker = waker
        self._task_id = task_id
        self._wanted = wanted
        self._began = time.monotonic()
        self._sleeper: Sleeper | None = None
        self._wake: Callable[[], object] = lambda: None

    def until(self, look: Callable[[], T | None], timeout: float | None) -> T:
        woken = threading.Event()
        self._wake = woken.set
        pauses = waiting.pauses(timeout, partial(self._least_pause, is_crowd=False))
        while (found := waiting.look_once(look)) is None:
            pause = next(pauses)
            # A thread gains nothing from a waker that can only poll, and that would cost a connection.
            if self._waker is not None and self._waker.listener.can_listen:
                self._enlist(self._waker, pause)
            woken.wait(pause)
            woken.clear()
        return found

    async def until_async(self, look: Callable[[], T | None], timeout: float | None) -> T:
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(woken.set)

        self._wake = wake
        pauses = waiting.pauses(timeout, partial(self._least_pause, is_crowd=True))
        while (found := await offloading.read(partial(waiting.look_once, look))) is None:
            pause = next(pauses)
            if self._waker is not None:
                self._enlist(self._waker, pause)
            timer = loop.call_later(pause, woken.set)
            try:
                await woken.wait()
            finally:
                timer.cancel()
            woken.clear()
        return found

    def close(self) -> None:
        if self._waker is not None and self._sleeper is not None:
            self._waker.remove(self._sleeper)

    def _enlist(self, waker: Waker, pause: float) -> None:
        if self._sleeper is None and time.monotonic() + pause > self._began + _BRIEF:
            self._sleeper = Sleeper(self._task_id, self._wanted, lambda: self._wake())
            waker.add(self._sleeper)

    def _least_pause(self, is_crowd: bool) -> float:
        """`is_crowd`: the waiter shares a few threads with any number of others."""
        waiters = len(self._waker) if is_crowd and self._waker is not None else 0
        if self._sleeper is not None and self._sleeper.is_covered:
            return max(_COVERED_PAUSE, waiters * _COVERED_SHARE)
        return waiters * _UNCOVERED_SHARE
