"""The names of an app's tracked tasks, by which workers tell it from another app of the same name."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from vega_celery.lifecycle.apps import marks
from vega_celery.runtime import celery_private
from vega_celery.store import apps
from vega_celery.store.database import Database, Transaction


def is_tracked(task: Any) -> bool:
    return hasattr(task, "vega_options")


def registered(app: Any) -> list[str]:
    return [name for name, task in list(celery_private.registry(app).items()) if is_tracked(task)]


class Definition(NamedTuple):
    """A decorated function. Until its app is finalised, Celery registers it only when it is first used."""

    given_name: str | None
    function_name: str
    module: str

    @classmethod
    def of(cls, function: Callable[..., Any], options: Mapping[str, Any]) -> "Definition":
        return cls(options.get("name"), function.__name__, function.__module__)

    def task_name(self, app: Any) -> str:
        return self.given_name or str(app.gen_task_name(self.function_name, self.module))


class TaskNames:
    shared: ClassVar[list[Definition]] = []  # every app has these

    def __init__(self, app: Any) -> None:
        self._app = app
        self.own: list[Definition] = []
        self._stored: tuple[Database, int] | None = None  # where, and how many tasks there were then

    def store(self, database: Database, callers: Transaction | None = None) -> None:
        """Call before writing a row, so that no worker meets a row of an app whose tasks it cannot look up."""
        app, app_id = self._app, database.app.id
        current = (database, len(celery_private.registry(app)) + len(self.own) + len(self.shared))
        if app_id is None or self._stored == current:
            return
        pending = () if app.finalized else (*self.own, *self.shared)
        found = marks([*registered(app), *(it.task_name(app) for it in pending)])
        if callers is not None and not database.is_postgres:
            # It may hold SQLite's only lock, and may yet roll back.
            apps.add_tasks(callers.connection, app_id, found)
        else:
            database.run(lambda connection: apps.add_tasks(connection, app_id, found))
            self._stored = current
