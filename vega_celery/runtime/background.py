"""One thread in each process for small jobs that must not hold up a body or a caller."""

import heapq
import logging
import threading
import time
from collections.abc import Callable
from itertools import count

from vega_celery.store.connections.forking import at_fork

logger = logging.getLogger("vega_celery")


class Background:
    """Runs jobs in the order in which they are due. The thread starts on first use, and a fork inherits no jobs."""

    _thread: threading.Thread | None

    def __init__(self) -> None:
        self._reset()
        at_fork(after_in_child=self._reset)

    def call_later(self, delay: float, job: Callable[[], object]) -> None:
        with self._changed:
            entry = (time.monotonic() + delay, next(self._order), job)
            heapq.heappush(self._jobs, entry)
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="vega-background", daemon=True)
                self._thread.start()
            if self._jobs[0] is entry:
                self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                while not self._jobs or self._jobs[0][0] > time.monotonic():
                    self._changed.wait(self._jobs[0][0] - time.monotonic() if self._jobs else None)
                _, _, job = heapq.heappop(self._jobs)
            try:
                job()
            except Exception as error:
                logger.warning("A background job failed, and is left to the workers' upkeep: %r", error)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._jobs: list[tuple[float, int, Callable[[], object]]] = []  # a heap of (due at, order, job)
        self._order = count()
        self._thread = None


call_later = Background().call_later
