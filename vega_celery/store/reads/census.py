"""Counts the tasks by queue and state, without reading every row each time.

A final state never changes, so the count of a block of rows that have all ended is remembered. A few such blocks
are read again on each call, in turn, which finds what was pruned and what committed late.
"""

import threading
from collections import defaultdict
from itertools import islice
from typing import NamedTuple

from sqlalchemy import Integer, func, literal_column, or_, select
from sqlalchemy.exc import SQLAlchemyError

from vega_celery.lifecycle.states import FINAL, State
from vega_celery.store.database import Database
from vega_celery.store.reads.task_reads import Found
from vega_celery.store.schema import tasks

BLOCK = 2048
_IN_TURN = 12
_MOST_RANGES = 200
_END = (1 << 63) - 1
_QUICK = 200_000
_t = tasks.c
_SPAN = select(select(func.max(_t.seq)).scalar_subquery() - select(func.min(_t.seq)).scalar_subquery())


class Count(NamedTuple):
    tasks: int
    oldest: float
    """The earliest time at which one of them was created, or is due if it has a due time."""


class Census:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._blocks: dict[int, list[Found]] = {}  # the one that was read longest ago comes first
        self._lock = threading.Lock()
        self._has_counted = False

    def read(self) -> dict[tuple[str, State], Count]:
        """The queue is empty for what has no message of its own, such as a join without `then`."""
        with self._lock:
            self._refresh()
            groups = [group for block in self._blocks.values() for group in block]
        counts: dict[tuple[str, State], Count] = {}
        for _, queue, state, number, oldest in map(list, groups):
            key = (queue or "", State(state))
            before = counts.get(key, Count(0, oldest))
            counts[key] = Count(before.tasks + number, min(before.oldest, oldest))
        return counts

    def read_if_quick(self) -> dict[tuple[str, State], Count] | None:
        """None while a large store is counted for the first time, which a thread of its own then does."""
        if self._has_counted or (self._database.all(_SPAN)[0][0] or 0) < _QUICK:
            return self.read()
        if not self._lock.locked():
            threading.Thread(target=self._count_quietly, name="vega-census", daemon=True).start()
        return None

    def _count_quietly(self) -> None:
        try:
            self.read()
        except SQLAlchemyError:
            self._has_counted = True  # so that the next caller counts, and gets the error

    def _refresh(self) -> None:
        ranges = self._stale_ranges()
        block = _t.seq // literal_column(str(BLOCK), Integer)
        oldest = func.min(func.coalesce(_t.due_at, _t.created_at))
        tally = select(block, _t.queue, _t.state, func.count(), oldest).group_by(block, _t.queue, _t.state)
        if ranges != [(0, _END)]:
            tally = tally.where(or_(*(_t.seq.between(low, high) for low, high in ranges)))
        fresh = defaultdict(list)
        for group in self._database.all(tally):
            fresh[int(group[0])].append(group)
        kept = {
            at: groups
            for at, groups in self._blocks.items()
            if not any(low <= at * BLOCK <= high for low, high in ranges)
        }
        self._blocks, self._has_counted = kept | fresh, True

    def _stale_ranges(self) -> list[tuple[int, int]]:
        """Each block's range reaches to the next known block, so that together they leave no number out."""
        known = sorted(self._blocks)
        stale = {*islice(self._blocks, _IN_TURN), *known[-2:]}
        stale |= {at for at, groups in self._blocks.items() if any(group.state not in FINAL for group in groups)}
        edges = [0, *(at * BLOCK for at in known[1:]), _END + 1]
        ranges: list[tuple[int, int]] = []
        for at, low, beyond in zip(known, edges, edges[1:], strict=False):
            if at in stale:
                ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == low - 1 else low, beyond - 1))
        return ranges if 0 < len(ranges) <= _MOST_RANGES else [(0, _END)]
