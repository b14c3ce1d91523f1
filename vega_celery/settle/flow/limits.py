"""How many more tasks of each throttle key may be let through, so that their claims will be allowed.

This only spares messages that would be refused. The limit itself is kept by the claim.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from vega_celery.lifecycle.flow import LEAD, Waiter
from vega_celery.store.flow import claim_log, lines, passes
from vega_celery.store.flow.claim_log import Span
from vega_celery.store.flow.passes import GRACE
from vega_celery.store.unit_of_work import FEW, UnitOfWork

_MOST_PASSES = 1000  # of one key in one queue, however high its rate: each release counts them
_SOON = 0.1
_GATHERING = 0.4  # a throttle stays closed for this share of its lead, so that one release takes several waiters
_LONGEST_LED = 5  # seconds. A longer period loses little to the trip.
_CLOCK_STEP = 0.001  # SQLite's clock is no finer


class Limits:
    def __init__(
        self, work: UnitOfWork, queue: str, waiters: Sequence[Waiter], has_rivals: bool = False, leads: bool = False
    ) -> None:
        """Reads what is needed to judge `waiters`.

        With `has_rivals`, older ones may be waiting in other queues. With `leads`, a waiter may go up to `LEAD` early.
        """
        self._now = self._room_at = work.now
        self._leads = leads
        self.room_at: dict[str, float] = {}  # by the id of each waiter that was taken: when it can be claimed
        self.closed_until: dict[str, float] = {}  # by key, once a waiter has been refused: when to look again
        self._taken = Counter[str]()  # by key: the claims that are to come
        self._rivals: dict[str, deque[int]] = defaultdict(deque)  # by key: the `seq` of each, in order
        sizes = Counter(waiter.line.throttle_key for waiter in waiters if waiter.rate)
        stalled = set()
        for found in passes.throttled(work.transaction, sizes, work.now - GRACE) if sizes else ():
            # A queue with no name stands for several.
            if found.is_recent or (queue and found.queue == queue and found.is_own):
                self._taken[found.throttle_key] += found.unclaimed
            else:
                stalled.add((found.throttle_key, found.queue))
        unfair_keys = {waiter.line.throttle_key for waiter in waiters if waiter.rate and not waiter.line.fair_key}
        if has_rivals and unfair_keys:
            others = lines.throttles_elsewhere(work, queue, unfair_keys, work.now - GRACE)
            line_ids = [other.id for other in others if (other.throttle_key, other.queue) not in stalled]
            for rival in lines.first_waiters(work, line_ids, FEW):
                self._rivals[rival.line.throttle_key].append(rival.seq)
                sizes[rival.line.throttle_key] += 1
        rates = {(waiter.line.throttle_key, waiter.rate.claims) for waiter in waiters if waiter.rate}
        spans = [Span(key, claims - self._taken[key], sizes[key]) for key, claims in rates]
        self._times = claim_log.times(work.transaction.connection, spans)

    def allows(self, waiter: Waiter) -> bool:
        """Once a waiter is refused, so are all after it with its key, whatever their own rates."""
        key = waiter.line.throttle_key
        if waiter.rate is None or key in self.closed_until:
            return waiter.rate is None
        rivals = self._rivals[key]
        while rivals and rivals[0] < waiter.seq and not waiter.line.fair_key:
            rivals.popleft()
            self._taken[key] += 1
        taken = self._taken[key]
        back = waiter.rate.claims - taken
        lead = min(LEAD, waiter.rate.period / 2) if self._leads and waiter.rate.period <= _LONGEST_LED else 0
        earlier_at = self._times.get((key, back), -math.inf) if back > 0 else self._now
        self._room_at = earlier_at + waiter.rate.period
        if self._room_at - lead >= self._now:
            # A claim that is to come may never come, and only its own queue hears of that.
            until = min(self._room_at - lead, self._now + GRACE if taken else math.inf)
            self.closed_until[key] = max(until, self._now + lead * _GATHERING)
        elif taken >= _MOST_PASSES:
            self.closed_until[key] = self._now + _SOON
        return key not in self.closed_until

    def take(self, waiter: Waiter) -> bool:
        if is_allowed := self.allows(waiter):
            self._taken[waiter.line.throttle_key] += 1
            self.room_at[waiter.task_id] = max(self._now, self._room_at + _CLOCK_STEP) if waiter.rate else self._now
        return is_allowed
