"""`vega.transaction`: tasks that are written with the application's own data, and run only if it commits."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, scoped_session

from vega_celery.lifecycle.drafts import Draft
from vega_celery.runtime import ambient, background, checks, django_link, time_limits
from vega_celery.runtime.core import Runtime
from vega_celery.settle import starting, timers
from vega_celery.settle.starting import Origin
from vega_celery.store import callers
from vega_celery.store.database import Transaction
from vega_celery.store.reads import task_reads
from vega_celery.store.unit_of_work import UnitOfWork

logger = logging.getLogger("vega_celery")

# SQLAlchemy announces a commit just before it happens, so the rows are polled for, after each of these pauses.
# A worker's timer finds any row that the polls miss.
_POLL_PAUSES = (0.002, 0.01, 0.05)


class CallersWrites:
    """Writes through a SQLAlchemy session or connection."""

    is_over = False

    def __init__(self, runtime: Runtime, target: Any) -> None:
        self._runtime = runtime
        self._target = target
        self._require_same_store()

    def _require_same_store(self) -> None:
        if not self._runtime.database.is_temporary:
            callers.require_same_store(self._runtime.database, self._connection())

    def stage(self, draft: Draft, origin: Origin) -> str:
        """Writes the task in the caller's transaction, to be activated after the commit. Returns its id."""
        runtime = self._runtime
        if runtime.database.is_temporary:
            return self._stage_in_memory(draft, origin)

        def write(transaction: Transaction) -> str:
            runtime.task_names.store(transaction.database, transaction)
            return starting.stage(UnitOfWork(transaction), draft, origin)

        task_id = callers.write(runtime.database, self._connection(), write)
        self._on_commit(task_id)
        return task_id

    def _stage_in_memory(self, draft: Draft, origin: Origin) -> str:
        """A test's store is not in the caller's database, so the task is kept in memory until the commit."""
        kept = draft.in_memory()
        self._call_on_commit(lambda: self._runtime.apply(lambda work: starting.start(work, kept, origin)))
        return draft.id or ""

    def _connection(self) -> Connection:
        # A session may commit inside the block, and go on with another connection.
        return self._target if isinstance(self._target, Connection) else self._target.connection()

    def _on_commit(self, task_id: str) -> None:
        Pending.of(self._connection()).ids.setdefault(self._runtime, []).append(task_id)

    def _call_on_commit(self, call: Callable[[], object]) -> None:
        Pending.of(self._connection()).calls.append(call)


class _DjangoWrites(CallersWrites):
    """Writes through a Django connection."""

    def _connection(self) -> Connection:
        self._target.ensure_connection()
        return callers.wrap_connection(self._runtime.database, self._target.connection, self._target.vendor)

    def _on_commit(self, task_id: str) -> None:
        self._target.on_commit(partial(_activate_if_possible, self._runtime, [task_id]))

    def _call_on_commit(self, call: Callable[[], object]) -> None:
        self._target.on_commit(call)


class Pending:
    """The staged tasks and the callbacks that wait for a SQLAlchemy connection's commit."""

    def __init__(self, connection: Connection) -> None:
        self._forget()
        event.listen(connection, "commit", self._commit)
        event.listen(connection, "rollback", self._forget)
        event.listen(connection, "savepoint", self._enter_savepoint)
        event.listen(connection, "release_savepoint", self._release_savepoint)
        event.listen(connection, "rollback_savepoint", self._roll_back_savepoint)

    @classmethod
    def of(cls, connection: Connection) -> "Pending":
        if "vega_pending" not in vars(connection):
            vars(connection)["vega_pending"] = cls(connection)
        pending: Pending = vars(connection)["vega_pending"]
        return pending

    def _enter_savepoint(self, *_: Any) -> None:
        self._savepoints.append(len(self.calls))

    def _release_savepoint(self, *_: Any) -> None:
        if self._savepoints:
            self._savepoints.pop()

    def _roll_back_savepoint(self, *_: Any) -> None:
        # A savepoint that is not listed began before this object listened, and so before every callback.
        first_undone = self._savepoints.pop() if self._savepoints else 0
        del self.calls[first_undone:]

    def _forget(self, *_: Any) -> None:
        self.ids: dict[Runtime, list[str]] = {}
        self.calls: list[Callable[[], object]] = []
        self._savepoints: list[int] = []  # for each open savepoint, how many callbacks came before it

    def _commit(self, *_: Any) -> None:
        staged = self.ids
        calls = self.calls
        self._forget()
        for runtime, ids in staged.items():
            background.call_later(_POLL_PAUSES[0], partial(_poll, runtime, ids, _POLL_PAUSES[1:]))
        for call in calls:
            call()


def _poll(runtime: Runtime, ids: list[str], pauses: tuple[float, ...]) -> None:
    if not activate(runtime, ids) and pauses:
        background.call_later(pauses[0], partial(_poll, runtime, ids, pauses[1:]))


def _activate_if_possible(runtime: Runtime, ids: list[str]) -> None:
    """The commit has happened, so nothing here may fail the caller, or keep Django from its other callbacks."""
    try:
        activate(runtime, ids)
    except Exception as error:
        time_limits.reraise(error)
        logger.warning("A committed task could not be started, and is left to the workers' upkeep: %r", error)


def activate(runtime: Runtime, ids: list[str]) -> bool:
    """Starts those of the tasks that were committed. Returns False if none was."""
    committed = task_reads.stripes(runtime.database, ids)
    if committed:
        runtime.apply(lambda work: timers.wake(work, ids), [found.stripe for found in committed])
    return bool(committed)


def implied(runtime: Runtime) -> CallersWrites | None:
    """The transaction that a task must join even without `vega.transaction`, if any.

    On SQLite, a task that is started inside Django's `atomic()` can only be written through that transaction.
    """
    django = django_link.locking_connection(runtime.database)
    return None if django is None else _DjangoWrites(runtime, django)


def refuse_in_workflow() -> None:
    ambient.refuse_in_workflow("a vega.transaction block", "put the block in a function, and call that with ctx.step")


@contextmanager
def transaction(runtime: Runtime, target: Any) -> Iterator[None]:
    refuse_in_workflow()
    if isinstance(target, scoped_session):
        target = target()
    django = target if django_link.is_connection(target) else None
    if target is None and (django := django_link.default_connection()) is not None:
        django_link.refuse_other_transactions()
    if django is None and not isinstance(target, Session | Connection):
        raise TypeError(f"vega.transaction takes a SQLAlchemy session or connection, not {checks.brief(target)}")
    needs_atomic = django is not None and not django.in_atomic_block
    with django_link.atomic(django) if needs_atomic else nullcontext():
        if not runtime.mode.joins_transactions:
            yield
            return
        writes = CallersWrites(runtime, target) if django is None else _DjangoWrites(runtime, django)
        with ambient.in_transaction(writes):
            yield
