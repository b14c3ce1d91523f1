"""What a worker's main process and a parcel's process show each other while the parcel runs."""

import zlib
from itertools import cycle, islice
from weakref import WeakValueDictionary

from vega_celery.worker import shared_memory
from vega_celery.worker.shared_memory import IS_STOPPING, RULES, RUNNING_BRANCHES

_slots = cycle(RUNNING_BRANCHES)
_owners: WeakValueDictionary[int, object] = WeakValueDictionary()


def reserve_slot(owner: object) -> int:
    """A slot that is the owner's while it lives. A dead process's slot is read only seconds later, when Celery tells.

    If all are taken, one is shared.
    """
    slot = next((it for it in islice(_slots, len(RUNNING_BRANCHES)) if it not in _owners), None) or next(_slots)
    _owners[slot] = owner
    return slot


class ParcelStatus:
    """A view of the worker's shared memory. Only `show_running` and `is_running` need the delivery's `slot`."""

    def __init__(self, worker_id: str, slot: int = RUNNING_BRANCHES.start) -> None:
        self._cells = shared_memory.of(worker_id) or [0.0] * RUNNING_BRANCHES.stop
        self._slot = slot

    @property
    def rules(self) -> float:
        """A counter that rises when a control command may change how the worker treats the next message."""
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
        """Whether this branch is running. Also False if another delivery shares the slot."""
        return bool(self._cells[self._slot] == zlib.crc32(task_id.encode()))
