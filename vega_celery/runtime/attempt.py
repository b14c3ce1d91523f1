"""One attempt at a task's body, and what is recorded about the attempt while it runs."""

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
from vega_celery.runtime.attempt_log import AttemptLog
from vega_celery.runtime.cancel_signal import CancelWatch, Signal
from vega_celery.runtime.context import Context
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.spellings import Text
from vega_celery.runtime.state_log import StateLog
from vega_celery.runtime.tracked import Tracked
from vega_celery.store import claims, stopwatch
from vega_celery.store.claims import Claim
from vega_celery.store.reads import task_reads

_PROGRESS_SECONDS = 0.2
_MAX_PROGRESS_BYTES = 64 << 10
CUSTOM_STATE = "celery_state"
"""The name, among the extra fields of progress, of the state that `update_state` was given."""


def exceptions_behind(error: BaseException | None) -> Iterator[BaseException]:
    """The exception, then the chain of exceptions that caused it or were being handled when it was raised."""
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
        """Records that the task was started while the exception `handling` was being handled."""
        self._started.append((handling, task_id))

    def clean_up_for(self, error: BaseException | None) -> tuple[str, ...]:
        """The ids of the tasks that are clean-up, given that `error` has ended the block."""
        fatal = {id(exception) for exception in exceptions_behind(error)}
        return tuple(
            task_id
            for handling, task_id in self._started
            if any(id(exception) in fatal for exception in exceptions_behind(handling))
        )


class Attempt(Context):
    """One execution of a tracked task's body, under one claim."""

    def __init__(self, runtime: Runtime, task: Tracked, claim: Claim, watch: CancelWatch) -> None:
        self.runtime = runtime
        self.task = task
        self.claim = claim
        self.id = claim.id
        self.attempt = claim.attempt
        self.run = claim.run or claim.id  # the ids of the body's calls are made from this
        self.signal = Signal(lambda: watch.reason(claim.id))
        self.serializer: str = task.serializer
        self.continues = False  # the task has links, a chain or a chord
        self.in_body = False
        self.is_over = False
        self.retry: Draft | None = None
        self.last_state: tuple[str, Any] | None = None  # the state and meta of the latest `update_state`
        self.state_log: StateLog | None = None
        self.log: AttemptLog | None = None  # set as the body begins, under `vega_log_level`
        self.fed: list[Any] = []  # the first argument, if it came through the database
        # By a task's id, the name of the call that returned the task. Every attempt gives a call the same name.
        self.call_by_task_id: dict[str, Text] = {}
        self._call_counters: dict[str, Iterator[int]] = {}  # by the digest of a call
        self._progress: tuple[Any, ...] | None = None
        self._progress_write_is_scheduled = False
        self._progress_written_at = 0.0
        self._write_lock = stopwatch.Lock()

    @cached_property
    def meta(self) -> Any:
        return None if self.claim.meta is None else loads(self.claim.meta)

    @property
    def idempotency_key(self) -> str:
        return self.claim.key_for("")

    @cached_property
    def unwinding(self) -> Unwinding:
        return Unwinding()

    def name_call(self, *parts: bytes) -> str:
        """Names a call by what it asks for, and by how often this body has asked for the same."""
        digest = hashlib.sha256(b"\0".join(parts)).hexdigest()
        # `setdefault` and `next` are each atomic, so two threads of the body never get the same number.
        number = next(self._call_counters.setdefault(digest, count(1)))
        return f"{digest}#{number}"

    def progress(
        self, done: float | None, total: float | None = None, message: str | None = None, **extra: Any
    ) -> None:
        self.report_progress((done, total, message, extra))

    def update_state(self, state: str | None, meta: Any) -> None:
        """Records a call of Celery's `update_state`, which also shows as progress."""
        self.last_state = (state or states.STARTED, meta)
        self.log_state(*self.last_state)
        info = {str(name): value for name, value in meta.items()} if isinstance(meta, dict) else {}
        done = next((info[name] for name in ("done", "current") if name in info), None)
        if state not in states.READY_STATES:
            info[CUSTOM_STATE] = state or states.STARTED
        self.report_progress((done, info.get("total"), info.get("message", state), info))

    def log_state(self, state: str, meta: Any, raised: BaseException | None = None) -> None:
        """Adds an entry to the state log in memory. A later attempt continues the log of the earlier attempts."""
        if self.state_log is None:
            stored = None
            if self.attempt > 1 or self.claim.parks:
                read = partial(task_reads.states, self.runtime.database, self.claim.id)
                stored = through_outage(read, in_body=self.in_body)
            self.state_log = StateLog(stored)
        self.state_log.add(self.attempt, str(state), meta, self.serializer, raised)

    def write_states(self, **other_columns: bytes) -> None:
        """Writes the state log to the row, along with `other_columns`.

        Writes take turns, or the background thread could overwrite the final log with an older log.
        """
        with self._write_lock:
            logged = {} if self.state_log is None else {"states": self.state_log.stored()}
            claims.write(self.runtime.database, self.claim, **logged, **other_columns)

    def report_progress(self, progress: tuple[Any, Any, Any, dict[str, Any]]) -> None:
        """Keeps the latest `(done, total, message, extra)`. The background thread writes it, at a limited rate."""
        self._progress = progress
        if not self._progress_write_is_scheduled:
            self._progress_write_is_scheduled = True
            wait = self._progress_written_at + _PROGRESS_SECONDS - time.monotonic()
            background.call_later(max(wait, 0.01), self._write_progress)

    def stored_progress(self) -> bytes | None:
        """The latest progress as JSON. If that is too large or cannot be made, the extra fields are left out."""
        if self._progress is None:
            return None
        done, total, message, extra = self._progress
        try:
            stored = json.dumps([done, total, message, extra], default=safe_repr)
        except (TypeError, ValueError, RuntimeError):
            stored = None
        if stored is None or len(stored) > _MAX_PROGRESS_BYTES:
            short_message = str(message)[:1000] if message else message
            stored = json.dumps([done, total, short_message, {}], default=safe_repr)
        return stored.encode()

    def _write_progress(self) -> None:
        self._progress_write_is_scheduled = False
        self._progress_written_at = time.monotonic()
        if self.in_body:
            self.write_states(progress=self.stored_progress() or b"")
