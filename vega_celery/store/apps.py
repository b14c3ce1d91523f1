"""The apps that use this store, and which of them are this process's own. `lifecycle/apps.py` has the rules."""

import json
import time
from collections.abc import Collection, Set
from typing import Any

from sqlalchemy import ColumnElement, Connection, Double, bindparam, case, exists, select, update

from vega_celery.lifecycle.apps import App, ids_of, ids_to_report, long_beside, may_be_a_neighbour
from vega_celery.store.schema import apps, tasks
from vega_celery.store.sql import among, insert_new, now

_ALL = select(now(), *apps.c)
_lease = bindparam("lease", type_=Double)
# `served_from` starts again if the app has had no worker for more than a lease.
_SERVE = (
    update(apps)
    .where(apps.c.id == bindparam("app"))
    .values(
        served_from=case((apps.c.served_until + _lease > now(), apps.c.served_from), else_=now()),
        served_until=now() + _lease,
    )
)
_UPDATE = update(apps).where(apps.c.id == bindparam("app"))
_TASKS = select(apps.c.tasks).where(apps.c.id == bindparam("app"))
_REPLACE_TASKS = _UPDATE.where(apps.c.tasks == bindparam("before"))
_ADD = insert_new(apps, id=bindparam("app"), found_at=now(), tasks=bindparam("marks"))


def is_own(column: ColumnElement[Any] = tasks.c.app) -> ColumnElement[bool]:
    """Whether the row belongs to this app. The statement must be given the parameter `apps`.

    A row with no app, as code for schema 0001 writes, belongs to every app.
    """
    return column.is_(None) | among(column, "apps")


def is_of_own_task(task_id: ColumnElement[str]) -> ColumnElement[bool]:
    """`is_own`, for a row of another table that names a task. Also true if the task no longer exists."""
    owner = tasks.alias("owner").c
    return ~exists().where(owner.id == task_id, ~is_own(owner.app))


class Ownership:
    """What one process knows of its app's ids. With no app, as in the bare `vega` command, it owns no row."""

    def __init__(self, app_id: str | None = None, adopted: Collection[str] = ()) -> None:
        self.id = app_id
        self._configured_ids = frozenset(filter(None, (app_id, *adopted)))
        self.ids = self.reported_ids = self._configured_ids
        self._judged: dict[str, App] = {}
        self._judged_at = 0.0
        self._stale_at = 0.0

    def covers(self, app_id: str | None, connection: Connection, lease: float) -> bool:
        """Whether a row with `app_id` is this app's. Reads the store only for another id, and only now and then."""
        if app_id is None or app_id in self._configured_ids:
            return True
        if self.id is not None and (app_id not in self._judged or time.monotonic() > self._stale_at):
            self.judge(*read(connection), lease, also=[app_id])
        return app_id in self.ids

    def judge(self, at: float, known: dict[str, App], lease: float, also: Collection[str] = ()) -> None:
        """Works out the app's ids from the `known` apps. An id in `also` is judged even if the store lacks it."""
        configured = self._configured_ids
        known = {app_id: App(app_id, at) for app_id in (*also, *configured)} | known
        self.ids = configured.union(*(ids_of(known[app_id], known.values(), at, lease) for app_id in configured))
        own = [known[app_id] for app_id in self.ids]
        self.reported_ids = configured.union(*(ids_to_report(known[app_id], own, at, lease) for app_id in configured))
        self._judged = known
        self._judged_at = at
        self._stale_at = time.monotonic() + lease / 5

    def doubts(self, app_id: str | None, ended_at: float, lease: float) -> bool:
        """Whether a row that counts as this app's may belong to a neighbouring app on the same broker."""
        known = self._judged
        if app_id in self._configured_ids or app_id not in known:
            return False
        return all(
            may_be_a_neighbour(known[own_id], known[app_id], self._judged_at - ended_at, lease)
            for own_id in self._configured_ids
        )


def read(connection: Connection) -> tuple[float, dict[str, App]]:
    """The database's time, and the apps."""
    rows = connection.execute(_ALL).all()
    known = {
        row.id: App(
            id=row.id,
            found_at=row.found_at,
            served_from=row.served_from,
            served_until=row.served_until,
            hears=_load_set(row.hears),
            beside=_load_set(row.beside),
            tasks=_load_set(row.tasks),
        )
        for row in rows
    }
    at = rows[0][0] if rows else 0.0
    return at, known


def ids_by_app(connection: Connection, lease: float) -> dict[str, set[str]]:
    """By each app id, the ids whose rows its workers count as their own."""
    at, known = read(connection)
    return {app.id: ids_of(app, known.values(), at, lease) for app in known.values()}


def add_tasks(connection: Connection, app_id: str, marks: Set[str]) -> None:
    """Adds `marks` to the app's tasks, and adds the app if it is new. Tries again if another process wrote first."""
    while not (stored := connection.scalar(_TASKS, {"app": app_id})) or not marks <= _load_set(stored):
        if stored is None:
            connection.execute(_ADD[connection.dialect.name], {"app": app_id, "marks": _dump_set(marks)})
        else:
            connection.execute(
                _REPLACE_TASKS, {"app": app_id, "before": stored, "tasks": _dump_set(marks | _load_set(stored))}
            )


def report(
    connection: Connection, app_id: str, marks: Set[str], hears: Set[str], lease: float
) -> tuple[float, dict[str, App]]:
    """A worker's regular report: its app is served for another lease, with these `marks` and `hears`.

    Returns the database's time and the apps, as `read` does.
    """
    served = {"app": app_id, "lease": float(lease)}
    if not connection.execute(_SERVE, served).rowcount:
        add_tasks(connection, app_id, marks)
        connection.execute(_SERVE, served)
    at, known = read(connection)
    own = known[app_id]
    has_new_tasks = not marks <= own.tasks
    if has_new_tasks:
        add_tasks(connection, app_id, marks)
    # Of two workers that write these sets at once, one is overwritten, and writes again at its next report.
    sets = {"hears": (own.hears, hears), "beside": (own.beside, long_beside(own, known.values(), at, lease))}
    if grown := {name: _dump_set(old | new) for name, (old, new) in sets.items() if not new <= old}:
        connection.execute(_UPDATE, {"app": app_id, **grown})
    return read(connection) if grown or has_new_tasks else (at, known)


def _dump_set(items: Set[str]) -> str:
    return json.dumps(sorted(items))


def _load_set(stored: str | None) -> frozenset[str]:
    return frozenset(json.loads(stored or "[]"))
