"""Statements over a join's own branches."""

import uuid
from collections.abc import Collection, Iterator
from typing import Any

from sqlalchemy import bindparam, exists, select, update

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import BRANCH_ROLES, Kind, Role, Series, new_id
from vega_celery.lifecycle.offers import digest_of
from vega_celery.lifecycle.sending import IN_OUTBOX
from vega_celery.lifecycle.states import PARKED, State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.store import parcels
from vega_celery.store.rows import Row
from vega_celery.store.schema import tasks, waits
from vega_celery.store.sql import among, flag, insert_many, one_of
from vega_celery.store.tree import PAGE
from vega_celery.store.unit_of_work import BYTES_PER_UNIT, UnitOfWork

_FEWEST_RIDERS = 16
_WIDEST_GAP = 15  # the reused branches that may lie between two in a parcel

_of_join = tasks.c.parent_id == bindparam("join")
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
    .where(_of_join, _in_page, _idle, one_of(tasks.c.role, BRANCH_ROLES))
    .order_by(tasks.c.branch, tasks.c.seq)
)
_QUEUE = update(tasks).where(among(tasks.c.id)).values(state=State.QUEUED.value)
_is_later_step = exists().where(waits.c.waiter_id == tasks.c.id, waits.c.kind == WaitKind.FEED.value)
# Cancelled branches are fed too: a branch that was cancelled before its page was fed needs the value for a resume.
_FEED = (
    update(tasks)
    .where(_of_join, _in_page, tasks.c.takes_input, one_of(tasks.c.role, BRANCH_ROLES), ~_is_later_step)
    .where(one_of(tasks.c.state, [State.IDLE, State.CANCELLED]))
    .values(input=bindparam("value"))
    .returning(tasks.c.id, flag(tasks.c.rides & tasks.c.likeness.is_not(None), "is_riding_part"))
)
_NOTE_INPUT = update(tasks).where(among(tasks.c.id)).values(likeness=tasks.c.likeness + bindparam("input_of_part"))
_BLOCKED = select(tasks.c.id).where(_of_join, one_of(tasks.c.role, BRANCH_ROLES), one_of(tasks.c.state, PARKED))
_BRANCH_ROWS = (
    select(tasks.c.id)
    .where(_of_join, _in_page, one_of(tasks.c.role, BRANCH_ROLES))
    .order_by(tasks.c.branch, tasks.c.seq)
)
_is_erased = tasks.c.is_pruned | (tasks.c.payload.is_(None) & (tasks.c.spent | (tasks.c.state != State.SUCCESS.value)))
_NOT_SIMPLE = (
    select(tasks.c.id)
    .where(_of_join, one_of(tasks.c.role, BRANCH_ROLES))
    .where((tasks.c.role != Role.BRANCH.value) | (tasks.c.kind != Kind.TASK.value) | tasks.c.has_gates | _is_erased)
    .limit(1)
)
_THEN = (
    select(tasks.c.id).where(_of_join, tasks.c.branch.is_(None), tasks.c.role == Role.THEN.value).order_by(tasks.c.seq)
)
_last_step = tasks.alias("handed").c
_SPEND = (
    update(tasks)
    .where(_of_join, _in_page, one_of(tasks.c.role, BRANCH_ROLES))
    .where(
        exists().where(
            _last_step.parent_id == tasks.c.parent_id,
            _last_step.branch == tasks.c.branch,
            _last_step.role == Role.BRANCH.value,
            _last_step.state == State.SUCCESS.value,
        )
    )
    .values(spent=True)
    .returning(tasks.c.id)
)
_EXISTING = select(tasks.c.id, tasks.c.keeps_result, flag(tasks.c.result == values.FORGOTTEN, "is_forgotten")).where(
    among(tasks.c.id)
)


def page_of(join_id: str, low: int, size: int = PAGE) -> dict[str, Any]:
    """The parameters that select `size` of the join's branches, from number `low` on."""
    return {"join": join_id, "low": low, "high": low + size}


def write_series(work: UnitOfWork, join: Row, series: Series, common: dict[str, Any], queued: bool) -> None:
    """Adds the series after the join's present branches. With `queued`, they start as far as flow control allows."""
    size = len(series.payloads)
    low = join.total
    # Neighbouring ids keep the writes of a wide join on a few index pages.
    suffix = new_id()[8:]
    first = uuid.uuid4().int % (1 << 31)
    ids = series.ids or [f"{number:08x}{suffix}" for number in range(first, first + size)]
    common = {**series.template.columns(), **common, "created_at": work.now}
    needs_pass = series.template.is_flow_controlled or join.fair_key is not None
    rides = common["rides"] = series.rides and not needs_pass
    is_held_back = needs_pass or (not rides and series.template.queue in work.transaction.paused)
    state = State.IDLE if not queued else State.PARKED_COORDINATOR if is_held_back else State.QUEUED
    common.setdefault("fair_key", join.fair_key)
    common["call"] = series.call
    common["may_ride"] = series.rides or None
    common["state"] = state.value
    varying: dict[str, Any] = {"id": ids, "branch": range(low, low + size), "payload": series.payloads}
    optional = (("branch_name", series.names), ("shown", series.shown), ("options", series.options))
    varying |= {name: column for name, column in (*optional, ("likeness", series.likenesses)) if any(column)}
    common = {name: value for name, value in common.items() if name not in varying}
    if state is State.PARKED_COORDINATOR:
        work.held_back += ids
    elif queued and not rides:
        common["sent_at"] = IN_OUTBOX
        work.effects.unsent += ids
    work.flush()
    insert_many(work.transaction.connection, tasks, common, varying)
    work.note_many(ids, [0] * size, State.IDLE)
    if queued:
        work.note_many(ids, [0] * size, state)
    if queued and rides:
        parcels.add(work, join, series.template, low, low + size)


