"""The names of an app's tracked tasks, by which workers tell it from another app of the same name."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vega_celery.lifecycle.apps import marks
from vega_celery.runtime import celery_private
from vega_celery.runtime.settings import is_tracked_by_name
from vega_celery.runtime.tracked import is_tracked
from vega_celery.store import apps
from vega_celery.store.database import Database, Transaction

shared: list[tuple[Callable[..., Any], Mapping[str, Any]]] = []
"""The function and options of each `shared_task`, which every app gets when it is finalised."""


def registered(app: Any) -> list[str]:
    return [name for name, task in list(celery_private.registry(app).items()) if is_tracked(task)]


def _pending(app: Any) -> Iterator[str]:
    """Until an app is finalised, Celery registers a task only when it is first used."""
    for function, options in () if app.finalized else (*celery_private.pending_tasks(app), *shared):
        name = options.get("name") or app.gen_task_name(function.__name__, function.__module__)
        if "vega_options" in options or is_tracked_by_name(app, name):
            yield name


class TaskNames:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._stored: tuple[Database, int] | None = None  # where, and how many definitions there were then

    def store(self, database: Database, callers: Transaction | None = None) -> None:
        """Call before writing a row, so that no worker meets a row of an app whose tasks it cannot look up."""
        app, app_id = self._app, database.app.id
        current = (database, celery_private.count_tasks(app) + len(shared))
        if app_id is None or self._stored == current:
            return
        found = marks([*_pending(app), *registered(app)])
        if callers is not None and not database.is_postgres:
            # It may hold SQLite's only lock, and may yet roll back.
            apps.add_tasks(callers.connection, app_id, found)
        else:
            database.run(lambda connection: apps.add_tasks(connection, app_id, found))
            self._stored = current
