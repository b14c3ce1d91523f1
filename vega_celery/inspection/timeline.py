"""A tree's history on one time axis."""

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from vega_celery.inspection import folding, lookup, phrases
from vega_celery.inspection.folding import FoldedNode
from vega_celery.inspection.records import Entry
from vega_celery.inspection.spans import Span
from vega_celery.inspection.spans import load as load_spans
from vega_celery.lifecycle.drafts import Kind, Phase, Plan
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import FINAL, State
from vega_celery.lifecycle.workflows import CallKind
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import causes
from vega_celery.store.reads.task_reads import Found

MOST_ROWS = 400
_MOST_WAKES = 12  # a bar with more cannot show each stretch
_SLICES = 100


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

    def bar(self, task_id: str) -> list[Span]:
        """The spans to draw. For a workflow that has parked often, each slice of the axis has its longest state."""
        spans = self.spans[task_id]
        if sum(span.is_woken for span in spans) <= _MOST_WAKES:
            return spans
        slices: dict[int, list[Span]] = defaultdict(list)
        for span in spans:
            slices[int(self.place(span.start) * _SLICES)].append(span)
        merged: list[Span] = []
        for alike in slices.values():
            state = max(State, key=lambda state: sum(span.seconds for span in alike if span.state is state))
            if merged and merged[-1].state is state:
                merged[-1] = replace(merged[-1], end=alike[-1].end)
            else:
                merged.append(Span(state, alike[0].attempt, alike[0].start, alike[-1].end, is_woken=True))
        return merged + [span for span in spans if span.begins_attempt or span.is_lost]

    def story(self, task_id: str) -> list[Span]:
        """The spans of which there is more to tell than their state."""
        return [span for span in self.spans[task_id] if span.is_notable]

    def took(self, task: Snapshot) -> float | None:
        """As `phrases.took`, but None if the task's last attempt was lost, since nobody knows when that ended."""
        return None if any(span.is_lost for span in self.spans[task.id][-1:]) else phrases.took(task, self.now)

    def entry_bar(self, entry: Entry) -> list[Span]:
        state = State.PARKED_DEPS if entry.kind in (CallKind.WAIT, CallKind.SLEEP) else State.RUNNING
        took = timedelta(seconds=phrases.entry_took(entry, self.now) or 0)
        return [] if entry.is_reused else [Span(state, 0, entry.started_at, entry.started_at + took)]


def load(runtime: Runtime, task_id: str, depth: int | None = None) -> Timeline:
    top = folding.load(runtime, task_id, depth=depth, most=MOST_ROWS)
    tasks = [node.snapshot for _, node in top.walk()]
    now = lookup.now(runtime)
    return Timeline(
        top=top,
        spans=load_spans(runtime, tasks, now),
        held_up_by=_held_up_by(runtime, [task.id for task in tasks if task.kind == Kind.JOIN]),
        start=min(task.created_at for task in tasks),
        end=max(task.finished_at or now for task in tasks),
        now=now,
    )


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
