"""The threads of upkeep: each repeats a job, and an error in one job does not stop the other jobs.

The jobs have threads of their own because Celery's timer stalls behind a solo task and during a warm shutdown.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar, cast

from celery import signals
from celery.platforms import EX_FAILURE
from celery.worker import state

from vega_celery.store.connections.errors import Meaning, is_outage, meaning
from vega_celery.store.connections.forking import ForkGate

T = TypeVar("T")

logger = logging.getLogger("vega_celery")

_COMPLAIN_EVERY = 30

# A pool process that is forked while upkeep holds a library's lock would wait for that lock for ever, so a fork waits
# for running jobs. A job that takes longer than `patience` is waiting for a server, and holds no such lock. Gates shut
# in the reverse of this order, so the heartbeat goes on while a fork waits for the other jobs.
HEARTBEAT_GATE = ForkGate(patience=1)
_FORK_GATE = ForkGate(patience=1)


Job = Callable[[], float | None]
"""A job returns the seconds until it is to run again, or None to wait until its `wanted` event is set."""


class _Thread(NamedTuple):
    thread: threading.Thread
    wanted: threading.Event
    is_waited_for: bool


class Threads:
    def __init__(self, rest_after_error: float) -> None:
        self._rest_after_error = rest_after_error
        self._threads: list[_Thread] = []
        self._stopping = threading.Event()
        self._complained_at: dict[type, float] = {}
        self._is_halted = False

    def start(
        self, name: str, job: Job, wanted: threading.Event | None = None, gate: ForkGate | None = _FORK_GATE
    ) -> None:
        """Starts a thread that repeats `job`.

        Setting `wanted` runs the job at once. With no `gate`, neither a fork nor `stop` waits for the job.
        """
        wanted = wanted or threading.Event()
        thread = threading.Thread(target=self._repeat, args=(job, wanted, gate), name=name, daemon=True)
        thread.start()
        self._threads.append(_Thread(thread, wanted, is_waited_for=gate is not None))

    def stop(self, patience: float) -> None:
        """Ends the threads. A job that is blocked for more than `patience` seconds is still running afterwards."""
        self._stopping.set()
        threads = list(self._threads)
        until = time.monotonic() + patience
        for entry in threads:
            entry.wanted.set()
        for entry in threads:
            if entry.is_waited_for:
                entry.thread.join(max(0.0, until - time.monotonic()))

    def guarded(self, job: Callable[[], T | None], otherwise: T | None = None) -> T | None:
        """Returns what `job` returns. If the job raises, logs the error and returns `otherwise`."""
        try:
            return job()
        except Exception as error:
            self.complain(error)
            return otherwise

    def complain(self, error: Exception, may_halt: bool = False) -> None:
        """Logs an error, at most once in a while for each type, or halts a worker that cannot use its database.

        Pass `may_halt` only for an error that surely came from the store, and not from an errback, say.
        """
        cause = getattr(error, "orig", error)
        if may_halt and meaning(error) is Meaning.OF_THE_PROCESS:
            self._halt(cause)
        elif time.monotonic() - self._complained_at.get(type(error), float("-inf")) > _COMPLAIN_EVERY:
            self._complained_at[type(error)] = time.monotonic()
            if is_outage(error):
                logger.warning("Upkeep cannot reach the database: %s", cause)
            else:
                logger.error("Upkeep failed, and goes on", exc_info=error)

    def _repeat(self, job: Job, wanted: threading.Event, gate: ForkGate | None) -> None:
        while True:
            wanted.clear()
            if self._stopping.is_set():
                return
            with gate.passage() if gate else nullcontext():
                rest = self.guarded(job, otherwise=self._rest_after_error)
            wanted.wait(rest)

    def _halt(self, cause: object) -> None:
        if not self._is_halted:
            self._is_halted = True
            logger.critical("The worker stops, since it cannot use its database: %s", cause)
            signals.worker_shutdown.connect(_exit_with_failure)  # the last receiver, so the others have had their turn
            cast(Any, state).should_stop = EX_FAILURE  # a warm shutdown, as Celery's own signal handlers ask for one


def _exit_with_failure(**_: Any) -> None:
    """`app.worker_main()` drops the worker's exit code."""
    raise SystemExit(EX_FAILURE)
