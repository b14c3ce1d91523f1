"""Learns of changes to the tasks that callers wait for.

On PostgreSQL a listener sets `notifies` on their rows, and a trigger then sends the `seq` of such a row at each change,
whoever makes it. No other row sends anything, since commits that notify take turns. A notification is only a hint:
`progress_of` reads the rows, on either database.
"""

import logging
from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, or_, select

from vega_celery.lifecycle.states import FINAL
from vega_celery.lifecycle.waits import Wanted
from vega_celery.store.connections import sessions
from vega_celery.store.connections.errors import is_outage
from vega_celery.store.connections.raw import notifications, script_result
from vega_celery.store.database import Database
from vega_celery.store.schema import tasks
from vega_celery.store.sql import among, update_unlocked

logger = logging.getLogger("vega_celery")

_task = tasks.c
_COLUMNS = {
    Wanted.END: _task["id", "seq", "notifies", "state"],
    Wanted.CHANGE: _task["id", "seq", "notifies", "state", "attempt", "progress", "total", "succeeded", "failed"],
}
_READ = {wanted: select(*columns).where(among(_task.id)) for wanted, columns in _COLUMNS.items()}
_lacks_mark = or_(_task.notifies.is_(None), (_task.notifies == Wanted.END.value) & (_task.notifies != bindparam("by")))
# A locked row is passed over, since waiting for it would hold up every other waiter.
_MARK = {
    wanted: update_unlocked(tasks, among(_task.id), _task.finished_at.is_(None), _lacks_mark)
    .values(notifies=bindparam("by"))
    .returning(*columns)
    for wanted, columns in _COLUMNS.items()
}


class Seen(NamedTuple):
    seq: int
    has_ended: bool
    will_notify: bool
    version: object  # differs after each change that was wanted. Until its end, a task's is None for `Wanted.END`.


class Listener:
    """For one thread. It has a connection of its own."""

    def __init__(self, database: Database) -> None:
        self._database = database.reserved("listener")
        self._raw: Any = None  # the driver's connection that listens
        self._heard: list[str] = []
        self.can_listen = database.is_postgres  # until a pooler, a standby or a reader's role says otherwise

    @property
    def socket(self) -> int | None:
        """Becomes readable when there is something for `heard`."""
        return None if self._raw is None or self._raw.closed else int(self._raw.fileno())

    def progress_of(self, ids: Collection[str], wanted: Wanted, marks: bool) -> dict[str, Seen]:
        """Reads the tasks that exist. With `marks`, also has them notify from now on, where that can be done."""
        rows = self._mark(ids, wanted) if marks and self.can_listen else []
        if unread := set(ids) - {row.id for row in rows}:
            rows += self._database.all(_READ[wanted], ids=unread)
        is_listening = self.can_listen and self.socket is not None
        return {
            row.id: Seen(
                row.seq,
                has_ended=row.state in FINAL,
                will_notify=is_listening and row.notifies in (wanted, Wanted.CHANGE),
                version=hash(row[3:]) if wanted is Wanted.CHANGE or row.state in FINAL else None,
            )
            for row in rows
        }

    def heard(self, is_readable: bool) -> list[int]:
        """The `seq` of each row that has notified since the last call."""
        if is_readable and self.socket is not None:
            self._database.run(self._receive)
        heard, self._heard[:] = self._heard[:], []
        if self._raw is not None and self._database.driver != "psycopg":
            heard += [notice.payload for notice in self._raw.notifies]
            self._raw.notifies.clear()
        return [int(payload) for payload in heard if payload.isdecimal()]

    def close(self) -> None:
        self._raw = None
        self._database.close()

    def _mark(self, ids: Collection[str], wanted: Wanted) -> list[Any]:
        try:
            if self.socket is None:
                self._raw = self._database.run(self._listen)
            return self._database.all(_MARK[wanted], ids=ids, by=wanted.value) if self.can_listen else []
        except Exception as error:
            if is_outage(error):
                raise
            self.can_listen = False
            logger.info("This process polls for its tasks, since PostgreSQL will not wake it: %r", error)
            return []

    def _listen(self, connection: Connection) -> Any:
        if sessions.of(connection).watched.backend is None:
            self.can_listen = False  # a pooler would give the notifications to its other clients, or drop them
            return None
        raw: Any = connection.connection.dbapi_connection
        if self._database.driver == "psycopg":
            raw.add_notify_handler(lambda notice: self._heard.append(notice.payload))
        script_result(connection, "LISTEN vega_tasks")
        return raw

    def _receive(self, connection: Connection) -> None:
        self._heard += notifications(connection)
