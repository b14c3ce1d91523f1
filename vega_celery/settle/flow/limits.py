"""How many more tasks of each throttle key may be let through, so that their claims will be allowed.

The limit itself is kept by the claim. This spares messages that would be refused, and keeps the order: a task with a
slow rate needs a gap in its key's claims, which tasks with a faster one would never leave.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from vega_celery.lifecycle.flow import LEAD, Rate, Waiter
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
        # These are by key, too.
        self._taken = Counter[str]()  # the claims that are to come
        self._coming: dict[str, set[Rate]] = defaultdict(set)  # the rates of those that are to come soon
        self._rivals: dict[str, deque[int]] = defaultdict(deque)  # the `seq` of each that has no fair key, in order
        self._oldest_rivals: dict[str, dict[Rate, int]] = defaultdict(dict)  # the lowest `seq` that has each rate
        self._times: dict[tuple[str, int], float] = {}
        sizes = Counter(waiter.line.throttle_key for waiter in waiters if waiter.rate)
        if not sizes:
            return
        stalled = self._read_passes(work, queue, list(sizes))
        if has_rivals:
            self._read_rivals(work, queue, list(sizes), stalled)
        rates = {(waiter.line.throttle_key, waiter.rate) for waiter in waiters if waiter.rate}
        rates |= {(key, rate) for key in sizes for rate in self._coming[key]}
        spans = {Span(key, rate.claims - self._taken[key], sizes[key] + len(self._rivals[key])) for key, rate in rates}
        spans |= {Span(key, rate.claims, 1) for key in sizes for rate in self._oldest_rivals[key]}
        self._times = claim_log.times(work.transaction.connection, list(spans))

    def _read_passes(self, work: UnitOfWork, queue: str, keys: list[str]) -> set[tuple[str, str]]:
        """Returns each key and other queue whose messages are not being claimed."""
        stalled = set()
        for found in passes.throttled(work.transaction, keys, work.now - GRACE):
            # A queue with no name stands for several.
            if found.is_recent or (queue and found.queue == queue and found.is_own):
                self._taken[found.throttle_key] += found.unclaimed
            else:
                stalled.add((found.throttle_key, found.queue))
            if found.is_recent:
                self._coming[found.throttle_key].add(Rate(found.throttle_claims, found.throttle_period))
        return stalled

    def _read_rivals(self, work: UnitOfWork, queue: str, keys: list[str], stalled: set[tuple[str, str]]) -> None:
        """Reads the front of each other throttle's first line, and of its line that has no fair key."""
        found = lines.throttles_elsewhere(work, queue, keys, work.now - GRACE)
        others = [other for other in found if (other.throttle_key, other.queue) not in stalled]
        first = {line.id for its_lines in lines.first_lines(work, others, 1).values() for line in its_lines}
        for rival in lines.first_waiters(work, first | {other.id for other in others}, FEW):
            if not rival.line.fair_key:
                self._rivals[rival.line.throttle_key].append(rival.seq)
            if rival.rate:
                self._oldest_rivals[rival.line.throttle_key].setdefault(rival.rate, rival.seq)

    def allows(self, waiter: Waiter) -> bool:
        """Once a waiter is refused, so are all after it with its key, whatever their own rates."""
        key, rate, now = waiter.line.throttle_key, waiter.rate, self._now
        if rate is None or key in self.closed_until:
            return rate is None
        rivals = self._rivals[key]
        while rivals and rivals[0] < waiter.seq and not waiter.line.fair_key:
            rivals.popleft()
            self._taken[key] += 1
        taken = self._taken[key]
        lead = min(LEAD, rate.period / 2) if self._leads and rate.period <= _LONGEST_LED else 0
        own_room_at = self._room(key, rate, taken)
        # Messages are claimed in any order, so each that is out must still have room after this one.
        self._room_at = max([own_room_at, *(self._room(key, other, taken) for other in self._coming[key])])
        rivals_until = self._kept_for_rivals(waiter)
        if own_room_at - lead >= now:
            # A claim that is to come may never come, and only its own queue hears of that.
            until = min(own_room_at - lead, now + GRACE if taken else math.inf)
            self.closed_until[key] = max(until, now + lead * _GATHERING)
        elif self._room_at - lead >= now or taken >= _MOST_PASSES:
            self.closed_until[key] = now + _SOON
        elif rivals_until >= now:
            self.closed_until[key] = min(rivals_until, now + GRACE)
        return key not in self.closed_until

    def take(self, waiter: Waiter) -> bool:
        if is_allowed := self.allows(waiter):
            self.room_at[waiter.task_id] = max(self._now, self._room_at + _CLOCK_STEP) if waiter.rate else self._now
            if waiter.rate:
                self._taken[waiter.line.throttle_key] += 1
                self._coming[waiter.line.throttle_key].add(waiter.rate)
        return is_allowed

    def _room(self, key: str, rate: Rate, taken: int) -> float:
        """When the rate allows a claim, after `taken` others that are to come."""
        back = rate.claims - taken
        return (self._times.get((key, back), -math.inf) if back > 0 else self._now) + rate.period

    def _kept_for_rivals(self, waiter: Waiter) -> float:
        """Until when an older waiter of another queue, with another rate, has the key to itself.

        That ends soon after the rival has room, so two queues cannot wait for each other for good.
        """
        key = waiter.line.throttle_key
        older = [rate for rate, seq in self._oldest_rivals[key].items() if seq < waiter.seq and rate != waiter.rate]
        return max((self._room(key, rate, 0) for rate in older), default=-math.inf) + GRACE
