"""Says what a cancel or a resume would do, by making that very change in a dry run.

A dry run holds the locks of the real change, so it stops after a few transactions' worth of work.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from vega_celery.lifecycle.drafts import Branch, Draft, Kind, Plan, Role
from vega_celery.lifecycle.errors import NotResumable
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import UNSUCCESSFUL, State
from vega_celery.lifecycle.workflows import TASK_WORK, WORK, Answer, CallKind
from vega_celery.settle import attempts, deferred_jobs, reusing, step
from vega_celery.settle.attempts import Ending, How
from vega_celery.settle.joins import compensation
from vega_celery.settle.records import carrying
from vega_celery.settle.records.starts import NotYet
from vega_celery.settle.runs import latest
from vega_celery.settle.workflows import undoing
from vega_celery.store import workflows
from vega_celery.store.dry_run import DryWork
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import BUDGET, UnitOfWork

_MOST_BUDGETS = 3
_MOST_TASKS = 2000


@dataclass
class Cancel:
    """Each dict has names, by id."""

    cancelled: dict[str, str] = field(default_factory=dict)
    running: set[str] = field(default_factory=set)
    """Those of the cancelled tasks that have to see their signal first."""
    failed: dict[str, str] = field(default_factory=dict)
    compensations: dict[str, str] = field(default_factory=dict)
    """The compensations and undos that will start, if no running task succeeds before it stops."""
    is_whole: bool = True
    """False if there is more than the dry run came to."""

    def add(self, other: "Cancel") -> None:
        self.cancelled |= other.cancelled
        self.running |= other.running
        self.failed |= other.failed
        self.compensations |= other.compensations
        self.is_whole &= other.is_whole


@dataclass
class Resume:
    """Tasks and steps, counted by name. A body that runs again is taken to make the calls that it made before."""

    again: Counter[str] = field(default_factory=Counter)
    reused: Counter[str] = field(default_factory=Counter)
    is_whole: bool = True
    continues: bool = False
    """Whether Celery may start links or a chain's later steps afterwards. Those have no rows yet."""
    warning: str | None = None

    def add(self, other: "Resume") -> None:
        self.continues |= other.continues
        self.again += other.again
        self.reused += other.reused
        self.is_whole &= other.is_whole


def of_cancel(work: DryWork, cancel: Callable[[UnitOfWork], object]) -> Cancel:
    cancel(work)
    found = Cancel()
    for _ in range(_MOST_BUDGETS):
        if not _go_on(work, found.running):
            break
        work.budget_left = BUDGET
    else:
        found.is_whole = False
    moved = work.moved()
    for row in moved:
        if row.role == Role.UNDO and row.reason is None:
            found.compensations[row.id] = row.name
        elif row.reason is not None:
            found.cancelled[row.id] = row.name
        elif row.state == State.ERROR:
            found.failed[row.id] = row.name
    for row in moved:
        if row.is_workflow and row.compensates and row.state in UNSUCCESSFUL:
            owed = undoing.still_owed(work, work.row(row.id))
            found.compensations |= {f"{row.id} #{call.number}": draft.name for call, draft in owed}
    found.running &= set(found.cancelled)
    return found


def _go_on(work: DryWork, halted: set[str]) -> bool:
    """Does the deferred jobs, and has each cancelled body stop. Returns whether the budget ran out first."""
    while True:
        step.drain(work)
        running = [row for row in work.moved() if row.state == State.CANCELLING]
        if not running and not work.effects.trees:
            return False
        halted.update(row.id for row in running)
        if work.is_over_budget:
            return True
        for root_id, stripe in list(work.effects.trees.items())[:1]:
            work.transaction.lock([stripe])
            deferred_jobs.go_on(work, root_id, stripe)
        for row in work.rows(found.id for found in running).values():
            if row.live_epoch is not None and not work.is_over_budget:
                attempts.settle(work, row.id, row.live_epoch, Ending(How.HALTED, by_body=False))
                step.drain(work)


def of_resume(work: DryWork, task_id: str) -> Resume:
    """For a task that can be resumed, and is not held. It counts the drafts that the new run is written from."""
    found = Resume()
    left = deque([_next_runs(work, [work.row(task_id)])])
    for _ in range(_MOST_TASKS):
        while (draft := next(left[0], None)) is None:
            left.popleft()
            if not left:
                return found
        if draft.reused is not None:
            found.reused[draft.name] += 1
        elif _has_a_body(draft):
            found.again[draft.name] += 1
        found.continues |= draft.canvas is not None
        left.append(_below(work, draft))
    found.is_whole = False
    return found


def _has_a_body(draft: Draft) -> bool:
    return Plan.load(draft.plan or "{}").runs_then or (draft.kind == Kind.TASK and not Placeholder.named(draft.name))


def _next_runs(work: DryWork, rows: Iterable[Row]) -> Iterator[Draft]:
    for row in rows:
        run = latest(work, row)
        if run.is_final:
            try:
                yield reusing.next_run(work, run)
            except NotResumable:
                yield Draft(run.name)  # its arguments are erased, and the body that calls it gives them again


def _below(work: DryWork, draft: Draft) -> Iterator[Draft]:
    if draft.reused is not None:
        yield from draft.leftovers
        return
    with suppress(NotResumable):
        for entry in draft.branches:
            yield from entry.steps if isinstance(entry, Branch) else ()
    yield from draft.then
    earlier = work.find(draft.origin_id)
    if earlier is not None and earlier.is_workflow:
        yield from _calls_of(work, earlier)
        return
    # A run that started nothing passes on what the run before it had started.
    while earlier is not None and not earlier.has_children:
        earlier = work.find(earlier.origin_id)
    if earlier is not None:
        # Lazily: once a link has been counted among the leftovers, it has a `resumed_id`, and no such run.
        rows = work.started_by(earlier, _MOST_TASKS)
        started = (it for it in rows if it.resumed_id is None or work.find(it.resumed_id))
        if compensation.has_run_or_will(work, earlier):
            yield from (Draft(link.name) for link in started)  # its branches run again, and send their links again
        else:
            yield from _next_runs(work, started)


def _calls_of(work: DryWork, workflow: Row) -> Iterator[Draft]:
    """A draft for each step and start, as the record is carried over. That of a step has only its name."""
    try:
        _, calls, carried = carrying.carried_from(work, workflow, workflows.of(work, workflow), is_resume=True)
    except NotYet:
        return
    undone = work.rows(call.target for call in calls if call.undo_id and call.target and call.kind in TASK_WORK)
    if any(row.successors for row in undone.values()):
        yield Draft(Placeholder.FOLLOWER.value, canvas=b"")  # has no body, and only tells that links will follow
    for call in carried:
        target = work.find(call.target) if call.kind in TASK_WORK else None
        if call.kind not in WORK or call.kind == CallKind.OPEN:
            continue
        with suppress(NotResumable):
            yield from reusing.leftovers_of_step(work, call)
        if call.answer == Answer.AGAIN:
            yield from [Draft(call.name)] if target is None else _next_runs(work, [target])
        elif call.has_succeeded and not call.saw_failure:
            yield Draft(call.name, reused=b"")
