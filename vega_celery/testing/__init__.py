"""For users' own tests: tasks, joins, cancels and countdowns with no broker and no worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from vega_celery.runtime import checks
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.sandbox import Sandbox
from vega_celery.store import rehearsal
from vega_celery.worker import inline

__all__ = ["VegaRuntime", "isolated"]


class VegaRuntime(Sandbox):
    """An empty store that every Vega in the process uses. Nothing runs until it is drained."""

    def drain(self) -> int:
        """Runs all that is due, and all that this makes due. Returns how many bodies ran."""
        runtimes = Runtime.all()
        return inline.drain(runtimes) if runtimes else 0

    def advance(self, time: float | timedelta) -> int:
        """Lets that much time pass for countdowns, retries and deadlines, draining as each falls due."""
        left, ran = checks.seconds("time", time), self.drain()
        while left > 0:
            until_next = rehearsal.seconds_to_next_timer(self.database)
            step = left if until_next is None else min(left, max(until_next, 0.001))
            rehearsal.bring_forward(self.database, step)
            left, ran = left - step, ran + self.drain()
        return ran


@contextmanager
def isolated() -> Iterator[VegaRuntime]:
    """What the `vega_runtime` fixture does, for other test runners."""
    outer, runtime = Sandbox.active, VegaRuntime()
    Sandbox.active = runtime
    try:
        yield runtime
    finally:
        Sandbox.active = outer
        runtime.database.close()
