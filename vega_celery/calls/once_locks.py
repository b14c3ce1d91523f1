"""Writes its task's id into a lock of celery-once, which has none, so that a later call can tell that it is stale."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

FREEING_SECONDS = 5
"""How long a caller may take to free a stale lock, while others keep off it."""

# APPEND keeps the expiry. The token differs if the task has freed its lock, and another call has taken one.
_APPEND_IF_SAME = "if redis.call('get', KEYS[1]) == ARGV[1] then redis.call('append', KEYS[1], ARGV[2]) end"


class _InRedis:
    def __init__(self, backend: Any, key: str) -> None:
        self._redis = backend.redis
        self._key = key

    def read(self) -> str:
        return os.fsdecode(self._redis.get(self._key) or "")

    def appender(self, _: ExitStack) -> Callable[[str], object]:
        token = self.read()
        return lambda text: self._redis.eval(_APPEND_IF_SAME, 1, self._key, token, os.fsencode(text))


class _InFile:
    def __init__(self, backend: Any, key: str) -> None:
        self._path = Path(backend._get_lock_path(key))

    def read(self) -> str:
        with suppress(FileNotFoundError):
            return os.fsdecode(self._path.read_bytes())
        return ""

    def appender(self, stack: ExitStack) -> Callable[[str], object]:
        """Through an open file, so that it never writes to a later lock. One that timed out is reused, and emptied."""
        file = stack.enter_context(self._path.open("wb", buffering=0))
        return lambda text: file.write(os.fsencode(text))


class NamedLocks:
    """Stands in for the package's backend during one call."""

    def __init__(self, backend: Any, is_stale: Callable[[str], bool], stack: ExitStack) -> None:
        self._backend = backend
        self._is_stale = is_stale
        self._stack = stack
        self._append: Callable[[str], object] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def raise_or_lock(self, key: str, timeout: float) -> None:
        backend = self._backend
        kind = _InRedis if hasattr(backend, "redis") else _InFile if hasattr(backend, "_get_lock_path") else None
        lock = None if kind is None else kind(backend, key)
        if lock is not None:
            self._free_if_stale(key, lock)
        self._lock(key, timeout)
        self._append = None if lock is None else lock.appender(self._stack)

    def name(self, task_id: str | None) -> None:
        """With None, no task's hook will free the lock that the call has taken."""
        if self._append is not None:
            self._append(f" {task_id or ''}")

    def _lock(self, key: str, timeout: float) -> None:
        try:
            self._backend.raise_or_lock(key, timeout=timeout)
        except FileNotFoundError as error:
            if not isinstance(error.__context__, FileExistsError):
                raise
            self._lock(key, timeout)  # the file was freed as the package looked at it

    def _free_if_stale(self, key: str, lock: _InRedis | _InFile) -> None:
        from celery_once import AlreadyQueued

        found = lock.read()
        _, is_named, holder_id = found.partition(" ")
        if not is_named or (holder_id and not self._is_stale(holder_id)):
            return
        # One caller at a time, or a second would free the lock that the first has taken since.
        with suppress(AlreadyQueued):
            self._lock(f"{key}:freeing", FREEING_SECONDS)
            try:
                if lock.read() == found:
                    self._backend.clear_lock(key)
            finally:
                self._backend.clear_lock(f"{key}:freeing")
