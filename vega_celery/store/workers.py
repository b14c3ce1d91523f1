"""Workers' heartbeats, and the claims, messages and blocks that each worker holds."""

import json
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    Row,
    bindparam,
    case,
    delete,
    exists,
    func,
    insert,
    null,
    select,
    union_all,
    update,
)

from vega_celery.store.apps import is_own
from vega_celery.store.database import Database, Transaction
from vega_celery.store.schema import parcels, tasks, workers
from vega_celery.store.sql import among, now


class Held(NamedTuple):
    """A claim (with an epoch), a prefetched message (without), or a block that a process keeps open."""

    id: str
    worker_id: str
    state: str | None  # None: a parcel
    stripe: int
    token: str | None
    epoch: int | None
    started_at: float | None

    @property
    def delivery(self) -> str:
        return (self.token or "").partition("/")[0]

    @property
    def pid(self) -> int:
        return int((self.token or "").partition("/")[2])


class Peer(NamedTuple):
    """A live worker of the same app."""

    id: str
    queues: list[str]
    tasks: frozenset[str] | None  # None: code for schema 0001, which does not say

    def may_run(self, queue: str, name: str) -> bool:
        return (not queue or queue in self.queues) and (self.tasks is None or name in self.tasks)


def _holdings(condition: Callable[[ColumnElement[Any]], ColumnElement[bool]]) -> Executable:
    """The columns of `Held`, for the rows, backups and parcels whose worker's id meets `condition`."""
    task = tasks.c
    parcel = parcels.c
    since = func.coalesce(task.started_at, task.created_at)
    return union_all(
        select(task.id, task.worker_id, task.state, task.stripe, task.claim, task.live_epoch, since).where(
            condition(task.worker_id)
        ),
        select(task.id, task.twin_worker_id, task.state, task.stripe, task.twin_claim, task.twin_epoch, since).where(
            condition(task.twin_worker_id)
        ),
        select(parcel.id, parcel.worker_id, null(), parcel.stripe, null(), null(), null()).where(
            condition(parcel.worker_id)
        ),
    )


def _is_silent(worker_id: ColumnElement[Any]) -> ColumnElement[bool]:
    return worker_id.is_not(None) & ~exists().where(workers.c.id == worker_id, workers.c.expires_at > bindparam("at"))


_beat = {
    "queues": bindparam("serves"),
    "processes": bindparam("size"),
    "seen_at": now(),
    "expires_at": now() + bindparam("lease"),
}
_RENEW = update(workers).where(workers.c.id == bindparam("worker")).values(_beat).returning(workers.c.seen_at)
_ENTER = (
    insert(workers)
    .values(id=bindparam("worker"), hostname=bindparam("host"), app=bindparam("of"), tasks=bindparam("knows"), **_beat)
    .returning(workers.c.seen_at)
)
_LEAVE = update(workers).where(workers.c.id == bindparam("worker")).values(expires_at=now())
_FORGET = delete(workers).where(workers.c.expires_at <= bindparam("at"), ~among(workers.c.id))
_ALIVE = (
    select(*(column for column in workers.c if column.name != "tasks"))
    .where(workers.c.expires_at > now())
    .order_by(workers.c.hostname)
)
_PEERS = select(workers.c.id, workers.c.queues, case((~among(workers.c.id), workers.c.tasks)).label("tasks")).where(
    workers.c.expires_at > now(), workers.c.queues != "[]", is_own(workers.c.app)
)
_PROCESSES = (
    select(workers.c.queues, func.sum(func.coalesce(workers.c.processes, 1)))
    .where(workers.c.expires_at > now(), is_own(workers.c.app))
    .group_by(workers.c.queues)
)
_IS_ALIVE = select(workers.c.id).where(workers.c.id == bindparam("worker"), workers.c.expires_at > now())
_LAST_HEARD = select(workers.c.id, workers.c.seen_at).where(among(workers.c.id))
_DUE = select(tasks.c.id, tasks.c.stripe).where(tasks.c.wake_at <= bindparam("at")).order_by(tasks.c.wake_at).limit(200)
_HELD_BY = _holdings(lambda worker_id: worker_id == bindparam("worker"))
_HELD_BY_SILENT = _holdings(_is_silent)


def beat(
    database: Database, worker_id: str, hostname: str, queues: Iterable[str], names: Iterable[str] = (), size: int = 1
) -> float:
    """Renews the lease, and returns the database's time.

    `names` are the tasks that the worker tracks, and `size` is how many it can run at once.
    """
    values = {"worker": worker_id, "serves": json.dumps(sorted(queues)), "lease": float(database.lease), "size": size}

    def action(connection: Connection) -> float:
        seen = connection.execute(_RENEW, values).all()
        if not seen:
            own = {"host": hostname, "of": database.app.id, "knows": json.dumps(sorted(names))}
            seen = connection.execute(_ENTER, values | own).all()
        return float(seen[0][0])

    return database.reserved().run(action)


def leave(database: Database, worker_id: str) -> None:
    """Ends the worker's lease now."""
    database.write(_LEAVE, worker=worker_id)


def forget_expired(database: Database, at: float, but: Collection[str]) -> None:
    database.write(_FORGET, at=at, ids=but)


def alive(database: Database) -> list[Row[Any]]:
    return database.all(_ALIVE)


def peers(database: Database, earlier: Iterable[Peer]) -> list[Peer]:
    """The app's live workers. The task names of the `earlier` peers are reused, and not read again."""
    known = {peer.id: peer.tasks for peer in earlier}
    found = []
    for row in database.all(_PEERS, ids=list(known), apps=database.app.ids):
        names = known.get(row.id) if row.tasks is None else frozenset(json.loads(row.tasks))
        found.append(Peer(row.id, json.loads(row.queues), names))
    return found


def processes(transaction: Transaction, queue: str) -> int:
    """How many tasks of the queue the app's live workers can run at once. With no name, of any queue."""
    found = transaction.connection.execute(_PROCESSES, {"apps": transaction.database.app.ids})
    groups = ((json.loads(queues), size) for queues, size in found)
    return sum(size for queues, size in groups if (queue in queues if queue else queues))


def is_alive(connection: Connection, worker_id: str) -> bool:
    return connection.execute(_IS_ALIVE, {"worker": worker_id}).first() is not None


def last_heard(connection: Connection, ids: Collection[str]) -> dict[str, float]:
    """The time of each worker's last heartbeat. One that has been forgotten is left out."""
    return {found.id: found.seen_at for found in connection.execute(_LAST_HEARD, {"ids": ids})}


def held_by(database: Database, worker_id: str) -> list[Held]:
    return [Held._make(found) for found in database.all(_HELD_BY, worker=worker_id)]


def held_by_silent(database: Database, at: float) -> list[Held]:
    """What is held by workers whose lease had ended by `at`."""
    return [Held._make(found) for found in database.all(_HELD_BY_SILENT, at=at)]


def due(database: Database, at: float) -> list[Row[Any]]:
    """The timers of tasks that run inline. A worker's upkeep asks `store/agenda.py`."""
    return database.all(_DUE, at=at)


def uptime(database: Database) -> float | None:
    """Seconds since the server started. SQLite has none."""
    if not database.is_postgres:
        return None
    return float(
        database.reserved().all(select(now() - func.date_part("epoch", func.pg_postmaster_start_time())))[0][0]
    )
