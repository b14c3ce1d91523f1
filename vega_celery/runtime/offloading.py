"""Keeps blocking calls off an event loop. The calls keep their context variables."""

import asyncio
import contextvars
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from sqlalchemy.util import await_only
from sqlalchemy.util.concurrency import in_greenlet

from vega_celery.store.connections.forking import at_fork

T = TypeVar("T")

# A loop makes this many calls at once, so they need as few connections. A slow call gives up its place, up to a point.
_PLACES = 2
_SLOW_SECONDS = 0.5
_MOST_THREADS = 16


class _Places:
    """Lets `_PLACES` of each loop's calls go on at once."""

    def __init__(self) -> None:
        self._by_loop: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    def of(self, loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
        if loop not in self._by_loop:
            for closed in [other for other in list(self._by_loop) if other.is_closed()]:
                self._by_loop.pop(closed, None)
            self._by_loop[loop] = asyncio.Semaphore(_PLACES)
        return self._by_loop[loop]


_shared_places = _Places()


class _Threads:
    """Threads for one kind of call, with a line of its own. So a backlog of one kind holds up no other.

    They are not the loop's own threads, which a database that hangs would use up.
    """

    def __init__(self) -> None:
        self._line = _Places()
        self._reset()
        at_fork(after_in_child=self._reset)

    async def call(self, call: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        async with self._line.of(loop), _shared_places.of(loop):
            result = loop.run_in_executor(self._executor, contextvars.copy_context().run, call)
            try:
                await asyncio.wait([result], timeout=_SLOW_SECONDS)
            except BaseException:
                result.cancel()
                raise
        return await result

    def _reset(self) -> None:
        self._executor = ThreadPoolExecutor(_MOST_THREADS, "vega-async")


write = _Threads().call
read = _Threads().call


def can_await() -> bool:
    """Whether this plain function runs under SQLAlchemy's `greenlet_spawn`, and so can let its loop go on."""
    return in_greenlet()


def blocking(call: Callable[[], T]) -> T:
    """Makes the call: in a thread, if the loop can go on meanwhile, and otherwise here."""
    return await_only(write(call)) if can_await() else call()


def while_handling(call: Callable[[], T]) -> Callable[[], T]:
    """Lets the call see, on another thread or greenlet, the exception that is being handled here."""
    error = sys.exc_info()[1]
    return call if error is None else partial(_while_handling, error, call)


def _while_handling(error: BaseException, call: Callable[[], T]) -> T:
    traceback = error.__traceback__
    try:
        raise error
    except BaseException:
        error.__traceback__ = traceback
        return call()
