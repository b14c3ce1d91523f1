"""What holds in a healthy store between any two transactions. Each statement finds the rows that break one rule."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Select, exists, func, or_, select

from vega_celery.lifecycle.drafts import BRANCH_ROLES, Kind, Phase, Role
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import ACTIVE, FINAL, State
from vega_celery.lifecycle.waits import GATES, ON_END, ON_VERDICT, WaitKind
from vega_celery.store import overdue
from vega_celery.store.database import Database
from vega_celery.store.schema import deferred, events, parcels, tasks, waits
from vega_celery.store.sql import one_of

# These hold once the tree's deferred jobs are done.
_DEFERRABLE = ("delivery", "cascade", "idle", "parked", "wait", "counts", "join", "compensation", "key-held")


@dataclass(frozen=True)
class Finding:
    task_id: str
    rule: str
    problem: str

    def __str__(self) -> str:
        return f"{self.task_id}: {self.problem}"


def _rules() -> Iterator[tuple[str, str, Select[Any]]]:
    t, other, w, p = tasks.c, tasks.alias("other").c, waits.c, parcels.c

    def where(*conditions: ColumnElement[bool]) -> Select[Any]:
        return select(t.id).where(*conditions)

    def is_in(state: State, row: Any = t) -> ColumnElement[bool]:
        return row.state == state.value  # type: ignore[no-any-return]

    def has_verdict(row: Any) -> ColumnElement[bool]:
        return or_(one_of(row.state, FINAL), row.reason.is_not(None))

    def awaits(*kinds: WaitKind) -> ColumnElement[bool]:
        return exists().where(w.waiter_id == t.id, w.pending, one_of(w.kind, kinds))

    def arrivals(succeeded: bool) -> ColumnElement[int]:
        good = is_in(State.SUCCESS, other) & other.reason.is_(None)
        counted = one_of(other.state, FINAL) | (other.reason.is_not(None) & (t.kind == Kind.JOIN.value))
        own = select(func.count()).where(other.parent_id == t.id, other.role == Role.BRANCH.value, counted)
        lent = select(func.count()).where(w.waiter_id == t.id, w.kind == WaitKind.BRANCH.value, other.id == w.target_id)
        which = good if succeeded else ~good
        return own.where(which).scalar_subquery() + lent.where(counted, which).scalar_subquery()

    final, active = one_of(t.state, FINAL), one_of(t.state, ACTIVE)
    is_gathering = (t.phase == Phase.WAITING.value) & ~final
    parent = other.id == t.parent_id

    yield "state", "its state is none of the nine", where(~one_of(t.state, State))
    yield (
        "outcome",
        "it is final with no time, error or reason to match",
        where(
            or_(
                final != t.finished_at.is_not(None),
                is_in(State.ERROR) & t.error.is_(None),
                one_of(t.state, [State.CANCELLED, State.CANCELLING]) & t.reason.is_(None),
            )
        ),
    )
    # `+ 0` keeps the planner on the task's own events, and off a walk back through everyone's.
    last_state = (
        select(events.c.what)
        .where(events.c.task_id == t.id, one_of(events.c.what, State))
        .order_by((events.c.seq + 0).desc())
        .limit(1)
    )
    yield (
        "history",
        "its last event is not its state",
        where(t.state.is_distinct_from(last_state.scalar_subquery())),
    )
    yield (
        "claim",
        "it runs with no claim, or has one while it does not run",
        where((active != t.live_epoch.is_not(None)) | (active & t.worker_id.is_(None))),
    )
    carried = exists().where(p.task_id == t.parent_id, p.low <= t.branch, t.branch < p.high)
    yield (
        "delivery",
        "it is queued with no message, timer or parcel",
        where(is_in(State.QUEUED), t.sent_at.is_(None), t.wake_at.is_(None), ~(t.rides & carried)),
    )
    yield (
        "cascade",
        "it escaped the cancellation of its parent",
        where(
            ~t.spared,
            t.doom_id.is_(None),
            ~is_in(State.IDLE),
            exists().where(parent, other.doom_id.is_not(None)),
        ),
    )
    yield "doom", "it lies in a cancelled tree and goes on", where(t.doom_id.is_not(None), ~has_verdict(t))
    yield (
        "idle",
        "it is idle and nothing will start it",
        where(
            is_in(State.IDLE),
            t.wake_at.is_(None),
            ~awaits(WaitKind.OWNER),
            ~exists().where(
                parent,
                ~one_of(other.state, FINAL),
                or_(
                    other.phase == Phase.GATED.value,
                    (other.phase == Phase.WAITING.value)
                    & or_(
                        t.role == Role.THEN.value, one_of(t.role, BRANCH_ROLES) & other.plan.contains("max_parallel")
                    ),
                ),
            ),
        ),
    )
    yield (
        "parked",
        "it is parked and waits for nothing",
        where(is_in(State.PARKED_DEPS), t.wake_at.is_(None), t.phase.is_distinct_from(Phase.WAITING.value)).where(
            ~awaits(*GATES, WaitKind.RESULT), t.name != Placeholder.REPLACEMENT.value
        ),
    )
    missed = (one_of(w.kind, ON_VERDICT) & has_verdict(other)) | (one_of(w.kind, ON_END) & one_of(other.state, FINAL))
    yield (
        "wait",
        "it missed the end of a task that it waits for",
        select(w.waiter_id)
        .where(w.pending, ~exists().where(other.id == w.target_id, other.watched, ~missed), t.id == w.waiter_id)
        .where(~final | one_of(w.kind, [WaitKind.STOP, WaitKind.RELEASE])),
    )
    yield (
        "counts",
        "its counts are not those of its branches",
        where(is_gathering, (t.succeeded != arrivals(True)) | (t.failed != arrivals(False))),
    )
    yield (
        "join",
        "all its branches have ended and it is not decided",
        where(is_gathering, ~t.is_open, t.succeeded + t.failed >= t.total),
    )
    yield (
        "compensation",
        "its compensation is owed and waits for nothing",
        where(t.compensates, one_of(t.state, [State.ERROR, State.CANCELLED]), ~awaits(WaitKind.STOP)),
    )
    yield (
        "key-held",
        "it has ended and still has its key",
        where(final, t.key_turn.is_not(None), ~awaits(WaitKind.RELEASE)),
    )
    yield (
        "key-free",
        "it waits for a key that nobody holds",
        where(is_in(State.PARKED_COORDINATOR), ~exists().where(other.key == t.key, other.key_slot.is_not(None))),
    )
    yield "key-missing", "it runs without its key", where(active, t.key.is_not(None), t.key_slot.is_(None))


@cache
def _all_rules() -> list[tuple[str, str, Select[Any]]]:
    t, d = tasks.c, deferred.c
    at_rest = ~exists().where(d.root_id == t.root_id) & ~exists().where(d.task_id == t.id)
    return [(rule, problem, it.where(at_rest) if rule in _DEFERRABLE else it) for rule, problem, it in _rules()]


def check(database: Database) -> list[Finding]:
    return [
        Finding(found[0], rule, problem)
        for rule, problem, statement in _all_rules()
        for found in database.by_index(statement)
    ] + [Finding(*found) for found in overdue.find(database)]
