"""`get(on_message=...)`: the states that a task goes through, as a result backend would announce them."""

from collections.abc import Callable
from typing import Any

from celery import states

from vega_celery.runtime import state_log
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import task_reads


class Listener:
    def __init__(self, runtime: Runtime, task_id: str, on_message: Callable[[dict[str, Any]], object]) -> None:
        self._runtime, self._task_id, self._on_message = runtime, task_id, on_message
        self._attempt = self._number = 0

    def catch_up(self) -> None:
        # An attempt's log is whole before the next is claimed, so the count is read first.
        database = self._runtime.database
        row = task_reads.standing(database, self._task_id)
        if row is None or not row.attempt:
            return
        for entry in state_log.load(task_reads.states(database, self._task_id)):
            if entry.number > self._number:
                self._reach(entry.attempt)
                self._number = entry.number
                if entry.state not in states.READY_STATES:
                    self.tell(entry.celery_meta(self._runtime.accept))
        self._reach(row.attempt)

    def tell(self, meta: dict[str, Any]) -> None:
        self._on_message({"task_id": self._task_id, "traceback": None, "children": [], "date_done": None, **meta})

    def _reach(self, attempt: int) -> None:
        while self._attempt < attempt:
            self._attempt += 1
            self.tell({"status": states.STARTED, "result": None})
