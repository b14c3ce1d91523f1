"""The two classes that tracking puts around a task's own: `Runs` outside it, and `Starts` inside.

So a custom `__call__` runs within the tracked attempt, and a custom `apply_async` still sees every call first.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from celery import Task

from vega_celery.runtime import ambient, codec, replacing, starter
from vega_celery.runtime.context import Attempt
from vega_celery.runtime.core import runtime_of
from vega_celery.runtime.drafting import Drafter, TaskOptions
from vega_celery.runtime.handle import Handle, existing, expected
from vega_celery.worker import claiming, requests, running
from vega_celery.worker.endings import Replaced

if TYPE_CHECKING:
    _Task: Any
else:
    _Task = Task

_ONLY_WHEN_TRACKED = ("label", "meta", "after", "parent", "key", "on_conflict", "key_limit")


class Starts(_Task):  # type: ignore[misc]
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
        **options: Any,
    ) -> Any:
        runtime = runtime_of(self.app)
        options.update(task_id=task_id, producer=producer, link=link, link_error=link_error, shadow=shadow)
        if self.soft_time_limit and self.time_limit and self.soft_time_limit > self.time_limit:
            raise ValueError("soft_time_limit must be less than or equal to time_limit")
        attempt = starter.own_attempt(runtime)
        if attempt is not None and task_id == attempt.id and options.get("retries"):
            if not attempt.is_over:
                running.hold_retry(attempt, args, kwargs, options)
                return self.AsyncResult(attempt.claim.id)
            # A hook asks for a retry. The row's end is final, and its chord has counted it, so this is a new task.
            options.update(task_id=None, chord=None, group_id=None, group_index=None)
        is_plain = all(options.get(name) is None for name in _ONLY_WHEN_TRACKED)
        if self.vega_options.by_name and is_plain and runtime.is_eager:
            options.pop("parent", None)
            return super().apply_async(args, kwargs, **options)
        if not runtime.settings.track_sends and not runtime.is_inline:
            if needs := [name for name in _ONLY_WHEN_TRACKED if options.pop(name, None) is not None]:
                raise ValueError(f"{needs[0]}= needs a tracked send, and vega_track_sends is off")
            return super().apply_async(args, kwargs, **options)
        placing: dict[str, Any] = {
            name: options[name] for name in ("parent", "producer", "publisher", "connection") if name in options
        }
        options.pop("parent", None)
        draft = Drafter(runtime, self, options).draft(args, kwargs)
        is_json = (options.get("serializer") or self.serializer) == "json"
        with nullcontext() if is_json else codec.trusting(draft.payload, draft.canvas):
            handle = existing(runtime, starter.start(runtime, draft, placing, draft.payload or b""), self.backend)
        if options.get("add_to_parent", True) and (caller := self.app.current_worker_task):
            caller.add_trail(handle)
        if runtime.is_eager and options.get("throw", self.app.conf.task_eager_propagates) and handle.failed():
            raise handle.result
        return handle

    def apply(self, args: Any = None, kwargs: Any = None, *positional: Any, **options: Any) -> Any:
        """Celery's eager canvas calls this for each step. Outside eager mode it is Celery's own, and untracked."""
        if self.vega_options.by_name or not runtime_of(self.app).is_eager:
            return super().apply(args, kwargs, *positional, **options)
        return Starts.apply_async(self, args, kwargs, **options)

    def replace(self, sig: Any) -> Any:
        # Celery hands the replacement this task's id, links and chain. Here they stay with the row.
        return super().replace(sig) if self._own_attempt() is None else self.on_replace(sig)

    def on_replace(self, sig: Any) -> Any:
        attempt = self._own_attempt()
        if attempt is None:
            return super().on_replace(sig)
        raise Replaced(replacing.start(attempt, sig))

    def _own_attempt(self) -> Attempt | None:
        attempt = ambient.current().attempt
        return attempt if attempt is not None and attempt.in_body and attempt.id == self.request.id else None

    def AsyncResult(self, task_id: str, **options: Any) -> Handle[Any]:
        return expected(self.app, task_id, self.backend)

    def update_state(self, task_id: str | None = None, state: str | None = None, meta: Any = None, **more: Any) -> None:
        attempt = ambient.current().attempt
        if attempt is not None and task_id in (None, attempt.id):
            running.show_state(attempt, state, meta)
            if attempt.runtime.is_inline:
                return
        super().update_state(task_id, state, meta, **more)


class Runs(_Task):  # type: ignore[misc]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = running.waiting_for(self)
        if run is None:
            return super().__call__(*args, **kwargs)
        call = super().__call__
        return run.body(lambda: call(*args, **kwargs))

    @property
    def __trace__(self) -> Any:
        return vars(self).get("_vega_trace")

    @__trace__.setter
    def __trace__(self, tracer: Callable[..., Any] | None) -> None:
        """A worker puts its tracer here. The claim goes around it, so that a duplicate fires no hook at all."""
        self._vega_trace = tracer and claiming.Tracer(self, tracer)

    def start_strategy(self, app: Any, consumer: Any, **options: Any) -> Any:
        self.__dict__["Request"] = requests.tracked(self.Request)
        return requests.rejecting_malformed(super().start_strategy(app, consumer, **options))


def tracked_class(own: Any) -> Any:
    if issubclass(own, Runs):
        return own
    kept = {"__module__": own.__module__, "__doc__": own.__doc__, "__qualname__": own.__qualname__}
    return type(own.__name__, (Runs, own, Starts), kept)
