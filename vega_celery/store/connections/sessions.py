"""Makes a PostgreSQL connection behave as the store needs, whatever the defaults of its server and role.

Settings are kept on the connection only if it goes straight to a server. Behind a pooler they would leak to other
clients, so there each transaction sets them for itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from sqlalchemy import Connection, exc

from vega_celery.lifecycle.errors import SetupError
from vega_celery.store.connections import cursors
from vega_celery.store.connections.contact import Contact
from vega_celery.store.connections.raw import last_result, script_result
from vega_celery.store.connections.silence import ServerProcess, WatchedConnection, Watcher
from vega_celery.store.sql import POSTGRES_NOW, POSTGRES_STARTED, READ_COMMITTED

KEY = "vega_session"

_OLDEST_SERVER = 12  # for AS MATERIALIZED and plan_cache_mode
# The isolation level is set first, since a hot standby refuses any query at the level serializable.
_HELLO = f"""{READ_COMMITTED};
SELECT pg_backend_pid(), {POSTGRES_STARTED}, {POSTGRES_NOW},
    current_setting('default_transaction_isolation'), current_setting('transaction_read_only')"""
# Sequential scans are off, or a prepared statement could keep a plan that suited the table while it was small.
_OWN_SETTINGS = ("jit = off", "enable_seqscan = off", "default_transaction_isolation = 'read committed'")
_SHORTEST_FREEZE = 5
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; "


class Session(NamedTuple):
    watched: WatchedConnection
    begin: str  # the SQL that begins a transaction
    frozen_seconds: float  # the server ends a transaction that has been idle for this long
    needs_transaction: bool  # a statement on its own would have the wrong role or isolation level


def start(raw: Any, role: str | None, watcher: Watcher, contact: Contact) -> Session:
    """Sets up a new connection of the driver, and has the watcher watch it."""
    if (version := raw.info.server_version // 10_000) < _OLDEST_SERVER:
        raise SetupError(f"PostgreSQL {version} is too old: use PostgreSQL {_OLDEST_SERVER} or later")
    is_psycopg = hasattr(raw, "prepare_threshold")
    raw.autocommit = True
    if is_psycopg:
        raw.prepare_threshold = None
    watched = watcher.watch(raw)
    plain_cursor: Any = type(raw.cursor())
    if is_psycopg:
        plain_cursor = cursors.describing_lazily(plain_cursor)
    raw.cursor_factory = _tagging(plain_cursor, watched.tag)
    if raw.info.parameter_status("client_encoding") != "UTF8":
        # Poolers keep this setting for each client.
        if is_psycopg:
            raw.execute("SET client_encoding = 'UTF8'")
        else:
            raw.set_client_encoding("UTF8")
        raw.autocommit = True
    as_role = ['ROLE "{}"'.format(role.replace('"', '""'))] if role else []
    [(pid, server_start, at, isolation, read_only)] = last_result(raw.cursor(), _set("LOCAL", as_role) + _HELLO)
    # A frozen client must not keep its locks. Waiting for others' locks is ordinary, so that has no timeout.
    frozen_seconds = max(watcher.lease, _SHORTEST_FREEZE)
    settings = [*as_role, "lock_timeout = 0", _idle_limit(frozen_seconds)]
    # A pooler such as PgBouncer has to invent the process id that it announces, as its client has no one server.
    is_behind_pooler = pid != raw.info.backend_pid
    if is_behind_pooler:
        needs_transaction = bool(role) or isolation != "read committed"
        session = Session(watched, _BEGIN + _set("LOCAL", settings), frozen_seconds, needs_transaction)
    else:
        session = Session(watched, _BEGIN, frozen_seconds, needs_transaction=False)
        watched.backend = ServerProcess(pid, server_start, at)
        raw.cursor_factory = plain_cursor
        raw.cursor().execute(_set("SESSION", [*settings, *_OWN_SETTINGS]))
        if is_psycopg:
            raw.prepare_threshold = 1
    contact.has_logged_in = True
    contact.could_write |= read_only == "off"
    return session


def _idle_limit(seconds: float) -> str:
    return f"idle_in_transaction_session_timeout = {min(int(seconds * 1000), 2**31 - 1)}"


def _set(scope: str, settings: list[str]) -> str:
    return "".join(f"SET {scope} {setting}; " for setting in settings)


def of(connection: Connection) -> Session:
    session: Session = connection.info[KEY]
    return session


def begin(connection: Connection, then: str = "") -> list[Any]:
    """Begins a transaction and runs `then` in it, in one round trip."""
    session = of(connection)
    if session.watched.patience > 1:  # the server takes a long upload for idleness
        then = _set("LOCAL", [_idle_limit(session.frozen_seconds * session.watched.patience)]) + then
    return script_result(connection, session.begin + then)


@contextmanager
def transaction(connection: Connection, settings: str = "") -> Iterator[None]:
    """A transaction that holds no stripe and takes no transaction id, so a hot standby allows it."""
    with committing(connection):
        begin(connection, settings)
        yield


@contextmanager
def committing(connection: Connection) -> Iterator[None]:
    """Ends the transaction that the block begins, on either database."""
    try:
        yield
        connection.exec_driver_sql("COMMIT")
    except BaseException:
        roll_back(connection)
        raise


def roll_back(connection: Connection) -> None:
    if not connection.invalidated:
        try:
            connection.exec_driver_sql("ROLLBACK")
        except exc.DBAPIError:
            with suppress(exc.SQLAlchemyError):
                connection.invalidate()


def _tagging(cursor: Any, tag: str) -> Any:
    """A cursor class that puts `tag` before each statement. Behind a pooler, only the text tells whose it is."""

    def tagged(statement: Any) -> Any:
        return tag + statement if isinstance(statement, str) else statement

    class Tagging(cursor):  # type: ignore[misc]
        def execute(self, statement: Any, *arguments: Any, **options: Any) -> Any:
            return super().execute(tagged(statement), *arguments, **options)

        def executemany(self, statement: Any, *arguments: Any, **options: Any) -> Any:
            return super().executemany(tagged(statement), *arguments, **options)

    return Tagging
