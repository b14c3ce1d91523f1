"""Kombu's SQLite transport, polled often and safe across forks: a broker for demos and tests that needs no server.

Set `broker_transport = "vega_celery.sqlite_broker:Transport"` with a plain `sqlite:///file` URL, on a file
other than the store's. It has no remote control, and redelivers nothing after a crash.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from queue import Empty
from typing import Any

from kombu.utils import json
from sqlalchemy import TextClause, create_engine, event, exc, make_url, text
from sqlalchemy.pool import NullPool

from vega_celery.store.connections.forking import at_fork, sqlite_gate

_kombu: Any = import_module("kombu.transport.sqlalchemy")
_SURE_POLLS_PER_SECOND = 2


class Channel(_kombu.Channel):  # type: ignore[misc]
    _engines: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, connection: Any, **options: Any) -> None:
        super().__init__(connection, **options)
        self._path = make_url(connection.client.hostname).database or ""
        self._found_empty: dict[str, tuple[int, int]] = {}

    def _engine_from_config(self) -> Any:
        engine = create_engine(self.connection.client.hostname, poolclass=NullPool, connect_args={"timeout": 30})
        # The store is the record, and sends again what a crash of the machine takes from here.
        event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA synchronous = OFF"))
        return engine

    def _open(self) -> Any:
        # Processes that make first use of a file together race to create its tables; each loses at most twice.
        for _ in range(4):
            with suppress(exc.OperationalError):
                return super()._open()
        return super()._open()

    def _get_or_create(self, queue: str) -> Any:
        try:
            return super()._get_or_create(queue)
        except exc.IntegrityError:
            self.session.rollback()
            return super()._get_or_create(queue)

    @contextmanager
    def _used(self) -> Iterator[None]:
        with sqlite_gate.passage():
            try:
                yield
            finally:
                self.session.close()

    def _new_queue(self, queue: str, **options: Any) -> None:
        with self._used():
            super()._new_queue(queue, **options)

    def _put(self, queue: str, payload: Any, **options: Any) -> None:
        with self._used():
            super()._put(queue, payload, **options)

    def _get(self, queue: str) -> Any:
        # Each poll opens the file, so an empty queue is left alone while the file is unchanged.
        # File times are coarse, hence also the clock.
        look = (os.stat(self._path).st_mtime_ns, int(time.monotonic() * _SURE_POLLS_PER_SECOND))
        if self._found_empty.get(queue) == look:
            raise Empty
        with self._used():
            payload = self.session.scalar(self._take_oldest, {"queue": queue})
            self.session.commit()
        if payload is None:
            self._found_empty[queue] = look
            raise Empty
        return json.loads(payload)

    @cached_property
    def _take_oldest(self) -> TextClause:
        """One statement, since kombu's own way through the ORM costs milliseconds."""
        messages, queues = self.message_cls.__tablename__, self.queue_cls.__tablename__
        oldest = (
            f"SELECT min(m.id) FROM {messages} m JOIN {queues} q ON q.id = queue_id WHERE name = :queue AND visible"
        )
        return text(f"UPDATE {messages} SET visible = 0 WHERE id = ({oldest}) RETURNING payload")

    def _purge(self, queue: str) -> Any:
        with self._used():
            return super()._purge(queue)

    def _size(self, queue: str) -> Any:
        with self._used():
            return super()._size(queue)


class Transport(_kombu.Transport):  # type: ignore[misc]
    Channel = Channel
    polling_interval = 0.02


at_fork(after_in_child=Channel._engines.clear)
