"""What flow control holds back in the whole store: the paused queues, and the largest throttles and fair keys."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, TypeVar

from vega_celery.handles.views import to_datetime
from vega_celery.lifecycle.flow import HeldBy, Rate
from vega_celery.store.database import Database
from vega_celery.store.flow import pauses
from vega_celery.store.reads import flow, overview
from vega_celery.store.reads.task_reads import Found

T = TypeVar("T")


@dataclass(frozen=True)
class PausedQueue:
    queue: str
    since: datetime
    waiting: int


@dataclass(frozen=True)
class Throttle:
    key: str
    rate: str
    """That of the oldest task."""
    waiting: int
    room_at: datetime | None
    """When it next has room. None while all its room is kept for tasks that were sent."""
    oldest_id: str


@dataclass(frozen=True)
class FairKey:
    key: str
    queue: str | None
    waiting: int
    oldest_id: str


@dataclass(frozen=True)
class Keys(Generic[T]):
    """`count` and `waiting` cover all the keys, and not only the `largest`."""

    count: int
    waiting: int
    largest: list[T]


@dataclass(frozen=True)
class Flow:
    """A task counts under each key that it has, whatever holds it just now. In `held_back` it counts once."""

    held_back: dict[HeldBy, int]
    paused: list[PausedQueue]
    throttles: Keys[Throttle]
    fair_keys: Keys[FairKey]


def load(database: Database, most: int | None) -> Flow:
    totals = flow.totals(database)
    held_back = Counter[HeldBy]()
    for (_, by), tasks in totals.items():
        held_back[by] += tasks
    return Flow(
        held_back={by: held_back[by] for by in HeldBy},
        paused=_paused(database, totals),
        throttles=_throttles(database, most) if totals else Keys(0, 0, []),
        fair_keys=_fair_keys(database, most) if totals else Keys(0, 0, []),
    )


def paused_queue(database: Database, queue: str) -> PausedQueue | None:
    return next((it for it in _paused(database, flow.totals(database)) if it.queue == queue), None)


def throttle_of(row: Found, key: str, queue: str | None) -> flow.Throttled:
    return flow.Throttled(key, Rate(row.throttle_claims, row.throttle_period), queue or "")


def rooms(database: Database, throttles: list[flow.Throttled], now: float) -> list[datetime | None]:
    """`Throttle.room_at` for each. One that has room gives `now`."""
    return [None if at is None else to_datetime(max(at, now)) for at in flow.room_at(database, throttles)]


def _paused(database: Database, totals: Counter[tuple[str, HeldBy]]) -> list[PausedQueue]:
    since = pauses.since(database)
    return [PausedQueue(queue, to_datetime(at), totals[queue, HeldBy.PAUSE]) for queue, at in since.items()]


def _throttles(database: Database, most: int | None) -> Keys[Throttle]:
    rows = flow.largest_throttles(database, most)
    throttles = [throttle_of(row, row.key, row.queue) for row in rows]
    found = zip(rows, throttles, rooms(database, throttles, overview.clock(database)), strict=True)
    return _keys(rows, [Throttle(row.key, str(it.rate), int(row.waiting), at, row.id) for row, it, at in found])


def _fair_keys(database: Database, most: int | None) -> Keys[FairKey]:
    rows = flow.largest_fair_keys(database, most)
    return _keys(rows, [FairKey(row.key, row.queue or None, int(row.waiting), row.id) for row in rows])


def _keys(rows: list[Found], largest: list[T]) -> Keys[T]:
    return Keys(rows[0].of, int(rows[0].all_waiting), largest) if rows else Keys(0, 0, [])
