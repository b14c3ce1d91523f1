"""A Celery result that reads the store."""

from collections.abc import Callable, Generator, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from celery import states
from celery.result import AsyncResult, ResultSet

from vega_celery.handles import canvas_results, views
from vega_celery.handles.listening import Listener
from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import NotResumable, TaskCancelled, UnknownTask
from vega_celery.lifecycle.events import Event
from vega_celery.lifecycle.snapshots import Node, Snapshot
from vega_celery.lifecycle.states import FINAL, CancelReason, State
from vega_celery.runtime import ambient, celery_private, checks, codec
from vega_celery.runtime.celery_results.backends import has_backend
from vega_celery.runtime.core import Runtime, runtime_of
from vega_celery.settle import cancelling, forgetting, placeholders, resuming
from vega_celery.settle.cancelling import CancelOutcome
from vega_celery.store.database import stripe_of
from vega_celery.store.reads import task_reads
from vega_celery.store.unit_of_work import UnitOfWork

T = TypeVar("T")

if TYPE_CHECKING:
    _Result = AsyncResult[T]
else:

    class _Result(AsyncResult, Generic[T]):
        pass


class Handle(celery_private.Result, _Result[T]):
    """Until its row exists, as for a later step of a chain, it behaves like any `AsyncResult`."""

    __module__ = "vega_celery"  # pickles hold this name, and every release can load it

    _had_a_row = False
    _is_expected = False

    @property
    def _runtime(self) -> Runtime:
        return runtime_of(self.app)

    def snapshot(self) -> Snapshot:
        """One atomic read of the task."""
        row = self._row()
        if row is None:
            raise UnknownTask(self.id)
        return views.snapshot(self._runtime, row)

    def tree(self) -> Node:
        rows = task_reads.subtree(self._runtime.database, self.id)
        if not rows:
            raise UnknownTask(self.id)
        return views.tree(self._runtime, rows, self.id)

    def events(self) -> list[Event]:
        """The task's history, oldest first."""
        history = task_reads.history(self._runtime.database, self.id)
        if not history:
            raise UnknownTask(self.id)
        return [views.event(row) for row in history]

    def subscribe(self, timeout: float | None = None) -> Iterator[Event]:
        """The task's events, past and coming. Ends with the task, or raises after `timeout` without one."""
        last, has_ended = 0, False

        def news() -> list[task_reads.Found] | None:
            return task_reads.history(self._runtime.database, self.id, last) or None

        while not has_ended:
            for row in news() or self._wait(lambda: news() or self._standing(lambda row: False), timeout):
                last, has_ended = row.seq, has_ended or row.what in FINAL
                yield views.event(row)

    def get(  # type: ignore[override]
        self,
        timeout: float | None = None,
        propagate: bool = True,
        interval: float | None = None,
        no_ack: bool = True,
        follow_parents: bool = True,
        callback: Callable[[str, Any], object] | None = None,
        on_message: Callable[[dict[str, Any]], object] | None = None,
        on_interval: Callable[[], object] | None = None,
        disable_sync_subtasks: bool = True,
    ) -> T:
        """The task's data. Raises its exception, or `TaskCancelled`."""
        if disable_sync_subtasks:
            self._runtime.mode.refuse_to_wait_in_a_task()
        # A chord's body gets an error of its own when its header has ended.
        follows = follow_parents and (propagate or not isinstance(self.parent, ResultSet))
        listener = None if on_message is None or self.is_cached else Listener(self._runtime, self.id, on_message)

        def look() -> dict[str, Any] | None:
            if on_interval is not None:
                on_interval()
            outcome = self._outcome(follows)
            if listener is not None:
                listener.catch_up()
            return outcome

        meta = self._runtime.mode.wait(self.id, look, timeout)
        if listener is not None:
            listener.tell(meta)
        value = self._unwrap(meta, propagate)
        if callback is not None:
            callback(self.id, value)
        return value

    wait = get  # type: ignore[assignment]

    def __await__(self) -> Generator[Any, None, T]:
        self._runtime.mode.refuse_to_wait_in_a_task()
        return self._get_async().__await__()

    def started(self, timeout: float | None = None) -> None:
        """Returns once the body has begun, or for a join without one, once it has been decided."""
        row = self._wait(lambda: self._standing(lambda row: row.attempt or row.state in FINAL), timeout)
        if not row.attempt and row.state != State.SUCCESS:
            self._unwrap(celery_private.meta_of(self), propagate=True)

    def when_cancelled(self, timeout: float | None = None) -> CancelReason | None:
        """The reason, once the task has ended `cancelled`, or None if it ends another way."""
        row = self._wait(lambda: self._standing(lambda row: row.state in FINAL), timeout)
        return CancelReason(row.reason) if row.state == State.CANCELLED else None

    def cancel(self) -> CancelOutcome:
        """Cancels the task and all below it. `"requested"` means that its body is running."""
        outcome = self._cancel()
        # The handle of a chain or chord is that of its last step.
        for earlier in canvas_results.earlier_steps(self) if self._is_expected else ():
            if isinstance(earlier, Handle) and not earlier.ready():
                earlier._cancel()
        return outcome

    def _cancel(self) -> CancelOutcome:
        def cancel(work: UnitOfWork) -> CancelOutcome:
            if self._is_expected:
                placeholders.add_tombstone(work, self.id, reports=has_backend(self))
            return cancelling.cancel(work, self.id)

        outcome = self._runtime.apply(cancel, [stripe_of(self.id)])
        self._runtime.mode.after_call(self.id)
        return outcome

    def revoke(  # type: ignore[override]
        self,
        connection: Any = None,
        terminate: bool = False,
        signal: Any = None,
        wait: bool = False,
        timeout: Any = None,
    ) -> CancelOutcome:
        """`cancel()`, and with `terminate` Celery also kills the body."""
        if self._is_expected and self._row() is None and self.ready():
            return "too-late"  # a worker that does not track it ran it
        outcome = self._cancel()
        if terminate or not self._runtime.settings.track_sends:
            self._runtime.mode.revoke(partial(super().revoke, connection, terminate, signal, wait, timeout))
        return outcome

    def forget(self) -> None:
        """Erases the value, at once or when nothing needs it any more. The task keeps its state."""
        self.cache(None)
        if checks.is_storable(self.id):
            self._runtime.apply(lambda work: forgetting.forget(work, self.id), [stripe_of(self.id)])
        if self._runtime.mode.uses_backend(self):
            super().forget()
        elif self.parent is not None:
            self.parent.forget()  # type: ignore[attr-defined]

    def exists(self) -> bool:
        return self._row() is not None or self._from_backend().get("status", states.PENDING) != states.PENDING

    def was_written_as(self, task_id: str) -> None:
        """From here on, a wait ends if the row is pruned."""
        self.id, self._is_expected, self._had_a_row = task_id, False, ambient.current().transaction is None

    def resume(self) -> "Handle[T]":
        """A new run that reuses what succeeded in this one. Resuming again gives that same run."""
        resume = partial(self._runtime.apply, lambda work: resuming.resume(work, self.id))
        if (new_id := resume() or resume()) is None:
            raise NotResumable(f"task {self.id} has not stopped: its tree is still being settled")
        self._runtime.mode.after_call(new_id)
        return existing(self._runtime, new_id)

    @property
    def supports_native_join(self) -> bool:
        return self._runtime.mode.uses_backend(self) and self.backend.supports_native_join

    def __json__(self) -> str:
        return self.id

    def __deepcopy__(self, memo: Any) -> "Handle[T]":
        return self

    async def _get_async(self) -> T:
        return self._unwrap(await self._runtime.mode.wait_async(self.id, self._outcome), propagate=True)

    def _wait(self, look: Callable[[], Any], timeout: float | None) -> Any:
        self._runtime.mode.refuse_to_wait_in_a_task()
        return self._runtime.mode.wait(self.id, look, timeout)

    def _row(self) -> task_reads.Found | None:
        found = task_reads.tasks_by_id(self._runtime.database, [self.id]) if checks.is_storable(self.id) else []
        return found[0] if found else None

    def _standing(self, is_reached: Callable[[task_reads.Found], object]) -> task_reads.Found | None:
        row = task_reads.standing(self._runtime.database, self.id)
        if row is None and self._had_a_row:
            raise UnknownTask(self.id)
        return row if row is not None and is_reached(row) else None

    def _outcome(self, follow_parents: bool = True) -> dict[str, Any] | None:
        """The result as Celery would give it, once there is one."""
        row = None if self.is_cached else task_reads.standing(self._runtime.database, self.id)
        if row is None and follow_parents and (failure := canvas_results.first_failure(self)):
            return failure
        if row is not None and row.state not in FINAL and self._runtime.settings.track_sends:
            return None
        meta = celery_private.meta_of(self)
        if row is None and self._had_a_row and not self.is_cached:
            raise UnknownTask(self.id)
        return meta if meta["status"] in states.READY_STATES else None

    def downstream_outcome(self) -> dict[str, Any] | None:
        """The failure or accepted cancel that keeps the rest of its chain from starting."""
        row = task_reads.standing(self._runtime.database, self.id)
        if row is not None and row.reason is not None:
            return {"status": states.REVOKED, "result": TaskCancelled(row.reason, self.id, row.cause_id)}
        meta = celery_private.meta_of(self) if row is None or row.state == State.ERROR else None
        return meta if meta and meta["status"] in states.PROPAGATE_STATES else None

    def _unwrap(self, meta: dict[str, Any], propagate: bool) -> T:
        if propagate and meta["status"] in states.PROPAGATE_STATES:
            raise meta["result"]
        value: T = meta["result"]
        return value

    def read_meta(self) -> dict[str, Any]:
        """All of `AsyncResult`'s properties read this."""
        row = self._row()
        if row is None:
            return self._from_backend() or {"status": states.PENDING, "result": None}
        if theirs := self._better_in_backend(row):
            return theirs
        meta = views.celery_meta(self._runtime, row)
        if meta["status"] in states.READY_STATES:
            self.cache(meta)
            self.on_ready(self)
        return meta

    def _better_in_backend(self, row: task_reads.Found) -> dict[str, Any]:
        """What the result backend says, where a task that is tracked by name must read as it did before."""
        task = self.app.tasks.get(row.name)
        is_by_name = row.reports and getattr(getattr(task, "vega_options", None), "by_name", False)
        is_only_theirs = is_by_name and (
            row.result == values.DROPPED
            # `result_serializer` may keep what the task's own does not, such as a tuple.
            or (values.is_plain(row.result) and not codec.is_encoded_as(row.result, self.app.conf.result_serializer))
        )
        # While sends are plain, a worker that does not track may have run it.
        may_be_stale = row.state == State.QUEUED and not self._runtime.settings.track_sends
        may_differ = is_only_theirs or may_be_stale or (is_by_name and row.result == values.IGNORED)
        theirs = self._from_backend() if may_differ else {}
        is_on_its_way = is_only_theirs and row.report_at is not None
        return theirs if theirs.get("status") in states.READY_STATES or is_on_its_way else {}

    def _from_backend(self) -> dict[str, Any]:
        if not self._runtime.mode.uses_backend(self):
            return {}
        return celery_private.meta_of(AsyncResult(self.id, self.backend, app=self.app))

    # The store keeps none of these.
    children = property(lambda self: self._from_backend().get("children"))
    args = property(lambda self: self._from_backend().get("args"))
    kwargs = property(lambda self: self._from_backend().get("kwargs"))


