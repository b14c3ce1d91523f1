"""Which messages of tracked tasks a worker has received, and whether each is waiting, has begun or has finished."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection
from typing import TYPE_CHECKING

from vega_celery.runtime import wakeups

if TYPE_CHECKING:
    from celery.app.task import Context
    from celery.worker.request import Request

    from vega_celery.runtime.broker.messages import VegaHeader

    class Delivery(Request):
        """What is used here of `requests.TrackedRequest`, whose import would make a circle."""

        token: str
        header: VegaHeader | None
        received_at: float
        may_linger: bool
        context: Context


_DISMISSAL_SECONDS = 120  # longer than Celery takes to report a lost process, but finite, since pids are reused


class Deliveries:
    """Written by the consumer and the pool's callbacks, and read by upkeep. Each delivery is known by its token."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a cold shutdown cancels tasks from a signal handler
        self._waiting: dict[str, Delivery] = {}
        self._with_pass: dict[str, Delivery] = {}  # of the waiting: see `take_stalled`
        self._begun: dict[str, Delivery] = {}
        self._finished: set[str] = set()
        self.may_run_unseen = False  # see `drop_waiting`
        self.is_stopping = False  # the worker was told to shut down
        self._dismissed: dict[int, float] = {}  # by pid: when the pool ended the process
        self._newest_sent: dict[tuple[str, str, int], float] = {}  # by store, queue and priority

    def receive(self, request: Delivery) -> None:
        with self._lock:
            self._waiting[request.token] = request
            if header := request.header:
                if header.has_throttle or header.has_fair_key:
                    self._with_pass[request.token] = request
                key = (header.store, header.queue, header.priority)
                self._newest_sent[key] = max(header.sent_at, self._newest_sent.get(key, 0))

    def begin(self, request: Delivery) -> None:
        with self._lock:
            self._stop_waiting(request)
            self._begun[request.token] = request

    def finish(self, request: Delivery) -> None:
        with self._lock:
            self._stop_waiting(request)
            self._begun.pop(request.token, None)
            self._finished.add(request.token)

    def _stop_waiting(self, request: Delivery) -> None:
        self._waiting.pop(request.token, None)
        self._with_pass.pop(request.token, None)

    def drop_waiting(self) -> None:
        """Forgets the messages that had not begun. The broker takes those back when the consumer stops.

        Such a message may be in the pool's pipe already. Its task then runs, and Celery says no more of it.
        """
        with self._lock:
            if self._waiting:
                self.may_run_unseen = True
            self._waiting.clear()
            self._with_pass.clear()

    def dismiss(self, pids: Collection[int]) -> None:
        """Notes that the pool has ended these processes in order to shrink."""
        now = time.monotonic()
        recent = {pid: at for pid, at in self._dismissed.items() if now - at < _DISMISSAL_SECONDS}
        self._dismissed = recent | dict.fromkeys(pids, now)

    def was_cut_off(self, pid: int | None) -> bool:
        """Whether the worker itself ended this process, by shutting down or by shrinking its pool."""
        dismissed_at = self._dismissed.get(pid or 0)
        return self.is_stopping or (dismissed_at is not None and time.monotonic() - dismissed_at < _DISMISSAL_SECONDS)

    def begun(self) -> set[str]:
        with self._lock:
            return set(self._begun)

    def request(self, token: str) -> Delivery | None:
        """The request of a delivery that has begun and not finished."""
        return self._begun.get(token)

    def finished(self) -> set[str]:
        with self._lock:
            return set(self._finished)

    def forget_finished(self, tokens: set[str]) -> None:
        with self._lock:
            self._finished -= tokens

    def waiting_ids(self, longer_than: float = 0) -> set[str]:
        """The ids of the tracked messages that have waited here for at least `longer_than` seconds."""
        since = time.monotonic() - longer_than
        with self._lock:
            return {request.id for request in self._waiting.values() if request.header and request.received_at <= since}

    def take_stalled(self, longer_than: float) -> list[str]:
        """The ids of the messages with a throttle or a fair key that have waited for that long. Gives each once."""
        since = time.monotonic() - longer_than
        with self._lock:
            stalled = [request for request in self._with_pass.values() if request.received_at <= since]
            for request in stalled:
                del self._with_pass[request.token]
        return [request.id for request in stalled]

    def newest_sent(self, store_id: str) -> dict[tuple[str, int], float]:
        """By queue and priority: when the latest message that has arrived here was sent."""
        with self._lock:
            return {
                (queue, priority): sent_at
                for (store, queue, priority), sent_at in self._newest_sent.items()
                if store == store_id
            }

    def wake_bodies(self, task_ids: Collection[str]) -> None:
        """Wakes these tasks' bodies to check for a cancel. A parcel may hold any task, so every parcel is woken too."""
        with self._lock:
            for request in (*self._begun.values(), *self._waiting.values()):
                if request.id in task_ids or (request.header and request.header.carries):
                    wakeups.wake(request.token)
