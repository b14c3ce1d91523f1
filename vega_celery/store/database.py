"""Connections, transactions and the one locking rule.

Every tree, and every key, hashes to a stripe, which is an advisory lock on PostgreSQL. A transaction holds
the stripe of each row that it reads to decide something. Statements that only test and change their own rows hold
the stripe shared. Stripes are waited for in ascending order only. A stripe that turns out to be needed later is only
tried, and if it is busy the transaction starts again and waits for it too. So there are no deadlocks. SQLite has one
writer, which amounts to holding every stripe.
"""

import json
import os
import random
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, Executable, Row, exc, select

from vega_celery.lifecycle.errors import SetupError
from vega_celery.store import migrate, stopwatch
from vega_celery.store.apps import Ownership
from vega_celery.store.connections import engines, errors, sessions, timeouts, urls
from vega_celery.store.connections.contact import Contact
from vega_celery.store.connections.forking import at_fork, sqlite_gate
from vega_celery.store.connections.pool import Connections
from vega_celery.store.sql import POSTGRES_NOW, SQLITE_NOW, now, sqlstate

T = TypeVar("T")

STRIPES = 1024
_RETRIED = (*errors.CONFLICTS, errors.LOCK_TIMED_OUT)
_RETRIED_IN_A_TRANSACTION = (*_RETRIED, "23505")  # a unique violation: two inserts of one id
_CONFLICT_TRIES = 8
_STRIPES_AT_ONCE = 32
_SQLITE_BEGUN = f"SELECT {SQLITE_NOW}, json_group_array(queue) FROM vega_pauses"
# Every statement of the settle step is meant to use an index. Statistics that one wide join has skewed would make the
# planner choose otherwise.
_PLAN_BY_INDEX = (
    "SET LOCAL jit = off; "
    "SET LOCAL enable_seqscan = off; "
    "SET LOCAL enable_hashjoin = off; "
    "SET LOCAL enable_mergejoin = off; "
    "SET LOCAL plan_cache_mode = force_generic_plan; "
)
# The planner expects a group for each row from `seq / N`. It would then sort them all, and in one process.
_PLAN_BY_BLOCK = (
    "SET LOCAL jit = off; SET LOCAL enable_seqscan = on; "
    "SET LOCAL enable_sort = off; SET LOCAL parallel_tuple_cost = 0; "
)


def stripe_of(name: str) -> int:
    return zlib.crc32(name.encode()) % STRIPES


class _StripeBusy(Exception):
    """Another transaction holds a stripe that was needed late, so this transaction must start again."""


@dataclass
class _Try:
    """What `Database._repeat` carries from one try of some work to the next."""

    is_first: bool = True
    brief_wait: str | None = None  # set after a statement timeout: see `timeouts`
    is_on_trial: bool = False  # `brief_wait` is in force, so another timeout may be the work's own fault

    def limit_waits(self, connection: Connection) -> None:
        """Call once the stripes are held, since the wait for a stripe is never the work's fault."""
        if self.brief_wait:
            connection.exec_driver_sql(self.brief_wait)
            self.is_on_trial = True


class Transaction:
    paused: Collection[str] = ()
    """The queues that were paused when the transaction had got its first stripes."""

    def __init__(self, database: "Database", connection: Connection, stripes: set[int], now: float) -> None:
        self.database = database
        self.connection = connection
        self.now = now
        self._stripes = stripes

    def first_paused(self, *queues: str | None) -> str | None:
        return next((queue for queue in queues if queue in self.paused), None)

    def holds(self, stripe: int) -> bool:
        return not self.database.is_postgres or stripe in self._stripes

    def lock(self, stripes: Iterable[int], shared: bool = False) -> None:
        """Takes more stripes without waiting. If one is busy, `Database.transact` starts again with all of them.

        With `shared`, the caller must change only rows of those trees that no shortcut touches, and decide on no other.
        """
        missing = {stripe for stripe in stripes if not self.holds(stripe)}
        if not missing:
            return
        self._stripes |= missing  # in place: `Database.transact` locks this same set on its next try
        function = "pg_try_advisory_xact_lock_shared" if shared else "pg_try_advisory_xact_lock"
        tried = self.connection.exec_driver_sql(self.database.locking(function, missing))
        if not all(tried.scalars()):
            raise _StripeBusy


class CallersTransaction(Transaction):
    """The application's own transaction, in which the store takes no locks."""

    def __init__(self, database: "Database", connection: Connection) -> None:
        super().__init__(database, connection, set(), connection.execute(select(now())).scalar_one())

    def holds(self, stripe: int) -> bool:
        return True


