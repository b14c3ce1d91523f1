"""Releases a queue's waiters, as far as its places and their throttles allow.

One release reads only the front of the rotation and of each line, with a fixed number of statements. So it costs the
same however many wait, and a key that is throttled costs nothing until its time comes.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import count, pairwise, takewhile
from math import ceil

from vega_celery.lifecycle.flow import LineName, Waiter
from vega_celery.settle.flow.limits import Limits
from vega_celery.settle.flow.places import Places
from vega_celery.store import parcels, rules
from vega_celery.store.flow import lines, passes
from vega_celery.store.flow.lines import STEP, Line, Throttle, Turn
from vega_celery.store.unit_of_work import FEW, UnitOfWork

_NEXT_ROUND = 0.05  # seconds until a throttle wakes more of its lines, while the queue has no place for them


class Outcome(Enum):
    NOTHING_TO_DO = auto()
    DONE = auto()
    CUT_SHORT = auto()  # another release may find more


@dataclass
class _Front:
    """The front of a line, as it was read."""

    line: Line
    waiters: deque[Waiter] = field(default_factory=deque)
    is_whole: bool = True

    @property
    def is_gone(self) -> bool:
        return self.is_whole and not self.waiters


@dataclass
class _Share:
    """A turn, with the fronts of its first lines."""

    turn: Turn
    fronts: list[_Front]
    is_whole: bool  # it has no other line
    left: int  # how many more of its waiters this release may take

    @property
    def oldest_first(self) -> list[_Front]:
        return sorted((front for front in self.fronts if front.waiters), key=lambda front: front.waiters[0].seq)


def release(work: UnitOfWork, queue: str, leads: bool = False) -> Outcome:
    """`leads` is for a worker with a free process, since a message that comes early keeps a process waiting."""
    lines.lock(work, [queue])
    if queue in work.transaction.paused:
        return Outcome.NOTHING_TO_DO
    return _Release(work, queue).run(leads)


class _Release:
    def __init__(self, work: UnitOfWork, queue: str) -> None:
        self._work = work
        self._queue = queue
        self._clock = count(work.now, STEP)
        self._has_more_turns = False

    @cached_property
    def _places(self) -> Places:
        return Places(self._work.transaction, self._queue)

    def run(self, leads: bool) -> Outcome:
        work = self._work
        due = lines.due_throttles(work, self._queue, FEW)
        self._wake(due)
        shares = self._read_shares()
        waiters = [waiter for share in shares for front in share.fronts for waiter in front.waiters]
        limits = Limits(work, self._queue, waiters, has_rivals=True, leads=leads)
        chosen = self._take_turns(shares, limits)
        self._save(shares, limits)
        self._send(chosen)
        work.let_through |= limits.room_at
        if parcels.unpause(work, self._queue) or len(due) == FEW or self._may_have_more(shares):
            return Outcome.CUT_SHORT
        return Outcome.DONE if due or shares else Outcome.NOTHING_TO_DO

    def _wake(self, due: list[Throttle]) -> None:
        """Gives turns to the throttles' first lines. One that then finds no room goes back, and keeps its rank."""
        if not due:
            return
        work = self._work
        most = FEW // len(due)
        first = lines.first_lines(work, due, most + 1)
        woken = [line for its_lines in first.values() for line in its_lines[:most]]
        for line in woken:
            line.is_throttled = False
        lines.save(work, woken)
        lines.save_turns(work, self._turns_for([its_lines[:most] for its_lines in first.values()]))
        with_more = [throttle for throttle in due if len(first[throttle.id]) > most]
        at = work.now + (_NEXT_ROUND if with_more and self._places.free <= 0 else 0)
        gone = [throttle.id for throttle in due if throttle not in with_more]
        lines.save_throttles(work, [throttle._replace(at=at) for throttle in with_more], gone)

    def _turns_for(self, woken: list[list[Line]]) -> list[Turn]:
        """The new and changed turns of each throttle's lines, which must come in the lines' order.

        A new turn is the last in the rotation. A key that never leaves the rotation would always come before it, and
        take all the room.
        """
        names = {line.waits_for: line.name for its_lines in woken for line in its_lines}
        stored = lines.existing(self._work, names)
        times = {turn_id: stored.get(turn_id) or next(self._clock) for turn_id in names}
        for its_lines in woken:
            turn_ids = [line.waits_for for line in reversed(its_lines) if line.name.fair_key]
            for later, earlier in pairwise(turn_ids):
                times[earlier] = min(times[earlier], times[later] - STEP)
        turns = (Turn.of(name, times[turn_id]) for turn_id, name in names.items())
        return [turn for turn in turns if turn.at != stored.get(turn.id)]

    def _read_shares(self) -> list[_Share]:
        work = self._work
        turns = lines.next_turns(work, self._queue, FEW + 1)
        if any(turn.fair_key for turn in turns):
            if self._places.free <= 0:
                turns = [turn for turn in turns if not turn.fair_key]
            elif full_keys := self._places.full_keys:
                turns = lines.next_turns(work, self._queue, FEW + 1, but=full_keys)
        self._has_more_turns = len(turns) > FEW
        del turns[FEW:]
        shares: list[_Share] = []
        if unfair := [turn for turn in turns if not turn.fair_key]:
            shares += self._shares(unfair, FEW)
        if fair := [turn for turn in turns if turn.fair_key]:
            shares += self._shares(fair, min(FEW, self._places.free))
        return shares

    def _shares(self, turns: list[Turn], most: int) -> list[_Share]:
        """Reads enough to take `most` waiters. One more line and waiter is read, to learn whether there are more."""
        size = ceil(most / len(turns))
        first = lines.first_lines(self._work, turns, size + 1)
        fronts: dict[LineName, _Front] = {line.name: _Front(line) for its in first.values() for line in its}
        for waiter in lines.first_waiters(self._work, [front.line.id for front in fronts.values()], size + 1):
            front = fronts[waiter.line]
            front.waiters.append(waiter)
            front.is_whole = len(front.waiters) <= size
        return [
            _Share(turn, [fronts[line.name] for line in first[turn.id]], len(first[turn.id]) <= size, size)
            for turn in turns
        ]

    def _take_turns(self, shares: list[_Share], limits: Limits) -> list[Waiter]:
        """Goes round the shares, and takes one waiter from each, until none has one that may go."""
        chosen = []
        rotation = deque(sorted(shares, key=lambda share: _gives_way(share, shares)))
        while rotation:
            share = rotation.popleft()
            fair_key = share.turn.fair_key
            if not share.left or (fair_key and not self._places.has_one_for(fair_key)):
                continue
            front = next((front for front in share.oldest_first if limits.take(front.waiters[0])), None)
            if front is None:
                continue
            chosen.append(front.waiters.popleft())
            front.line.served_at = next(self._clock)
            share.left -= 1
            if fair_key:
                self._places.take(fair_key)
                share.turn = share.turn._replace(at=front.line.served_at)
            rotation.append(share)
        return chosen

    def _save(self, shares: list[_Share], limits: Limits) -> None:
        """Moves the lines that have no room to their throttles, and deletes the lines and turns that are empty."""
        fronts = [front for share in shares for front in share.fronts]
        throttles = {}
        for front in fronts:
            if front.waiters:
                front.line.head = front.waiters[0].seq
        for share in shares:
            # The lines after one that may go are not judged: a refusal would close their throttle to other fair keys.
            for front in takewhile(lambda front: not limits.allows(front.waiters[0]), share.oldest_first):
                line = front.line
                line.is_throttled = True
                throttles[line.waits_for] = Throttle.of(line.name, limits.closed_until[line.name.throttle_key])
        work = self._work
        lines.save(work, [it.line for it in fronts if not it.is_gone], [it.line.id for it in fronts if it.is_gone])
        lines.save_throttles(work, throttles.values())
        gone = {share.turn.id for share in shares if not _has_lines(share)}
        lines.save_turns(work, [share.turn for share in shares if share.turn.fair_key and _has_lines(share)], gone)

    def _send(self, chosen: list[Waiter]) -> None:
        work = self._work
        ids = [waiter.task_id for waiter in chosen]
        work.transaction.lock((waiter.stripe for waiter in chosen), shared=True)  # so that claims in a wide map go on
        # A waiter may have been cancelled before its tree was locked.
        rows = [row for row in work.rows(ids).values() if rules.is_held_back(row)]
        lines.remove(work, ids)
        passes.add(work, self._queue, rows)
        for row in rows:
            work.send(row)

    def _may_have_more(self, shares: list[_Share]) -> bool:
        def has_room(share: _Share) -> bool:
            return not share.turn.fair_key or self._places.has_one_for(share.turn.fair_key)

        has_room_for_others = self._has_more_turns and self._places.free > 0
        return has_room_for_others or any(_has_lines(share) and has_room(share) for share in shares)


def _gives_way(share: _Share, shares: list[_Share]) -> bool:
    """The tasks with no fair key come first, unless a fair key has waited longer for one of their throttles."""
    if share.turn.fair_key:
        return False
    served_at = {it.line.name.throttle_key: it.line.served_at for it in share.fronts if it.line.name.throttle_key}
    others = (front.line for other in shares if other.turn.fair_key for front in other.fronts)
    return any(line.served_at < served_at.get(line.name.throttle_key, 0) for line in others)


def _has_lines(share: _Share) -> bool:
    return not share.is_whole or any(not front.is_gone and not front.line.is_throttled for front in share.fronts)
