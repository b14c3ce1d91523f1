"""`Handle`: a Celery result that reads the store."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from datetime import timedelta
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from celery import Celery, states
from celery.backends.base import Backend
from celery.result import AsyncResult, ResultSet
from kombu import Connection

from vega_celery.handles import arguments, canvas_results, following, logs, recorded, views
from vega_celery.handles.following import Feed
from vega_celery.handles.listening import Listener
from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import TaskCancelled, UnknownTask
from vega_celery.lifecycle.events import Event
from vega_celery.lifecycle.snapshots import LogLine, Node, Snapshot, Step
from vega_celery.lifecycle.states import FINAL, CancelReason, State
from vega_celery.lifecycle.waits import Wanted
from vega_celery.runtime import ambient, celery_private, checks, codec
from vega_celery.runtime.celery_results.backends import has_backend
from vega_celery.runtime.core import Runtime, runtime_of
from vega_celery.runtime.mode import Waiter
from vega_celery.runtime.workflows.workflow import Workflow
from vega_celery.settle import cancelling, forgetting, placeholders, resuming
from vega_celery.settle.cancelling import CancelOutcome
from vega_celery.store.database import stripe_of
from vega_celery.store.reads import step_reads, task_reads
from vega_celery.store.unit_of_work import UnitOfWork

T = TypeVar("T")
R = TypeVar("R")

if TYPE_CHECKING:
    _Result = AsyncResult[T]
else:

    class _Result(AsyncResult, Generic[T]):
        pass


class Handle(celery_private.Result, _Result[T]):
    """The result of a tracked task.

    Until the task's row exists, as for a later step of a chain, a handle behaves like any `AsyncResult`.
    """

    __module__ = "vega_celery"  # pickles hold this name, and every release can load it

    _had_a_row = False  # the row is known to have been committed, so a missing row has been pruned
    _is_expected = False  # Celery may have yet to start the task, so the row may not exist yet

    @property
    def _runtime(self) -> Runtime:
        return runtime_of(self.app)

    def snapshot(self) -> Snapshot:
        """One atomic read of the task."""
        row = self._row()
        if row is None:
            raise UnknownTask(self.id)
        snapshot = views.snapshot(self._runtime, row)
        is_recorded = ambient.recorder(self._runtime) is not None  # a replay must get the same
        return snapshot if is_recorded else arguments.if_shown(self._runtime, [snapshot])[0]

    def tree(self) -> Node:
        _refuse_in_workflow("tree()")
        rows = task_reads.subtree(self._runtime.database, self.id)
        if not rows:
            raise UnknownTask(self.id)
        return views.tree(self._runtime, rows, self.id)

    def events(self) -> list[Event]:
        """The task's history, oldest first."""
        _refuse_in_workflow("events()")
        history = task_reads.history(self._runtime.database, self.id)
        if not history:
            raise UnknownTask(self.id)
        return [views.event(row) for row in history]

    def steps(self) -> list[Step]:
        """The steps that this run of a workflow has recorded, in order. Any other task has none."""
        _refuse_in_workflow("steps()")
        database = self._runtime.database
        if not checks.is_storable(self.id) or task_reads.standing(database, self.id) is None:
            raise UnknownTask(self.id)
        return [views.step(self._runtime, row) for row in step_reads.steps_of(database, self.id)]

    def logs(self) -> list[LogLine]:
        """What the body has logged under `vega_log_level`: attempt by attempt, oldest first."""
        _refuse_in_workflow("logs()")
        return logs.all_lines(self._runtime.database, self.id)

    def subscribe(self, timeout: float | timedelta | None = None) -> Feed[Event]:
        """The task's events, past and coming. Ends when the task ends, or raises after `timeout` without an event."""
        _refuse_in_workflow("subscribe()")
        return following.events(self._runtime, self.id, self._require_hope, _seconds(timeout))

    def watch(self, timeout: float | timedelta | None = None) -> Feed[Snapshot]:
        """A snapshot now, and one after each change of state or progress. Ends or raises as `subscribe` does."""
        _refuse_in_workflow("watch()")
        return following.snapshots(self._runtime, self.id, self._require_hope, _seconds(timeout))

    def get(  # type: ignore[override]
        self,
        timeout: float | timedelta | None = None,
        propagate: bool = True,
        interval: float | None = None,
        no_ack: bool = True,
        follow_parents: bool = True,
        callback: Callable[[str, Any], object] | None = None,
        on_message: Callable[[dict[str, Any]], object] | None = None,
        on_interval: Callable[[], object] | None = None,
        disable_sync_subtasks: bool = True,
    ) -> T:
        """The task's data. Raises its exception, or `TaskCancelled`. In a workflow, this parks."""
        if workflow := self._waiting_workflow():
            data: T = recorded.value_of(workflow, recorded.wait(workflow, self.id, timeout), propagate)
            if callback is not None:
                callback(self.id, data)
            return data
        if disable_sync_subtasks:
            self._runtime.mode.refuse_to_wait_in_a_task()
        # A chord's body gets an error of its own when its header has ended.
        follows_parents = follow_parents and (propagate or not isinstance(self.parent, ResultSet))
        listener = None if on_message is None or self.is_cached else Listener(self._runtime, self.id, on_message)

        def look() -> dict[str, Any] | None:
            if on_interval is not None:
                on_interval()
            outcome = self._outcome(follows_parents)
            if listener is not None:
                listener.catch_up()
            return outcome

        with self._waiter(Wanted.END if listener is None else Wanted.CHANGE) as waiter:
            meta = waiter.until(look, _seconds(timeout))
        if listener is not None:
            listener.announce(meta)
        self._note_receipt()
        value = self._unwrap(meta, propagate)
        if callback is not None:
            callback(self.id, value)
        return value

    wait = get  # type: ignore[assignment]

    def __await__(self) -> Generator[Any, None, T]:
        if workflow := self._waiting_workflow():

            async def wait() -> T:
                return self.get()

            waited = wait() if workflow.inside else workflow.awaiting.later(workflow.name_of(self.id), wait)
            return waited.__await__()
        self._runtime.mode.refuse_to_wait_in_a_task()
        return self._get_async().__await__()

    def started(self, timeout: float | None = None) -> None:
        """Returns once the body has begun or, for a join that has no body, once the join has been decided."""
        ambient.refuse_in_workflow("started()", "wait with get(), or for a promise that the task resolves")
        row = self._wait(lambda: self._row_if(lambda row: row.attempt or row.state in FINAL), timeout, Wanted.CHANGE)
        if not row.attempt and row.state != State.SUCCESS:
            self._note_receipt()
            self._unwrap(celery_private.meta_of(self), propagate=True)

    def when_cancelled(self, timeout: float | None = None) -> CancelReason | None:
        """The reason, once the task has ended `cancelled`, or None if it ends another way."""
        if workflow := self._waiting_workflow():
            wait = recorded.wait(workflow, self.id, timeout)
            if wait.saw == State.SUCCESS:
                return None
            error = recorded.value_of(workflow, wait, propagate=False)
            return error.reason if wait.saw == State.CANCELLED else None
        row = self._wait(lambda: self._row_if(lambda row: row.state in FINAL), timeout)
        return CancelReason(row.reason) if row.state == State.CANCELLED else None

    def cancel(self) -> CancelOutcome:
        """Cancels the task and all its descendants. `"requested"` means that the task's body is running."""
        outcome = self._cancel()
        if self._is_expected:
            # The handle of a chain or chord is that of its last step, so the earlier steps are cancelled too.
            for earlier in canvas_results.earlier_steps(self):
                if isinstance(earlier, Handle) and not earlier.ready():
                    earlier._cancel()
        return outcome

    def _cancel(self) -> CancelOutcome:
        def cancel(work: UnitOfWork) -> CancelOutcome:
            if self._is_expected:
                placeholders.add_tombstone(work, self.id, reports=has_backend(self))
            return cancelling.cancel(work, self.id)

        outcome = self._change("cancel", cancel, stops=True)
        self._runtime.mode.after_call(self.id)
        return outcome

    def revoke(  # type: ignore[override]
        self,
        connection: Connection | None = None,
        terminate: bool = False,
        signal: Any = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> CancelOutcome:
        """Cancels the task as `cancel()` does. With `terminate`, Celery also kills the body."""
        if self._is_expected and self._row() is None and self.ready():
            return "too-late"  # a worker that does not track the task has run it
        is_replay = (workflow := ambient.recorder(self._runtime)) is not None and workflow.record.next is not None
        outcome = self._cancel()
        if (terminate or not self._runtime.settings.track_sends) and not is_replay:
            self._runtime.mode.revoke(partial(super().revoke, connection, terminate, signal, wait, timeout))
        return outcome

    def forget(self) -> None:
        """Erases the value, at once or when nothing needs the value any more. The task keeps its state."""
        self.cache(None)
        if checks.is_storable(self.id):
            self._change("forget", lambda work: forgetting.forget(work, self.id))
        if ambient.recorder(self._runtime) is not None:
            return  # the backend's copy goes when the row's does
        if self._runtime.mode.uses_backend(self):
            super().forget()
        elif self.parent is not None:
            self.parent.forget()  # type: ignore[attr-defined]

    def exists(self) -> bool:
        """Whether the store or the result backend knows the task."""
        if ambient.recorder(self._runtime) is not None:
            return self._row() is not None
        return self._row() is not None or self._from_backend().get("status", states.PENDING) != states.PENDING

    def bind_to_row(self, task_id: str) -> None:
        """Binds the handle to the row that was written for it. From now on, a wait ends if that row is pruned."""
        self.id = task_id
        self._is_expected = False
        self._had_a_row = ambient.transaction() is None  # in a transaction, the row is not committed yet

    def resume(self, *, repeat: str | Iterable[str] = (), reuse: str | Iterable[str] = ()) -> Handle[T]:
        """Starts a new run that reuses what succeeded in this run. Resuming again returns that same new run.

        A workflow that is held gets no new run, and is replayed. If it is held over a call in doubt, name that call
        in `repeat` to have it made, or in `reuse` to keep what the earlier attempt did.
        """
        rulings = checks.rulings(repeat, reuse)
        resume = partial(self._change, "resume", lambda work: resuming.resume(work, self.id, rulings))
        # A try gives None while the tree has deferred jobs. `apply` then does those jobs, so a second try can succeed.
        new_id = resuming.required(self.id, resume() or resume())
        self._runtime.mode.after_call(new_id)
        return existing(self._runtime, new_id)

    @property
    def supports_native_join(self) -> bool:
        is_unrecorded = ambient.workflow() is None
        return is_unrecorded and self._runtime.mode.uses_backend(self) and self.backend.supports_native_join

    def __json__(self) -> str:
        return self.id

    def __deepcopy__(self, memo: dict[int, Any]) -> Handle[T]:
        return self

    async def _get_async(self) -> T:
        def look() -> dict[str, Any] | None:
            if (meta := self._outcome()) is not None:
                self._note_receipt()
            return meta

        with self._waiter(Wanted.END) as waiter:
            return self._unwrap(await waiter.until_async(look, None), propagate=True)

    def _note_receipt(self) -> None:
        """A caller's wait has received the outcome."""

    def _waiting_workflow(self) -> Workflow | None:
        """The workflow that a wait here belongs to. Inside a step it refuses the wait."""
        if workflow := ambient.recorder(self._runtime):
            return workflow
        # In eager mode, Celery's own canvas reads the result of each task that it has run in place.
        is_celerys_own = self._runtime.mode.runs_steps_in_place and not celery_private.is_in_worker_task()
        return None if is_celerys_own else ambient.workflow()

    def _change(self, what: str, change: Callable[[UnitOfWork], R], stops: bool = False) -> R:
        """Commits a change to the task. A workflow records its answer, and does not repeat it."""
        if workflow := ambient.recorder(self._runtime):
            return recorded.act(workflow, what, self.id, change, stops)  # type: ignore[no-any-return]
        return self._runtime.apply(change, [stripe_of(self.id)])

    def _wait(self, look: Callable[[], Any], timeout: float | None, wanted: Wanted = Wanted.END) -> Any:
        self._runtime.mode.refuse_to_wait_in_a_task()
        with self._waiter(wanted) as waiter:
            return waiter.until(look, timeout)

    def _waiter(self, wanted: Wanted) -> closing[Waiter]:
        return closing(self._runtime.mode.waiter(self.id, wanted))

    def _require_hope(self) -> None:
        """Raises if the row has been pruned, or if an earlier step of its chain has failed and so it gets none."""
        if self._row_if(bool) is None and (failure := canvas_results.first_failure(self)):
            raise failure["result"]

    def _row(self) -> task_reads.Found | None:
        if workflow := ambient.recorder(self._runtime):
            return recorded.look(workflow, self.id)  # type: ignore[no-any-return]
        return task_reads.task(self._runtime.database, self.id) if checks.is_storable(self.id) else None

    def _row_if(self, is_reached: Callable[[task_reads.Standing], object]) -> task_reads.Standing | None:
        """The row's state, if it satisfies `is_reached`. Raises `UnknownTask` if the row has been pruned."""
        row = task_reads.standing(self._runtime.database, self.id)
        if row is None and self._had_a_row:
            raise UnknownTask(self.id)
        return row if row is not None and is_reached(row) else None

    def _outcome(self, follow_parents: bool = True) -> dict[str, Any] | None:
        """The result as Celery would give it, or None while the task has not ended."""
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
        """The failure or accepted cancel of this task that keeps the rest of its chain from starting, if any."""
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

    def recorded_meta(self) -> dict[str, Any] | None:
        """In a workflow's body, the recorded answer. It is never cached, since a handle may outlive a stretch."""
        if ambient.workflow() is None or ambient.recorder(self._runtime) is None:
            return None
        row = self._row()
        return {"status": states.PENDING, "result": None} if row is None else views.celery_meta(self._runtime, row)

    def read_meta(self) -> dict[str, Any]:
        """The task as Celery's result dict. All of `AsyncResult`'s properties read this."""
        row = self._row()
        if row is None:
            return self._from_backend() or {"status": states.PENDING, "result": None}
        if backend_meta := self._preferred_backend_meta(row):
            return backend_meta
        meta = views.celery_meta(self._runtime, row)
        if meta["status"] in states.READY_STATES:
            self.cache(meta)
            self.on_ready(self)
        return meta

    def _preferred_backend_meta(self, row: task_reads.Found) -> dict[str, Any]:
        """The result backend's answer where it takes precedence over the row, and otherwise an empty dict.

        A task that is tracked by name must read as it does in plain Celery.
        """
        task = self.app.tasks.get(row.name)
        is_by_name = row.reports and getattr(getattr(task, "vega_options", None), "by_name", False)
        is_only_in_backend = is_by_name and (
            row.result == values.DROPPED
            # `result_serializer` may keep what the task's serialiser does not, such as a tuple.
            or (values.is_plain(row.result) and not codec.is_encoded_as(row.result, self.app.conf.result_serializer))
        )
        # While `vega_track_sends` is off, a worker that does not track may have run the task.
        may_be_stale = row.state == State.QUEUED and not self._runtime.settings.track_sends
        may_differ = is_only_in_backend or may_be_stale or (is_by_name and row.result == values.IGNORED)
        backend_meta = self._from_backend() if may_differ else {}
        is_report_owed = is_only_in_backend and row.report_at is not None
        if backend_meta.get("status") in states.READY_STATES or is_report_owed:
            return backend_meta
        return {}

    def _from_backend(self) -> dict[str, Any]:
        if not self._runtime.mode.uses_backend(self):
            return {}
        return celery_private.meta_of(AsyncResult(self.id, self.backend, app=self.app))

    # The store keeps none of these.
    children = property(lambda self: self._from_backend().get("children"))
    args = property(lambda self: self._from_backend().get("args"))
    kwargs = property(lambda self: self._from_backend().get("kwargs"))


def _seconds(timeout: float | timedelta | None) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def _refuse_in_workflow(what: str) -> None:
    ambient.refuse_in_workflow(what, "read it inside ctx.step, and return what the workflow needs of it")


def existing(runtime: Runtime, task_id: str, backend: Backend | None = None) -> Handle[Any]:
    """A handle of a task whose row was written, so that a wait ends if the row is pruned."""
    handle: Handle[Any] = Handle(task_id, backend, app=runtime.app)
    handle.bind_to_row(task_id)
    return handle


def expected(app: Celery[Any], task_id: str, backend: Backend | None = None) -> Handle[Any]:
    """A handle of a task that Celery may have yet to start."""
    handle: Handle[Any] = Handle(task_id, backend, app=app)
    handle._is_expected = True
    return handle


def also_a_handle(result: Any) -> Any:
    """Makes a result a `Handle` too, in place. For a task with its own result class, such as an `AbortableTask`."""
    if isinstance(result, AsyncResult) and not isinstance(result, Handle):
        result.__class__ = _handle_class_for(type(result))  # type: ignore[arg-type]
        result._is_expected = True  # type: ignore[attr-defined]
    return result


class _CustomResultHandle(Handle[Any]):
    """The base that makes a task's own result class a handle."""

    def read_meta(self) -> dict[str, Any]:
        """Such a class may keep a custom state in the result backend, which is shown until the task ends."""
        meta = super().read_meta()
        if meta["status"] in states.READY_STATES:
            return meta
        backend_meta = self._from_backend()
        is_custom_state = backend_meta.get("status", states.PENDING) not in states.ALL_STATES
        return backend_meta if is_custom_state else meta

    def __reduce__(self) -> Any:
        return Handle, self.__reduce_args__()


@cache
def _handle_class_for(result_class: type) -> type:
    if result_class is AsyncResult:
        return Handle
    return type(result_class.__name__, (result_class, _CustomResultHandle), {})
