"""What holds in a healthy store between any two transactions. Each statement finds the rows that break one rule."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Select, Text, cast, exists, func, or_, select

from vega_celery.lifecycle.drafts import BRANCH_ROLES, Kind, Phase, Role
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.sending import PAUSED
from vega_celery.lifecycle.states import ACTIVE, FINAL, State
from vega_celery.lifecycle.waits import GATES, ON_END, ON_VERDICT, WaitKind
from vega_celery.lifecycle.workflows import CARRIED, Answer
from vega_celery.store import overdue, rules
from vega_celery.store.database import Database
from vega_celery.store.flow import invariants as flow_invariants
from vega_celery.store.schema import deferred, events, logs, parcels, steps, tasks, waits
from vega_celery.store.sql import one_of

# These rules hold only once the tree's deferred jobs are done.
_DEFERRABLE = ("delivery", "cascade", "idle", "parked", "wait", "counts", "join", "compensation", "key-held")


@dataclass(frozen=True)
class Finding:
    task_id: str
    rule: str
    problem: str

    def __str__(self) -> str:
        return f"{self.task_id}: {self.problem}"


def _rules() -> Iterator[tuple[str, str, Select[Any]]]:
    """Each rule's name, the problem in words, and the statement that finds the rows which break the rule."""
    task = tasks.c
    other = tasks.alias("other").c
    wait = waits.c
    parcel = parcels.c

    def where(*conditions: ColumnElement[bool]) -> Select[Any]:
        return select(task.id).where(*conditions)

    def is_in(state: State, row: Any = task) -> ColumnElement[bool]:
        return row.state == state.value  # type: ignore[no-any-return]

    def has_verdict(row: Any) -> ColumnElement[bool]:
        return or_(one_of(row.state, FINAL), row.reason.is_not(None))

    def awaits(*kinds: WaitKind) -> ColumnElement[bool]:
        return exists().where(wait.waiter_id == task.id, wait.pending, one_of(wait.kind, kinds))

    def arrivals(succeeded: bool) -> ColumnElement[int]:
        """How many of the join's branches, own and borrowed, have succeeded, or else have failed."""
        good = is_in(State.SUCCESS, other) & other.reason.is_(None)
        counted = one_of(other.state, FINAL) | (other.reason.is_not(None) & (task.kind == Kind.JOIN.value))
        own = select(func.count()).where(other.parent_id == task.id, other.role == Role.BRANCH.value, counted)
        borrowed = select(func.count()).where(
            wait.waiter_id == task.id, wait.kind == WaitKind.BRANCH.value, other.id == wait.target_id
        )
        which = good if succeeded else ~good
        return own.where(which).scalar_subquery() + borrowed.where(counted, which).scalar_subquery()

    final = one_of(task.state, FINAL)
    active = one_of(task.state, ACTIVE)
    is_gathering = (task.phase == Phase.WAITING.value) & ~final
    is_parent = other.id == task.parent_id

    yield "state", "its state is none of the nine", where(~one_of(task.state, State))
    yield (
        "outcome",
        "it is final with no time, error or reason to match",
        where(
            or_(
                final != task.finished_at.is_not(None),
                is_in(State.ERROR) & task.error.is_(None),
                one_of(task.state, [State.CANCELLED, State.CANCELLING]) & task.reason.is_(None),
            )
        ),
    )
    # `seq + 0` cannot use the index on `seq`. So the planner sorts the task's own events, and does not walk back
    # through those of all tasks.
    last_state = (
        select(events.c.what)
        .where(events.c.task_id == task.id, one_of(events.c.what, State))
        .order_by((events.c.seq + 0).desc())
        .limit(1)
    )
    yield (
        "history",
        "its last event is not its state",
        where(task.state.is_distinct_from(last_state.scalar_subquery())),
    )
    yield (
        "claim",
        "it runs with no claim, or has one while it does not run",
        where((active != task.live_epoch.is_not(None)) | (active & task.worker_id.is_(None))),
    )
    has_parcel = exists().where(parcel.task_id == task.parent_id, parcel.low <= task.branch, task.branch < parcel.high)
    has_parcel = has_parcel.where(parcel.sent_at.is_distinct_from(PAUSED))
    yield (
        "delivery",
        "it is queued with no message, timer or parcel",
        where(is_in(State.QUEUED), task.sent_at.is_(None), task.wake_at.is_(None), ~(task.rides & has_parcel)),
    )
    yield (
        "cascade",
        "it escaped the cancellation of its parent",
        where(
            ~task.spared,
            task.doom_id.is_(None),
            ~is_in(State.IDLE),
            exists().where(is_parent, other.doom_id.is_not(None)),
        ),
    )
    yield "doom", "it lies in a cancelled tree and goes on", where(task.doom_id.is_not(None), ~has_verdict(task))
    yield (
        "idle",
        "it is idle and nothing will start it",
        where(
            is_in(State.IDLE),
            task.wake_at.is_(None),
            ~awaits(WaitKind.OWNER),
            ~exists().where(
                is_parent,
                ~one_of(other.state, FINAL),
                or_(
                    other.phase == Phase.GATED.value,
                    (other.phase == Phase.WAITING.value)
                    & or_(
                        task.role == Role.THEN.value,
                        one_of(task.role, BRANCH_ROLES) & other.plan.contains("max_parallel"),
                    ),
                ),
            ),
        ),
    )
    yield (
        "parked",
        "it is parked and waits for nothing",
        where(is_in(State.PARKED_DEPS), task.wake_at.is_(None), task.phase.is_distinct_from(Phase.WAITING.value)).where(
            ~awaits(*GATES, WaitKind.RESULT, WaitKind.AWAIT),
            ~one_of(task.name, [Placeholder.REPLACEMENT, Placeholder.PROMISE]),
            task.is_held.is_(None),
        ),
    )
    missed = (one_of(wait.kind, ON_VERDICT) & has_verdict(other)) | (
        one_of(wait.kind, ON_END) & one_of(other.state, FINAL)
    )
    yield (
        "wait",
        "it missed the end of a task that it waits for",
        select(wait.waiter_id)
        .where(
            wait.pending, ~exists().where(other.id == wait.target_id, other.watched, ~missed), task.id == wait.waiter_id
        )
        .where(~final | one_of(wait.kind, [WaitKind.STOP, WaitKind.RELEASE])),
    )
    yield (
        "counts",
        "its counts are not those of its branches",
        where(is_gathering, (task.succeeded != arrivals(succeeded=True)) | (task.failed != arrivals(succeeded=False))),
    )
    yield (
        "join",
        "all its branches have ended and it is not decided",
        where(is_gathering, ~task.is_open, task.succeeded + task.failed >= task.total),
    )
    yield (
        "compensation",
        "its compensation is owed and waits for nothing",
        where(task.compensates, one_of(task.state, [State.ERROR, State.CANCELLED]), ~awaits(WaitKind.STOP)),
    )
    yield (
        "key-held",
        "it has ended and still has its key",
        where(
            final,
            task.key_turn.is_not(None),
            ~awaits(WaitKind.RELEASE),
            ~(task.is_workflow.is_not(None) & awaits(WaitKind.STOP)),
        ),
    )
    of_task = steps.c.task_id == task.id
    recorded = select(func.count()).where(of_task, steps.c.number < CARRIED).scalar_subquery()
    is_waiting = exists().where(of_task, steps.c.number == task.parked_on, steps.c.answer == Answer.NONE.value)
    yield (
        "record",
        "its record of calls is not what its row says",
        where(task.calls.is_not(None), (task.calls != recorded) | ((task.parked_on >= 0) & ~is_waiting)),
    )
    yield (
        "key-free",
        "it waits for a key that nobody holds",
        where(rules.waits_for_key(task), ~exists().where(other.key == task.key, other.key_slot.is_not(None))),
    )
    yield "key-missing", "it runs without its key", where(active, task.key.is_not(None), task.key_slot.is_(None))
    yield (
        "logs",
        "the task with this seq is gone, and its log is not",
        select(cast(logs.c.task_seq, Text)).where(~exists().where(task.seq == logs.c.task_seq)).distinct(),
    )
    yield from flow_invariants.all_rules()


@cache
def _all_rules() -> list[tuple[str, str, Select[Any]]]:
    """The `_rules`, with the deferrable ones limited to rows that have no deferred job to come."""
    task = tasks.c
    job = deferred.c
    at_rest = ~exists().where(job.root_id == task.root_id) & ~exists().where(job.task_id == task.id)
    return [
        (rule, problem, statement.where(at_rest) if rule in _DEFERRABLE else statement)
        for rule, problem, statement in _rules()
    ]


def check(database: Database) -> list[Finding]:
    findings = []
    for rule, problem, statement in _all_rules():
        findings += [Finding(found[0], rule, problem) for found in database.by_index(statement)]
    return findings + [Finding(*found) for found in overdue.find(database)]
