"""`async with vega.transaction(...)`: tasks that are written through SQLAlchemy's asyncio classes.

Their connection works only where it can await. A plain call such as `delay()` cannot, so its task is kept in memory.
It is written by the next awaited call, at the end of the block, or else just before its transaction commits.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, event
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session
from sqlalchemy.util import greenlet_spawn

from vega_celery.calls.transaction import CallersWrites, Pending, refuse_in_workflow
from vega_celery.lifecycle.drafts import Draft
from vega_celery.runtime import ambient, checks, django_link, offloading
from vega_celery.runtime.core import Runtime
from vega_celery.settle.starting import Origin

T = TypeVar("T")


class _Kept(NamedTuple):
    level: Any  # the transaction or savepoint in which the call was made
    write: Callable[[], object]


class _Unwritten:
    """The tasks that a session or a connection has yet to write."""

    def __init__(self, target: Session | Connection) -> None:
        self._target = target
        self._kept: list[_Kept] = []
        self.turns = asyncio.Lock()  # a connection runs one statement at a time
        # A commit may pass over open savepoints, and is then announced while they are still open. So a connection
        # writes before a savepoint begins. A session does not announce that, and writes after each that it releases.
        self._has_committed = False
        if isinstance(target, Session):
            event.listen(target, "before_commit", self.write)
            event.listen(target, "after_commit", self._note_commit)
            event.listen(target, "after_transaction_end", self._write_if_committed)
        else:
            event.listen(target, "savepoint", self.write)
            for name in ("commit", "release_savepoint"):
                event.listen(target, name, self._write_or_disconnect)

    @classmethod
    def of(cls, target: Session | Connection) -> "_Unwritten":
        if "vega_unwritten" not in vars(target):
            vars(target)["vega_unwritten"] = cls(target)
        unwritten: _Unwritten = vars(target)["vega_unwritten"]
        return unwritten

    def keep(self, write: Callable[[], object]) -> None:
        self._kept.append(_Kept(self.level or self._target.begin(), write))

    def write(self, *_: object) -> None:
        """Writes those of the innermost level. An outer one's task must not be undone with this savepoint."""
        level = self.level
        due = [kept for kept in self._kept if kept.level is level]
        self._kept = [kept for kept in self._kept if kept.level is not level and kept.level.is_active]
        for index, kept in enumerate(due):
            try:
                kept.write()
            except BaseException:
                self._kept += due[index:]  # its caller has had no error, so the transaction must not commit without it
                raise

    def _note_commit(self, *_: object) -> None:
        self._has_committed = True

    def _write_if_committed(self, *_: object) -> None:
        has_committed, self._has_committed = self._has_committed, False
        if has_committed:
            self.write()

    def _write_or_disconnect(self, connection: Connection, *_: object) -> None:
        """After an error here, SQLAlchemy takes the transaction for ended. Its next commit would store half of it."""
        try:
            self.write()
        except BaseException:
            connection.invalidate()
            raise

    @property
    def level(self) -> Any:
        return self._target.get_nested_transaction() or self._target.get_transaction()


class AsyncWrites(CallersWrites):
    def __init__(self, runtime: Runtime, target: Session | Connection) -> None:
        self._unwritten = _Unwritten.of(target)
        self._is_checked = False
        super().__init__(runtime, target)
        if isinstance(target, Connection):
            Pending.of(target)  # its listeners cannot be added while the commit calls ours

    def _require_same_store(self) -> None:
        """A session with no transaction is left until its first write, so a block with no task takes no connection."""
        if not self._is_checked and (isinstance(self._target, Connection) or self._target.in_transaction()):
            super()._require_same_store()
            self._is_checked = True

    def _connection(self) -> Connection:
        """Until a released savepoint's `with` has ended, only the level above it gives a connection."""
        level = self._unwritten.level if isinstance(self._target, Session) else None
        return super()._connection() if level is None else level.connection(None)

    def _write(self, draft: Draft, origin: Origin) -> str:
        if not self._target.in_transaction():
            self._target.begin()
        self._require_same_store()
        return super().stage(draft, origin)

    async def run(self, call: Callable[[], T]) -> T:
        """Makes a call that can write at once."""
        async with self._unwritten.turns:
            return await greenlet_spawn(call)

    def catch_up(self) -> None:
        self._unwritten.write()

    def stage(self, draft: Draft, origin: Origin) -> str:
        if offloading.can_await():
            self.catch_up()
            return self._write(draft, origin)
        if origin.claim is not None:
            # A body that runs again may be given an earlier task, and only the write finds that.
            raise RuntimeError(
                "in a task, `async with vega.transaction` needs awaited calls: use adelay() or aapply_async(), "
                "and for a join, `await session.run_sync(lambda _: vega.wait_all(...))`"
            )
        self._unwritten.keep(partial(self._write, draft.in_memory(), origin))
        return draft.id or ""


@asynccontextmanager
async def transaction(runtime: Runtime, given: Any) -> AsyncIterator[None]:
    refuse_in_workflow()
    target = given() if isinstance(given, async_scoped_session) else given
    if django_link.is_connection(target) or (target is None and django_link.default_connection() is not None):
        raise TypeError(
            "Django's transactions cannot be awaited: write `with transaction.atomic(), vega.transaction():` in a "
            "plain function, and call that through sync_to_async"
        )
    if not isinstance(target, AsyncSession | AsyncConnection):
        raise TypeError(
            f"`async with vega.transaction` takes an AsyncSession or an AsyncConnection, not {checks.brief(given)}: "
            "for any other, write `with`"
        )
    if not runtime.mode.joins_transactions:
        yield
        return
    plain = target.sync_session if isinstance(target, AsyncSession) else target.sync_connection
    if plain is None:
        raise ValueError("this AsyncConnection is not open: await it, or use `async with engine.begin()`")
    database = runtime.database
    # On SQLite, the store's own connection could be waiting for this very transaction.
    if not runtime.task_names.are_stored(database) and (database.is_postgres or not target.in_transaction()):
        await offloading.write(partial(runtime.task_names.store, database))
    writes = await greenlet_spawn(AsyncWrites, runtime, plain)
    with ambient.in_transaction(writes):
        yield
    await writes.run(writes.catch_up)
