"""One thread in each process that wakes the callers who wait for tasks.

It listens where PostgreSQL can notify. It also polls, for all its waiters at once. Whoever is woken reads its own row,
so a needless wake-up is harmless, and each waiter still looks now and then by itself, so a missed one is too.
"""

import logging
import math
import selectors
import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from vega_celery.lifecycle.waits import Wanted
from vega_celery.runtime.waiting import LONGEST_PAUSE, pause_after
from vega_celery.store.connections.forking import at_fork
from vega_celery.store.database import Database
from vega_celery.store.notifications import Listener, Seen

logger = logging.getLogger("vega_celery")

_IDLE_SECONDS = 3.0  # then the connection is closed. `DROP DATABASE` waits for 5.
_REST_SECONDS = 1.0  # after an error
_POLL_SHARE = 0.04  # of a core. Polls for many waiters are spaced out to take no more, up to the longest gap.
_LONGEST_GAP = 2.0


@dataclass(eq=False)
class Sleeper:
    task_id: str
    wanted: Wanted
    wake: Callable[[], object]
    since: float = field(default_factory=time.monotonic)
    seen: Seen | None = None
    version: object = None  # at the last poll

    @property
    def is_covered(self) -> bool:
        """Whether the waker knows the task's row, and will tell when that changes."""
        seen = self.seen
        return seen is not None and not seen.has_ended


class Waker:
    def __init__(self, database: Database) -> None:
        self.listener = Listener(database)
        self._lock = threading.RLock()  # a collected generator removes its sleeper, on any thread
        self._sleepers: set[Sleeper] = set()
        self._new: set[Sleeper] = set()
        self._by_seq: dict[int, set[Sleeper]] = {}
        self._bell: socket.socket | None = None  # while the thread runs: a byte sent here wakes it
        self._idle_from = 0.0

    def __len__(self) -> int:
        return len(self._sleepers)

    def add(self, sleeper: Sleeper) -> None:
        with self._lock:
            self._sleepers.add(sleeper)
            self._new.add(sleeper)
            if self._bell is None:
                self._start()
            elif len(self._new) == 1:
                with suppress(BlockingIOError):
                    self._bell.send(b"!")

    def remove(self, sleeper: Sleeper) -> None:
        with self._lock:
            self._sleepers.discard(sleeper)
            self._new.discard(sleeper)
            self._note(sleeper, None)
            self._idle_from = time.monotonic()

    def _start(self) -> None:
        with suppress(RuntimeError, OSError):  # Python is exiting, or out of descriptors, so waiters poll by themselves
            bell, ear = socket.socketpair()
            bell.setblocking(False)
            threading.Thread(target=self._run, args=[bell, ear], name="vega-waker", daemon=True).start()
            self._bell = bell

    def _run(self, bell: socket.socket, ear: socket.socket) -> None:
        polls_at = time.monotonic() + LONGEST_PAUSE
        with bell, ear:
            while not self._stops():
                try:
                    polls_at = self._round(ear, polls_at)
                except Exception as error:
                    logger.debug("Waiters poll by themselves for now: %r", error)
                    self._uncover_all()
                    time.sleep(_REST_SECONDS)

    def _stops(self) -> bool:
        with self._lock:
            if self._sleepers or time.monotonic() < self._idle_from + _IDLE_SECONDS:
                return False
            self._bell = None
            self.listener.close()
            return True

    def _round(self, ear: socket.socket, polls_at: float) -> float:
        """Reads the rows of the new sleepers, or of all if that is due, and sleeps. Returns when to read all again."""
        cpu = time.thread_time()
        is_due = time.monotonic() >= polls_at
        with self._lock:
            sleepers = list(self._sleepers if is_due else self._new)
            self._new.clear()
        for wanted in Wanted:
            self._poll([sleeper for sleeper in sleepers if sleeper.wanted is wanted], wanted)
        now = time.monotonic()
        unheard = (it.since for it in sleepers if (seen := it.seen) and not (seen.has_ended or seen.will_notify))
        least = min((time.thread_time() - cpu) / _POLL_SHARE, _LONGEST_GAP)
        pause = max(pause_after(now - max(unheard, default=-math.inf)), least)
        polls_at = now + pause if is_due else min(polls_at, now + pause)
        self._wake_notified(is_readable=False)
        self._wake_notified(self._sleep(ear, polls_at - now))
        return polls_at

    def _poll(self, sleepers: Collection[Sleeper], wanted: Wanted) -> None:
        if not sleepers:
            return
        marks = not all(seen and (seen.will_notify or seen.has_ended) for seen in (it.seen for it in sleepers))
        found = self.listener.progress_of({sleeper.task_id for sleeper in sleepers}, wanted, marks)
        for sleeper in sleepers:
            seen = found.get(sleeper.task_id)
            with self._lock:
                if sleeper in self._sleepers:
                    self._note(sleeper, seen)
            version = seen.version if seen else "no row"
            if version != sleeper.version:
                sleeper.version = version
                sleeper.wake()

    def _note(self, sleeper: Sleeper, seen: Seen | None) -> None:
        if sleeper.seen is not None:
            others = self._by_seq[sleeper.seen.seq]
            others.discard(sleeper)
            if not others:
                del self._by_seq[sleeper.seen.seq]
        sleeper.seen = seen
        if seen is not None:
            self._by_seq.setdefault(seen.seq, set()).add(sleeper)

    def _sleep(self, ear: socket.socket, seconds: float) -> bool:
        """Returns whether the listener has something to read."""
        listening = self.listener.socket
        with selectors.DefaultSelector() as selector:
            selector.register(ear, selectors.EVENT_READ)
            if listening is not None:
                selector.register(listening, selectors.EVENT_READ)
            ready = [key.fileobj for key, _ in selector.select(seconds)]
        if ear in ready:
            ear.recv(4096)
        return listening in ready

    def _wake_notified(self, is_readable: bool) -> None:
        for seq in self.listener.heard(is_readable):
            for sleeper in list(self._by_seq.get(seq, ())):
                sleeper.wake()

    def _uncover_all(self) -> None:
        with self._lock:
            for sleeper in list(self._sleepers):
                if sleeper.is_covered:
                    self._note(sleeper, None)
                    sleeper.wake()


_wakers: "weakref.WeakKeyDictionary[Database, Waker]" = weakref.WeakKeyDictionary()
at_fork(after_in_child=_wakers.clear)


def of(database: Database) -> Waker:
    waker = _wakers.get(database)
    return _wakers.setdefault(database, Waker(database)) if waker is None else waker
