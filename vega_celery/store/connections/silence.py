"""Finds PostgreSQL connections that have gone silent, as when a proxy stops forwarding and still answers keepalives.

The length of a wait proves nothing, since a statement may be long or wait for a lock. So a thread looks at the
process's connections, and when a connection has waited for a while, a probe asks the server about it over a new
connection. If the server is not at work on the statement, the probe ends the session, which frees its locks, and
shuts the socket, which makes the driver raise. None of this slows the statement itself. The threads are real
ones, since psycopg2 blocks every greenlet while it waits.
"""

import _socket
import os
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple

from vega_celery.store.connections import sockets
from vega_celery.store.connections.contact import Contact
from vega_celery.store.connections.raw import last_result
from vega_celery.store.connections.unpatched import in_thread, unpatched
from vega_celery.store.sql import POSTGRES_STARTED, READ_COMMITTED

_ACTIVE = 1  # libpq's status between a statement and the end of its reply
_LOOKS = 4  # how many looks must find no progress before a connection is probed
# Bounds, in seconds, on the time that `_LOOKS` looks take.
_LONGEST_PATIENCE = 5.0
_SHORTEST_PATIENCE = 0.2
_PROBE_SECONDS = 5
_REPEAT_SECONDS = 5  # a use that begins this soon after a slow one counts as its repeat
# The role is reset, since pg_stat_activity shows a session only to the role that logged in.
_ASK = READ_COMMITTED + "; SET LOCAL ROLE NONE; SELECT {} FROM pg_stat_activity WHERE {}"


class ServerProcess(NamedTuple):
    """Identifies the server's process for one connection."""

    pid: int
    server_start: float
    seen_at: float  # a session that began after this time is another one, which was given the same pid


class WatchedConnection:
    """One connection, as the watcher knows it."""

    def __init__(self, raw: Any, contact: Contact) -> None:
        self.raw = weakref.ref(raw)
        self._contact = contact
        self._silences = contact.silences
        self.tag = f"/* vega {os.urandom(8).hex()} */ "
        self.backend: ServerProcess | None = None  # None behind a pooler
        self.uses = 0
        self.patience = 1  # how many times the usual wait the present use is allowed
        self._used_from = 0.0
        self.was_cut = False
        self._has_unsent = False
        self.mark: tuple[int, bytes] | None = None  # the `waiting_mark` at the last look
        self.same_looks = 0  # how many looks in a row have found the same mark

    @property
    def is_stale(self) -> bool:
        """Whether some connection of this process has gone silent since this connection was opened."""
        return self._silences != self._contact.silences

    @property
    def looks_until_probe(self) -> int:
        """Once one connection has gone silent, the others that were open then are not given as long."""
        return 1 if self.is_stale else _LOOKS * self.patience

    def begin_use(self) -> None:
        self.uses += 1
        self._used_from = time.monotonic()
        is_repeat = self._used_from < self._contact.slow_at + _REPEAT_SECONDS
        self.patience = self._contact.patience if is_repeat else 1

    def end_use(self, is_lost: bool) -> None:
        """Gives the repeat of a slow use more time, if the use lost its connection.

        A slow upload can look like silence, or to the server like a frozen process. The extra time holds for as long
        as slow uses follow each other, since the repeated work may take several uses.
        """
        if not is_lost and self.patience <= 1:
            return
        now = time.monotonic()
        took = now - self._used_from
        if took >= _SHORTEST_PATIENCE:
            needs_more_time = is_lost and took >= _SHORTEST_PATIENCE * self.patience
            self._contact.slow_at = now
            self._contact.patience = 2 * self.patience if needs_more_time else self.patience

    def waiting_mark(self) -> tuple[int, bytes] | None:
        """None unless the connection waits for the server. Two marks differ if it made progress between them."""
        with self._socket() as sock:
            if sock is None:
                return None
            with suppress(BlockingIOError):
                sock.recv(1, _socket.MSG_PEEK)
                return None  # the reply is here, and its reader is slow
            counts = sockets.counts(sock)
            raw = self.raw()
            self._has_unsent = counts.has_unsent
            if raw is not None and not raw.closed and (raw.info.transaction_status == _ACTIVE or counts.has_unsent):
                return self.uses, counts.moved
        return None

    def cut(self) -> None:
        self.was_cut = True
        with self._socket() as sock:
            if sock is not None:
                sock.shutdown(_socket.SHUT_RDWR)

    def session_condition(self) -> str:
        """The SQL condition that finds this connection's row of pg_stat_activity."""
        if self.backend is None:
            return f"starts_with(query, '{self.tag}') AND state <> 'idle'"
        pid, server_start, seen_at = self.backend
        return (
            f"pid = {pid} AND abs({POSTGRES_STARTED} - {server_start!r}) < 0.001 "
            f"AND date_part('epoch', backend_start) <= {seen_at!r}"
        )

    def busy_condition(self, lease: float) -> str:
        """The SQL condition that finds a row of pg_stat_activity if the server is at work for this connection."""
        own = self.session_condition()
        if not self.backend:
            # With track_activities off no text is shown, so any busy session may be this connection's.
            own = f"({own} OR state = 'disabled' AND pid <> pg_backend_pid())"
        counts_bytes = self.mark and self.mark[1]
        if counts_bytes or time.monotonic() > self._used_from + lease * self.patience:
            return f"{own} AND wait_event_type IS DISTINCT FROM 'Client'"
        # With no count of bytes, a slow transfer looks the same as a stopped one. So a transfer is given a lease.
        if self._has_unsent:
            return "true"
        return f"{own} AND (wait_event_type IS DISTINCT FROM 'Client' OR state = 'active')"

    @contextmanager
    def _socket(self) -> Iterator[Any]:
        """A duplicate of the socket, since its owner may close the descriptor and another file may get the number.

        None if the connection is closed.
        """
        raw = self.raw()
        sock = None
        if raw is not None:
            with suppress(Exception):  # each driver has an error of its own for a closed connection
                sock = _socket.socket(fileno=_socket.dup(raw.fileno()))
        if raw is None or sock is None:
            yield None
            return
        with closing(sock), suppress(OSError):
            if not raw.closed:
                sock.setblocking(False)  # as libpq has it already
            yield None if raw.closed else sock


