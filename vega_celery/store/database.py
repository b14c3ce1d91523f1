"""Connections, transactions and the one locking rule.

Every tree, and every key, hashes to a stripe, which is an advisory lock on PostgreSQL. A transaction holds
the stripe of each row that it reads to decide something. Statements that only test and change their own
rows hold it shared. Stripes are waited for in ascending order only; one that turns out to be needed later is
tried, and if it is busy the transaction starts again with it. So there are no deadlocks. SQLite has one
writer, which amounts to holding them all.
"""

import os
import random
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, Executable, Row, exc, select

from vega_celery.lifecycle.errors import SetupError
from vega_celery.store import engines, migrate
from vega_celery.store.forking import at_fork, sqlite_gate
from vega_celery.store.raw import script_result
from vega_celery.store.sql import POSTGRES_NOW, SQLITE_NOW, now, sqlstate

T = TypeVar("T")

STRIPES = 1024
_RETRIED_SQLSTATES = ("40001", "40P01", "23505")  # serialisation, deadlock, two inserts of one id
_CONFLICT_TRIES = 8
# Every statement of a step goes by an index. Statistics skewed by one wide join would say otherwise.
_PLAN_BY_INDEX = (
    "".join(
        f"SET LOCAL {setting} = off; " for setting in ("jit", "enable_seqscan", "enable_hashjoin", "enable_mergejoin")
    )
    + "SET LOCAL plan_cache_mode = force_generic_plan; "
)


def stripe_of(name: str) -> int:
    return zlib.crc32(name.encode()) % STRIPES


class _StripeBusy(Exception):
    pass


class Transaction:
    def __init__(self, database: "Database", connection: Connection, stripes: set[int], now: float) -> None:
        self.database = database
        self.connection = connection
        self.now = now
        self._stripes = stripes

    def holds(self, stripe: int) -> bool:
        return not self.database.is_postgres or stripe in self._stripes

    def lock(self, stripes: Iterable[int]) -> None:
        missing = {stripe for stripe in stripes if not self.holds(stripe)}
        if not missing:
            return
        self._stripes |= missing
        tried = self.connection.exec_driver_sql(self.database.locking("pg_try_advisory_xact_lock", missing))
        if not all(tried.scalars()):
            raise _StripeBusy


class CallersTransaction(Transaction):
    """The application's own transaction, in which the store takes no locks."""

    def __init__(self, database: "Database", connection: Connection) -> None:
        super().__init__(database, connection, set(), connection.execute(select(now())).scalar_one())

    def holds(self, stripe: int) -> bool:
        return True


class NoTransaction(Transaction):
    """For a step that only makes new rows, in memory. It has no connection, and its clock stands at 0."""

    def __init__(self, database: "Database") -> None:
        self.database, self.now = database, 0.0

    def holds(self, stripe: int) -> bool:
        return True


