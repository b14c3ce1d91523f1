"""The clauses of `vega why`: what one task waits for or what ended it, and which task to explain next.

Users' text in a clause is not escaped.
"""

from dataclasses import replace

from vega_celery.inspection import lookup, phrases, records
from vega_celery.inspection.queue_clauses import QueueReader, not_due
from vega_celery.inspection.subjects import Clause, Subject, cut, in_parentheses
from vega_celery.lifecycle import timers, values
from vega_celery.lifecycle.drafts import Kind, Phase, Role
from vega_celery.lifecycle.events import Detail
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.lifecycle.timers import Timer
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.lifecycle.workflows import CallKind
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import causes, overview, step_reads
from vega_celery.store.reads.task_reads import Found

_LONGEST_MISMATCH = 2000  # it has both calls and the line


class Reader:
    """Reads the tasks of one explanation, each only once, and words a clause for each."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._database = runtime.database
        self.now = lookup.now(runtime)
        self.queues = QueueReader(runtime, self.now)
        self._subjects: dict[str, Subject | None] = {}

    def subject(self, task_id: str) -> Subject | None:
        """None if there is no such task, as after pruning."""
        while task_id not in self._subjects:
            snapshots = lookup.snapshots(self._runtime, [task_id], brief=True)
            row = causes.internal_columns(self._database, [task_id]).get(task_id)
            if not snapshots or row is None:
                self._subjects[task_id] = None
            elif row.state == snapshots[0].state:  # else the task changed state between the reads: read again
                self._subjects[task_id] = Subject(snapshots[0], row)
        return self._subjects[task_id]

    def clause(self, subject: Subject, for_key: bool) -> Clause:
        """With `for_key`, the previous clause mentioned the subject as the holder of a key."""
        state = subject.task.state
        if for_key and state.is_final:
            wait = causes.awaited(self._database, subject.task.id).get(WaitKind.RELEASE)
            if wait:
                return Clause("has ended, but keeps the key until the end of ", wait.target_id)
        if subject.row.reason is not None:
            cause = self._cancelled(subject)
            despite = self._despite_cancel(subject)
            return replace(cause, words=f"{despite}was cancelled ({subject.row.reason}) {cause.words}")
        if subject.task.is_promise:
            return self._promise(subject)
        if subject.task.held_by is not None:
            return self.queues.held_back(subject, subject.task.held_by)
        describe = {
            State.IDLE: self._idle,
            State.PARKED_DEPS: self._parked,
            State.PARKED_COORDINATOR: self._in_line,
            State.QUEUED: self.queues.queued,
            State.RUNNING: self._running,
            State.SUCCESS: self._succeeded,
            State.ERROR: self._failed,
        }[state]
        return describe(subject)

    def _despite_cancel(self, subject: Subject) -> str:
        """The words before "was cancelled" for a task that still runs, or reached its own outcome, after a cancel."""
        if subject.task.state is State.CANCELLING:
            return f"{self._running(subject).words}, though it "
        if subject.task.error is not None:
            return f"failed with {cut(phrases.error(subject.task.error))}, after it "
        if subject.task.state is State.SUCCESS:
            return "succeeded without looking at its signal, after it "
        return ""

    def _cancelled(self, subject: Subject) -> Clause:
        """The words after "was cancelled (reason)"."""
        reason = subject.row.reason
        cause_id = subject.row.cause_id
        key = cut(subject.task.key or "")
        if reason == CancelReason.ABORT:
            return Clause(f"by {self._aborted_by(subject.task)}")
        if reason == CancelReason.QUEUE_CLEAR:
            return Clause(f'when the queue "{subject.task.queue}" was cleared')
        if reason == CancelReason.DEP_FAILURE:
            return Clause("because it waited for ", cause_id)
        if reason == CancelReason.DEDUPE:
            return Clause("in favour of ", cause_id, f', which has the same key "{key}"', leads_on=False)
        if reason == CancelReason.PARENT:
            join = self.subject(cause_id)
            if join is None or not self._is_loser(subject, join):
                return Clause("because of its ancestor ", cause_id)
            late = "" if join.plan.cancel_rest else " at its deadline"
            return Clause("because the join ", cause_id, f" was decided without it{late}", leads_on=False)
        # The only reason left is `orphaned-intent`.
        if cause_id == subject.task.id:
            if subject.row.is_open:
                return Clause("because the process that opened it went silent")
            return Clause("because its block raised")
        if subject.row.is_open and not self._shares_key(subject, cause_id):
            return Clause("because its block was left open by ", cause_id)
        return Clause("because the newer ", cause_id, f' took its place in line for the key "{key}"', leads_on=False)

    def _aborted_by(self, task: Snapshot) -> str:
        events = overview.latest_events(self._database, task.id, 2)
        if any(Detail.load(event.detail).block_raised for event in events):
            return "an exception in its block"
        # Only a task that waits for a worker can expire.
        if [event.what for event in events] == [State.QUEUED, State.CANCELLED]:
            options = causes.stored_options(self._database, task.id)
            if values.without_expiry(options, before=events[-1].at) != options:
                return "its expiry"
        return "a request to cancel it"

    def _shares_key(self, subject: Subject, other_id: str) -> bool:
        if not subject.task.key:
            return False
        other = self.subject(other_id)
        return other is not None and other.task.key == subject.task.key

    def _is_loser(self, subject: Subject, join: Subject) -> bool:
        """Whether the join was decided without the subject, whatever became of the join afterwards."""
        if not join.has_failed:
            return join.task.kind == Kind.JOIN
        if join.row.phase != Phase.DECIDED or not (join.plan.cancel_rest or join.plan.deadline is not None):
            return False
        times = causes.verdict_times(self._database, [subject.task.id, join.task.id])
        return times.get(subject.task.id, 0) < times.get(join.task.id, 0)

    def _promise(self, subject: Subject) -> Clause:
        task = subject.task
        if task.error is not None:
            return Clause(f"was rejected {self._ago(task)} with {cut(phrases.error(task.error))}")
        if task.state is State.SUCCESS:
            return Clause(f"was resolved {self._ago(task)}")
        if staged := overview.notable_children(self._database, task.id, State.IDLE, 1):
            return Clause("is about to be decided by ", staged[0])
        return Clause("has not been decided")

    def _ago(self, task: Snapshot) -> str:
        return f"{phrases.span((self.now - (task.finished_at or self.now)).total_seconds())} ago"

    def _failed(self, subject: Subject) -> Clause:
        cause_id = subject.row.cause_id
        cause = None if cause_id is None else self.subject(cause_id)
        is_join_that_never_ran = subject.task.kind == Kind.JOIN and subject.task.attempt == 0
        if cause is not None and is_join_that_never_ran:
            was_cut_short = cause.row.reason == CancelReason.PARENT and cause.row.cause_id == subject.task.id
            if was_cut_short and subject.plan.deadline is not None:
                return Clause("failed at its deadline, which came before the end of ", cause_id, leads_on=False)
            if cause.has_failed and cause.row.role != Role.THEN:
                return Clause(f"failed because of its branch {_branch_prefix(cause, subject)}", cause_id)
        if cause is not None and cause.has_failed:
            return Clause("failed with the task whose result it waited for, ", cause_id)
        error = cut(phrases.error(subject.task.error or Exception()))
        failed = f"failed{_on_attempt(subject.task)}"
        fatal = self._fatal_call(subject)
        if fatal is not None and fatal.kind == CallKind.STEP:
            return Clause(f"{failed} in its step {cut(fatal.name)} (#{fatal.number}) with {error}")
        if fatal is not None and fatal.timed_out:
            return Clause(f"{failed} when its wait for ", fatal.target_id, " timed out", leads_on=False)
        if fatal is not None and fatal.kind == CallKind.WAIT and fatal.target_id is not None:
            target = self.subject(fatal.target_id)
            if target is not None and target.has_failed:
                return Clause(f"{failed} because it waited for ", fatal.target_id)
        return Clause(f"{failed} with {error}")

    def _fatal_call(self, subject: Subject) -> records.Entry | None:
        """The call of a workflow whose error the body let through."""
        row = step_reads.last_fatal(self._database, subject.task.id) if subject.task.is_workflow else None
        if row is None:
            return None
        call = records.entry(self._runtime, row, brief=True)
        return call if type(call.error).__name__ == type(subject.task.error).__name__ else None

    def _succeeded(self, subject: Subject) -> Clause:
        task = subject.task
        if task.name == Placeholder.DECISION and (promise := self.subject(task.parent_id or "")):
            did = "decided " if promise.row.call == task.id else "came too late to decide "
            return Clause(did, promise.task.id)
        if task.is_reused:
            return Clause("succeeded with the result of the earlier ", task.resumed_from, leads_on=False)
        words = f"succeeded {self._ago(task)}{_on_attempt(task)}"
        if task.counts:
            words += f", with {task.counts.succeeded:,} of {_counted_branches(subject, task.counts.total)}"
        return Clause(words)

    def _running(self, subject: Subject) -> Clause:
        task = subject.task
        if all(worker.id != subject.row.worker_id for worker in self.queues.workers):
            return Clause(f"waits for a live worker to recover it from {task.worker}, which has gone silent")
        took = phrases.span((self.now - (task.started_at or self.now)).total_seconds())
        notes = []
        if task.attempt > 1:
            notes.append(f"attempt {task.attempt}")
        if task.progress:
            notes.append(phrases.progress(task.progress))
        if task.is_workflow:  # it may have been parked for most of that time
            return Clause(f"began {took} ago, and is running on {task.worker}{in_parentheses(notes)}")
        return Clause(f"has been running on {task.worker} for {took}{in_parentheses(notes)}")

    def _in_line(self, subject: Subject) -> Clause:
        key = subject.task.key or ""
        holders = causes.holders(self._database, [key])
        ahead = causes.ahead_in_line(self._database, key, subject.row.key_turn or 0)
        words = f'waits for the key "{cut(key)}"'
        if ahead:
            words += f" behind {phrases.counted(ahead, 'other')}"
        if not holders:
            return Clause(f"{words}, which has just been freed")
        several = f"{len(holders):,} tasks, the oldest being " if len(holders) > 1 else ""
        return Clause(f"{words}, held by {several}", holders[0].id, for_key=True)

    def _parked(self, subject: Subject) -> Clause:
        if subject.task.is_held:
            mismatch = phrases.error(subject.task.error or Exception())
            return Clause(f"is held by {cut(mismatch, _LONGEST_MISMATCH)}")
        waits = causes.awaited(self._database, subject.task.id)
        if subject.row.parked_on is not None:
            return self._waiting_workflow(subject, waits)
        if wait := waits.get(WaitKind.RESULT):
            what = "its last step" if subject.plan.has_then_steps else "the handle that it returned"
            if subject.task.name == Placeholder.FOLLOWER:
                what = "the task that answered its call"
            return Clause(f"waits for {what}, ", wait.target_id)
        if wait := waits.get(WaitKind.FEED):
            return Clause("waits for the step before it, ", wait.target_id)
        if wait := waits.get(WaitKind.AFTER):
            several = f"{wait.targets:,} tasks, among them " if wait.targets > 1 else ""
            return Clause(f"waits for {several}", wait.target_id)
        if subject.row.phase == Phase.WAITING:
            return self._waiting_for_branches(subject, waits)
        if subject.task.name == Placeholder.REPLACEMENT:
            return Clause("waits for the replacement that Celery runs in its place")
        return Clause(not_due(subject.task, self.now) or "waits for a live worker to take it further")

    def _waiting_workflow(self, subject: Subject, waits: dict[str, Found]) -> Clause:
        awaited = subject.task.waits_for
        if awaited is None:
            if wait := waits.get(WaitKind.AWAIT):
                return Clause("waits, before it starts a task again, for the end of ", wait.target_id)
            return Clause("waits a moment for its tree to be settled")
        if awaited.until is None:
            return Clause("waits for ", awaited.task_id)
        if awaited.until <= self.now:
            what = "the end of its sleep" if awaited.task_id is None else "the timeout of its wait"
            return Clause(f"has come to {what}, and is woken by the next live worker")
        left = phrases.span((awaited.until - self.now).total_seconds())
        until = f"until {awaited.until:%Y-%m-%d %H:%M:%S} UTC"
        if awaited.task_id is None:
            return Clause(f"sleeps for another {left}, {until}")
        return Clause(f"waits at most another {left}, {until}, for ", awaited.task_id)

    def _waiting_for_branches(self, subject: Subject, waits: dict[str, Found]) -> Clause:
        task = subject.task
        counts = task.counts
        deadline = None
        if subject.row.wake_at is not None:
            deadline = f"deadline in {phrases.span(subject.row.wake_at - self.now.timestamp())}"
        if counts is None or not counts.pending:
            words = f"waits for its block to be closed{in_parentheses([deadline])} by "
            if owner := waits.get(WaitKind.OWNER):
                return Clause(words, owner.target_id)
            return Clause(f"{words}the process that opened it")
        notes = []
        needed = subject.plan.need - counts.succeeded if subject.plan.need else 0
        if needed:
            notes.append(f"it needs {phrases.counted(needed, 'more success', 'more successes')}")
        if deadline:
            notes.append(deadline)
        if subject.row.is_open:
            notes.append("its block is still open")
        words = f"waits for {counts.pending:,} of {_counted_branches(subject, counts.total)}{in_parentheses(notes)}"
        slowest_id = causes.slowest_branches(self._database, [task.id]).get(task.id)
        slowest = None if slowest_id is None else self.subject(slowest_id)
        lead = ", among them " if counts.pending > 1 else ": "
        if slowest is not None and not slowest.task.state.is_final:
            return Clause(f"{words}{lead}{_branch_prefix(slowest, subject)}", slowest_id)
        borrowed = waits.get(WaitKind.BRANCH)
        if borrowed is None:
            return Clause(words)
        return Clause(f"{words}{lead}the borrowed ", borrowed.target_id)

    def _idle(self, subject: Subject) -> Clause:
        if timers.of(subject.row) is Timer.ADMISSION:
            nobody = "" if any(worker.queues for worker in self.queues.workers) else ", and none is up"
            return Clause(f"was committed with its caller's transaction and waits for a worker to admit it{nobody}")
        if not subject.row.is_open and (owner := causes.awaited(self._database, subject.task.id).get(WaitKind.OWNER)):
            return Clause("may be clean-up, and waits for the end of ", owner.target_id)
        join = None if subject.task.parent_id is None else self.subject(subject.task.parent_id)
        if join is not None and subject.row.role == Role.THEN:
            return Clause("runs after the join ", join.task.id)
        if join is not None and join.row.phase == Phase.WAITING and (most := join.plan.max_parallel):
            return Clause(f"waits for a place (max_parallel={most}) in the join ", join.task.id)
        if join is None:
            return Clause("waits to be admitted")
        return Clause("waits for the start of ", join.task.id)


def _on_attempt(task: Snapshot) -> str:
    return f" on attempt {task.attempt}" if task.attempt > 1 else ""


def _counted_branches(join: Subject, total: int) -> str:
    if join.task.kind == Kind.SCOPE:
        return phrases.counted(total, "task")
    return phrases.counted(total, "branch", "branches")


def _branch_prefix(branch: Subject, join: Subject) -> str:
    """The branch's name or number in brackets. Empty for a borrowed task."""
    is_own = branch.task.parent_id == join.task.id and branch.task.branch is not None
    return f"[{cut(str(branch.task.branch))}] " if is_own else ""
