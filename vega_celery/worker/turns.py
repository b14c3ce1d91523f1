"""Lets the round of upkeep and a worker's shutdown share a queue of writes."""

import threading
from collections.abc import Callable


class Turns:
    """Runs a job in one thread at a time. A write leaves its queue only once made, so two would both make it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._error: Exception | None = None

    def run(self, job: Callable[[], None]) -> None:
        """If the turn that it waited for has failed, raises that error: a shutdown must not sit out an outage twice."""
        earlier = self._error
        with self._lock:
            if self._error is not None and self._error is not earlier:
                raise self._error
            try:
                job()
            except Exception as error:
                self._error = error
                raise
