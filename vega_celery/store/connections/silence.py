"""Finds PostgreSQL connections that have gone silent, as when a proxy stops forwarding and still answers keepalives.

The length of a wait proves nothing, since a statement may be long or wait for a lock. So a thread looks at the
process's connections, and when one has waited for a while it asks the server over a new one. If the server is
not at work on that statement, its session is ended, which frees its locks, and the socket is shut, which makes
the driver raise. The statement itself pays nothing for this. psycopg2 blocks every greenlet while it waits, so the
threads are real ones.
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
_LOOKS = 4  # in each period of patience
_LONGEST_PATIENCE, _SHORTEST_PATIENCE = 5.0, 0.2
_PROBE_SECONDS = 5
_REPEAT_SECONDS = 5  # a use that begins this soon after a slow one counts as its repeat
# Sessions are shown only to the role that logged in.
_ASK = READ_COMMITTED + "; SET LOCAL ROLE NONE; SELECT {} FROM pg_stat_activity WHERE {}"


class Backend(NamedTuple):
    pid: int
    server_start: float
    seen_at: float  # a session that began later has only been given the same pid


class WatchedConnection:
    """One connection, as the watcher knows it."""

    def __init__(self, raw: Any, contact: Contact) -> None:
        self.raw = weakref.ref(raw)
        self._contact, self._silences = contact, contact.silences
        self.tag = f"/* vega {os.urandom(8).hex()} */ "
        self.backend: Backend | None = None  # None behind a pooler
        self.uses, self.patience, self._used_from = 0, 1, 0.0
        self.was_cut = self._has_unsent = False
        self.mark: tuple[int, bytes] | None = None
        self.same_looks = 0

    @property
    def is_stale(self) -> bool:
        """Whether it was open when one went silent."""
        return self._silences != self._contact.silences

    def begin_use(self) -> None:
        self.uses, self._used_from = self.uses + 1, time.monotonic()
        self.patience = self._contact.patience if self._used_from < self._contact.slow_at + _REPEAT_SECONDS else 1

    def end_use(self, is_lost: bool) -> None:
        """A slow upload can look like silence, or to the server like a frozen process. So its repeat gets longer.

        That holds for as long as slow uses follow each other, since the repeat may be several.
        """
        if (is_lost or self.patience > 1) and (now := time.monotonic()) - self._used_from >= _SHORTEST_PATIENCE:
            was_too_short = is_lost and now - self._used_from >= _SHORTEST_PATIENCE * self.patience
            self._contact.slow_at, self._contact.patience = now, self.patience * (2 if was_too_short else 1)

    def waiting_mark(self) -> tuple[int, bytes] | None:
        """None unless it waits for the server. Two marks differ if it got anywhere in between."""
        with self._socket() as own:
            if own is None:
                return None
            with suppress(BlockingIOError):
                own.recv(1, _socket.MSG_PEEK)
                return None  # the reply is here, and its reader is slow
            counts, raw = sockets.counts(own), self.raw()
            self._has_unsent = counts.has_unsent
            if raw is not None and not raw.closed and (raw.info.transaction_status == _ACTIVE or counts.has_unsent):
                return self.uses, counts.moved
        return None

    def cut(self) -> None:
        self.was_cut = True
        with self._socket() as own:
            if own is not None:
                own.shutdown(_socket.SHUT_RDWR)

    def session(self) -> str:
        """Its row of pg_stat_activity."""
        if self.backend is None:
            return f"starts_with(query, '{self.tag}') AND state <> 'idle'"
        pid, server_start, seen_at = self.backend
        return (
            f"pid = {pid} AND abs({POSTGRES_STARTED} - {server_start!r}) < 0.001 "
            f"AND date_part('epoch', backend_start) <= {seen_at!r}"
        )

    def work(self, lease: float) -> str:
        """The rows that show the server at work for it."""
        # With track_activities off no text is shown, so any busy session may be this one.
        own = (
            self.session() if self.backend else f"({self.session()} OR state = 'disabled' AND pid <> pg_backend_pid())"
        )
        if (self.mark and self.mark[1]) or time.monotonic() > self._used_from + lease * self.patience:
            return f"{own} AND wait_event_type IS DISTINCT FROM 'Client'"
        # With no count of bytes, a slow transfer looks the same as one that has stopped. It is given a lease.
        return (
            "true" if self._has_unsent else f"{own} AND (wait_event_type IS DISTINCT FROM 'Client' OR state = 'active')"
        )

    @contextmanager
    def _socket(self) -> Iterator[Any]:
        """A duplicate, since the owner may close the descriptor and another file may get its number."""
        raw, own = self.raw(), None
        if raw is not None:
            with suppress(Exception):  # each driver has an error of its own for a closed connection
                own = _socket.socket(fileno=_socket.dup(raw.fileno()))
        if raw is None or own is None:
            yield None
            return
        with closing(own), suppress(OSError):
            if not raw.closed:
                own.setblocking(False)  # as libpq has it already
            yield None if raw.closed else own


class Watcher:
    """Watches the connections of one engine, for as long as it has any."""

    def __init__(self, connect: Callable[[], Any], lease: float, contact: Contact) -> None:
        self.lease = lease
        self._connect, self._contact = connect, contact
        self._pause = min(max(lease / 5, _SHORTEST_PATIENCE), _LONGEST_PATIENCE) / _LOOKS
        self._lines: list[WatchedConnection] = []
        self._is_looking = False
        self._changing = unpatched("_thread", "allocate_lock")()
        self._probe: _Probe | None = None

    def watch(self, raw: Any) -> WatchedConnection:
        line = WatchedConnection(raw, self._contact)
        with self._changing:
            self._lines.append(line)
            if not self._is_looking:
                with suppress(RuntimeError):  # Python starts no thread while it exits
                    in_thread(self._keep_looking)
                    self._is_looking = True
        return line

    def _keep_looking(self) -> None:
        while True:
            unpatched("time", "sleep")(self._pause)
            with self._changing:
                lines = self._lines = [line for line in self._lines if not getattr(line.raw(), "closed", True)]
                if not lines:
                    self._is_looking = False
                    return
            with suppress(Exception):  # a connection closed under it, or no thread could be started
                self._look(list(lines))

    def _look(self, lines: list[WatchedConnection]) -> None:
        for line in lines:
            mark = line.waiting_mark()
            line.same_looks = line.same_looks + 1 if mark is not None and mark == line.mark else 0
            line.mark = mark
        # Once one has gone silent, the others are not given as long.
        suspects = [line for line in lines if line.same_looks >= (1 if line.is_stale else _LOOKS * line.patience)]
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
        self._connect, self._pause, self._lease, self._contact = connect, pause, lease, contact
        self._marks = {line: line.mark for line in suspects}
        self._own: WatchedConnection | None = None
        self._give_up = time.monotonic() + _PROBE_SECONDS + 2 * pause

    def is_over(self) -> bool:
        if time.monotonic() < self._give_up:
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
        for line in self._marks:
            line.same_looks = 1 - _LOOKS if line.is_stale else 0
        self._own, self._give_up = None, 0

    def _judge(self, raw: Any) -> None:
        def is_busy(line: WatchedConnection) -> bool:
            return bool(last_result(raw.cursor(), _ASK.format("1", line.work(self._lease))))

        idle = [line for line in self._marks if not is_busy(line)]
        if idle:
            unpatched("time", "sleep")(self._pause)  # a statement or its reply may be on its way
        for line in idle:
            if is_busy(line) or line.waiting_mark() != self._marks[line]:
                continue
            if not line.is_stale:
                self._contact.silences += 1
            line.was_cut = True
            try:
                last_result(raw.cursor(), _ASK.format("pg_terminate_backend(pid)", line.session()))
            finally:
                line.cut()
