"""`subscribe()` and `watch()`: what happens to one task until it ends, for `for` and for `async for`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from weakref import finalize

from vega_celery.handles import arguments, views
from vega_celery.lifecycle.events import Event
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import FINAL
from vega_celery.lifecycle.waits import Wanted
from vega_celery.runtime import checks
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import task_reads

T = TypeVar("T")


@dataclass
class News(Generic[T]):
    items: list[T]
    cursor: Any  # the next look finds what is new since this
    has_ended: bool


class Feed(Generic[T]):
    """An iterator and an asynchronous iterator. It stops waiting once it has ended, is closed or is dropped."""

    def __init__(
        self, runtime: Runtime, task_id: str, look: Callable[[Any], News[T] | None], timeout: float | None
    ) -> None:
        self._mode = runtime.mode
        self._look = look
        self._cursor: Any = None
        self._timeout = timeout
        self._waiter = self._mode.waiter(task_id, Wanted.CHANGE)
        self._end = finalize(self, self._waiter.close)
        self._unread: deque[T] = deque()

    def __iter__(self) -> Feed[T]:
        return self

    def __next__(self) -> T:
        if not self._unread and self._end.alive:
            self._take(self._waiter.until(self._look_or_refuse, self._timeout))
        if not self._unread:
            raise StopIteration
        return self._unread.popleft()

    def __aiter__(self) -> Feed[T]:
        return self

    async def __anext__(self) -> T:
        if not self._unread and self._end.alive:
            self._take(await self._waiter.until_async(self._look_or_refuse, self._timeout))
        if not self._unread:
            raise StopAsyncIteration
        return self._unread.popleft()

    def close(self) -> None:
        self._unread.clear()
        self._end()

    async def aclose(self) -> None:
        self.close()

    def _look_or_refuse(self) -> News[T] | None:
        news = self._look(self._cursor)
        if news is None:
            self._mode.refuse_to_wait_in_a_task()
        return news

    def _take(self, news: News[T]) -> None:
        """Only this moves the cursor, so a wait that is cancelled during its look loses nothing."""
        self._unread += news.items
        self._cursor = news.cursor
        if news.has_ended:
            self._end()


def events(runtime: Runtime, task_id: str, require_hope: Callable[[], object], timeout: float | None) -> Feed[Event]:
    """`require_hope` raises if the task has no row, and will get none."""

    def look(last_seq: int | None) -> News[Event] | None:
        rows = task_reads.history(runtime.database, task_id, last_seq or 0)
        if not rows:
            require_hope()
            return None
        return News([views.event(row) for row in rows], rows[-1].seq, any(row.what in FINAL for row in rows))

    return Feed(runtime, task_id, look, timeout)


def snapshots(
    runtime: Runtime, task_id: str, require_hope: Callable[[], object], timeout: float | None
) -> Feed[Snapshot]:
    def look(last: object) -> News[Snapshot] | None:
        row = task_reads.task(runtime.database, task_id) if checks.is_storable(task_id) else None
        if row is None:
            require_hope()
            return None
        standing = (row.state, row.attempt, row.is_held, row.progress, row.total, row.succeeded, row.failed)
        if standing == last:
            return None
        return News(arguments.if_shown(runtime, [views.snapshot(runtime, row)]), standing, row.state in FINAL)

    return Feed(runtime, task_id, look, timeout)
