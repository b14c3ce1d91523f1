"""Statements over a join's own branches."""

import uuid
from collections.abc import Collection, Iterator
from typing import Any

from sqlalchemy import bindparam, exists, select, update

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import BRANCH_ROLES, Role, Series, new_id
from vega_celery.lifecycle.sending import IN_OUTBOX
from vega_celery.lifecycle.states import PARKED, State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.store import parcels
from vega_celery.store.rows import Row
from vega_celery.store.schema import tasks, waits
from vega_celery.store.sql import among, flag, insert_many, one_of
from vega_celery.store.tree import PAGE
from vega_celery.store.unit_of_work import BYTES_PER_UNIT, UnitOfWork

_own = tasks.c.parent_id == bindparam("join")
_in_page = (tasks.c.branch >= bindparam("low")) & (tasks.c.branch < bindparam("high"))
_idle = tasks.c.state == State.IDLE.value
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
    .where(_own, _in_page, _idle, one_of(tasks.c.role, BRANCH_ROLES))
    .order_by(tasks.c.branch, tasks.c.seq)
)
_QUEUE_RIDERS = update(tasks).where(among(tasks.c.id)).values(state=State.QUEUED.value)
_is_later_step = exists().where(waits.c.waiter_id == tasks.c.id, waits.c.kind == WaitKind.FEED.value)
# A branch that was cancelled before its page's turn needs the value for a resume.
_FEED = (
    update(tasks)
    .where(_own, _in_page, tasks.c.takes_input, one_of(tasks.c.role, BRANCH_ROLES), ~_is_later_step)
    .where(one_of(tasks.c.state, [State.IDLE, State.CANCELLED]))
    .values(input=bindparam("value"))
    .returning(tasks.c.id)
)
_BLOCKED = select(tasks.c.id).where(_own, one_of(tasks.c.role, BRANCH_ROLES), one_of(tasks.c.state, PARKED))
_LANES = (
    select(tasks.c.id).where(_own, _in_page, one_of(tasks.c.role, BRANCH_ROLES)).order_by(tasks.c.branch, tasks.c.seq)
)
_THEN = select(tasks.c.id).where(_own, tasks.c.branch.is_(None), tasks.c.role == Role.THEN.value).order_by(tasks.c.seq)
_handed = tasks.alias("handed").c
_SPEND = (
    update(tasks)
    .where(_own, _in_page, one_of(tasks.c.role, BRANCH_ROLES))
    .where(
        exists().where(
            *(_handed.parent_id == tasks.c.parent_id, _handed.branch == tasks.c.branch),
            *(_handed.role == Role.BRANCH.value, _handed.state == State.SUCCESS.value),
        )
    )
    .values(spent=True)
    .returning(tasks.c.id)
)
_LENDERS = select(tasks.c.id, tasks.c.keeps_result, flag(tasks.c.result == values.FORGOTTEN, "is_forgotten")).where(
    among(tasks.c.id)
)


def page_of(join_id: str, low: int, size: int = PAGE) -> dict[str, Any]:
    return {"join": join_id, "low": low, "high": low + size}


def write_series(work: UnitOfWork, join: Row, run: Series, common: dict[str, Any], queued: bool) -> None:
    """Adds the run after the join's present branches."""
    size, low = len(run.payloads), join.total
    # Neighbouring ids keep the writes of a wide join on a few index pages.
    suffix, first = new_id()[8:], uuid.uuid4().int % (1 << 31)
    ids = run.ids or [f"{number:08x}{suffix}" for number in range(first, first + size)]
    common = {**run.template.columns(), **common, "created_at": work.now, "rides": run.rides}
    common["call"] = next(iter(run.ids), None)
    common["state"] = (State.QUEUED if queued else State.IDLE).value
    varying: dict[str, Any] = {"id": ids, "branch": range(low, low + size), "payload": run.payloads}
    optional = (("branch_name", run.names), ("shown", run.shown), ("options", run.options))
    varying |= {name: column for name, column in optional if any(column)}
    common = {name: value for name, value in common.items() if name not in varying}
    if queued and not run.rides:
        common["sent_at"] = IN_OUTBOX
        work.effects.unsent += ids
    work.flush()
    insert_many(work.transaction.connection, tasks, common, varying)
    for state in (State.IDLE, State.QUEUED) if queued else (State.IDLE,):
        work.note_many(ids, [0] * size, state)
    if queued and run.rides:
        parcels.add(work, join, run.template, low, low + size)


def queue_in_parcels(work: UnitOfWork, join: Row, low: int, size: int) -> list[str]:
    """Queues the page's idle branches that travel together, and returns the ids of the others."""
    idle = list(work.execute(_IDLE, **page_of(join.id, low, size)))
    spans: list[list[Any]] = []
    for found in idle:
        if found.rides and not work.has_read(found.id):
            if spans and _parcel_of(spans[-1][-1]) == _parcel_of(found) and spans[-1][-1].branch + 1 == found.branch:
                spans[-1].append(found)
            else:
                spans.append([found])
    ids = [found.id for span in spans for found in span]
    if ids:
        work.execute(_QUEUE_RIDERS, ids=ids)
        work.note_many(ids, [0] * len(ids), State.QUEUED)
    for span in spans:
        parcels.add(work, join, span[0], span[0].branch, span[-1].branch + 1)
    riding = set(ids)
    return [found.id for found in idle if found.id not in riding]


def _parcel_of(rider: Any) -> tuple[Any, ...]:
    """Riders that were composed one by one differ in their options, and have the same `call`."""
    return rider.name, rider.queue, rider.priority, rider.call or rider.options


def idle_between(work: UnitOfWork, join: Row, low: int, high: int) -> list[Row]:
    return list(work.rows(work.execute(_IDLE, join=join.id, low=low, high=high).scalars()).values())


def feed(work: UnitOfWork, join: Row, value: bytes, low: int, size: int) -> None:
    """Hands a value to the first step of each of the page's branches that takes one."""
    ids = list(work.execute(_FEED, **page_of(join.id, low, size), value=value).scalars())
    work.was_set(ids, input=value)
    work.room -= len(ids) * (1 + len(value) // BYTES_PER_UNIT)


def blocked(work: UnitOfWork, join: Row) -> list[str]:
    return list(work.execute(_BLOCKED, join=join.id).scalars())


def all_rows(work: UnitOfWork, join: Row) -> Iterator[Row]:
    for low in range(0, join.total, PAGE):
        rows = work.rows(work.execute(_LANES, **page_of(join.id, low)).scalars()).values()
        work.read_blobs(rows)
        yield from rows


def rows_of(work: UnitOfWork, join: Row, branch: int) -> list[Row]:
    return list(work.rows(work.execute(_LANES, join=join.id, low=branch, high=branch + 1).scalars()).values())


def then_steps(work: UnitOfWork, join: Row) -> list[Row]:
    return list(work.rows(work.execute(_THEN, join=join.id).scalars()).values())


def spend(work: UnitOfWork, join: Row, low: int) -> None:
    """Marks the page's branches that gave a value, with all the steps that led to it."""
    ids = list(work.execute(_SPEND, **page_of(join.id, low)).scalars())
    work.was_set(ids, spent=True)
    work.room -= len(ids)


def existing(work: UnitOfWork, ids: Collection[str]) -> dict[str, Any]:
    """Those of the tasks that exist, with `keeps_result` and `is_forgotten`. No tree is locked."""
    return {found.id: found for found in work.execute(_LENDERS, ids=ids)} if ids else {}
