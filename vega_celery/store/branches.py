"""Statements over a join's own branches."""

import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import Executable, bindparam, exists, null, select, update

from vega_celery.lifecycle.drafts import Role, Run, new_id
from vega_celery.lifecycle.states import FINAL, PARKED, State
from vega_celery.store import parcels
from vega_celery.store.rows import Row
from vega_celery.store.schema import tasks, waits
from vega_celery.store.sql import among, insert_many, one_of
from vega_celery.store.step import Step
from vega_celery.store.tree import LANES
from vega_celery.store.waits import Why

_PAGE = 5000


class Outcome(NamedTuple):
    branch: int
    name: str | None
    task_id: str
    state: str | None  # None: a borrowed task that no longer exists
    reason: str | None
    finished_at: float | None
    error: bytes | None
    result: bytes | None

    @property
    def succeeded(self) -> bool:
        return self.state == State.SUCCESS and self.reason is None

    @property
    def is_pending(self) -> bool:
        return self.state is not None and self.state not in FINAL and self.reason is None


def _outcomes(borrowed: bool, with_results: bool) -> Executable:
    ending = (tasks.c.state, tasks.c.reason, tasks.c.finished_at, tasks.c.error)
    result = tasks.c.result if with_results else null()
    if borrowed:
        return (
            select(waits.c.branch, waits.c.branch_name, waits.c.target_id, *ending, result)
            .join_from(waits, tasks, tasks.c.id == waits.c.target_id, isouter=True)
            .where(waits.c.waiter_id == bindparam("join"), waits.c.kind == Why.BRANCH.value)
        )
    return select(tasks.c.branch, tasks.c.branch_name, tasks.c.id, *ending, result).where(
        _own, tasks.c.role == Role.BRANCH.value, _in_page
    )


_own = tasks.c.parent_id == bindparam("join")
_in_page = (tasks.c.branch >= bindparam("low")) & (tasks.c.branch < bindparam("high"))
_idle = tasks.c.state == State.IDLE.value
_OUTCOMES = {(b, r): _outcomes(b, r) for b in (False, True) for r in (False, True)}
_IDLE = (
    select(
        tasks.c.id,
        tasks.c.branch,
        tasks.c.rides,
        tasks.c.name,
        tasks.c.queue,
        tasks.c.priority,
        tasks.c.call,
        tasks.c.options,
    )
    .where(_own, _in_page, _idle, one_of(tasks.c.role, LANES))
    .order_by(tasks.c.branch, tasks.c.seq)
)
_QUEUE_RIDERS = update(tasks).where(among(tasks.c.id)).values(state=State.QUEUED.value)
_is_later_step = exists().where(waits.c.waiter_id == tasks.c.id, waits.c.kind == Why.FEED.value)
_FEED = (
    update(tasks)
    .where(_own, _idle, tasks.c.takes_input, one_of(tasks.c.role, LANES), ~_is_later_step)
    .values(input=bindparam("value"))
)
_BLOCKED = select(tasks.c.id).where(_own, one_of(tasks.c.role, LANES), one_of(tasks.c.state, PARKED))
_LANES = select(tasks.c.id).where(_own, _in_page, one_of(tasks.c.role, LANES)).order_by(tasks.c.branch, tasks.c.seq)
_THEN = select(tasks.c.id).where(_own, tasks.c.branch.is_(None), tasks.c.role == Role.THEN.value).order_by(tasks.c.seq)
_handed = tasks.alias("handed").c
_SPEND = (
    update(tasks)
    .where(_own, one_of(tasks.c.role, LANES))
    .where(
        exists().where(
            *(_handed.parent_id == tasks.c.parent_id, _handed.branch == tasks.c.branch),
            *(_handed.role == Role.BRANCH.value, _handed.state == State.SUCCESS.value),
        )
    )
    .values(spent=True)
    .returning(tasks.c.id)
)


def pages(join: Row) -> Iterator[dict[str, Any]]:
    for low in range(0, join.total, _PAGE):
        yield {"join": join.id, "low": low, "high": low + _PAGE}


