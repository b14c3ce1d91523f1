"""The release job: releases what flow control holds back in the queues that this worker serves.

It runs when the pool has freed places, when a throttle falls due, and otherwise once a tick while anything waits.
"""

import random

from vega_celery.settle.flow import places
from vega_celery.settle.flow.releasing import Outcome
from vega_celery.store.agenda import HORIZON
from vega_celery.store.flow import due
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.upkeep.roster import Roster

_SHORTEST_REST = 0.002
_LOOK_AGAIN = 0.005  # after a release, to learn when the next throttle is due


class Releases:
    """Of the workers that wake for a throttle, only the one that got there first goes on to wait for the next."""

    def __init__(self, main: MainProcess, roster: Roster) -> None:
        self._main = main
        self._roster = roster
        self._awaited: float | None = None  # when the throttle that this worker is waiting for is due

    def release_due(self) -> float | None:
        runtime = self._main.runtime
        queues = due.of(runtime.database, self._queues())
        random.shuffle(queues)  # they may share a throttle key
        outcomes = {
            runtime.release(it.queue, leads=self._main.has_room)
            for it in queues
            if it.is_certain or (it.has_turns and places.is_worth_a_release(runtime.database, it.queue))
        }
        awaited, self._awaited = self._awaited, None
        if Outcome.CUT_SHORT in outcomes:
            return _SHORTEST_REST
        if Outcome.DONE in outcomes:
            may_have_throttles = any(it.next_throttle is not None or it.is_certain for it in queues)
            return _LOOK_AGAIN if may_have_throttles else None
        times = [it.next_throttle for it in queues if it.next_throttle is not None]
        if not times:
            return None
        now = queues[0].now
        was_forestalled = awaited is not None and awaited <= now
        if was_forestalled or min(times) > now + HORIZON:
            return None
        self._awaited = min(times)
        return max(_SHORTEST_REST, self._awaited - now)

    def _queues(self) -> list[str]:
        """A row names only one of the queues that its message reaches, and that one may have no worker."""
        main = self._main
        if others := main.overlapping_queues:
            others -= {queue for peer in self._roster.peers(main.beat_interval) for queue in peer.queues}
        return [*main.queues, *others]