class Database:
    """One store. Nothing is opened until first use, and everything is opened anew after a fork."""

    def __init__(
        self,
        source: engines.Source,
        *,
        schema: str | None = None,
        auto_migrate: bool = True,
        lease: float = 15,
    ) -> None:
        self._target = engines.resolve(source)
        self.url: URL = self._target.url if isinstance(self._target, Engine) else self._target
        self.is_postgres = self.url.get_backend_name() == "postgresql"
        self.schema = schema if self.is_postgres else None
        self.lease = lease
        self.lock_space = zlib.crc32(f"vega:{self.schema}".encode()) >> 1
        self._auto_migrate = auto_migrate
        self._id: str | None = None
        self._engine: Engine | None = None
        self._spare: list[Connection] = []
        self._reserved: Database | None = None
        self._opening = threading.RLock()
        _open_databases.add(self)

    def __str__(self) -> str:
        return self.url.difference_update_query(["password", "sslpassword"]).render_as_string()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            with self._opening:
                if self._engine is None:
                    engine = engines.open_engine(self._target)
                    if self.schema:
                        engine.update_execution_options(schema_translate_map={None: self.schema})
                    self._engine = engine
        return self._engine

    @property
    def id(self) -> str:
        """Tells this store from any other. Reading it first creates or checks the schema."""
        if self._id is None:
            with self._opening:
                self._id = self._id or self._connected(
                    lambda connection: migrate.prepare(connection, self.schema, self._auto_migrate)
                )
        return self._id

    @property
    def is_prepared(self) -> bool:
        return self._id is not None

    def reserved(self) -> "Database":
        """The same store, for the one thread that must never wait for the pool. It keeps a connection of its own."""
        if self._reserved is None:
            twin = Database(self._target, schema=self.schema, auto_migrate=self._auto_migrate, lease=self.lease)
            twin._id = self._id
            self._reserved = twin
        return self._reserved

    def migrate(self) -> None:
        self._id = self._connected(lambda connection: migrate.prepare(connection, self.schema, True))

    def require_existing(self) -> None:
        """For readers, which must not create a store at a mistyped address."""
        if not self.is_postgres and not os.path.exists(self.url.database or ""):
            raise SetupError(f"there is no database at {self.url.database}")
        self._id = self._connected(lambda connection: migrate.prepare(connection, self.schema, False))

    def close(self) -> None:
        if self._reserved is not None:
            self._reserved.close()
        while spare := self._take_spare():
            spare.close()
        if self._engine is not None:
            self._engine.dispose()

    def run(self, work: Callable[[Connection], T]) -> T:
        """Runs statements in autocommit. `work` must be safe to repeat."""
        _ = self.id
        return self._connected(work)

    def all(self, statement: Executable, **parameters: Any) -> list[Row[Any]]:
        return self.run(lambda connection: list(connection.execute(statement, parameters)))

    def by_index(self, statement: Executable, **parameters: Any) -> list[Row[Any]]:
        """For a read that walks a tree, which PostgreSQL must plan as it does in a step."""
        if not self.is_postgres:
            return self.all(statement, **parameters)
        return self.transact(lambda transaction: list(transaction.connection.execute(statement, parameters)))

    def write(self, statement: Executable, **parameters: Any) -> int:
        return self.run(lambda connection: connection.execute(statement, parameters).rowcount)

    def transact(self, work: Callable[[Transaction], T], stripes: Iterable[int] = (), shared: bool = False) -> T:
        """Runs `work` in a transaction that holds `stripes`, again if it met another writer."""
        wanted = set(stripes)
        conflicts = 0
        while True:
            try:
                return self.run(lambda connection: self._once(connection, work, wanted, shared))
            except _StripeBusy:
                continue
            except exc.DBAPIError as error:
                conflicts += 1
                if sqlstate(error) not in _RETRIED_SQLSTATES or conflicts == _CONFLICT_TRIES:
                    raise
                time.sleep(random.uniform(0, 0.005 * conflicts))

    def locking(self, function: str, stripes: Iterable[int]) -> str:
        ordered = ",".join(str(int(stripe)) for stripe in sorted(stripes))
        return f"SELECT {function}({self.lock_space}, stripe) FROM unnest('{{{ordered}}}'::int[]) stripe"

    def _once(self, connection: Connection, work: Callable[[Transaction], T], stripes: set[int], shared: bool) -> T:
        try:
            result = work(Transaction(self, connection, stripes, self._begin(connection, stripes, shared)))
            connection.exec_driver_sql("COMMIT")
        except BaseException:
            _roll_back(connection)
            raise
        return result

    def _begin(self, connection: Connection, stripes: set[int], shared: bool) -> float:
        if not self.is_postgres:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            return float(connection.exec_driver_sql(f"SELECT {SQLITE_NOW}").scalar_one())
        locks = self.locking("pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock", stripes)
        # A frozen client must not keep its locks. The transaction id is taken before any event number,
        # which the event stream relies on.
        script = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; {_PLAN_BY_INDEX}"
            f"SET LOCAL idle_in_transaction_session_timeout = {int(max(self.lease, 5) * 1000)}; "
            f"{locks}; SELECT {POSTGRES_NOW}, txid_current()"
        )
        return float(script_result(connection, script)[0][0])

    def _connected(self, work: Callable[[Connection], T]) -> T:
        for last_try in (False, True):
            try:
                if self.is_postgres:
                    return self._on_spare(work)
                with sqlite_gate.passage(), self.engine.connect() as connection:
                    return work(connection)
            except exc.DBAPIError as error:
                # The server may have closed a pooled connection while it was idle.
                if last_try or not error.connection_invalidated:
                    raise
        raise AssertionError("unreachable")

    def _on_spare(self, work: Callable[[Connection], T]) -> T:
        """One connection stays out of the pool, since a check-out costs a third as much as a claim."""
        connection = self._take_spare() or self.engine.connect()
        try:
            result = work(connection)
        except BaseException as error:
            if isinstance(error, exc.DBAPIError) and sqlstate(error) == "25006":
                connection.invalidate()
            connection.close()
            raise
        if self._spare:
            connection.close()
        else:
            self._spare.append(connection)
        return result

    def _take_spare(self) -> Connection | None:
        try:
            return self._spare.pop()
        except IndexError:
            return None

    def _forget_connections(self) -> None:
        # The parent still uses these connections, so they are kept from being closed or collected.
        _inherited.append((self._engine, self._spare))
        self._engine, self._spare = None, []
        self._opening = threading.RLock()


def _roll_back(connection: Connection) -> None:
    if not connection.invalidated:
        try:
            connection.exec_driver_sql("ROLLBACK")
        except exc.DBAPIError:
            with suppress(exc.SQLAlchemyError):
                connection.invalidate()


_open_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_inherited: list[object] = []


def _after_fork() -> None:
    for database in _open_databases:
        database._forget_connections()


def _close_sqlite() -> None:
    for database in list(_open_databases):
        if not database.is_postgres:
            database.close()


at_fork(after_in_child=_after_fork)
sqlite_gate.before_fork.append(_close_sqlite)
