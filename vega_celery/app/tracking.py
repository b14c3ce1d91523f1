"""Tracking that needs no `vega.task`: `shared_task`, and `vega_track` for tasks that are not edited at all."""

from collections.abc import Callable
from typing import Any

import celery

from vega_celery.app import decorators
from vega_celery.app.task import tracked_class
from vega_celery.app.typing import Decorator
from vega_celery.lifecycle.errors import SetupError
from vega_celery.runtime import celery_private, task_names
from vega_celery.runtime.settings import is_tracked_by_name, track_patterns
from vega_celery.runtime.tracked import TaskOptions, is_tracked


def _shared_task(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Stands in for Celery's `shared_task`, with the options of `vega.task`."""

    def decorate(function: Callable[..., Any]) -> Any:
        body, prepared = decorators.prepare(function, options, celery.current_app)
        task_names.shared.append((body, prepared))
        return celery.shared_task(**prepared)(body)

    return decorate if function is None else decorate(function)


shared_task: Decorator = _shared_task


def watch_registry(app: Any) -> None:
    """Tracks tasks as they are registered, which can be at any time, and by several of Celery's ways."""
    registry = celery_private.registry(app)
    if hasattr(registry, "is_watched"):
        return

    def register(self: Any, name: str, task: Any) -> None:
        super(watched, self).__setitem__(name, task)
        _track_if_wanted(app, task)

    watched: Any = type(type(registry).__name__, (type(registry),), {"__setitem__": register, "is_watched": True})
    registry.__class__ = watched
    _watch_settings(app)
    track_registered(app)


def _watch_settings(app: Any) -> None:
    """`vega_track` may be set after tasks were registered. Celery tells of `conf.update`, and of no other change."""

    def look_again(*_: Any, **__: Any) -> None:
        track_registered(app)

    def assign(conf: Any, name: Any, value: Any) -> None:
        plain.__setitem__(conf, name, value)
        if str(name).lower().endswith("vega_track"):
            look_again()

    def add_defaults(conf: Any, defaults: Any) -> None:
        plain.add_defaults(conf, defaults)
        look_again()

    def on_configured(**_: Any) -> None:
        if type(app.conf) is plain:
            app.conf.bind_to(look_again)
            # Assigning to the settings in the usual way would make a setting of that name.
            object.__setattr__(app.conf, "__class__", watched)
        look_again()

    plain = type(app.conf)
    watched = type(plain.__name__, (plain,), {"__setitem__": assign, "add_defaults": add_defaults})
    app.on_after_finalize.connect(look_again, weak=False)
    app.on_after_configure.connect(on_configured, weak=False)
    if app.configured:
        on_configured()


def track_registered(app: Any) -> None:
    for task in list(celery_private.registry(app).values()):
        _track_if_wanted(app, task)


def _track_if_wanted(app: Any, task: Any) -> None:
    if not is_tracked(task):
        # A strategy of its own may run the body some other way than through Celery's tracer, and so with no claim.
        is_ordinary = task.Strategy == celery.Task.Strategy
        if not (is_tracked_by_name(app, task.name) and (is_ordinary or task.name in track_patterns(app))):
            return
        task.vega_options = TaskOptions(cascade_errors=False, by_name=True)
    if any(kind.__module__.partition(".")[0] == "celery_batches" for kind in type(task).__mro__):
        raise SetupError(f"{task.name} cannot be tracked, since celery-batches runs many calls as one")
    task.__class__ = tracked_class(type(task))
