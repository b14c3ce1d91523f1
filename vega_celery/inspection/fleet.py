"""Who is at work: live workers, and held keys with their lines."""

import json
from dataclasses import dataclass

from vega_celery.inspection import lookup
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.runtime.core import Runtime
from vega_celery.store import workers as heartbeats
from vega_celery.store.reads import causes

_KEYS, _FOR_EACH_KEY = 12, 3


@dataclass(frozen=True)
class Worker:
    id: str
    hostname: str
    queues: list[str]
    """Empty for a process that only keeps a block open."""
    seen_at: float


@dataclass(frozen=True)
class HeldKey:
    key: str
    holders: list[Snapshot]
    held_by: int
    next: list[Snapshot]
    waiting: int


def workers(runtime: Runtime) -> list[Worker]:
    return [Worker(it.id, it.hostname, json.loads(it.queues), it.seen_at) for it in heartbeats.alive(runtime.database)]


def held_keys(runtime: Runtime) -> tuple[list[HeldKey], int]:
    """Those with the longest lines, and how many are held in all."""
    database = runtime.database
    found = causes.held_keys(database, _KEYS)
    holders = causes.holders(database, [it.key for it in found]) if found else []
    keys = []
    for it in found:
        holding = [holder.id for holder in holders if holder.key == it.key]
        line = causes.next_in_line(database, it.key, _FOR_EACH_KEY) if it.waiting else []
        first, waiting = (lookup.snapshots(runtime, ids[:_FOR_EACH_KEY], brief=True) for ids in (holding, line))
        keys.append(HeldKey(it.key, first, len(holding), waiting, it.waiting))
    return keys, found[0].of if found else 0
