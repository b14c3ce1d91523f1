"""The clauses of `vega why` for a task that waits for its queue: in the broker, or held back by flow control."""

from datetime import datetime
from functools import cached_property, partial

from vega_celery.inspection import fleet, phrases
from vega_celery.inspection.flow import rooms, throttle_of
from vega_celery.inspection.subjects import Clause, Subject, cut, in_parentheses
from vega_celery.lifecycle import timers
from vega_celery.lifecycle.flow import NO_KEY, HeldBy
from vega_celery.lifecycle.sending import IN_OUTBOX
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.timers import Timer
from vega_celery.runtime.core import Runtime
from vega_celery.store import apps
from vega_celery.store.flow import pauses
from vega_celery.store.reads import flow


class QueueReader:
    def __init__(self, runtime: Runtime, now: datetime) -> None:
        self._runtime = runtime
        self._database = runtime.database
        self._now = now

    @cached_property
    def workers(self) -> list[fleet.Worker]:
        return fleet.workers(self._runtime)

    @cached_property
    def paused(self) -> dict[str, float]:
        """By each paused queue, when it was paused."""
        return pauses.since(self._database)

    @cached_property
    def _app_ids(self) -> dict[str, set[str]]:
        return self._database.run(partial(apps.ids_by_app, lease=self._database.lease))

    def queued(self, subject: Subject) -> Clause:
        task = subject.task
        again, queue, serving = _again(subject), _queue(task), self._serving(subject)
        stopped = self._stopped(subject)
        if due := not_due(task, self._now):
            return Clause(f"{due}{again}, in {queue}{stopped}" if stopped else f"{due}{again}")
        if stopped:
            return Clause(f"waits{again} in {queue}{stopped}")
        if subject.row.sent_at == IN_OUTBOX or timers.of(subject.row) is Timer.DUE:
            return Clause(f"waits{again} for a worker to send its message to {queue}")
        if holder := next((worker for worker in serving if worker.id == subject.row.worker_id), None):
            return Clause(f"waits{again} for a free slot on {holder.hostname}, which has its message")
        return Clause(f"waits{again} its turn in {queue}, served by {phrases.counted(len(serving), 'live worker')}")

    def _serving(self, subject: Subject) -> list[fleet.Worker]:
        queue, app = subject.task.queue, subject.row.app
        in_queue = (worker for worker in self.workers if queue is None or queue in worker.queues)
        return [it for it in in_queue if not app or it.app in (None, app) or app in self._app_ids.get(it.app or "", ())]

    def _stopped(self, subject: Subject) -> str:
        """The words after the name of a queue in which no task can begin. Empty for any other queue."""
        task, reasons = subject.task, []
        if task.queue in self.paused:
            reasons.append(f"which was paused {phrases.span(self._now.timestamp() - self.paused[task.queue])} ago")
        if not self._serving(subject):
            reasons.append("which no live worker serves")
        return f", {' and '.join(reasons)}" if reasons else ""

    def held_back(self, subject: Subject, by: HeldBy) -> Clause:
        task = subject.task
        keys = (task.fair_key or NO_KEY, task.throttle_key or NO_KEY)
        ahead = flow.ahead(self._database, by, subject.row.seq, task.queue or "", *keys)
        others = f"{phrases.counted(ahead.other_keys, 'other fair key')} waiting" if ahead.other_keys else None
        place = in_parentheses([_ahead(ahead.tasks), others])
        held, queue, stopped = f"is held back{_again(subject)}", _queue(task), self._stopped(subject)
        if by is HeldBy.PAUSE:
            return Clause(f"{held} in {queue}{stopped}{place}")
        if by is HeldBy.THROTTLE:
            throttle = throttle_of(subject.row, task.throttle_key or NO_KEY, task.queue)
            (room_at,) = rooms(self._database, [throttle], self._now.timestamp())
            words = f'{held} by its throttle of {task.throttle} for the key "{cut(throttle.key)}"'
            words += f", which has room {phrases.room(room_at, self._now)}{place}"
            return Clause(f"{words}, in {queue}{stopped}" if stopped else words)
        if task.fair_key:
            return Clause(f'{held} until the turn of its fair key "{cut(task.fair_key)}" in {queue}{stopped}{place}')
        released = "waits for a worker to release it" if stopped else "is about to be released"
        return Clause(f"{released}{_again(subject)} to {queue}{stopped}{place}")


def not_due(task: Snapshot, now: datetime) -> str | None:
    """The words for a task whose due time is still ahead, else None."""
    if task.due_at is None or task.due_at <= now:
        return None
    return f"is not due for another {phrases.span((task.due_at - now).total_seconds())}"


def _again(subject: Subject) -> str:
    """What a task that has run before waits to do."""
    if subject.row.is_waking:
        return " (to go on)"
    return f" (for attempt {subject.task.attempt + 1})" if subject.task.attempt else ""


def _queue(task: Snapshot) -> str:
    return "a queue that its exchange chooses" if task.queue is None else f'the queue "{task.queue}"'


def _ahead(tasks: int) -> str:
    if tasks >= flow.MOST_COUNTED:
        return f"{flow.MOST_COUNTED:,} or more ahead"
    return f"about {tasks:,} ahead" if tasks else "none ahead"
