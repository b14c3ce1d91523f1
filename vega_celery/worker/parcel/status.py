"""What a worker's main process and a parcel's process show each other while the parcel runs."""

import zlib

from vega_celery.worker import shared_memory
from vega_celery.worker.shared_memory import IS_STOPPING, RULES, RUNNING_BRANCHES


class ParcelStatus:
    def __init__(self, worker_id: str, token: str = "") -> None:
        self._cells = shared_memory.of(worker_id) or [0.0] * RUNNING_BRANCHES.stop
        self._slot = RUNNING_BRANCHES[zlib.crc32(token.partition("/")[0].encode()) % len(RUNNING_BRANCHES)]

    @property
    def rules(self) -> float:
        """Changes when the worker might treat the next message otherwise."""
        return float(self._cells[RULES])

    def change_rules(self) -> None:
        self._cells[RULES] += 1

    @property
    def is_stopping(self) -> bool:
        return bool(self._cells[IS_STOPPING])

    def stop(self) -> None:
        self._cells[IS_STOPPING] = 1

    def show_running(self, task_id: str) -> None:
        self._cells[self._slot] = zlib.crc32(task_id.encode())

    def is_running(self, task_id: str) -> bool:
        """False also if another delivery has taken the slot."""
        return bool(self._cells[self._slot] == zlib.crc32(task_id.encode()))
