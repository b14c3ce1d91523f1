"""One process's connections to one store: lends them, and replaces those that were lost."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection, Engine, exc

from vega_celery.store.connections import engines, errors, sessions, urls
from vega_celery.store.connections.contact import Contact
from vega_celery.store.connections.forking import sqlite_gate
from vega_celery.store.sql import sqlstate

T = TypeVar("T")

logger = logging.getLogger("vega_celery")


class Connections:
    def __init__(self, target: engines.Target, schema: str | None, lease: float, contact: Contact) -> None:
        self._target = target
        self._schema = schema
        self._lease = lease
        self._contact = contact
        self._url = engines.url_of(target)
        self._is_postgres = self._url.get_backend_name() == "postgresql"
        self._engine: Engine | None = None
        self._spare: list[Connection] = []
        self._opening = threading.RLock()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            with self._opening:
                if self._engine is None:
                    engine = engines.open_engine(self._target, self._lease, self._contact)
                    if self._schema:
                        engine.update_execution_options(schema_translate_map={None: self._schema})
                    self._engine = engine
        return self._engine

    def lend(self, action: Callable[[Connection], T]) -> T:
        """Runs `action` on a connection, and once more on a new connection if the first was lost."""
        for is_last_try in (False, True):
            try:
                return self._on_spare(action) if self._is_postgres else self._on_sqlite(action)
            except exc.DBAPIError as error:
                if refusal := errors.refusal(error, urls.shown(self._url), self._contact):
                    raise refusal from error.orig
                # The server may have closed a pooled connection while it was idle.
                if is_last_try or not error.connection_invalidated:
                    raise
                self._drop_spares()
        raise AssertionError("unreachable")

    def close(self) -> None:
        self._drop_spares()
        if self._engine is not None:
            self._engine.dispose()

    def _on_sqlite(self, action: Callable[[Connection], T]) -> T:
        with sqlite_gate.passage(), self.engine.connect() as connection:
            self._contact.has_logged_in = True
            return action(connection)

    def _on_spare(self, action: Callable[[Connection], T]) -> T:
        """Runs `action` on PostgreSQL.

        One spare connection stays out of the pool, since a check-out costs a third as much as a claim.
        """
        connection = self._take_spare() or self._check_out()
        while (watched := sessions.of(connection).watched).is_stale:
            _discard(connection)
            connection = self._check_out()
        watched.begin_use()
        try:
            result = action(connection)
        except BaseException as error:
            watched.end_use(is_lost=watched.was_cut or connection.invalidated)
            if watched.was_cut:
                logger.warning("A connection to %s went silent, so all are replaced", urls.shown(self._url))
            if isinstance(error, exc.DBAPIError) and sqlstate(error) == errors.READ_ONLY:
                # The server may have become a standby, and a new connection may find the primary.
                connection.invalidate()
            connection.close()
            raise
        watched.end_use(is_lost=False)
        if self._spare:
            connection.close()
        else:
            self._spare.append(connection)
        return result

    def _check_out(self) -> Connection:
        try:
            return self.engine.connect()
        except exc.DBAPIError as error:
            errors.blame_the_login(error)
            raise

    def _take_spare(self) -> Connection | None:
        try:
            return self._spare.pop()
        except IndexError:
            return None

    def _drop_spares(self) -> None:
        while spare := self._take_spare():
            _discard(spare)


def _discard(connection: Connection) -> None:
    connection.invalidate()
    connection.close()
