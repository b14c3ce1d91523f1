"""Keeps the locks of celery-singleton and celery-once from outliving a task that does not run.

Both packages take a lock in `apply_async`, and free it in a hook of the run. A part of a join, or an undo, is composed
long before it runs, and often never does. So it takes no lock, and frees none, since that would be another call's.
"""

from contextvars import ContextVar
from typing import Any

from vega_celery.calls import parts, starter, task_call
from vega_celery.lifecycle.states import State
from vega_celery.runtime import checks
from vega_celery.runtime.broker.messages import UNLOCKED_HEADER
from vega_celery.runtime.core import Runtime, runtime_of
from vega_celery.store.reads import task_reads

_PACKAGES = ("celery_singleton", "celery_once")
_FREEING_SECONDS = 5

_call_is_unlocked: ContextVar[bool | None] = ContextVar("vega_call_is_unlocked", default=None)
"""Of the innermost `apply_async` of a locking task, in this thread or greenlet. None outside any."""


class _NoLocks:
    """Stands in for either package's backend. It grants every lock, and stores none."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def lock(self, *_: Any, **__: Any) -> bool:
        return True

    unlock = raise_or_lock = clear_lock = lock


class LockingMixin:
    """Comes before the task's own class, if `takes_locks`."""

    def apply_async(self: Any, args: Any = None, kwargs: Any = None, *positional: Any, **given: Any) -> Any:
        is_part = parts.waiting_for(self, given.get("producer")) is not None
        is_unlocked = is_part or (_runs_unlocked(self) and task_call.is_retry(runtime_of(self.app), given))
        # It is set either way, since an override may copy the running task's headers.
        given["headers"] = {**(given.get("headers") or {}), UNLOCKED_HEADER: is_unlocked}
        token = _call_is_unlocked.set(is_unlocked)
        try:
            return super().apply_async(args, kwargs, *positional, **given)  # type: ignore[misc]
        finally:
            _call_is_unlocked.reset(token)

    def get_existing_task_id(self: Any, lock: str) -> str | None:
        """Frees a lock of celery-singleton whose task has ended with no hook. On None, the package tries again."""
        existing = super().get_existing_task_id  # type: ignore[misc]
        holder_id: str | None = existing(lock)
        if not holder_id or not _has_ended_with_no_hook(runtime_of(self.app), holder_id):
            return holder_id
        # Only one caller frees it, or a second would free the lock that the first has taken since.
        is_first = self.singleton_backend.lock(f"{lock}:{holder_id}", holder_id, expiry=_FREEING_SECONDS)
        if is_first and existing(lock) == holder_id:
            self.unlock(lock)
        return None

    @property
    def singleton_backend(self) -> Any:
        return _backend_for(self, super().singleton_backend)  # type: ignore[misc]

    @property
    def once_backend(self) -> Any:
        return _backend_for(self, super().once_backend)  # type: ignore[misc]


def takes_locks(task_class: type[Any]) -> bool:
    return any(base.__module__.partition(".")[0] in _PACKAGES for base in task_class.__mro__)


def _has_ended_with_no_hook(runtime: Runtime, task_id: str) -> bool:
    rows = task_reads.tasks_by_id(runtime.database, [task_id] if checks.is_storable(task_id) else [])
    return any(row.state == State.CANCELLED or (State(row.state).is_final and row.attempt == 0) for row in rows)


def _backend_for(task: Any, backend: Any) -> Any:
    is_unlocked = _call_is_unlocked.get()
    if is_unlocked is None:
        is_unlocked = _runs_unlocked(task)
    return _NoLocks(backend) if is_unlocked else backend


def _runs_unlocked(task: Any) -> bool:
    attempt = starter.own_attempt(runtime_of(task.app))
    return attempt is not None and attempt.task.name == task.name and bool(task.request.get(UNLOCKED_HEADER))
