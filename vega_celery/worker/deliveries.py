"""The tracked messages that a worker has in its hands."""

import threading
import time
from collections.abc import Collection
from typing import Any

from vega_celery.runtime import wakeups

_DISMISSAL_SECONDS = 120  # longer than Celery takes to report a loss; process ids are used again


class Deliveries:
    """Written by the consumer and the pool's callbacks, and read by upkeep."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a cold shutdown cancels tasks from a signal handler
        self._waiting: dict[str, Any] = {}
        self._begun: dict[str, Any] = {}
        self._finished: set[str] = set()
        self.may_run_unseen = False
        self.is_stopping = False  # the worker was told to shut down
        self._dismissed: dict[int, float] = {}
        self._newest_sent: dict[tuple[str, str, int], float] = {}

    def receive(self, request: Any) -> None:
        with self._lock:
            self._waiting[request.token] = request
            if header := request.header:
                line = (header.store, header.queue, header.priority)
                self._newest_sent[line] = max(header.sent_at, self._newest_sent.get(line, 0))

    def begin(self, request: Any) -> None:
        with self._lock:
            self._waiting.pop(request.token, None)
            self._begun[request.token] = request

    def finish(self, request: Any) -> None:
        with self._lock:
            self._waiting.pop(request.token, None)
            self._begun.pop(request.token, None)
            self._finished.add(request.token)

    def drop_waiting(self) -> None:
        """The consumer has stopped, and the broker takes back what had not begun.

        One may be in the pool's pipe already. It then runs, and Celery says no more of it.
        """
        with self._lock:
            self.may_run_unseen |= bool(self._waiting)
            self._waiting.clear()

    def dismiss(self, pids: Collection[int]) -> None:
        """The pool has ended these processes in order to shrink."""
        now = time.monotonic()
        recent = {pid: at for pid, at in self._dismissed.items() if now - at < _DISMISSAL_SECONDS}
        self._dismissed = recent | dict.fromkeys(pids, now)

    def was_cut_off(self, pid: int | None) -> bool:
        """Whether the end of this process is the worker's doing."""
        dismissed_at = self._dismissed.get(pid or 0)
        return self.is_stopping or (dismissed_at is not None and time.monotonic() - dismissed_at < _DISMISSAL_SECONDS)

    def begun(self) -> set[str]:
        with self._lock:
            return set(self._begun)

    def request(self, token: str) -> Any:
        return self._begun.get(token)

    def finished(self) -> set[str]:
        with self._lock:
            return set(self._finished)

    def forget_finished(self, tokens: set[str]) -> None:
        with self._lock:
            self._finished -= tokens

    def waiting_ids(self, longer_than: float = 0) -> set[str]:
        since = time.monotonic() - longer_than
        with self._lock:
            return {it.id for it in self._waiting.values() if it.header and it.received_at <= since}

    def newest_sent(self, store_id: str) -> dict[tuple[str, int], float]:
        """By queue and priority: when the latest message that has arrived here was sent."""
        with self._lock:
            return {line[1:]: sent_at for line, sent_at in self._newest_sent.items() if line[0] == store_id}

    def wake_bodies(self, task_ids: Collection[str]) -> None:
        """A parcel may hold any task, so those are rung too."""
        with self._lock:
            for request in (*self._begun.values(), *self._waiting.values()):
                if request.id in task_ids or (request.header and request.header.carries):
                    wakeups.wake(request.token)
