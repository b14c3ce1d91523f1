"""The two mixins of a tracked task's class: `BodyMixin` comes before the task's own class, and `CallMixin` after.

So a custom `__call__` runs within the tracked attempt, and a custom `apply_async` still sees every call first,
except for those that a workflow replays.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from celery import Celery, Signature, Task
from kombu import Producer

from vega_celery.app.inline import composing
from vega_celery.calls import addon_locks, async_calls, flow, options, replacing, task_call, workflows
from vega_celery.handles import handle
from vega_celery.runtime import ambient, celery_private
from vega_celery.runtime.attempt import Attempt
from vega_celery.runtime.broker import routing
from vega_celery.runtime.core import Runtime, runtime_of
from vega_celery.runtime.tracked import TaskOptions
from vega_celery.worker import claiming, requests, running
from vega_celery.worker.consumer import rejecting_malformed
from vega_celery.worker.endings import Replaced

if TYPE_CHECKING:
    from celery.worker.consumer import Consumer

    _Task: Any
else:
    _Task = Task

_POSITIONAL = ("task_id", "producer", "link", "link_error", "shadow")  # what `apply_async` takes after the arguments

_FROM_APPLY_ASYNC = "vega_tracked"
"""The option by which `apply` knows that `apply_async` called it."""


class CallMixin(_Task):  # type: ignore[misc]
    vega_options: TaskOptions

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: str | None = None,
        producer: Producer | None = None,
        link: Any = None,
        link_error: Any = None,
        shadow: str | None = None,
        **given: Any,
    ) -> Any:
        runtime = runtime_of(self.app)
        given.update(task_id=task_id, producer=producer, link=link, link_error=link_error, shadow=shadow)
        return runtime.in_one_mode(self._make_call, runtime, args, kwargs, given)

    def _make_call(self, runtime: Runtime, args: Any, kwargs: Any, given: dict[str, Any]) -> Any:
        if self.vega_options.aliases and not given.get("route_name"):
            given["route_name"] = routing.name_with_a_route(self, args, kwargs, given)
        mode = runtime.mode
        ours = [name for name in options.OF_A_CALL if given.get(name) is not None]
        if mode.leaves_to_celery(self, bool(ours)) and not task_call.needs_a_row(runtime, self, given):
            if ours:
                raise ValueError(f"{ours[0]}= needs a tracked send, and vega_track_sends is off")
            celery_options = {name: value for name, value in given.items() if name not in options.OF_A_CALL}
            return super().apply_async(args, kwargs, **celery_options)
        if mode.composes_with_apply:
            # As in Celery's eager mode, the call passes an override of `apply`, and no override of `send_task`.
            return self.apply(args, kwargs, **given, **{_FROM_APPLY_ASYNC: True})
        return task_call.make(runtime, self, super().apply_async, args, kwargs, given)

    async def adelay(self, /, *args: Any, **kwargs: Any) -> Any:
        """`delay`, without blocking the event loop."""
        return await async_calls.make(partial(self.delay, *args, **kwargs))

    async def aapply_async(self, /, *args: Any, **options: Any) -> Any:
        """`apply_async`, without blocking the event loop."""
        return await async_calls.make(partial(self.apply_async, *args, **options))

    def apply(self, args: Any = None, kwargs: Any = None, *positional: Any, **given: Any) -> Any:
        """Celery's eager canvas calls this for each step. Outside eager mode it is Celery's own, and untracked."""
        runtime = runtime_of(self.app)
        if not given.get(_FROM_APPLY_ASYNC):
            ambient.refuse_in_workflow(f"{self.name}.apply()", "start the task with delay(), or call it with ctx.step")
        if given.pop(_FROM_APPLY_ASYNC, False) or runtime.mode.tracks_apply(self):
            return task_call.make(runtime, self, partial(composing.eagerly, self), args, kwargs, given)
        return super().apply(args, kwargs, *positional, **given)

    def map(self, *args: Any, **kwargs: Any) -> Any:
        flow.refuse_many_calls_in_one(self, "map")
        return super().map(*args, **kwargs)

    def starmap(self, *args: Any, **kwargs: Any) -> Any:
        flow.refuse_many_calls_in_one(self, "starmap")
        return super().starmap(*args, **kwargs)

    def chunks(self, *args: Any, **kwargs: Any) -> Any:
        flow.refuse_many_calls_in_one(self, "chunks")
        return super().chunks(*args, **kwargs)

    def replace(self, sig: Signature[Any]) -> Any:
        # Celery hands the replacement this task's id, links and chain. Here they stay with the row.
        if self._own_attempt() is None:
            return super().replace(sig)
        return self.on_replace(replacing.prepared(self, sig))

    def on_replace(self, sig: Signature[Any]) -> Any:
        attempt = self._own_attempt()
        if attempt is None:
            return super().on_replace(sig)
        raise Replaced(replacing.start(attempt, sig))

    def _own_attempt(self) -> Attempt | None:
        """The attempt whose body is running for this task's current request, if any."""
        attempt = ambient.current().attempt
        return attempt if attempt is not None and attempt.in_body and attempt.id == self.request.id else None

    def AsyncResult(self, task_id: str, **_: Any) -> Any:
        return handle.expected(self.app, task_id, self.backend)

    def update_state(self, task_id: str | None = None, state: str | None = None, meta: Any = None, **more: Any) -> None:
        attempt = ambient.current().attempt
        if attempt is not None and (task_id or self.request.id or attempt.id) == attempt.id:
            attempt.update_state(state, meta)
            if not attempt.runtime.mode.uses_backend(self):
                return
        super().update_state(task_id, state, meta, **more)


