"""The apps that use this store, and which of them are this process's own. `lifecycle/apps.py` has the rules."""

import json
import time
from collections.abc import Collection, Set
from typing import Any

from sqlalchemy import ColumnElement, Connection, Double, bindparam, case, exists, select, update
from sqlalchemy.dialects import postgresql, sqlite

from vega_celery.lifecycle.apps import App, ids_of, ids_to_report, long_beside, may_be_a_neighbour
from vega_celery.store.schema import apps, tasks
from vega_celery.store.sql import among, now

_SETS = ("hears", "beside", "tasks")

_ALL = select(now(), *apps.c)
_lease = bindparam("lease", type_=Double)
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
_ADD = {
    name: dialect.insert(apps)
    .values(id=bindparam("app"), found_at=now(), tasks=bindparam("marks"))
    .on_conflict_do_nothing()
    for name, dialect in (("postgresql", postgresql), ("sqlite", sqlite))
}


def is_own(column: Any = tasks.c.app) -> ColumnElement[bool]:
    """Takes the parameter `apps`. A row with no app, as code for schema 0001 writes, is every app's."""
    return column.is_(None) | among(column, "apps")  # type: ignore[no-any-return]


def is_of_own_task(task_id: Any) -> ColumnElement[bool]:
    owner = tasks.alias("owner").c
    return ~exists().where(owner.id == task_id, ~is_own(owner.app))


class Ownership:
    """What one process knows of its app's ids. With no app, as in the bare `vega` command, it owns no row."""

    def __init__(self, app_id: str | None = None, adopted: Collection[str] = ()) -> None:
        self.id = app_id
        self._sure = frozenset(filter(None, (app_id, *adopted)))
        self.ids = self.reported_ids = self._sure
        self._judged: dict[str, App] = {}
        self._judged_at = 0.0
        self._stale_at = 0.0

    def covers(self, app_id: str | None, connection: Connection, lease: float) -> bool:
        """Reads the store only for an id other than the process's own, and then once in a while."""
        if app_id is None or app_id in self._sure:
            return True
        if self.id is not None and (app_id not in self._judged or time.monotonic() > self._stale_at):
            self.judge(*read(connection), lease, also=[app_id])
        return app_id in self.ids

    def judge(self, at: float, known: dict[str, App], lease: float, also: Collection[str] = ()) -> None:
        known = {it: App(it, at) for it in (*also, *self._sure)} | known
        self.ids = self._sure.union(*(ids_of(known[it], known.values(), at, lease) for it in self._sure))
        own = [known[it] for it in self.ids]
        self.reported_ids = self._sure.union(*(ids_to_report(known[it], own, at, lease) for it in self._sure))
        self._judged, self._judged_at, self._stale_at = known, at, time.monotonic() + lease / 5

    def doubts(self, app_id: str | None, ended_at: float, lease: float) -> bool:
        """Whether a row that counts as this app's may be that of a neighbour on the same broker."""
        known = self._judged
        if app_id in self._sure or app_id not in known:
            return False
        return all(may_be_a_neighbour(known[it], known[app_id], self._judged_at - ended_at, lease) for it in self._sure)


def read(connection: Connection) -> tuple[float, dict[str, App]]:
    """The database's time, and the apps."""
    rows = connection.execute(_ALL).all()
    known = {
        it.id: App(it.id, it.found_at, it.served_from, it.served_until, *(_set(it._mapping[name]) for name in _SETS))
        for it in rows
    }
    return rows[0][0] if rows else 0.0, known


def add_tasks(connection: Connection, app_id: str, marks: Set[str]) -> None:
    """Adds the app too, if it is new."""
    while not (stored := connection.scalar(_TASKS, {"app": app_id})) or not marks <= _set(stored):
        if stored is None:
            connection.execute(_ADD[connection.dialect.name], {"app": app_id, "marks": _text(marks)})
        else:
            connection.execute(_REPLACE_TASKS, {"app": app_id, "before": stored, "tasks": _text(marks | _set(stored))})


def report(
    connection: Connection, app_id: str, marks: Set[str], hears: Set[str], lease: float
) -> tuple[float, dict[str, App]]:
    """A worker says that its app is served for another lease, and what it knows of it. Returns what `read` does."""
    served = {"app": app_id, "lease": float(lease)}
    if not connection.execute(_SERVE, served).rowcount:
        add_tasks(connection, app_id, marks)
        connection.execute(_SERVE, served)
    at, known = read(connection)
    own = known[app_id]
    has_new_tasks = not marks <= own.tasks
    if has_new_tasks:
        add_tasks(connection, app_id, marks)
    # Of two workers that write these at once, one is overwritten, and writes again at its next report.
    sets = {"hears": (own.hears, hears), "beside": (own.beside, long_beside(own, known.values(), at, lease))}
    if news := {name: _text(old | new) for name, (old, new) in sets.items() if not new <= old}:
        connection.execute(_UPDATE, {"app": app_id, **news})
    return read(connection) if news or has_new_tasks else (at, known)


def _text(items: Set[str]) -> str:
    return json.dumps(sorted(items))


def _set(stored: str | None) -> frozenset[str]:
    return frozenset(json.loads(stored or "[]"))
