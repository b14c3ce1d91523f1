"""Keeps undos and compensations clear of the locks of celery-singleton and celery-once.

Both packages take a lock in `apply_async`, and free it in a hook of the run. An undo is composed long before it runs,
seldom runs, and must not be dropped. So it takes no lock, and frees none, since that would be another call's.
"""

from contextvars import ContextVar
from typing import Any

from vega_celery.calls import parts, starter, task_call
from vega_celery.lifecycle.drafts import Role
from vega_celery.runtime.core import runtime_of

_PACKAGES = ("celery_singleton", "celery_once")

_call_is_undo: ContextVar[bool | None] = ContextVar("vega_call_is_undo", default=None)
"""Of the innermost `apply_async` of a locking task, in this thread or greenlet. None outside any."""


class UndoPart(parts.Part):
    """The call of a workflow's undo, or of a step of a compensation."""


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
        is_composed = isinstance(parts.waiting_for(self, given.get("producer")), UndoPart)
        is_retried = _runs_as_undo(self) and task_call.is_retry(runtime_of(self.app), given)
        token = _call_is_undo.set(is_composed or is_retried)
        try:
            return super().apply_async(args, kwargs, *positional, **given)  # type: ignore[misc]
        finally:
            _call_is_undo.reset(token)

    @property
    def singleton_backend(self) -> Any:
        return _backend_for(self, super().singleton_backend)  # type: ignore[misc]

    @property
    def once_backend(self) -> Any:
        return _backend_for(self, super().once_backend)  # type: ignore[misc]


def takes_locks(task_class: type[Any]) -> bool:
    return any(base.__module__.partition(".")[0] in _PACKAGES for base in task_class.__mro__)


def _backend_for(task: Any, backend: Any) -> Any:
    is_undo = _call_is_undo.get()
    if is_undo is None:
        is_undo = _runs_as_undo(task)
    return _NoLocks(backend) if is_undo else backend


def _runs_as_undo(task: Any) -> bool:
    attempt = starter.own_attempt(runtime_of(task.app))
    return attempt is not None and attempt.claim.role == Role.UNDO and attempt.task.name == task.name
