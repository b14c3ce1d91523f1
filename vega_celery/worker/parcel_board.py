"""Memory that a worker's main process shares with the pool that it forks. A spawned process has only its own."""

import mmap
import os
import zlib

_RULES, _SLOTS = 0, 4096

_cells = memoryview(mmap.mmap(-1, (1 + _SLOTS) * 4)).cast("I")
_cells[_RULES] = int.from_bytes(os.urandom(4), "big")


def rules() -> int:
    """Changes when the worker might treat the next message otherwise. A spawned process has another number."""
    return _cells[_RULES]


def change_rules() -> None:
    _cells[_RULES] = (_cells[_RULES] + 1) & 0xFFFFFFFF


def show_running(token: str, task_id: str) -> None:
    _cells[_slot(token)] = zlib.crc32(task_id.encode())


def is_running(token: str, task_id: str) -> bool:
    """False also if another delivery has taken the slot."""
    return _cells[_slot(token)] == zlib.crc32(task_id.encode())


def _slot(token: str) -> int:
    return 1 + zlib.crc32(token.partition("/")[0].encode()) % _SLOTS
