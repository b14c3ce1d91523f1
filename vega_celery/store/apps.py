"""The apps that use this store, and which of them are this process's own. `lifecycle/apps.py` has the rules."""

import json
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy import ColumnElement, Connection, Double, bindparam, case, exists, select, union, update
from sqlalchemy.dialects import postgresql, sqlite

from vega_celery.lifecycle.apps import App, ids_of, may_be_a_neighbour, namesakes_and_idle
from vega_celery.store.schema import apps, forgotten, parcels, tasks
from vega_celery.store.sql import among, now

if TYPE_CHECKING:
    from vega_celery.store.database import Database

_FRONT_OF_A_QUEUE = 1000
_OF_TASKS = (parcels, forgotten)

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
_RELATE = update(apps).where(apps.c.id == bindparam("app"))
_ADD = {
    is_postgres: dialect.insert(apps).values(id=bindparam("app"), found_at=now()).on_conflict_do_nothing()
    for is_postgres, dialect in ((True, postgresql), (False, sqlite))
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
        self.reported_ids = self._sure.union(*(namesakes_and_idle(known[it], own, at, lease) for it in self._sure))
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
        it.id: App(it.id, it.found_at, it.served_from, it.served_until, _set(it.hears), _set(it.beside)) for it in rows
    }
    return rows[0][0] if rows else 0.0, known


def add(database: "Database", app_id: str) -> None:
    database.write(_ADD[database.is_postgres], app=app_id)


def serve(database: "Database", app_id: str) -> None:
    """Says that the app has a worker for another lease."""
    if not database.write(_SERVE, app=app_id, lease=float(database.lease)):
        add(database, app_id)
        database.write(_SERVE, app=app_id, lease=float(database.lease))


def relate(database: "Database", app_id: str, hears: Collection[str], beside: Collection[str]) -> None:
    """Of two workers that write at once one loses, and writes again at its next look."""
    database.write(_RELATE, app=app_id, hears=json.dumps(sorted(hears)), beside=json.dumps(sorted(beside)))


def unlisted(database: "Database", queues: Sequence[str], at: float) -> list[str]:
    """Apps that upkeep has work for, and that are not in the table. Callers never write to it."""
    t = tasks.c
    fronts = [
        select(t.app).where(t.queue == queue, t.sent_at.is_not(None)).order_by(t.sent_at).limit(_FRONT_OF_A_QUEUE)
        for queue in queues
    ]
    sources = [
        select(t.app).where(t.wake_at <= at + database.lease / 5),
        select(t.app).where(t.report_at <= at),
        *(select(select(t.app).where(t.id == it.c.task_id).scalar_subquery()).select_from(it) for it in _OF_TASKS),
        *fronts,
    ]
    found: set[str] = set()
    for first in range(0, len(sources), 100):  # SQLite limits the terms of a union
        terms = (select(source.subquery().c[0]) for source in sources[first : first + 100])
        app = union(*terms).subquery().c[0]
        found.update(
            it for (it,) in database.all(select(app).where(app.is_not(None), ~exists().where(apps.c.id == app)))
        )
    return sorted(found)


def _set(stored: str | None) -> frozenset[str]:
    return frozenset(json.loads(stored or "[]"))
