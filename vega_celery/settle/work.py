"""A step, with the consequences that it has still to draw."""

import heapq
from collections import deque
from itertools import count

from vega_celery.lifecycle.jobs import Job
from vega_celery.store.database import Transaction
from vega_celery.store.rows import Row
from vega_celery.store.step import Step
from vega_celery.store.waits import Wait


class Work(Step):
    def __init__(self, transaction: Transaction, has_broker: bool = True, is_bounded: bool = False) -> None:
        super().__init__(transaction, has_broker, is_bounded)
        self.news: list[tuple[int, int, Row, Wait, Row | None]] = []
        self.to_admit: deque[Row] = deque()
        self.freed_keys: dict[str, None] = {}
        self.owing: list[tuple[int, int, Row]] = []
        self.building: set[str] = set()  # joins whose branches are still being written
        self.caller_waits = False  # a new row's cycle, or its held key, is the caller's error
        self.reported_by_caller: set[str] = set()
        self.caller_has_reported = False
        self._order = count()

    def tell(self, waiter: Row, wait: Wait, target: Row | None) -> None:
        """The oldest waiter hears first. Parents are older than children, so `parent` outranks `dep-failure`."""
        heapq.heappush(self.news, (waiter.seq, next(self._order), waiter, wait, target))

    def defer_wait(self, tree: Row, wait: Wait) -> None:
        self.defer_in(tree, Job.WAIT, wait.waiter_id, other_id=wait.target_id, detail=wait.kind, position=wait.branch)

    def look_at_compensation(self, join: Row) -> None:
        """The youngest first, so that an inner join has started its compensation when the outer one looks."""
        heapq.heappush(self.owing, (-join.seq, next(self._order), join))