class NoTransaction(Transaction):
    """For a unit of work that only makes new rows, in memory. It has no connection, and its clock stands at 0."""

    def __init__(self, database: "Database") -> None:
        self.database = database
        self.now = 0.0

    def holds(self, stripe: int) -> bool:
        return True


class Database:
    """One store. Nothing is opened until first use, and everything is opened anew after a fork."""

    is_temporary = False
    skipped = 0.0  # the seconds that a test has pretended to pass

    def __init__(
        self,
        source: engines.Source,
        *,
        schema: str | None = None,
        auto_migrate: bool = True,
        lease: float = 15,
    ) -> None:
        self._target = engines.resolve(source)
        self.url: URL = engines.url_of(self._target)
        self.is_postgres = self.url.get_backend_name() == "postgresql"
        self.driver = self.url.get_driver_name()
        self.schema = schema if self.is_postgres else None
        self.prefix = '"{}".'.format(self.schema.replace('"', '""')) if self.schema else ""  # of a table's name
        self.lease = lease
        self.app = Ownership()
        self.lock_space = zlib.crc32(f"vega:{self.schema}".encode()) >> 1
        self._auto_migrate = auto_migrate
        self._id: str | None = None
        self._contact = Contact()
        self._opened: Connections | None = None
        self._reserved: dict[str, Database] = {}
        self.is_reserved = False
        self._opening = threading.RLock()
        _open_databases.add(self)

    def __str__(self) -> str:
        return urls.shown(self.url)

    @property
    def engine(self) -> Engine:
        return self._connections.engine

    @property
    def id(self) -> str:
        """Tells this store from any other. Reading it first creates or checks the schema."""
        if self._id is None:
            with self._opening:
                self._id = self._id or self._prepare(self._auto_migrate)
        return self._id

    @property
    def is_prepared(self) -> bool:
        return self._id is not None

    def reserved(self, thread: str = "heartbeat") -> "Database":
        """The same store, for one thread that keeps a connection of its own, and so never waits for the pool."""
        if thread not in self._reserved:
            reserved = Database(self._target, schema=self.schema, auto_migrate=self._auto_migrate, lease=self.lease)
            reserved._id = self._id
            reserved._contact = self._contact
            reserved.is_reserved = True
            self._reserved[thread] = reserved
        return self._reserved[thread]

    def migrate(self) -> None:
        self._id = self._prepare(upgrade=True)

    def require_existing(self) -> None:
        """Checks the schema and creates nothing. For readers, which must not create a store at a mistyped address."""
        if not self.is_postgres and not os.path.exists(file := urls.file_of(self.url)):
            raise SetupError(f"there is no database at {file}")
        self._id = self._prepare(upgrade=False)

    def require_writable(self) -> None:
        """Raises if this user cannot write. A worker would otherwise find that out only once it has a task."""
        self.transact(lambda transaction: migrate.try_privileges(transaction.connection, self.schema))

    def close(self) -> None:
        for reserved in list(self._reserved.values()):
            reserved.close()
        if self._opened is not None:
            self._opened.close()

    def run(self, action: Callable[[Connection], T]) -> T:
        """Runs statements that need no transaction. `action` must be safe to repeat."""
        return self._run(action)

    def all(self, statement: Executable, **parameters: Any) -> list[Row[Any]]:
        return self.run(lambda connection: list(connection.execute(statement, parameters)))

    def by_index(self, statement: Executable, **parameters: Any) -> list[Row[Any]]:
        """As `all`, but PostgreSQL plans the read by index, as in the settle step. For reads that walk a tree."""
        return self._run(lambda connection: list(connection.execute(statement, parameters)), _PLAN_BY_INDEX)

    def by_block(self, statement: Executable) -> list[Row[Any]]:
        """As `all`, for a read that may cover the table, and sums it up in blocks of `seq`."""
        return self._run(lambda connection: list(connection.execute(statement)), _PLAN_BY_BLOCK)

    def look(self, action: Callable[[Transaction], T]) -> T:
        """Runs reads of the settle step with no lock, for a hint. Their transaction knows no time and no pause."""
        return self._run(lambda connection: action(Transaction(self, connection, set(), 0.0)), _PLAN_BY_INDEX)

    def write(self, statement: Executable, **parameters: Any) -> int:
        """Runs one statement, and returns how many rows it changed."""
        return self.run(lambda connection: connection.execute(statement, parameters).rowcount)

    def transact(self, action: Callable[[Transaction], T], stripes: Iterable[int] = (), shared: bool = False) -> T:
        """Runs `action` in a transaction that holds `stripes`, again if it met another writer."""
        wanted = set(stripes)

        def try_once(connection: Connection, this_try: _Try) -> T:
            with sessions.committing(connection):
                at, paused = self._begin(connection, wanted, shared)
                transaction = Transaction(self, connection, wanted, at)
                transaction.paused = paused
                this_try.limit_waits(connection)
                return action(transaction)

        while True:
            try:
                return self._repeat(try_once, _RETRIED_IN_A_TRANSACTION)
            except _StripeBusy:
                continue

    def wait_for_writers(self) -> None:
        """Returns once every transaction that holds a stripe now, or waits for one, has ended."""
        for first in range(0, STRIPES if self.is_postgres else 0, _STRIPES_AT_ONCE):
            self.transact(lambda _: None, range(first, first + _STRIPES_AT_ONCE))

    def locking(self, function: str, stripes: Iterable[int]) -> str:
        """The SQL that calls an advisory lock `function` for each stripe, in ascending order."""
        ordered = ",".join(str(int(stripe)) for stripe in sorted(stripes))
        return f"SELECT {function}({self.lock_space}, stripe) FROM unnest('{{{ordered}}}'::int[]) stripe"

    def _run(self, action: Callable[[Connection], T], settings: str = "") -> T:
        def try_once(connection: Connection, this_try: _Try) -> T:
            if not self.is_postgres:
                return action(connection)
            if this_try.is_first and not settings and not sessions.of(connection).needs_transaction:
                return action(connection)
            with sessions.transaction(connection, settings):
                this_try.limit_waits(connection)
                return action(connection)

        return self._repeat(try_once, _RETRIED)

    @stopwatch.paused
    def _repeat(self, try_once: Callable[[Connection, _Try], T], retried: tuple[str, ...]) -> T:
        """Tries again after an error whose SQLSTATE is in `retried`, and once after a statement timeout."""
        _ = self.id  # creates or checks the schema on first use
        this_try = _Try()
        for tries in count(1):
            try:
                return self._connections.lend(lambda connection: try_once(connection, this_try))
            except exc.DBAPIError as error:
                if sqlstate(error) == errors.TIMED_OUT:
                    brief_wait = self._connections.lend(timeouts.brief_wait_if_healthy)
                    if brief_wait and this_try.is_on_trial:
                        errors.blame_the_work(error)
                    if not brief_wait or this_try.brief_wait:
                        raise
                    this_try.brief_wait = brief_wait
                elif sqlstate(error) not in retried or tries >= _CONFLICT_TRIES:
                    raise
                this_try.is_first = this_try.is_on_trial = False
                time.sleep(random.uniform(0, 0.005 * tries))
        raise AssertionError("unreachable")

    def _begin(self, connection: Connection, stripes: set[int], shared: bool) -> tuple[float, list[str]]:
        """Begins a transaction and waits for the stripes. Returns the database's time, and the paused queues."""
        if not self.is_postgres:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            at, paused = connection.exec_driver_sql(_SQLITE_BEGUN).one()
            return float(at), json.loads(paused)
        locks = self.locking("pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock", stripes)
        # The transaction id is taken before any event number, which the event stream relies on.
        begun = f"SELECT {POSTGRES_NOW}, ARRAY(SELECT queue FROM {self.prefix}vega_pauses), txid_current()"
        [(at, paused, _)] = sessions.begin(connection, f"{_PLAN_BY_INDEX}{locks}; {begun}")
        return float(at), paused

    @stopwatch.paused
    def _prepare(self, upgrade: bool) -> str:
        return self._connections.lend(lambda connection: migrate.prepare(connection, self.schema, upgrade))

    @property
    def _connections(self) -> Connections:
        if self._opened is None:
            with self._opening:
                self._opened = self._opened or Connections(self._target, self.schema, self.lease, self._contact)
        return self._opened

    def _forget_connections(self) -> None:
        # The parent still uses these connections, so they are kept from being closed or collected.
        _inherited.append(self._opened)
        self._opened = None
        self._opening = threading.RLock()


_open_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_inherited: list[object] = []


def opened(store_id: str) -> Database | None:
    """This process's `Database` for the store with that id."""
    for database in list(_open_databases):
        if database.is_prepared and not database.is_reserved and database.id == store_id:
            return database
    return None


def _after_fork() -> None:
    for database in _open_databases:
        database._forget_connections()


def _close_sqlite() -> None:
    for database in list(_open_databases):
        if not database.is_postgres:
            database.close()


at_fork(after_in_child=_after_fork)
sqlite_gate.before_fork.append(_close_sqlite)
