"""Keeps the locks of celery-singleton and celery-once from outliving a task that does not run.

Both packages take a lock in `apply_async`, and free it in a hook of the run. A part of a join, or an undo, is composed
long before it runs, and often never does. So it takes no lock, and frees none, since that would be another call's.
"""

from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from vega_celery.calls import parts, starter, task_call
from vega_celery.calls.once_locks import FREEING_SECONDS, NamedLocks
from vega_celery.lifecycle.states import FINAL, State
from vega_celery.lifecycle.values import UNLOCKED_HEADER
from vega_celery.runtime import checks
from vega_celery.runtime.core import runtime_of
from vega_celery.store.reads import task_reads

_PACKAGES = ("celery_singleton", "celery_once")


@dataclass
class _Call:
    is_unlocked: bool
    stack: ExitStack
    once: NamedLocks | None = None


_call: ContextVar[_Call | None] = ContextVar("vega_locking_call", default=None)
"""The innermost `apply_async` of a locking task, in this thread or greenlet."""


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
        runtime = runtime_of(self.app)
        is_part = parts.waiting_for(self, given.get("producer")) is not None
        is_unlocked = is_part or (_runs_unlocked(self) and task_call.is_retry(runtime, given))
        # It is set either way, since an override may copy the running task's headers.
        given["headers"] = {**(given.get("headers") or {}), UNLOCKED_HEADER: is_unlocked}
        with ExitStack() as stack:
            call = _Call(is_unlocked or _gets_ended_task(self, given.get("task_id")), stack)
            stack.callback(_call.reset, _call.set(call))
            try:
                result = super().apply_async(args, kwargs, *positional, **given)  # type: ignore[misc]
            except Exception:
                if call.once is not None:
                    call.once.name(None)
                raise
            if call.once is not None and getattr(result, "id", None) is not None:
                call.once.name(None if _was_started_before(self, str(result.id)) else str(result.id))
            return result

    def get_existing_task_id(self: Any, lock: str) -> str | None:
        """Frees a lock of celery-singleton whose task has ended with no hook. On None, the package tries again."""
        existing = super().get_existing_task_id  # type: ignore[misc]
        holder_id: str | None = existing(lock)
        if not holder_id or not _has_ended_with_no_hook(self, holder_id):
            return holder_id
        # Only one caller frees it, or a second would free the lock that the first has taken since.
        is_first = self.singleton_backend.lock(f"{lock}:{holder_id}", holder_id, expiry=FREEING_SECONDS)
        if is_first and existing(lock) == holder_id:
            self.unlock(lock)
        return None

    @property
    def singleton_backend(self) -> Any:
        return _backend_for(self, super().singleton_backend)  # type: ignore[misc]

    @property
    def once_backend(self: Any) -> Any:
        backend = _backend_for(self, super().once_backend)  # type: ignore[misc]
        call = _call.get()
        if call is None or call.is_unlocked:
            return backend
        call.once = call.once or NamedLocks(backend, partial(_has_ended_with_no_hook, self), call.stack)
        return call.once


def takes_locks(task_class: type[Any]) -> bool:
    return any(base.__module__.partition(".")[0] in _PACKAGES for base in task_class.__mro__)


def _has_ended_with_no_hook(task: Any, task_id: str) -> bool:
    row = _standing(task, task_id)
    return row is not None and (row.state == State.CANCELLED or (row.state in FINAL and row.settled_epoch is None))


def _gets_ended_task(task: Any, task_id: Any) -> bool:
    """Whether the call will start nothing, since a task that has ended has its id."""
    return task_id is not None and not task.vega_options.by_name and _has_ended(task, str(task_id))


def _was_started_before(task: Any, task_id: str) -> bool:
    """Whether a recovered body has been given the task that its lost attempt started, and that has ended."""
    attempt = starter.own_attempt(runtime_of(task.app))
    return attempt is not None and attempt.claim.attempt > 1 and _has_ended(task, task_id)


def _has_ended(task: Any, task_id: str) -> bool:
    row = _standing(task, task_id)
    return row is not None and row.state in FINAL


def _standing(task: Any, task_id: str) -> Any:
    runtime = runtime_of(task.app)
    is_known = checks.is_storable(task_id) and not runtime.mode.leaves_to_celery(task, needs_a_row=False)
    return task_reads.standing(runtime.database, task_id) if is_known else None


def _backend_for(task: Any, backend: Any) -> Any:
    call = _call.get()
    is_unlocked = _runs_unlocked(task) if call is None else call.is_unlocked
    return _NoLocks(backend) if is_unlocked else backend


def _runs_unlocked(task: Any) -> bool:
    attempt = starter.own_attempt(runtime_of(task.app))
    return attempt is not None and attempt.task.name == task.name and bool(task.request.get(UNLOCKED_HEADER))
