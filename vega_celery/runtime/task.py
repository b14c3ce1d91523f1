"""The two classes that tracking puts around a task's own: `Runs` outside it, and `Starts` inside.

So a custom `__call__` runs within the tracked attempt, and a custom `apply_async` still sees every call first.
"""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from celery import Task

from vega_celery.runtime import ambient, starter
from vega_celery.runtime.core import runtime_of
from vega_celery.runtime.drafting import Drafter, TaskOptions
from vega_celery.runtime.handle import Handle, existing
from vega_celery.worker import claiming, requests, running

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
            running.hold_retry(attempt, args, kwargs, options)
            return self.AsyncResult(attempt.claim.id)
        if not runtime.settings.track_sends:
            if needs := [name for name in _ONLY_WHEN_TRACKED if options.pop(name, None) is not None]:
                raise ValueError(f"{needs[0]}= needs a tracked send, and vega_track_sends is off")
            return super().apply_async(args, kwargs, **options)
        placing: dict[str, Any] = {
            name: options[name] for name in ("parent", "producer", "publisher", "connection") if name in options
        }
        options.pop("parent", None)
        draft = Drafter(runtime, self, options).draft(args, kwargs)
        handle = existing(runtime, starter.start(runtime, draft, placing, draft.payload or b""), self.backend)
        if options.get("add_to_parent", True) and (caller := self.app.current_worker_task):
            caller.add_trail(handle)
        return handle

    def AsyncResult(self, task_id: str, **options: Any) -> Handle[Any]:
        return Handle(task_id, backend=self.backend, app=self.app, **options)

    def update_state(self, task_id: str | None = None, state: str | None = None, meta: Any = None, **more: Any) -> None:
        attempt = ambient.current().attempt
        if attempt is not None and task_id in (None, attempt.id):
            running.show_state(attempt, state, meta)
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
        return super().start_strategy(app, consumer, **options)


@cache
def tracked_base(base: Any) -> type:
    if issubclass(base, Runs):
        return base  # type: ignore[no-any-return]
    bases = (Runs, Starts) if base is Task else (Runs, base, Starts)
    return type(base.__name__, bases, {"__module__": base.__module__})