def queue_in_parcels(work: UnitOfWork, join: Row, low: int, size: int) -> list[str]:
    """Queues the page's idle branches that travel in parcels, and returns the ids of the others."""
    idle = list(work.execute(_IDLE, **page_of(join.id, low, size)))
    spans: list[list[Any]] = []  # consecutive branches that can share a parcel
    for found in idle:
        if found.rides and not work.has_read(found.id):
            if spans and _continues(spans[-1][-1], found):
                spans[-1].append(found)
            else:
                spans.append([found])
    ids = [found.id for span in spans for found in span]
    if ids:
        work.execute(_QUEUE, ids=ids)
        work.note_many(ids, [0] * len(ids), State.QUEUED)
    for span in spans:
        parcels.add(work, join, span[0], span[0].branch, span[-1].branch + 1)
    in_parcels = set(ids)
    return [found.id for found in idle if found.id not in in_parcels]


def queue_riders(work: UnitOfWork, join: Row, riders: list[Row]) -> list[Row]:
    """Queues new branches in parcels, where enough of them are close together. Returns the others."""
    spans: list[list[Row]] = []
    for row in riders:
        if spans and _continues(spans[-1][-1], row, _WIDEST_GAP):
            spans[-1].append(row)
        else:
            spans.append([row])
    for span in spans:
        if len(span) >= _FEWEST_RIDERS:
            for row in span:
                work.move(row, State.QUEUED)
                row.rides = True
            parcels.add(work, join, span[0], span[0].branch, (span[-1].branch or 0) + 1)
    return [row for row in riders if not row.rides]


def _continues(previous: Any, branch: Any, gap: int = 0) -> bool:
    """Whether at most `gap` others lie between the two, and `branch` can travel in the same parcel."""
    return bool(_parcel_key(previous) == _parcel_key(branch) and 0 < branch.branch - previous.branch <= gap + 1)


def _parcel_key(branch: Any) -> tuple[Any, ...]:
    """Equal for branches that can share a parcel.

    The branches of a series that were composed one by one differ in their options, but have the same `call`.
    """
    return branch.name, branch.queue, branch.priority, branch.call or branch.options


def idle_between(work: UnitOfWork, join: Row, low: int, high: int) -> list[Row]:
    return list(work.rows(work.execute(_IDLE, join=join.id, low=low, high=high).scalars()).values())


def feed(work: UnitOfWork, join: Row, value: bytes, low: int, size: int) -> None:
    """Hands a value to the first step of each of the page's branches that takes one."""
    fed = list(work.execute(_FEED, **page_of(join.id, low, size), value=value))
    ids = [found.id for found in fed]
    work.was_set(ids, input=value)
    if riding := [found.id for found in fed if found.is_riding_part]:
        work.execute(_NOTE_INPUT, ids=riding, input_of_part=f":{digest_of(value)}")  # a parcel skips admission
    work.budget_left -= len(ids) * (1 + len(value) // BYTES_PER_UNIT)


def blocked(work: UnitOfWork, join: Row) -> list[str]:
    """The ids of the branches' rows that are parked."""
    return list(work.execute(_BLOCKED, join=join.id).scalars())


def all_rows(work: UnitOfWork, join: Row, numbers: range) -> Iterator[Row]:
    """The rows of the join's own branches that have these numbers, in order, with their large columns read."""
    for low in numbers[::PAGE]:
        page = page_of(join.id, low, min(PAGE, numbers.stop - low))
        rows = work.rows(work.execute(_BRANCH_ROWS, **page).scalars()).values()
        work.read_blobs(rows)
        yield from rows


def are_all_simple(work: UnitOfWork, join: Row) -> bool:
    """Whether each branch is one task of the join's own, of which nothing that a resume needs has been erased."""
    return not join.borrows and work.execute(_NOT_SIMPLE, join=join.id).first() is None


def rows_of(work: UnitOfWork, join: Row, branch: int) -> list[Row]:
    return list(work.rows(work.execute(_BRANCH_ROWS, join=join.id, low=branch, high=branch + 1).scalars()).values())


def then_steps(work: UnitOfWork, join: Row) -> list[Row]:
    return list(work.rows(work.execute(_THEN, join=join.id).scalars()).values())


def spend(work: UnitOfWork, join: Row, low: int) -> None:
    """Sets `spent` on the page's branches that succeeded, and on the earlier steps of their chains."""
    ids = list(work.execute(_SPEND, **page_of(join.id, low)).scalars())
    work.was_set(ids, spent=True)
    work.budget_left -= len(ids)


def existing(work: UnitOfWork, ids: Collection[str]) -> dict[str, Any]:
    """The tasks among `ids` that exist, each with `keeps_result` and `is_forgotten`. No tree is locked."""
    return {found.id: found for found in work.execute(_EXISTING, ids=ids)} if ids else {}
