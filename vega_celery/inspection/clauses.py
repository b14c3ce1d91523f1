"""What can be said of one task, and which task that points to next. The words hold users' text as it is."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from vega_celery.inspection import fleet, lookup, phrases
from vega_celery.lifecycle import timers
from vega_celery.lifecycle.drafts import Kind, Phase, Plan, Role
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.sending import IN_OUTBOX
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.lifecycle.timers import Timer
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import causes
from vega_celery.store.reads.task_reads import Found

_LONGEST = 200


@dataclass(frozen=True)
class Clause:
    """`words`, then a mention of the task `about`, then `after`."""

    words: str
    about: str | None = None
    after: str = ""
    leads_on: bool = True
    for_key: bool = False
    """`about` matters as the holder of a key."""


@dataclass(frozen=True)
class Subject:
    task: Snapshot
    row: Found

    @property
    def title(self) -> str:
        return _cut(self.task.name) + (f' "{_cut(self.task.label)}"' if self.task.label else "")

    @property
    def plan(self) -> Plan:
        return Plan.load(self.row.plan or "{}")

    @property
    def has_failed(self) -> bool:
        """As others count it."""
        return self.task.state is State.ERROR or self.row.reason is not None

    @property
    def aside(self) -> str:
        if self.has_failed and self.row.compensates and self.row.blockers:
            return f"; its compensation waits for {phrases.counted(self.row.blockers, 'task')} to stop"
        return ""


class Reader:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._database = runtime, runtime.database
        self._now = lookup.now(runtime)
        self._subjects: dict[str, Subject | None] = {}

    @cached_property
    def _workers(self) -> list[fleet.Worker]:
        return fleet.workers(self._runtime)

    def subject(self, task_id: str) -> Subject | None:
        while task_id not in self._subjects:
            found = lookup.snapshots(self._runtime, [task_id], brief=True)
            row = causes.workings(self._database, [task_id]).get(task_id)
            if not found or row is None:
                self._subjects[task_id] = None
            elif row.state == found[0].state:  # else it moved on between the reads
                self._subjects[task_id] = Subject(found[0], row)
        return self._subjects[task_id]

    def clause(self, it: Subject, for_key: bool) -> Clause:
        state = it.task.state
        if for_key and state.is_final and (wait := causes.awaited(self._database, it.task.id).get(WaitKind.RELEASE)):
            return Clause("has ended, but keeps the key until the end of ", wait.target_id)
        if it.row.reason is not None:
            cause = self._cancelled(it)
            return replace(cause, words=f"{self._despite(it)}was cancelled ({it.row.reason}) {cause.words}")
        return {
            State.IDLE: self._idle,
            State.PARKED_DEPS: self._parked,
            State.PARKED_COORDINATOR: self._in_line,
            State.QUEUED: self._queued,
            State.RUNNING: self._running,
            State.SUCCESS: self._succeeded,
            State.ERROR: self._failed,
        }[state](it)

    def _despite(self, it: Subject) -> str:
        if it.task.state is State.CANCELLING:
            return f"{self._running(it).words}, though it "
        if it.task.error is not None:
            return f"failed with {_cut(phrases.error(it.task.error))}, after it "
        return "succeeded without looking at its signal, after it " * (it.task.state is State.SUCCESS)

    def _cancelled(self, it: Subject) -> Clause:
        reason, cause_id, key = it.row.reason, it.row.cause_id, _cut(it.task.key or "")
        if reason == CancelReason.ABORT:
            other = "an exception in its block" if it.task.kind == Kind.SCOPE else "its expiry"
            return Clause(f"by a request to cancel it, or by {other}")
        if reason == CancelReason.QUEUE_CLEAR:
            return Clause(f'when the queue "{it.task.queue}" was cleared')
        if reason == CancelReason.DEP_FAILURE:
            return Clause("because it waited for ", cause_id)
        if reason == CancelReason.DEDUPE:
            return Clause("in favour of ", cause_id, f', which has the same key "{key}"', leads_on=False)
        if reason == CancelReason.PARENT:
            join = self.subject(cause_id)
            if join is None or not self._is_loser(it, join):
                return Clause("because of its ancestor ", cause_id)
            late = " at its deadline" * (not join.plan.cancel_rest)
            return Clause("because the join ", cause_id, f" was decided without it{late}", leads_on=False)
        if cause_id == it.task.id:
            return Clause(
                f"because {'the process that opened it went silent' if it.row.is_open else 'its block raised'}"
            )
        if it.row.is_open and not (key and (newer := self.subject(cause_id)) and newer.task.key == it.task.key):
            return Clause("because its block was left open by ", cause_id)
        return Clause("because the newer ", cause_id, f' took its place in line for the key "{key}"', leads_on=False)

    def _is_loser(self, it: Subject, join: Subject) -> bool:
        """Whether the join fired without it, whatever became of the join afterwards."""
        if not join.has_failed:
            return join.task.kind == Kind.JOIN
        if join.row.phase != Phase.DECIDED or not (join.plan.cancel_rest or join.plan.deadline is not None):
            return False
        times = causes.verdict_times(self._database, [it.task.id, join.task.id])
        return times.get(it.task.id, 0) < times.get(join.task.id, 0)

    def _failed(self, it: Subject) -> Clause:
        cause_id = it.row.cause_id
        cause = None if cause_id is None else self.subject(cause_id)
        is_decided_here = it.task.kind == Kind.JOIN and it.task.attempt == 0
        if cause is not None and is_decided_here:
            was_cut_short = (cause.row.reason, cause.row.cause_id) == (CancelReason.PARENT, it.task.id)
            if was_cut_short and it.plan.deadline is not None:
                return Clause("failed at its deadline, which came before the end of ", cause_id, leads_on=False)
            if cause.has_failed and cause.row.role != Role.THEN:
                return Clause(f"failed because of its branch {_branch(cause, it)}", cause_id)
        if cause is not None and cause.has_failed:
            return Clause("failed with the task whose result it waited for, ", cause_id)
        attempt = f" on attempt {it.task.attempt}" * (it.task.attempt > 1)
        return Clause(f"failed{attempt} with {_cut(phrases.error(it.task.error or Exception()))}")

    def _succeeded(self, it: Subject) -> Clause:
        task = it.task
        ago = phrases.span((self._now - (task.finished_at or self._now)).total_seconds())
        if task.resumed_from is not None and not task.attempt and it.row.phase is None:
            return Clause("succeeded with the result of the earlier ", task.resumed_from, leads_on=False)
        counts = f", with {task.counts.succeeded:,} of {_branches(it, task.counts.total)}" if task.counts else ""
        return Clause(f"succeeded {ago} ago" + f" on attempt {task.attempt}" * (task.attempt > 1) + counts)

    def _running(self, it: Subject) -> Clause:
        task = it.task
        if all(worker.id != it.row.worker_id for worker in self._workers):
            return Clause(f"waits for a live worker to recover it from {task.worker}, which has gone silent")
        took = phrases.span((self._now - (task.started_at or self._now)).total_seconds())
        notes = [f"attempt {task.attempt}" * (task.attempt > 1), task.progress and phrases.progress(task.progress)]
        return Clause(f"has been running on {task.worker} for {took}{_notes(notes)}")

    def _queued(self, it: Subject) -> Clause:
        task = it.task
        again = _notes([task.attempt and f"for attempt {task.attempt + 1}"])
        serving = [worker for worker in self._workers if task.queue is None or task.queue in worker.queues]
        queue = "a queue that its exchange chooses" if task.queue is None else f'the queue "{task.queue}"'
        if due := self._due(task):
            return Clause(f"{due}{again}" + f", in {queue}, which no live worker serves" * (not serving))
        if not serving:
            return Clause(f"waits{again} in {queue}, which no live worker serves")
        if it.row.sent_at == IN_OUTBOX or timers.of(it.row) is Timer.DUE:
            return Clause(f"waits{again} for a worker to send its message to {queue}")
        if holder := next((worker for worker in serving if worker.id == it.row.worker_id), None):
            return Clause(f"waits{again} for a free slot on {holder.hostname}, which has its message")
        return Clause(f"waits{again} its turn in {queue}, served by {phrases.counted(len(serving), 'live worker')}")

    def _in_line(self, it: Subject) -> Clause:
        key = it.task.key or ""
        holders = causes.holders(self._database, [key])
        ahead = causes.ahead_in_line(self._database, key, it.row.key_turn or 0)
        words = f'waits for the key "{_cut(key)}"' + f" behind {phrases.counted(ahead, 'other')}" * bool(ahead)
        if not holders:
            return Clause(f"{words}, which has just been freed")
        several = f"{len(holders):,} tasks, the oldest being " * (len(holders) > 1)
        return Clause(f"{words}, held by {several}", holders[0].id, for_key=True)

    def _parked(self, it: Subject) -> Clause:
        waits = causes.awaited(self._database, it.task.id)
        if wait := waits.get(WaitKind.RESULT):
            what = "its last step" if it.plan.has_then_steps else "the handle that it returned"
            what = "the task that answered its call" if it.task.name == Placeholder.FOLLOWER else what
            return Clause(f"waits for {what}, ", wait.target_id)
        if wait := waits.get(WaitKind.FEED):
            return Clause("waits for the step before it, ", wait.target_id)
        if wait := waits.get(WaitKind.AFTER):
            return Clause("waits for " + f"{wait.targets:,} tasks, among them " * (wait.targets > 1), wait.target_id)
        if it.row.phase == Phase.WAITING:
            return self._gathering(it, waits)
        if it.task.name == Placeholder.REPLACEMENT:
            return Clause("waits for the replacement that Celery runs in its place")
        return Clause(self._due(it.task) or "waits for a live worker to take it further")

    def _gathering(self, it: Subject, waits: dict[str, Found]) -> Clause:
        task = it.task
        pending, total = (task.counts.pending, task.counts.total) if task.counts else (0, 0)
        left = None if it.row.wake_at is None else phrases.span(it.row.wake_at - self._now.timestamp())
        deadline = left and f"deadline in {left}"
        if not pending:
            words = f"waits for its block to be closed{_notes([deadline])} by "
            if owner := waits.get(WaitKind.OWNER):
                return Clause(words, owner.target_id)
            return Clause(f"{words}the process that opened it")
        needed = it.plan.need and task.counts and it.plan.need - task.counts.succeeded
        needs = needed and f"it needs {phrases.counted(needed, 'more success', 'more successes')}"
        notes = _notes([needs, deadline, it.row.is_open and "its block is still open"])
        words = f"waits for {pending:,} of {_branches(it, total)}{notes}"
        own_id = causes.slowest_branches(self._database, [task.id]).get(task.id)
        own = None if own_id is None else self.subject(own_id)
        lead = ", among them " if pending > 1 else ": "
        if own is not None and not own.task.state.is_final:
            return Clause(f"{words}{lead}{_branch(own, it)}", own_id)
        lent = waits.get(WaitKind.BRANCH)
        return Clause(words) if lent is None else Clause(f"{words}{lead}the borrowed ", lent.target_id)

    def _idle(self, it: Subject) -> Clause:
        if timers.of(it.row) is Timer.ADMISSION:
            nobody = ", and none is up" * (not any(worker.queues for worker in self._workers))
            return Clause(f"was committed with its caller's transaction and waits for a worker to admit it{nobody}")
        if not it.row.is_open and (owner := causes.awaited(self._database, it.task.id).get(WaitKind.OWNER)):
            return Clause("may be clean-up, and waits for the end of ", owner.target_id)
        join = None if it.task.parent_id is None else self.subject(it.task.parent_id)
        if join is not None and it.row.role == Role.THEN:
            return Clause("runs after the join ", join.task.id)
        if join is not None and join.row.phase == Phase.WAITING and (most := join.plan.max_parallel):
            return Clause(f"waits for a place (max_parallel={most}) in the join ", join.task.id)
        return Clause("waits to be admitted") if join is None else Clause("waits for the start of ", join.task.id)

    def _due(self, task: Snapshot) -> str | None:
        if task.due_at is None or task.due_at <= self._now:
            return None
        return f"is not due for another {phrases.span((task.due_at - self._now).total_seconds())}"


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."


def _notes(notes: Iterable[object]) -> str:
    given = [_cut(str(note)) for note in notes if note]
    return f" ({', '.join(given)})" if given else ""


def _branches(it: Subject, total: int) -> str:
    return (
        phrases.counted(total, "task") if it.task.kind == Kind.SCOPE else phrases.counted(total, "branch", "branches")
    )


def _branch(branch: Subject, join: Subject) -> str:
    is_own = branch.task.parent_id == join.task.id and branch.task.branch is not None
    return f"[{_cut(str(branch.task.branch))}] " * is_own
