"""From what a user gave to an engine that is the store's own."""

import os
import sqlite3
import time
from collections.abc import Callable
from typing import Any

from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from vega_celery.lifecycle.errors import SetupError

Source = str | URL | Engine | Callable[[], "Engine | str"]

_SQLITE_BUSY_SECONDS = 30
# Without these, a server that vanished without closing its sockets would block a worker for hours.
_POSTGRES_TIMEOUTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "keepalives_count": 3,
    "tcp_user_timeout": 20_000,
}


def resolve(source: Source) -> URL | Engine:
    """Checks the kind of database and pins a relative SQLite path. Opens nothing."""
    given = source() if callable(source) else source
    try:
        url = given.url if isinstance(given, Engine) else make_url(given)
    except (ArgumentError, ValueError):
        # The text is not repeated, since it may hold a password.
        raise SetupError(
            "the database must be a URL such as postgresql://host/name or sqlite:///file.sqlite3, or an engine"
        ) from None
    if url.drivername in ("postgres", "postgresql") and not isinstance(given, Engine):
        url = url.set(drivername="postgresql+psycopg")
    backend, _, driver = url.drivername.partition("+")
    if backend not in ("postgresql", "sqlite"):
        raise SetupError(f"unsupported database {backend!r}: vega-celery runs on PostgreSQL and SQLite")
    if driver not in ("", "psycopg", "psycopg2", "pysqlite"):
        raise SetupError(f"unsupported driver {driver!r}: use postgresql:// (psycopg) or sqlite:///")
    if backend == "sqlite":
        if url.database in (None, "", ":memory:") or url.query.get("mode") == "memory":
            raise SetupError("an in-memory SQLite database cannot be shared with workers: name a file")
        if "uri" not in url.query:
            url = url.set(database=os.path.abspath(os.path.expanduser(url.database or "")))
    return given if isinstance(given, Engine) else url


def open_engine(target: URL | Engine) -> Engine:
    """An engine in autocommit, since the store says BEGIN itself and many of its statements need none."""
    url = target.url if isinstance(target, Engine) else target
    is_sqlite = url.get_backend_name() == "sqlite"
    options: dict[str, Any] = {}
    if is_sqlite and "uri" not in url.query and not os.path.isdir(os.path.dirname(url.database or "") or "."):
        raise SetupError(f"the folder of the database {url.database} does not exist")
    if isinstance(target, Engine):
        options["creator"] = _borrow_connections(target)
    elif not is_sqlite:
        options["connect_args"] = {k: v for k, v in _POSTGRES_TIMEOUTS.items() if k not in url.query}
    try:
        engine = create_engine(
            url,
            isolation_level="AUTOCOMMIT",
            pool_size=4,
            max_overflow=12,
            pool_timeout=120,
            pool_use_lifo=True,
            pool_reset_on_return=None,
            hide_parameters=True,
            **options,
        )
    except ImportError as error:
        raise SetupError(
            f"the PostgreSQL driver is missing ({error}): install the extra, vega-celery[postgres]"
        ) from error
    event.listen(engine, "connect", _prepare_sqlite if is_sqlite else _prepare_postgres)
    return engine


def _borrow_connections(engine: Engine) -> Callable[[], Any]:
    """Connects as the user's engine does, without touching its pool, which a fork may have copied."""
    pool = engine.pool.recreate()

    def connect() -> Any:
        pooled = pool.connect()
        connection = pooled.dbapi_connection
        pooled.detach()
        return connection

    return connect


def _prepare_postgres(connection: Any, _record: object) -> None:
    """Keeps plans and settings on the connection only if it is a server's own, and so not behind a pooler.

    A pooler such as PgBouncer has to invent the process id that it announces, as its client has no one server.
    """
    connection.autocommit = True
    if not hasattr(connection, "prepare_threshold"):
        return
    connection.prepare_threshold = None
    if connection.execute("SELECT pg_backend_pid()").fetchone()[0] == connection.info.backend_pid:
        # A kept plan must not be one that suited the table while it was small.
        connection.execute("SET jit = off; SET enable_seqscan = off")
        connection.prepare_threshold = 1


def _prepare_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    connection.execute(f"PRAGMA busy_timeout = {_SQLITE_BUSY_SECONDS * 1000}")
    # Erased arguments must not linger in the file's free pages.
    connection.execute("PRAGMA secure_delete = FAST")
    give_up = time.monotonic() + _SQLITE_BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            # Two processes that switch a new file to WAL together get "locked" without the busy timeout.
            if "locked" not in str(error) or time.monotonic() > give_up:
                raise
            time.sleep(0.01)
