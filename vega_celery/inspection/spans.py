"""Turns a task's history into the stretches of time that it spent in each state."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial

from vega_celery.handles.views import to_datetime
from vega_celery.inspection import fleet
from vega_celery.lifecycle.events import ATTEMPT_DROPPED, BACKUP_STARTED, NEXT_ATTEMPT_REASONS, Detail
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import ACTIVE, FINAL, State
from vega_celery.runtime.core import Runtime
from vega_celery.store import workers
from vega_celery.store.reads import causes
from vega_celery.store.reads.task_reads import Found

_MOST_EVENTS = 10_000


@dataclass(frozen=True)
class Span:
    """The time that a task was in one state, or that a backup ran beside its attempt."""

    state: State
    attempt: int
    """A wait has the number of the attempt that it leads to."""
    start: datetime
    end: datetime
    is_backup: bool = False
    is_woken: bool = False
    """A workflow runs on after a park, in the same attempt."""
    is_lost: bool = False
    """The rest of an attempt that was lost, from when its worker was last heard from."""
    worker: str | None = None
    """The worker on which it was lost, if that is known."""
    error: str | None = None
    """The exception for which the attempt asked for a retry."""
    key: str | None = None
    """The key that it waited for."""
    holder_id: str | None = None
    """A task that held the key when the wait began."""

    @property
    def begins_attempt(self) -> bool:
        return self.state is State.RUNNING and not self.is_woken and not self.is_lost

    @property
    def is_notable(self) -> bool:
        return self.is_lost or self.error is not None or self.key is not None

    @property
    def seconds(self) -> float:
        return (self.end - self.start).total_seconds()


def load(runtime: Runtime, tasks: Collection[Snapshot], now: datetime) -> dict[str, list[Span]]:
    """By task id. A task that was reused has none."""
    events = defaultdict(list)
    for event in causes.latest_changes(runtime.database, [task.id for task in tasks], _MOST_EVENTS):
        events[event.task_id].append(event)
    silences = _silences(runtime, [task for task in tasks if task.state in ACTIVE], now)
    return {
        task.id: sorted(_spans(events[task.id], silences.get(task.id), now), key=lambda it: (it.is_backup, it.start))
        for task in tasks
    }


def _silences(runtime: Runtime, running: list[Snapshot], now: datetime) -> dict[str, Detail]:
    """What will be recorded of each attempt whose worker has lost its lease, and that has not been recovered yet."""
    if not running:
        return {}
    rows = causes.internal_columns(runtime.database, [task.id for task in running])
    silent = {row.worker_id for row in rows.values()} - {None, *(worker.id for worker in fleet.workers(runtime))}
    heard = runtime.database.run(partial(workers.last_heard, ids=silent)) if silent else {}
    return {
        task.id: Detail(lost_on=task.worker, silent_for=now.timestamp() - heard.get(rows[task.id].worker_id, 0))
        for task in running
        if task.id in rows and rows[task.id].worker_id in silent
    }


def _spans(events: list[Found], silence: Detail | None, now: datetime) -> Iterator[Span]:
    current: Span | None = None
    backup: Span | None = None
    last_run = None  # the attempt that ran last
    is_new_attempt_due = False
    for event in events:
        at, detail = to_datetime(event.at), Detail.load(event.detail)
        if event.what == BACKUP_STARTED:
            backup = Span(State.RUNNING, event.attempt, at, now, is_backup=True)
            continue
        # The history does not say which of two attempts was dropped, so a backup's span is the time that both ran.
        if backup is not None and event.what not in ACTIVE:
            yield replace(backup, end=at)
            backup = None
        if event.what == ATTEMPT_DROPPED:
            continue
        if current is not None and current.state in ACTIVE:
            is_lost = detail.lost_on is not None or event.reason == "recovered"
            yield from _ended(replace(current, end=at, error=detail.error), detail if is_lost else None)
        elif current is not None and at > current.start:
            yield replace(current, end=at)
        is_new_attempt_due = event.what not in ACTIVE and (
            is_new_attempt_due or not event.attempt or event.reason in NEXT_ATTEMPT_REASONS
        )
        current = None
        if event.what not in FINAL:
            attempt = event.attempt + is_new_attempt_due
            current = Span(State(event.what), attempt, at, now, key=detail.key, holder_id=detail.holder_id)
        if current is not None and current.state is State.RUNNING:
            current = replace(current, is_woken=event.attempt == last_run)
            last_run = event.attempt
    if current is not None:
        yield from _ended(current, silence if current.state in ACTIVE else None)
    if backup is not None:
        yield backup


def _ended(span: Span, loss: Detail | None) -> list[Span]:
    if loss is None:
        return [span]
    # Code for schema 0001 records nothing of a loss, so there the whole attempt is in doubt.
    silent_for = span.seconds if loss.lost_on is None else min(loss.silent_for or 0, span.seconds)
    heard_at = span.end - timedelta(seconds=silent_for)
    return [replace(span, end=heard_at), replace(span, start=heard_at, is_lost=True, worker=loss.lost_on)]
