"""A step, with the consequences that it has still to draw."""

import heapq
from collections import deque
from itertools import count

from vega_celery.store.database import Transaction
from vega_celery.store.rows import Row
from vega_celery.store.step import Step
from vega_celery.store.waits import Wait


class Work(Step):
    def __init__(self, transaction: Transaction, has_broker: bool = True) -> None:
        super().__init__(transaction, has_broker)
        self.news: list[tuple[int, int, Row, Wait, Row | None]] = []
        self.to_admit: deque[Row] = deque()
        self.freed_keys: dict[str, None] = {}
        self.building: set[str] = set()  # joins whose branches are still being written
        self.caller_waits = False  # a new row's cycle is the caller's error
        self.reported_by_caller: set[str] = set()
        self.caller_has_reported = False
        self._order = count()

    def tell(self, waiter: Row, wait: Wait, target: Row | None) -> None:
        """The oldest waiter hears first. Parents are older than children, so `parent` outranks `dep-failure`."""
        heapq.heappush(self.news, (waiter.seq, next(self._order), waiter, wait, target))
