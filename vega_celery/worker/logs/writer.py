"""Writes the logs of a process's attempts in batches, from a thread that does nothing else."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from celery import signals
from celery.exceptions import SoftTimeLimitExceeded

from vega_celery.lifecycle.logs import Line
from vega_celery.runtime.attempt_log import AttemptLog
from vega_celery.runtime.outages import through_outage
from vega_celery.store import logs, stopwatch
from vega_celery.store.connections.forking import at_fork
from vega_celery.store.database import Database

logger = logging.getLogger("vega_celery")

_PERIOD = 0.25
_OUTCOME_PATIENCE = 1.0
_EXIT_PATIENCE = 5.0
_BATCH_BYTES = 1 << 20
_BACKLOG_BYTES = 16 << 20  # of attempts that end during one slow round. Those that run hold an excerpt each.
_BYTES_OF_A_LOG = 2 << 10  # what one costs in memory besides its lines


class Writer:
    """Each round writes all that waits. A temporary store gets no thread: its lines are written as the body ends."""

    _thread: threading.Thread | None
    _round_began: float | None
    _was_slow: bool  # the last round that wrote
    _has_warned: bool

    def __init__(self) -> None:
        self._reset()
        at_fork(after_in_child=self._reset)

    def open(self, log: AttemptLog) -> None:
        if self._thread is None and not log.database.is_temporary:
            self._start()

    def add(self, log: AttemptLog, line: Line) -> None:
        log.add(line)
        if not log.database.is_temporary:
            self._unwritten[log] = True  # after the line, since a round takes the log out before it takes the lines

    def close(self, log: AttemptLog) -> None:
        log.close()
        if log.database.is_temporary:
            _write([log])
        elif log in self._unwritten:
            self._backlog += _weight(log)
            if self._backlog > _BACKLOG_BYTES and self._is_behind():
                self._unwritten.pop(log, None)
                self._warn_of_loss()

    def catch_up(self, ended: list[AttemptLog]) -> None:
        """Waits briefly for these logs to be written, unless the database has shown itself to be slow."""
        if any(log.has_lines and not log.database.is_temporary for log in ended) and not self._is_behind():
            with suppress(SoftTimeLimitExceeded):  # the body has ended
                self._wait_for_round(_OUTCOME_PATIENCE)

    def _is_behind(self) -> bool:
        return self._was_slow or self._is_slow()

    def _is_slow(self) -> bool:
        began = self._round_began
        return began is not None and time.monotonic() - began >= _OUTCOME_PATIENCE

    def _start(self) -> None:
        with self._starting:
            if self._thread is not None:
                return
            thread = threading.Thread(target=self._work, name="vega-logs", daemon=True)
            with suppress(RuntimeError):  # the system has no thread to give, and the next attempt asks again
                thread.start()
                self._thread = thread
            for signal in (signals.worker_process_shutdown, signals.worker_shutdown):
                signal.connect(self._on_exit, weak=False, dispatch_uid=__name__)

    def _on_exit(self, **_: object) -> None:
        if self._thread is not None and not self._wait_for_round(_EXIT_PATIENCE):
            logger.warning("The database is slow, so this process exits with log lines unwritten")

    def _wait_for_round(self, patience: float) -> bool:
        """Waits for a round that begins after this call."""
        done = threading.Event()
        self._waiting.append(done)
        self._wake.set()
        return stopwatch.paused(done.wait)(patience)

    def _warn_of_loss(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("The database is slow, so the log lines of attempts that end now are dropped")

    def _work(self) -> None:
        while True:
            self._wake.wait(_PERIOD)
            self._wake.clear()
            self._round_began = time.monotonic()
            waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
            self._backlog, self._has_warned = 0, False
            for batch in self._batches():
                _write(batch)
                self._was_slow = self._is_slow()
            self._round_began = None
            for done in waiting:
                done.set()

    def _batches(self) -> Iterator[list[AttemptLog]]:
        by_database: dict[Database, list[AttemptLog]] = {}
        for log in self._unwritten.copy():
            if self._unwritten.pop(log, False):
                by_database.setdefault(log.database, []).append(log)
        for unwritten in by_database.values():
            while unwritten:
                batch, weight = [], 0
                while unwritten and weight < _BATCH_BYTES:
                    batch.append(unwritten.pop())
                    weight += _weight(batch[-1])
                yield batch

    def _reset(self) -> None:
        self._thread = self._round_began = None
        self._starting = threading.Lock()
        self._wake = threading.Event()
        self._waiting: deque[threading.Event] = deque()
        self._unwritten: dict[AttemptLog, bool] = {}
        self._backlog = 0
        self._was_slow = self._has_warned = False


def _weight(log: AttemptLog) -> int:
    return log.size + _BYTES_OF_A_LOG


def _write(batch: list[AttemptLog]) -> None:
    """Writes logs of one store in one transaction. It waits out an outage, and any other error loses the lines."""
    parts = {log: part for log in batch if (part := log.take()) is not None}
    if not parts:
        return
    try:
        through_outage(partial(logs.append, batch[0].database, list(parts.values())))
    except Exception as error:
        # A statement's own error would quote the lines.
        logger.warning("Log lines cannot be stored, and are left out: %r", getattr(error, "orig", error))
        for log, part in parts.items():
            log.note_lost(part)


writer = Writer()