def existing(runtime: Runtime, task_id: str, backend: Any = None) -> Handle[Any]:
    """A handle of a task that was written, so that a wait ends if its row is pruned."""
    handle: Handle[Any] = Handle(task_id, backend, app=runtime.app)
    handle.was_written_as(task_id)
    return handle


def expected(app: Any, task_id: str, backend: Any = None) -> Handle[Any]:
    """A handle of a task that Celery may have yet to start."""
    handle: Handle[Any] = Handle(task_id, backend, app=app)
    handle._is_expected = True
    return handle


def also_a_handle(result: Any) -> Any:
    """For a task with a result class of its own, such as an `AbortableTask`."""
    if isinstance(result, AsyncResult) and not isinstance(result, Handle):
        result.__class__ = _with_handle(type(result))  # type: ignore[arg-type]
        result._is_expected = True  # type: ignore[attr-defined]
    return result


class _OfOwnClass(Handle[Any]):
    def read_meta(self) -> dict[str, Any]:
        """Such a class may keep a state of its own in the result backend, until the task ends."""
        meta = super().read_meta()
        theirs = {} if meta["status"] in states.READY_STATES else self._from_backend()
        return meta if theirs.get("status", states.PENDING) in states.ALL_STATES else theirs

    def __reduce__(self) -> Any:
        return Handle, self.__reduce_args__()


@cache
def _with_handle(own: type) -> type:
    return Handle if own is AsyncResult else type(own.__name__, (own, _OfOwnClass), {})
