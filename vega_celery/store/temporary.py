"""A temporary store, whose tasks run one at a time in the caller's process, and its statements."""

import os
import shutil
import tempfile
import weakref
from typing import Any

from sqlalchemy import (
    URL,
    Boolean,
    Connection,
    Row,
    and_,
    bindparam,
    delete,
    func,
    or_,
    select,
    union,
    union_all,
    update,
)

from vega_celery.lifecycle.sending import IN_OUTBOX
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.workflows import Answer
from vega_celery.store.database import Database
from vega_celery.store.flow.pauses import is_paused
from vega_celery.store.schema import claim_log, identity, last_claims, metadata, passes, steps, tasks, throttles, turns
from vega_celery.store.sql import now


class TemporaryDatabase(Database):
    """A forked child gets an empty store, so that parallel test processes never run each other's tasks."""

    is_temporary = True

    def __init__(self, folder: str) -> None:
        self._folder = folder
        super().__init__(self._own_file())

    def _own_file(self) -> URL:
        return URL.create("sqlite", database=os.path.join(self._folder, f"{os.urandom(8).hex()}.sqlite3"))

    def _forget_connections(self) -> None:
        super()._forget_connections()
        self.url = self._target = self._own_file()
        self._id = None

    def _begin(self, connection: Connection, stripes: set[int], shared: bool) -> tuple[float, list[str]]:
        if "is_careless" not in connection.info:
            connection.info["is_careless"] = True
            connection.exec_driver_sql("PRAGMA synchronous = OFF")
        return super()._begin(connection, stripes, shared)


def temporary_database(owner: object) -> Database:
    """An empty store that is removed along with `owner`."""
    folder = tempfile.mkdtemp(prefix="vega-")
    database = TemporaryDatabase(folder)
    weakref.finalize(owner, _remove, database, folder, os.getpid())
    return database


def _remove(database: Database, folder: str, pid: int) -> None:
    if os.getpid() == pid:
        database.close()
        shutil.rmtree(folder, ignore_errors=True)


# `seq + 0` keeps SQLite off the primary key, and on the partial indexes, which hold no finished row.
_new = tasks.c.seq + 0 >= bindparam("since")
_found = select(tasks.c.seq, tasks.c.id, tasks.c.name, tasks.c.root_id).where(_new)
_has_timer = and_(tasks.c.wake_at.is_not(None), tasks.c.state != State.RUNNING.value)
_is_countdown = tasks.c.wake_at == tasks.c.due_at
_TIMERS = _found.where(
    _has_timer, or_(tasks.c.wake_at <= now(), and_(bindparam("skips", type_=Boolean), _is_countdown))
)
_UNSENT = _found.where(tasks.c.sent_at == IN_OUTBOX)
_REPORTS = _found.where(tasks.c.report_at <= now())
_GIVE_UP = update(tasks).where(tasks.c.id == bindparam("task_id"), tasks.c.report_at > now()).values(report_at=None)
_SHIFT = (
    update(tasks)
    .where(or_(tasks.c.wake_at.is_not(None), tasks.c.due_at > now()), tasks.c.finished_at.is_(None))
    .values(wake_at=tasks.c.wake_at - bindparam("seconds"), due_at=tasks.c.due_at - bindparam("seconds"))
)
_SHIFT_WAITS = (
    update(steps)
    .where(steps.c.answer == Answer.NONE.value)
    .values(until=steps.c.until - bindparam("seconds"), at=steps.c.at - bindparam("seconds"))
)
_SHIFT_FLOW = [
    update(table).values({name: table.c[name] - bindparam("seconds") for name in names})
    for table, names in (
        *((it, ["at", "until"]) for it in (claim_log, last_claims)),
        (throttles, ["at"]),
        (passes, ["at"]),
    )
]
_wakes = union_all(
    select(func.min(tasks.c.wake_at).label("at")).where(_has_timer),
    select(func.min(throttles.c.at)).where(~is_paused(throttles.c.queue)),
).subquery()
_NEXT_WAKE = select(func.min(_wakes.c.at) - now())
_HOLDING_QUEUES = union(select(turns.c.queue), select(throttles.c.queue).where(throttles.c.at <= now()))


def timers(database: Database, since: int, skips_countdowns: bool) -> list[Row[Any]]:
    """The due timers of the rows from `seq` `since` on. With `skips_countdowns`, a countdown is due at once."""
    return database.all(_TIMERS, since=since, skips=skips_countdowns)


def unsent(database: Database, since: int) -> list[Row[Any]]:
    """The rows from `seq` `since` on whose messages are in the outbox, oldest first."""
    return sorted(database.all(_UNSENT, since=since), key=lambda found: found.seq)


def reports(database: Database, since: int) -> list[Row[Any]]:
    return database.all(_REPORTS, since=since)


def give_up_report(database: Database, task_id: str) -> None:
    """Forgets a report that was tried, and is owed again later."""
    database.write(_GIVE_UP, task_id=task_id)


def seconds_to_next_timer(database: Database) -> float | None:
    seconds: float | None = database.all(_NEXT_WAKE)[0][0]
    return seconds


def holding_queues(database: Database) -> list[str]:
    """The queues that may have tasks to release."""
    return [found.queue for found in database.all(_HOLDING_QUEUES)]


def bring_forward(database: Database, seconds: float) -> None:
    """Moves every timer and due time earlier, as if that much time had passed."""
    for statement in (_SHIFT, _SHIFT_WAITS, *_SHIFT_FLOW):
        database.write(statement, seconds=seconds)
    database.skipped += seconds


def empty(database: Database) -> None:
    database.skipped = 0.0
    if database.is_prepared:
        for table in metadata.tables.values():
            if table is not identity:
                database.write(delete(table))
