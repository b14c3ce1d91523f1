"""For users' own tests: tasks, joins, cancels and countdowns with no broker and no worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from celery import current_app

from vega_celery.app.inline import runner
from vega_celery.app.inline.isolation import IsolatedStore
from vega_celery.runtime import checks
from vega_celery.runtime.core import Runtime
from vega_celery.store import temporary
from vega_celery.store.reads import task_reads

__all__ = ["VegaRuntime", "isolated"]

_TICK = 0.001  # SQLite's clock is no finer
# A store is emptied and used again, which keeps its tables and its compiled statements.
_spare: list[IsolatedStore] = []


class VegaRuntime:
    """An empty store that every Vega in the process uses. Nothing runs until it is drained."""

    def __init__(self, store: IsolatedStore) -> None:
        self._store = store
        self._jumps: list[tuple[int, float]] = []  # for each jump of the clock: the newest row's `seq`, and seconds

    def drain(self) -> int:
        """Runs all that is due, and all that this makes due. Returns how many bodies ran."""
        if IsolatedStore.active is not self._store:
            raise RuntimeError("this runtime is not the active one: use it inside its own test or `with` block")
        # A shared task is in every app, and belongs to the current app, so that app's runtime goes first.
        runtimes = sorted(Runtime.all(), key=lambda runtime: current_app != runtime.app)
        return runner.drain(runtimes, aged=self._aged) if runtimes else 0

    def advance(self, time: float | timedelta) -> int:
        """Lets that much time pass for countdowns, retries, deadlines and expiry, draining as each falls due."""
        database = self._store.database
        left = checks.seconds("time", time) + _TICK
        ran = self.drain()
        while left > 0:
            until_next = temporary.seconds_to_next_timer(database)
            jump = left if until_next is None else min(left, max(until_next, _TICK))
            temporary.bring_forward(database, jump)
            self._jumps.append((task_reads.newest_seq(database), jump))
            left -= jump
            ran += self.drain()
        return ran

    def _aged(self, seq: int) -> float:
        """The seconds that `advance` has let pass since the row with this `seq` was written."""
        return sum(seconds for newest, seconds in self._jumps if seq <= newest)


@contextmanager
def isolated() -> Iterator[VegaRuntime]:
    """What the `vega_runtime` fixture does, for other test runners."""
    outer = IsolatedStore.active
    store = _spare.pop() if _spare else IsolatedStore()
    IsolatedStore.active = store
    try:
        yield VegaRuntime(store)
    finally:
        IsolatedStore.active = outer
        temporary.empty(store.database)
        _spare.append(store)