class BodyMixin(celery_private.Traced, _Task):  # type: ignore[misc]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        attempt = running.attempt_awaiting_body(self)
        if attempt is None:
            if not self.vega_options.is_workflow:
                ambient.refuse_in_workflow(
                    f"a plain call of {self.name}", "start it with delay(), or give it to ctx.step"
                )
            return super().__call__(*args, **kwargs)
        call = super().__call__
        return attempt.body(lambda: call(*args, **kwargs))

    def apply_async(self, args: Any = None, kwargs: Any = None, *positional: Any, **given: Any) -> Any:
        send = super().apply_async
        if workflow := ambient.workflow():
            workflow.require_going()
            runtime = runtime_of(self.app)
            given |= dict(zip(_POSITIONAL, positional, strict=False))
            if not task_call.is_retry(runtime, given) and (workflow := ambient.recorder(runtime)):
                return workflows.start_task(workflow, self, send, args, kwargs, given)
            return send(args, kwargs, **given)
        return send(args, kwargs, *positional, **given)

    def AsyncResult(self, task_id: str, **given: Any) -> Any:
        return handle.also_a_handle(super().AsyncResult(task_id, **given))

    def around_tracer(self, tracer: Callable[..., Any]) -> claiming.Tracer:
        """The claim goes around Celery's tracer, so that a duplicate fires no hook at all."""
        return claiming.Tracer(self, tracer)

    def start_strategy(self, app: Celery[Any], consumer: Consumer, **given: Any) -> Any:
        self.__dict__["Request"] = requests.tracked_request_class(self.Request)
        return rejecting_malformed(super().start_strategy(app, consumer, **given))


class WorkflowMixin(_Task):  # type: ignore[misc]
    def before_start(self, *args: Any, **kwargs: Any) -> None:
        """An error here is raised in place of the body. Celery would report a failure, though the run may be held."""
        try:
            super().before_start(*args, **kwargs)
        except Exception as error:
            attempt = running.attempt_awaiting_body(self)
            if attempt is None:
                raise
            attempt.obstacle = error


def tracked_class(task_class: type[Any]) -> type[Any]:
    """A subclass with both mixins and the same name, unless the class has them already."""
    if issubclass(task_class, BodyMixin):
        return task_class
    kept = {"__module__": task_class.__module__, "__doc__": task_class.__doc__, "__qualname__": task_class.__qualname__}
    is_workflow = getattr(task_class, "vega_options", TaskOptions()).is_workflow
    first = (BodyMixin, WorkflowMixin) if is_workflow else (BodyMixin,)
    locking = (addon_locks.LockingMixin,) if addon_locks.takes_locks(task_class) else ()
    return type(task_class.__name__, (*first, *locking, task_class, CallMixin), kept)