def outcomes(step: Step, join: Row, with_results: bool) -> Iterator[Outcome]:
    """Every branch in order, a page at a time."""
    borrowed: dict[int, list[Outcome]] = {}
    if join.borrows:
        for found in step.execute(_OUTCOMES[True, with_results], join=join.id):
            borrowed.setdefault(found[0] // _PAGE, []).append(Outcome._make(found))
    for number, page in enumerate(pages(join)):
        own = [Outcome._make(found) for found in step.execute(_OUTCOMES[False, with_results], **page)]
        yield from sorted(own + borrowed.get(number, []), key=lambda outcome: outcome.branch)


def write_run(step: Step, join: Row, run: Run, common: dict[str, Any], queued: bool) -> None:
    """Adds the run after the join's present branches."""
    size, low = len(run.payloads), join.total
    # Neighbouring ids keep the writes of a wide join on a few index pages.
    suffix, first = new_id()[8:], uuid.uuid4().int % (1 << 31)
    ids = run.ids or [f"{number:08x}{suffix}" for number in range(first, first + size)]
    common = {**run.template.columns(), **common, "created_at": step.now, "rides": run.rides}
    common["call"] = next(iter(run.ids), None)
    common["state"] = (State.QUEUED if queued else State.IDLE).value
    varying: dict[str, Any] = {"id": ids, "branch": range(low, low + size), "payload": run.payloads}
    optional = (("branch_name", run.names), ("shown", run.shown), ("options", run.options))
    varying |= {name: column for name, column in optional if any(column)}
    common = {name: value for name, value in common.items() if name not in varying}
    if queued and not run.rides:
        common["sent_at"] = 0.0
        step.effects.unsent += ids
    step.flush()
    insert_many(step.transaction.connection, tasks, common, varying)
    for state in (State.IDLE, State.QUEUED) if queued else (State.IDLE,):
        step.note_many(ids, [0] * size, state)
    if queued and run.rides:
        parcels.add(step, join, run.template, low, low + size)


def release_riders(step: Step, join: Row) -> Iterator[list[str]]:
    """Queues the idle branches that travel together, and yields the ids of the others."""
    for page in pages(join):
        idle = list(step.execute(_IDLE, **page))
        spans: list[list[Any]] = []
        for found in idle:
            if found.rides and not step.has_read(found.id):
                if (
                    spans
                    and _parcel_of(spans[-1][-1]) == _parcel_of(found)
                    and spans[-1][-1].branch + 1 == found.branch
                ):
                    spans[-1].append(found)
                else:
                    spans.append([found])
        ids = [found.id for span in spans for found in span]
        if ids:
            step.execute(_QUEUE_RIDERS, ids=ids)
            step.note_many(ids, [0] * len(ids), State.QUEUED)
        for span in spans:
            parcels.add(step, join, span[0], span[0].branch, span[-1].branch + 1)
        riding = set(ids)
        yield [found.id for found in idle if found.id not in riding]


def _parcel_of(rider: Any) -> tuple[Any, ...]:
    """Riders that were composed one by one differ in their options, and have the same `call`."""
    return rider.name, rider.queue, rider.priority, rider.call or rider.options


def idle_between(step: Step, join: Row, low: int, high: int) -> list[Row]:
    return list(step.rows(step.execute(_IDLE, join=join.id, low=low, high=high).scalars()).values())


def feed(step: Step, join: Row, value: bytes | None) -> None:
    """Hands a value to the first step of every branch that takes one."""
    step.was_set(step.execute(_FEED.returning(tasks.c.id), join=join.id, value=value).scalars(), input=value)


def blocked(step: Step, join: Row) -> list[str]:
    return list(step.execute(_BLOCKED, join=join.id).scalars())


def lanes(step: Step, join: Row) -> Iterator[Row]:
    for page in pages(join):
        rows = step.rows(step.execute(_LANES, **page).scalars()).values()
        step.read_blobs(rows)
        yield from rows


def lane(step: Step, join: Row, branch: int) -> list[Row]:
    return list(step.rows(step.execute(_LANES, join=join.id, low=branch, high=branch + 1).scalars()).values())


def then_steps(step: Step, join: Row) -> list[Row]:
    return list(step.rows(step.execute(_THEN, join=join.id).scalars()).values())


def spend(step: Step, join: Row) -> None:
    """Marks the branches that gave a value, with all the steps that led to it."""
    step.was_set(step.execute(_SPEND, join=join.id).scalars(), spent=True)
