"""One attempt at a task's body, and what is noted about it while it runs."""

import hashlib
import json
import time
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import count
from typing import Any

from celery import states
from kombu.utils.encoding import safe_repr
from kombu.utils.json import loads

from vega_celery.lifecycle.drafts import Draft
from vega_celery.runtime import background
from vega_celery.runtime.cancel_signal import CancelWatch, Signal
from vega_celery.runtime.context import Context
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.state_log import StateLog
from vega_celery.store import claims, stopwatch
from vega_celery.store.claims import Claim
from vega_celery.store.reads import task_reads

_PROGRESS_SECONDS = 0.2
_MAX_PROGRESS_BYTES = 64 << 10
CUSTOM_STATE = "celery_state"
"""Where `update_state` keeps its state among the extra fields of progress."""


def exceptions_behind(error: BaseException | None) -> Iterator[BaseException]:
    """The exception, and those that were being handled when it was raised."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


class Unwinding:
    """Tasks started while an exception was being handled. They are clean-up if that exception ends the block."""

    def __init__(self) -> None:
        self._started: list[tuple[BaseException, str]] = []

    def note(self, handling: BaseException, task_id: str) -> None:
        self._started.append((handling, task_id))

    def clean_up_for(self, error: BaseException | None) -> tuple[str, ...]:
        fatal = {id(it) for it in exceptions_behind(error)}
        return tuple(
            task_id for handling, task_id in self._started if any(id(it) in fatal for it in exceptions_behind(handling))
        )


class Attempt(Context):
    """One run of a tracked task's body."""

    def __init__(self, runtime: Runtime, task: Any, claim: Claim, watch: CancelWatch) -> None:
        self.runtime, self.task, self.claim = runtime, task, claim
        self.id, self.attempt = claim.id, claim.attempt
        self.run = claim.run or claim.id  # what the ids of its calls are made from
        self.signal = Signal(lambda: watch.reason(claim.id))
        self.serializer: str = task.serializer
        self.continues = False  # it has links, a chain or a chord
        self.in_body = self.is_over = False
        self.retry: Draft | None = None
        self.set_state: tuple[str, Any] | None = None  # by its latest `update_state`, with the meta
        self.state_log: StateLog | None = None
        self.fed: list[Any] = []  # the first argument, if it came through the database
        self.call_of: dict[str, str] = {}  # by task: the call that gave it, which every run of the body names alike
        self._calls: dict[str, Iterator[int]] = {}
        self._progress: tuple[Any, ...] | None = None
        self._progress_is_due = False
        self._progress_written_at = 0.0
        self._writing = stopwatch.Lock()

    @cached_property
    def meta(self) -> Any:
        return None if self.claim.meta is None else loads(self.claim.meta)

    @cached_property
    def unwinding(self) -> Unwinding:
        return Unwinding()

    def name_call(self, *parts: bytes) -> str:
        """Names a call by what it asks for, and by how often this body has asked for the same."""
        digest = hashlib.sha256(b"\0".join(parts)).hexdigest()
        return f"{digest}#{next(self._calls.setdefault(digest, count(1)))}"  # atomic among the body's threads

    def progress(
        self, done: float | None, total: float | None = None, message: str | None = None, **extra: Any
    ) -> None:
        self.report_progress((done, total, message, extra))

    def update_state(self, state: str | None, meta: Any) -> None:
        """Celery's, which also shows as progress."""
        self.set_state = (state or states.STARTED, meta)
        self.log_state(*self.set_state)
        info = {str(name): value for name, value in meta.items()} if isinstance(meta, dict) else {}
        done = next((info[name] for name in ("done", "current") if name in info), None)
        if state not in states.READY_STATES:
            info[CUSTOM_STATE] = state or states.STARTED
        self.report_progress((done, info.get("total"), info.get("message", state), info))

    def log_state(self, state: str, meta: Any, raised: BaseException | None = None) -> None:
        if self.state_log is None:
            read = partial(task_reads.states, self.runtime.database, self.claim.id)
            self.state_log = StateLog(through_outage(read, in_body=self.in_body) if self.attempt > 1 else None)
        self.state_log.add(self.attempt, str(state), meta, self.serializer, raised)

    def write_states(self, **more: bytes) -> None:
        """One at a time, or the background thread could put an older log over the last."""
        with self._writing:
            logged = {} if self.state_log is None else {"states": self.state_log.stored()}
            claims.write(self.runtime.database, self.claim, **logged, **more)

    def report_progress(self, progress: tuple[Any, Any, Any, dict[str, Any]]) -> None:
        self._progress = progress
        if not self._progress_is_due:
            self._progress_is_due = True
            wait = self._progress_written_at + _PROGRESS_SECONDS - time.monotonic()
            background.call_later(max(wait, 0.01), self._write_progress)

    def stored_progress(self) -> bytes | None:
        if self._progress is None:
            return None
        done, total, message, extra = self._progress
        try:
            stored = json.dumps([done, total, message, extra], default=safe_repr)
        except (TypeError, ValueError, RuntimeError):
            stored = None
        if stored is None or len(stored) > _MAX_PROGRESS_BYTES:
            stored = json.dumps([done, total, message and str(message)[:1000], {}], default=safe_repr)
        return stored.encode()

    def _write_progress(self) -> None:
        self._progress_is_due, self._progress_written_at = False, time.monotonic()
        if self.in_body:
            self.write_states(progress=self.stored_progress() or b"")
