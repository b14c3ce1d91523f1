"""The two classes that tracking puts around a task's own: `BodyMixin` outside it, and `CallMixin` inside.

So a custom `__call__` runs within the tracked attempt, and a custom `apply_async` still sees every call first.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from celery import Task

from vega_celery.app.inline import composing
from vega_celery.calls import options, replacing, task_call
from vega_celery.handles import handle
from vega_celery.runtime import ambient, celery_private
from vega_celery.runtime.attempt import Attempt
from vega_celery.runtime.core import runtime_of
from vega_celery.runtime.tracked import TaskOptions
from vega_celery.worker import claiming, requests, running
from vega_celery.worker.consumer import rejecting_malformed
from vega_celery.worker.endings import Replaced

if TYPE_CHECKING:
    _Task: Any
else:
    _Task = Task

_FROM_APPLY_ASYNC = "vega_tracked"


class CallMixin(_Task):  # type: ignore[misc]
    vega_options: TaskOptions

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: str | None = None,
        producer: Any = None,
        link: Any = None,
        link_error: Any = None,
        shadow: str | None = None,
        **given: Any,
    ) -> Any:
        runtime = runtime_of(self.app)
        given.update(task_id=task_id, producer=producer, link=link, link_error=link_error, shadow=shadow)
        mode, ours = runtime.mode, [name for name in options.OF_A_CALL if given.get(name) is not None]
        if mode.leaves_to_celery(self, bool(ours)) and not task_call.needs_a_row(runtime, self, given):
            if ours:
                raise ValueError(f"{ours[0]}= needs a tracked send, and vega_track_sends is off")
            celerys = {name: value for name, value in given.items() if name not in options.OF_A_CALL}
            return super().apply_async(args, kwargs, **celerys)
        if mode.composes_with_apply:
            # As in Celery, where an override of `apply` takes the place of one of `send_task`.
            return self.apply(args, kwargs, **given, **{_FROM_APPLY_ASYNC: True})
        return task_call.make(runtime, self, super().apply_async, args, kwargs, given)

    def apply(self, args: Any = None, kwargs: Any = None, *positional: Any, **given: Any) -> Any:
        """Celery's eager canvas calls this for each step. Outside eager mode it is Celery's own, and untracked."""
        runtime = runtime_of(self.app)
        if given.pop(_FROM_APPLY_ASYNC, False) or runtime.mode.tracks_apply(self):
            return task_call.make(runtime, self, partial(composing.eagerly, self), args, kwargs, given)
        return super().apply(args, kwargs, *positional, **given)

    def replace(self, sig: Any) -> Any:
        # Celery hands the replacement this task's id, links and chain. Here they stay with the row.
        if self._own_attempt() is None:
            return super().replace(sig)
        return self.on_replace(replacing.prepared(self, sig))

    def on_replace(self, sig: Any) -> Any:
        attempt = self._own_attempt()
        if attempt is None:
            return super().on_replace(sig)
        raise Replaced(replacing.start(attempt, sig))

    def _own_attempt(self) -> Attempt | None:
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
        run = running.waiting_for(self)
        if run is None:
            return super().__call__(*args, **kwargs)
        call = super().__call__
        return run.body(lambda: call(*args, **kwargs))

    def AsyncResult(self, task_id: str, **given: Any) -> Any:
        return handle.also_a_handle(super().AsyncResult(task_id, **given))

    def around_tracer(self, tracer: Callable[..., Any]) -> claiming.Tracer:
        """The claim goes around Celery's tracer, so that a duplicate fires no hook at all."""
        return claiming.Tracer(self, tracer)

    def start_strategy(self, app: Any, consumer: Any, **given: Any) -> Any:
        self.__dict__["Request"] = requests.tracked(self.Request)
        return rejecting_malformed(super().start_strategy(app, consumer, **given))


def tracked_class(own: Any) -> Any:
    if issubclass(own, BodyMixin):
        return own
    kept = {"__module__": own.__module__, "__doc__": own.__doc__, "__qualname__": own.__qualname__}
    return type(own.__name__, (BodyMixin, own, CallMixin), kept)
