"""Makes the store's own engine out of the URL, engine or login that a user gave."""

import contextvars
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import URL, Engine, create_engine, event
from sqlalchemy.ext.asyncio import AsyncEngine

from vega_celery.lifecycle.errors import SetupError
from vega_celery.store.connections import sessions, urls
from vega_celery.store.connections.contact import Contact
from vega_celery.store.connections.silence import Watcher

_OLDEST_SQLITE = (3, 35)  # for RETURNING
_SQLITE_BUSY_SECONDS = 30
_CONNECT_SECONDS = 5
# Without these, a server that vanished without closing its sockets would block a worker for hours.
_POSTGRES_TIMEOUTS = {
    "connect_timeout": _CONNECT_SECONDS,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "keepalives_count": 3,
    "tcp_user_timeout": 20_000,
}


class HookError(Exception):
    """The user's code raised while it made a connection, or fetched its credentials. The cause is what it raised."""


@dataclass(frozen=True)
class Login:
    """A PostgreSQL database whose libpq parameters are asked for at each connect, since credentials rotate."""

    url: URL
    parameters: Callable[[], Mapping[str, str]]
    role: str | None


Target = URL | Engine | Login
Source = str | Target | Callable[[], "Engine | str"]


def resolve(source: Source) -> Target:
    """Checks the kind of database and pins a relative SQLite path. Opens nothing."""
    given = source() if callable(source) else source
    if isinstance(given, AsyncEngine) or (isinstance(given, Engine) and given.dialect.is_async):
        raise SetupError("the store needs a plain engine or a URL, such as postgresql://host/name, not an AsyncEngine")
    if isinstance(given, Engine | Login):
        urls.check(given.url)
        return given
    return urls.parse(given)


def url_of(target: Target) -> URL:
    return target if isinstance(target, URL) else target.url


def open_engine(target: Target, lease: float, contact: Contact) -> Engine:
    """An engine in autocommit, since the store says BEGIN itself and many of its statements need none."""
    try:
        engine = create_engine(
            url_of(target),
            isolation_level="AUTOCOMMIT",
            pool_size=4,
            max_overflow=12,
            pool_timeout=120,
            pool_use_lifo=True,
            pool_reset_on_return=None,
            hide_parameters=True,
        )
    except ImportError as error:
        raise SetupError(
            f"the PostgreSQL driver is missing ({error}): install the extra, vega-celery[postgres]"
        ) from error
    if engine.dialect.name == "sqlite":
        _set_up_sqlite(engine, target)
    else:
        _set_up_postgres(engine, target, lease, contact)
    return engine


def _set_up_postgres(engine: Engine, target: Target, lease: float, contact: Contact) -> None:
    driver = engine.dialect.loaded_dbapi
    if isinstance(target, Engine):
        connect = _with_timeout(_borrow_connections(target), driver.OperationalError)
    else:
        connect = _own_connections(engine, target)
    watcher = Watcher(connect, lease, contact)
    role = target.role if isinstance(target, Login) else None

    @event.listens_for(engine, "do_connect")
    def open_session(_dialect: object, record: Any, *_: object) -> Any:
        try:
            raw = connect()
        except HookError as failed:
            error = failed.__cause__ or failed
            if not contact.has_logged_in or isinstance(error, driver.Error):
                raise error from error.__cause__
            # The user's hook has worked before, so a service that it depends on is down: treat that as an outage.
            raise driver.OperationalError(f"connecting raised {type(error).__name__}") from error
        try:
            record.info[sessions.KEY] = sessions.start(raw, role, watcher, contact)
        except BaseException:
            raw.close()
            raise
        return raw


def _own_connections(engine: Engine, target: URL | Login) -> Callable[[], Any]:
    dialect = engine.dialect
    from_url = dialect.create_connect_args(engine.url)[1]

    def connect() -> Any:
        parameters = target.parameters() if isinstance(target, Login) else from_url
        given = {**_POSTGRES_TIMEOUTS, **parameters}
        if "," in str(given.get("host")) and "PGTARGETSESSIONATTRS" not in os.environ:
            given.setdefault("target_session_attrs", "read-write")  # or libpq takes a standby that is listed first
        return dialect.connect(**given)

    return connect


def _borrow_connections(engine: Engine) -> Callable[[], Any]:
    """Connects as the user's engine does, without touching its pool, which a fork may have copied."""
    pool = engine.pool.recreate()

    def connect() -> Any:
        pooled = pool.connect()
        connection: Any = pooled.dbapi_connection
        pooled.detach()
        connection.commit()  # keeps whatever the hooks of the user's engine have set
        return connection

    return connect


def _with_timeout(connect: Callable[[], Any], failure: type[Exception]) -> Callable[[], Any]:
    """Gives `connect` a time limit, since a user's engine may have no `connect_timeout`.

    The limit doubles at each miss, so that a connect which is only slow succeeds in the end.
    """
    limit = _CONNECT_SECONDS

    def timed() -> Any:
        nonlocal limit
        outcomes: queue.Queue[Any] = queue.Queue()

        def attempt() -> None:
            try:
                outcomes.put(connect())
            except Exception as error:
                outcomes.put(error)

        try:
            threading.Thread(target=contextvars.copy_context().run, args=[attempt], daemon=True).start()
        except RuntimeError:  # Python starts no thread while it exits
            return connect()
        try:
            outcome = outcomes.get(timeout=limit)
        except queue.Empty:
            limit = min(2 * limit, 120)
            raise failure("connection timeout expired") from None
        if isinstance(outcome, Exception):
            raise HookError from outcome
        return outcome

    return timed


def _set_up_sqlite(engine: Engine, target: Target) -> None:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise SetupError(
            f"SQLite {'.'.join(map(str, sqlite3.sqlite_version_info))} is too old: "
            "use a Python that has SQLite 3.35 or later, or PostgreSQL"
        )
    file = urls.file_of(engine.url)
    if not os.path.isdir(os.path.dirname(file) or "."):
        raise SetupError(f"the folder of the database {file} does not exist")
    if isinstance(target, Engine):
        connect = _borrow_connections(target)
        event.listen(engine, "do_connect", lambda *_: connect())
    event.listen(engine, "connect", _prepare_sqlite)


def _prepare_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    if getattr(connection, "autocommit", None) is False:
        # Python 3.12 then keeps a transaction open at all times, whatever `isolation_level` says.
        setattr(connection, "autocommit", True)  # noqa: B010
    connection.execute(f"PRAGMA busy_timeout = {_SQLITE_BUSY_SECONDS * 1000}")
    # Erased arguments must not linger in the file's free pages.
    connection.execute("PRAGMA secure_delete = FAST")
    deadline = time.monotonic() + _SQLITE_BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            # Two processes that switch a new file to WAL together get "locked" without the busy timeout.
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
