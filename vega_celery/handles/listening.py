"""`get(on_message=...)`: the states that a task goes through, as a result backend would announce them."""

from collections.abc import Callable
from typing import Any

from celery import states

from vega_celery.runtime import state_log
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import task_reads


class Listener:
    """Calls `on_message` once for each state of one task, in order."""

    def __init__(self, runtime: Runtime, task_id: str, on_message: Callable[[dict[str, Any]], object]) -> None:
        self._runtime = runtime
        self._task_id = task_id
        self._on_message = on_message
        self._last_attempt = 0  # the last attempt whose start was announced
        self._last_entry = 0  # the number of the last entry of the state log that was handled

    def catch_up(self) -> None:
        """Announces the attempts and the logged states that are new since the last call."""
        # An attempt's log is complete before the next attempt is claimed. So the count of attempts is read before the
        # log, and no start is announced ahead of an earlier attempt's states.
        database = self._runtime.database
        row = task_reads.standing(database, self._task_id)
        if row is None or not row.attempt:
            return
        for entry in state_log.load(task_reads.states(database, self._task_id)):
            if entry.number > self._last_entry:
                self._catch_up_to_attempt(entry.attempt)
                self._last_entry = entry.number
                if entry.state not in states.READY_STATES:
                    self.announce(entry.celery_meta(self._runtime.accept))
        self._catch_up_to_attempt(row.attempt)

    def announce(self, meta: dict[str, Any]) -> None:
        self._on_message({"task_id": self._task_id, "traceback": None, "children": [], "date_done": None, **meta})

    def _catch_up_to_attempt(self, attempt: int) -> None:
        """Announces the start of each attempt up to this number that has not been announced."""
        while self._last_attempt < attempt:
            self._last_attempt += 1
            self.announce({"status": states.STARTED, "result": None})
