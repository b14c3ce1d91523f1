"""Stores the names of an app's tracked tasks, by which workers tell the app from another app of the same name."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from celery import Celery

from vega_celery.lifecycle.apps import marks
from vega_celery.runtime import aliases, celery_private
from vega_celery.runtime.settings import is_tracked_by_name
from vega_celery.runtime.tracked import is_tracked
from vega_celery.store import apps
from vega_celery.store.database import Database, Transaction

shared: list[tuple[Callable[..., Any], Mapping[str, Any]]] = []
"""The function and options of each `shared_task`, which every app gets when it is finalised."""


def registered(app: Celery[Any]) -> list[str]:
    """The names of the tracked tasks in the app's registry, with their aliases."""
    tasks = list(celery_private.registry(app).items())
    return [known_as for name, task in tasks if is_tracked(task) for known_as in (name, *aliases.of(task))]


def _pending(app: Celery[Any]) -> Iterator[str]:
    """The names of the tracked tasks that are not registered yet.

    Until an app is finalised, Celery registers a task only when the task is first used.
    """
    if app.finalized:  # type: ignore[attr-defined]
        return
    for function, options in (*celery_private.pending_tasks(app), *shared):
        name = options.get("name") or app.gen_task_name(function.__name__, function.__module__)
        if "vega_options" in options:
            yield from (name, *options["vega_options"].aliases)
        elif is_tracked_by_name(app, name):
            yield name


class TaskNames:
    def __init__(self, app: Celery[Any]) -> None:
        self._app = app
        # The store that the names were last written to, and how many tasks were defined at that time.
        self._stored: tuple[Database, int] | None = None

    def are_stored(self, database: Database) -> bool:
        return database.app.id is None or self._stored == self._current(database)

    def _current(self, database: Database) -> tuple[Database, int]:
        return database, celery_private.count_tasks(self._app) + len(shared)

    def store(self, database: Database, caller_transaction: Transaction | None = None) -> None:
        """Call before writing a row, so that no worker meets a row of an app whose tasks it cannot look up."""
        app = self._app
        app_id = database.app.id
        current = self._current(database)
        if app_id is None or self._stored == current:
            return
        task_marks = marks([*_pending(app), *registered(app)])
        if caller_transaction is not None and not database.is_postgres:
            # The caller's transaction may hold SQLite's only lock, so the write goes through it. That transaction may
            # yet roll back, so the write is not remembered.
            apps.add_tasks(caller_transaction.connection, app_id, task_marks)
        else:
            database.run(lambda connection: apps.add_tasks(connection, app_id, task_marks))
            self._stored = current
