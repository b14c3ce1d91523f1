"""A tree's history on one time axis."""

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from vega_celery.inspection import folding, lookup
from vega_celery.inspection.folding import FoldedNode
from vega_celery.lifecycle.drafts import Kind, Phase, Plan
from vega_celery.lifecycle.events import ATTEMPT_DROPPED, BACKUP_STARTED
from vega_celery.lifecycle.states import ACTIVE, FINAL, State
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import causes
from vega_celery.store.reads.task_reads import Found

MOST_ROWS = 400
_MOST_EVENTS = 10_000


@dataclass(frozen=True)
class Span:
    """The time that a task was in one state, or that a backup ran beside its attempt."""

    state: State
    attempt: int
    start: datetime
    end: datetime
    is_backup: bool = False

    @property
    def seconds(self) -> float:
        return (self.end - self.start).total_seconds()


@dataclass(frozen=True)
class Timeline:
    top: FoldedNode
    spans: dict[str, list[Span]]
    held_up_by: dict[str, str]
    """For a join, the id of the branch that the join waits or waited for the longest."""
    start: datetime
    end: datetime
    now: datetime

    @property
    def seconds(self) -> float:
        return max((self.end - self.start).total_seconds(), 0.001)

    def place(self, at: datetime) -> float:
        """Where a time lies on the axis, from 0 to 1."""
        return min(max((at - self.start).total_seconds() / self.seconds, 0), 1)


def load(runtime: Runtime, task_id: str, depth: int | None = None) -> Timeline:
    top = folding.load(runtime, task_id, depth=depth, most=MOST_ROWS)
    tasks = [node.snapshot for _, node in top.walk()]
    events = defaultdict(list)
    for event in causes.latest_changes(runtime.database, [task.id for task in tasks], _MOST_EVENTS):
        events[event.task_id].append(event)
    now = lookup.now(runtime)
    return Timeline(
        top=top,
        spans={task.id: _spans(events[task.id], now) for task in tasks},
        held_up_by=_held_up_by(runtime, [task.id for task in tasks if task.kind == Kind.JOIN]),
        start=min(task.created_at for task in tasks),
        end=max(task.finished_at or now for task in tasks),
        now=now,
    )


def _spans(events: list[Found], now: datetime) -> list[Span]:
    spans: list[Span] = []
    current: Span | None = None
    backup: Span | None = None
    for event in events:
        at = datetime.fromtimestamp(event.at, timezone.utc)
        if event.what == BACKUP_STARTED:
            backup = Span(State.RUNNING, event.attempt, at, now, is_backup=True)
            continue
        # The history does not say which of two attempts was dropped, so a backup's span is the time that both ran.
        if backup is not None and event.what not in ACTIVE:
            spans.append(replace(backup, end=at))
            backup = None
        if event.what != ATTEMPT_DROPPED:
            if current is not None and (at > current.start or current.state in ACTIVE):
                spans.append(replace(current, end=at))
            current = None if event.what in FINAL else Span(State(event.what), event.attempt, at, now)
    spans += [unfinished for unfinished in (current, backup) if unfinished is not None]
    return sorted(spans, key=lambda span: (span.is_backup, span.start))


def _held_up_by(runtime: Runtime, join_ids: list[str]) -> dict[str, str]:
    """The slowest branch of each join that waits, or waited, for its last branch."""

    def waits_for_last_branch(join: Found) -> bool:
        if join.total < 2 or join.reason is not None or join.phase not in (Phase.WAITING, Phase.DECIDED):
            return False
        plan = Plan.load(join.plan or "{}")
        return plan.need is None and not (plan.cancel_rest and join.state == State.ERROR)

    joins = causes.internal_columns(runtime.database, join_ids) if join_ids else {}
    ids = [join.id for join in joins.values() if waits_for_last_branch(join)]
    slowest = causes.slowest_branches(runtime.database, ids) if ids else {}
    # A join that still waits, with all its own branches ended, waits for a borrowed task or for its block.
    branches = causes.internal_columns(runtime.database, list(slowest.values())) if slowest else {}
    return {
        join_id: branch_id
        for join_id, branch_id in slowest.items()
        if branch_id in branches and (joins[join_id].phase == Phase.DECIDED or branches[branch_id].state not in FINAL)
    }
