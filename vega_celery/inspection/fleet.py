"""The live workers, and the held keys with the tasks in line for each."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from vega_celery.inspection import lookup
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.runtime.core import Runtime
from vega_celery.store import workers as heartbeats
from vega_celery.store.reads import causes

_MOST_TASKS_PER_KEY = 3


@dataclass(frozen=True)
class Worker:
    id: str
    hostname: str
    queues: list[str]
    """Empty for a process that only keeps a block open."""
    seen_at: float
    app: str | None


@dataclass(frozen=True)
class HeldKey:
    """`holders` and `next` have only the first few tasks. `held_by` and `waiting` count them all."""

    key: str
    holders: list[Snapshot]
    held_by: int
    next: list[Snapshot]
    waiting: int


def workers(runtime: Runtime) -> list[Worker]:
    return [
        Worker(id=row.id, hostname=row.hostname, queues=json.loads(row.queues), seen_at=row.seen_at, app=row.app)
        for row in heartbeats.alive(runtime.database)
    ]


def served(by: Iterable[Worker]) -> Counter[str]:
    """How many of the workers serve each queue."""
    return Counter(queue for worker in by for queue in worker.queues)


def held_keys(runtime: Runtime, most: int, skipped: int = 0) -> tuple[list[HeldKey], int]:
    """The keys with the longest lines, and how many keys are held in all."""
    database = runtime.database
    rows = causes.held_keys(database, most, skipped)
    if not rows:
        return [], 0
    holders = causes.holders(database, [row.key for row in rows])
    keys = []
    for row in rows:
        holder_ids = [holder.id for holder in holders if holder.key == row.key]
        next_ids = causes.next_in_line(database, row.key, _MOST_TASKS_PER_KEY) if row.waiting else []
        held_key = HeldKey(
            key=row.key,
            holders=lookup.snapshots(runtime, holder_ids[:_MOST_TASKS_PER_KEY], brief=True),
            held_by=len(holder_ids),
            next=lookup.snapshots(runtime, next_ids[:_MOST_TASKS_PER_KEY], brief=True),
            waiting=row.waiting,
        )
        keys.append(held_key)
    return keys, rows[0].of
