"""The apps that use this store, and which of them are this process's own. `lifecycle/apps.py` has the rules."""

import json
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    Select,
    bindparam,
    case,
    exists,
    func,
    select,
    union_all,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite

from vega_celery.lifecycle.apps import App, ids_of, ids_to_report, may_be_a_neighbour
from vega_celery.lifecycle.drafts import Kind
from vega_celery.store.schema import apps, forgotten, parcels, tasks
from vega_celery.store.sql import among, now

if TYPE_CHECKING:
    from vega_celery.store.database import Database

_FRONT_OF_A_QUEUE = 1000
_OF_TASKS = (parcels, forgotten)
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
_ADD = {
    is_postgres: dialect.insert(apps)
    .values(id=bindparam("app"), found_at=now(), tasks=bindparam("marks"))
    .on_conflict_do_nothing()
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


def add(database: "Database", app_id: str, marks: Collection[str]) -> None:
    database.write(_ADD[database.is_postgres], app=app_id, marks=json.dumps(sorted(marks)))


def serve(database: "Database", app_id: str, marks: Collection[str]) -> None:
    """Says that the app has a worker for another lease."""
    if not database.write(_SERVE, app=app_id, lease=float(database.lease)):
        add(database, app_id, marks)
        database.write(_SERVE, app=app_id, lease=float(database.lease))


def learn(database: "Database", app: App, **more: Collection[str]) -> bool:
    """Adds to its sets, and says whether that was news. Of two workers that write at once, one must write again."""
    had = {name: getattr(app, name) for name in more}
    news = {name: json.dumps(sorted({*had[name], *it})) for name, it in more.items() if not had[name].issuperset(it)}
    return bool(news and database.write(_UPDATE, app=app.id, **news))


def callers(database: "Database", queues: Sequence[str], at: float) -> dict[str, set[str]]:
    """The apps that upkeep has work for and that never had a worker, with some of the tasks that they called."""
    t = tasks.c
    rows = select(t.app, t.id)
    sources = [
        rows.where(t.wake_at <= at + database.lease / 5),
        rows.where(t.report_at <= at),
        *(select(select(t.app).where(t.id == it.c.task_id).scalar_subquery(), it.c.task_id) for it in _OF_TASKS),
        *(
            rows.where(t.queue == queue, t.sent_at.is_not(None)).order_by(t.sent_at).limit(_FRONT_OF_A_QUEUE)
            for queue in queues
        ),
    ]
    found: dict[str, set[str]] = {}
    for first in range(0, len(sources), 100):  # SQLite limits the terms of a union
        for it in database.all(union_all(*map(_called, sources[first : first + 100]))):
            found.setdefault(it.app, set()).update([it.name] if it.name else [])
    return found


def _called(source: Select[Any]) -> Select[Any]:
    """For each caller in the source, the task of one row, or that of its first branch."""
    app, task_id = source.subquery().c
    is_served = exists().where(apps.c.id == app, apps.c.served_until.is_not(None))
    one = select(app.label("app"), func.min(task_id).label("id")).where(app.is_not(None), ~is_served).group_by(app)
    found, named = one.subquery().c, tasks.alias().c
    name = select(named.name).where(named.kind == Kind.TASK.value).limit(1)
    names = name.where(named.id == found.id), name.where(named.parent_id == found.id, named.branch == 0)
    return select(found.app, func.coalesce(*(it.scalar_subquery() for it in names)).label("name"))


def _set(stored: str | None) -> frozenset[str]:
    return frozenset(json.loads(stored or "[]"))