class Watcher:
    """Watches the connections of one engine, for as long as it has any."""

    def __init__(self, connect: Callable[[], Any], lease: float, contact: Contact) -> None:
        self.lease = lease
        self._connect = connect
        self._contact = contact
        self._pause = min(max(lease / 5, _SHORTEST_PATIENCE), _LONGEST_PATIENCE) / _LOOKS
        self._watched: list[WatchedConnection] = []
        self._is_looking = False
        self._changing = unpatched("_thread", "allocate_lock")()
        self._probe: _Probe | None = None

    def watch(self, raw: Any) -> WatchedConnection:
        watched = WatchedConnection(raw, self._contact)
        with self._changing:
            self._watched.append(watched)
            if not self._is_looking:
                with suppress(RuntimeError):  # Python starts no thread while it exits
                    in_thread(self._keep_looking)
                    self._is_looking = True
        return watched

    def _keep_looking(self) -> None:
        while True:
            unpatched("time", "sleep")(self._pause)
            with self._changing:
                connections = self._watched = [
                    watched for watched in self._watched if not getattr(watched.raw(), "closed", True)
                ]
                if not connections:
                    self._is_looking = False
                    return
            with suppress(Exception):  # a connection was closed during the look, or no thread could be started
                self._look(list(connections))

    def _look(self, connections: list[WatchedConnection]) -> None:
        for watched in connections:
            mark = watched.waiting_mark()
            watched.same_looks = watched.same_looks + 1 if mark is not None and mark == watched.mark else 0
            watched.mark = mark
        suspects = [watched for watched in connections if watched.same_looks >= watched.looks_until_probe]
        if suspects and (self._probe is None or self._probe.is_over()):
            self._probe = _Probe(self._connect, self._pause, self.lease, suspects, self._contact)
            in_thread(self._probe.run)


class _Probe:
    """One question to the server. It has a thread of its own, since its connection can go silent too."""

    def __init__(
        self,
        connect: Callable[[], Any],
        pause: float,
        lease: float,
        suspects: list[WatchedConnection],
        contact: Contact,
    ) -> None:
        self._connect = connect
        self._pause = pause
        self._lease = lease
        self._contact = contact
        self._marks = {watched: watched.mark for watched in suspects}
        self._own: WatchedConnection | None = None
        self._deadline = time.monotonic() + _PROBE_SECONDS + 2 * pause

    def is_over(self) -> bool:
        """Whether the probe has ended or is out of time. In the second case its own connection is cut."""
        if time.monotonic() < self._deadline:
            return False
        if self._own is not None:
            self._own.cut()
        return True

    def run(self) -> None:
        # A server that cannot be asked has proved nothing: it may only be out of connections.
        with suppress(Exception), closing(self._connect()) as raw:
            self._own = WatchedConnection(raw, self._contact)
            raw.autocommit = True
            self._judge(raw)
        for watched in self._marks:
            # Either way, `_LOOKS` more looks at least pass before the connection is probed again.
            watched.same_looks = 1 - _LOOKS if watched.is_stale else 0
        self._own = None
        self._deadline = 0

    def _judge(self, raw: Any) -> None:
        """Cuts each suspect that the server is not at work for when asked twice, and that has made no progress."""

        def is_busy(watched: WatchedConnection) -> bool:
            return bool(last_result(raw.cursor(), _ASK.format("1", watched.busy_condition(self._lease))))

        idle = [watched for watched in self._marks if not is_busy(watched)]
        if idle:
            unpatched("time", "sleep")(self._pause)  # a statement or its reply may be on its way
        for watched in idle:
            if is_busy(watched) or watched.waiting_mark() != self._marks[watched]:
                continue
            if not watched.is_stale:
                self._contact.silences += 1
            watched.was_cut = True
            try:
                last_result(raw.cursor(), _ASK.format("pg_terminate_backend(pid)", watched.session_condition()))
            finally:
                watched.cut()
