"""Counts the tasks by queue and state, without reading every row each time.

A final state never changes, so the count of a block of rows that have all ended is remembered. A few such blocks
are read again on each call, in turn, which finds what was pruned and what committed late.
"""

import math
import threading
from collections import Counter, defaultdict
from itertools import islice
from typing import NamedTuple

from sqlalchemy import ColumnElement, Integer, case, func, literal_column, null, or_, select
from sqlalchemy.exc import SQLAlchemyError

from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import FINAL, WAITING, State
from vega_celery.store import rules
from vega_celery.store.database import Database
from vega_celery.store.reads.task_reads import Found, last_event_at
from vega_celery.store.schema import tasks
from vega_celery.store.sql import HIGHEST_SEQ, one_of

BLOCK = 2048
_IN_TURN = 12  # how many of the blocks that were read longest ago each call reads again
_MOST_RANGES = 200  # with more stale ranges than this, the whole table is read
_QUICK_ROWS = 200_000  # a store with fewer rows is counted while the caller waits
_task = tasks.c
_SPAN = select(select(func.max(_task.seq)).scalar_subquery() - select(func.min(_task.seq)).scalar_subquery())
# A task that a throttle or its turn has let through has waited for a worker only since then.
_IS_LET_THROUGH = _task.sent_at.is_not(None) & rules.needs_pass(_task)
# A promise or a parked workflow may rightly wait for days, and a workflow that was woken has waited only since then.
_WAITS_SINCE = case(
    (_task.finished_at.is_not(None), null()),
    (_task.is_workflow | _task.is_held | one_of(_task.name, [Placeholder.PROMISE]) | _IS_LET_THROUGH, null()),
    else_=func.coalesce(_task.due_at, _task.created_at),
)
_WOKEN_AT = case(
    (_task.is_held, null()),
    (_IS_LET_THROUGH & (_task.due_at < last_event_at(tasks)), last_event_at(tasks)),
    else_=func.coalesce(_task.due_at, last_event_at(tasks)),
)
_IS_READ_APART = _task.finished_at.is_(None) & (
    _IS_LET_THROUGH | _task.is_held | (_task.is_workflow & one_of(_task.state, WAITING - {State.PARKED_DEPS}))
)
_HELD_NAME = case((_task.is_held, _task.name)).label("held_name")


class Count(NamedTuple):
    tasks: int
    oldest: float
    """When the first of the tasks was created, fell due, was woken or was let through. Infinite if none counts."""


class Census:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._blocks: dict[int, list[Found]] = {}  # the block that was read longest ago comes first
        self._lock = threading.Lock()
        self._has_counted = False

    def read(self) -> dict[tuple[str, State], Count]:
        """The counts by queue and state. The queue is "" for a row with no message, such as a join without `then`."""
        with self._lock:
            self._refresh()
            groups = [group for block in self._blocks.values() for group in block]
        counts: dict[tuple[str, State], Count] = {}
        for _, queue, state, number, oldest, *_ in map(list, groups):
            key = (queue or "", State(state))
            before = counts.get(key, Count(0, math.inf))
            counts[key] = Count(before.tasks + number, before.oldest if oldest is None else min(before.oldest, oldest))
        return counts

    def held(self) -> Counter[str]:
        """The held workflows by name, as of the last read."""
        held: Counter[str] = Counter()
        for block in self._blocks.values():
            for group in block:
                if group.held_name is not None:
                    held[group.held_name] += group.apart
        return held

    def read_if_quick(self) -> dict[tuple[str, State], Count] | None:
        """As `read`, but None until a large store has been counted once. A background thread does that first count."""
        if self._has_counted or (self._database.all(_SPAN)[0][0] or 0) < _QUICK_ROWS:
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
        fresh = defaultdict(list)
        for group in self._groups(ranges):
            fresh[int(group[0])].append(group)
        kept = {
            block_number: groups
            for block_number, groups in self._blocks.items()
            if not any(low <= block_number * BLOCK <= high for low, high in ranges)
        }
        self._blocks = kept | fresh
        self._has_counted = True

    def _groups(self, ranges: list[tuple[int, int]]) -> list[Found]:
        """Each has its block, queue and state, its number of tasks, their oldest time, `held_name` and `apart`."""
        keys = (_task.seq // literal_column(str(BLOCK), Integer), _task.queue, _task.state)
        apart = func.count(case((_IS_READ_APART, literal_column("1")))).label("apart")
        tally = select(*keys, func.count(), func.min(_WAITS_SINCE), null().label("held_name"), apart)
        if ranges != [(0, HIGHEST_SEQ)]:
            tally = tally.where(_within(ranges))
        groups = self._database.by_block(tally.group_by(*keys))
        blocks = {int(group[0]) for group in groups if group.apart}
        if not blocks:
            return groups
        # These have been counted. They are read apart, since a subquery keeps PostgreSQL from counting in parallel.
        again = [(block * BLOCK, (block + 1) * BLOCK - 1) for block in blocks]
        details = select(*keys, literal_column("0", Integer), func.min(_WOKEN_AT), _HELD_NAME, apart)
        details = details.where(_IS_READ_APART, _within(again if len(again) <= _MOST_RANGES else ranges))
        return groups + self._database.all(details.group_by(*keys, _HELD_NAME))

    def _stale_ranges(self) -> list[tuple[int, int]]:
        """The ranges of `seq` to read again, with both ends included.

        Each block's range reaches to the next known block, so that together the ranges leave no number out.
        """
        known = sorted(self._blocks)
        stale = {*islice(self._blocks, _IN_TURN), *known[-2:]}
        stale |= {
            block_number
            for block_number, groups in self._blocks.items()
            if any(group.state not in FINAL for group in groups)
        }
        edges = [0, *(block_number * BLOCK for block_number in known[1:]), HIGHEST_SEQ + 1]
        ranges: list[tuple[int, int]] = []
        for block_number, low, beyond in zip(known, edges, edges[1:], strict=False):
            if block_number not in stale:
                continue
            if ranges and ranges[-1][1] == low - 1:
                ranges[-1] = (ranges[-1][0], beyond - 1)  # extends the range just before
            else:
                ranges.append((low, beyond - 1))
        return ranges if 0 < len(ranges) <= _MOST_RANGES else [(0, HIGHEST_SEQ)]


def _within(ranges: list[tuple[int, int]]) -> ColumnElement[bool]:
    return or_(*(_task.seq.between(low, high) for low, high in ranges))
