"""Gives tracked tasks their class as they are registered: from `vega.task`, `shared_task` or `vega_track`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import celery

from vega_celery.app import decorators
from vega_celery.app.task import tracked_class
from vega_celery.app.typing import Decorator
from vega_celery.calls import flow
from vega_celery.lifecycle.errors import SetupError
from vega_celery.runtime import aliases, celery_private, task_names
from vega_celery.runtime.settings import is_tracked_by_name, track_patterns
from vega_celery.runtime.tracked import TaskOptions, is_tracked


def _shared_task(is_workflow: bool, function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Celery's `shared_task` for a tracked task, with the options of `vega.task`."""

    def decorate(function: Callable[..., Any]) -> Any:
        body, prepared = decorators.prepare(function, options, celery.current_app, is_workflow)
        task_names.shared.append((body, prepared))
        return celery.shared_task(**prepared)(body)

    return decorate if function is None else decorate(function)


shared_task: Decorator = partial(_shared_task, False)
shared_workflow: Decorator = partial(_shared_task, True)


def watch_registry(app: celery.Celery[Any]) -> None:
    """Tracks tasks as they are registered. Celery can do that at any time, and in several ways."""
    registry = celery_private.registry(app)
    if hasattr(registry, "is_watched"):
        return

    def register(self: Any, name: str, task: celery.Task[Any, Any]) -> None:
        self.claim_names(name, task)
        super(watched_class, self).__setitem__(name, task)
        _track_if_wanted(app, task)

    bases = (aliases.Registry, type(registry))
    watched_class: Any = type(type(registry).__name__, bases, {"__setitem__": register, "is_watched": True})
    registry.name_by_alias = {}
    registry.__class__ = watched_class
    for name, task in registry.items():
        registry.claim_names(name, task)
    _watch_settings(app)
    track_registered(app)


def _watch_settings(app: celery.Celery[Any]) -> None:
    """Checks the tasks again whenever `vega_track` may have changed, since it can be set after they are registered.

    Celery announces `conf.update` and no other change, so the others are caught by a subclass of the settings.
    """

    def track_again(*_: Any, **__: Any) -> None:
        track_registered(app)

    def assign(conf: Any, name: Any, value: Any) -> None:
        original_class.__setitem__(conf, name, value)
        if str(name).lower().endswith("vega_track"):
            track_again()

    def add_defaults(conf: Any, defaults: Any) -> None:
        original_class.add_defaults(conf, defaults)
        track_again()

    def on_configured(**_: Any) -> None:
        if type(app.conf) is original_class:
            app.conf.bind_to(track_again)
            # Assigning to the settings in the usual way would make a setting of that name.
            object.__setattr__(app.conf, "__class__", watched_class)
        track_again()

    original_class = type(app.conf)
    watched_class = type(
        original_class.__name__, (original_class,), {"__setitem__": assign, "add_defaults": add_defaults}
    )
    app.on_after_finalize.connect(track_again, weak=False)
    app.on_after_configure.connect(on_configured, weak=False)
    if app.configured:  # type: ignore[attr-defined]
        on_configured()


def track_registered(app: celery.Celery[Any]) -> None:
    for task in list(celery_private.registry(app).values()):
        _track_if_wanted(app, task)


def _track_if_wanted(app: celery.Celery[Any], task: celery.Task[Any, Any]) -> None:
    if not is_tracked(task):
        # A custom strategy may run the body without Celery's tracer, and so with no claim. A task that has one is
        # tracked only if `vega_track` lists its exact name.
        is_ordinary = task.Strategy == celery.Task.Strategy
        is_wanted = is_tracked_by_name(app, task.name) and (is_ordinary or task.name in track_patterns(app))
        if not is_wanted:
            return
        task.vega_options = TaskOptions(cascade_errors=False, by_name=True)  # type: ignore[attr-defined]
    if any(base.__module__.partition(".")[0] == "celery_batches" for base in type(task).__mro__):
        raise SetupError(f"{task.name} cannot be tracked, since celery-batches runs many calls as one")
    flow.refuse_attributes(task)
    task.__class__ = tracked_class(type(task))
