"""Branches that travel together: one message stands for a range of a join's rows."""

from collections.abc import Sequence
from math import ceil
from typing import Any, NamedTuple, Protocol

from sqlalchemy import Boolean, Double, bindparam, delete, insert, select, update

from vega_celery.lifecycle.drafts import new_id
from vega_celery.lifecycle.sending import IN_OUTBOX, PAUSED
from vega_celery.lifecycle.states import State
from vega_celery.store import deferred, rules
from vega_celery.store.apps import is_of_own_task
from vega_celery.store.claims import CLAIMED, Claim, Claimant
from vega_celery.store.database import Database, Transaction
from vega_celery.store.rows import Row
from vega_celery.store.schema import parcels, tasks
from vega_celery.store.sql import insert_many
from vega_celery.store.unit_of_work import UnitOfWork

_FIRST_PIECES = 16  # a parcel holds at most one part in this many of the join's branches so far
_MOST_PIECES = 500  # `scatter` makes no more parcels than this


class Route(Protocol):
    """What a parcel's message is addressed by: a draft, a row or an `Address`."""

    @property
    def name(self) -> str: ...
    @property
    def queue(self) -> str | None: ...
    @property
    def priority(self) -> int | None: ...
    @property
    def options(self) -> bytes | None: ...


class Address(NamedTuple):
    name: str
    queue: str | None
    priority: int | None
    options: bytes | None


class Parcel(NamedTuple):
    """A row of `vega_parcels`: the branches from `low` up to `high` of the join `task_id`.

    The message of a backup is a parcel too. It has no range, and has the `epoch` of the attempt that it backs up.
    """

    id: str
    task_id: str
    stripe: int
    low: int | None
    high: int | None
    epoch: int | None
    name: str
    queue: str | None
    priority: int | None
    options: bytes | None
    sent_at: float
    worker_id: str | None = None
    backoff: float | None = None


class Carried(NamedTuple):
    """What a claimed branch has in its row, in place of a message."""

    payload: bytes | None
    options: bytes | None


_TAKE = delete(parcels).where(parcels.c.id == bindparam("parcel")).returning(*parcels.c)
_SHORTEN = (
    update(parcels)
    .where(parcels.c.id == bindparam("parcel"))
    .values(low=parcels.c.low + bindparam("most"))
    .returning(*parcels.c)
)
_READ = select(parcels).where(parcels.c.id == bindparam("parcel"))
_INSERT = insert(parcels)
_in_range = (
    (tasks.c.parent_id == bindparam("join"))
    & (tasks.c.branch >= bindparam("low"))
    & (tasks.c.branch < bindparam("high"))
    & tasks.c.rides
)
_in_parcel = _in_range & (tasks.c.state == State.QUEUED.value)
_BRANCHES = select(tasks.c.id).where(_in_parcel)
_ANY_BRANCH = _BRANCHES.limit(1)
_by = Claimant._make(
    bindparam(f"by_{name}", type_=Boolean if name == "is_monitored" else None) for name in Claimant._fields
)
_CLAIM = (
    update(tasks)
    .where(_in_parcel)
    .values(state=State.RUNNING.value)
    .values(rules.claimed(tasks.c, bindparam("at", type_=Double), _by))
    .returning(*CLAIMED, *tasks.c[Carried._fields])
)


_MOVE = (
    update(tasks)
    .where(_in_range, tasks.c.state == bindparam("old"))
    .values(state=bindparam("new"), queue=bindparam("in_queue"))
    .returning(tasks.c.id, tasks.c.attempt)
)
IS_OWN_PAUSED = (parcels.c.sent_at == PAUSED) & is_of_own_task(parcels.c.task_id)
_PAUSED = select(parcels).where(parcels.c.queue == bindparam("in_queue"), IS_OWN_PAUSED).limit(_FIRST_PIECES)


def add(work: UnitOfWork, task: Row, route: Route, low: int | None, high: int | None, epoch: int | None = None) -> None:
    """Writes the parcels for a range of a join's branches, or with no range the parcel of a task's backup.

    A join's first branches go in several parcels, so that many processes start when its turn in the queue comes.
    """
    whole = Parcel(
        id="",
        task_id=task.id,
        stripe=task.stripe,
        low=low,
        high=high,
        epoch=epoch,
        name=route.name,
        queue=route.queue,
        priority=route.priority,
        options=route.options,
        sent_at=IN_OUTBOX,
    )
    if low is None or high is None:
        _write(work, whole, [(low, high)])
    else:
        _write(work, whole, _cut(low, high, ceil(high / _FIRST_PIECES)))


def take(work: UnitOfWork, parcel_id: str) -> Parcel | None:
    """Deletes and returns the parcel. A duplicate of its message then finds no parcel, and does nothing."""
    found = work.execute(_TAKE, parcel=parcel_id).first()
    return None if found is None else Parcel._make(found)


def branches_in(work: UnitOfWork, parcel: Parcel) -> list[Row]:
    ids = work.execute(_BRANCHES, join=parcel.task_id, low=parcel.low, high=parcel.high).scalars()
    return list(work.rows(ids).values())


def branch_ids(database: Database, parcel_id: str) -> list[str]:
    return [
        branch.id
        for parcel in database.all(_READ, parcel=parcel_id)
        for branch in database.all(_BRANCHES, join=parcel.task_id, low=parcel.low, high=parcel.high)
    ]


def unpack(work: UnitOfWork, parcel_id: str) -> None:
    """Deletes the parcel, and gives each of its branches a message of its own."""
    if (parcel := take(work, parcel_id)) is not None:
        for row in branches_in(work, parcel):
            work.send(row)


def pause(work: UnitOfWork, parcel: Parcel) -> None:
    """Parks the branches of a parcel that was taken, and keeps it under a new id, which no message has."""
    if _move(work, parcel, State.QUEUED, State.PARKED_COORDINATOR):
        paused = parcel._replace(id=new_id(), sent_at=PAUSED, worker_id=None, backoff=None)
        work.execute(_INSERT, **paused._asdict())


def unpause(work: UnitOfWork, queue: str) -> bool:
    """Queues the branches of some paused parcels, and has those sent. False if the queue has none."""
    found = [Parcel._make(it) for it in work.execute(_PAUSED, in_queue=queue, apps=work.transaction.database.app.ids)]
    work.transaction.lock(parcel.stripe for parcel in found)
    for parcel in sorted(found, key=lambda parcel: (parcel.task_id, parcel.low)):
        if take(work, parcel.id) and _move(work, parcel, State.PARKED_COORDINATOR, State.QUEUED):
            _write(work, parcel, [(parcel.low, parcel.high)])
        if work.is_over_budget:
            break
    return bool(found)


def _move(work: UnitOfWork, parcel: Parcel, old: State, new: State) -> bool:
    given = {"join": parcel.task_id, "low": parcel.low, "high": parcel.high, "old": old.value, "new": new.value}
    moved = work.execute(_MOVE, **given, in_queue=parcel.queue).all()
    if moved:
        ids, attempts = zip(*moved, strict=True)
        work.was_set(ids, state=new, queue=parcel.queue)
        work.note_many(ids, attempts, new)
    return bool(moved)


def claim(
    database: Database, parcel_id: str, stripe: int, most: int, by: Claimant, is_delivered: bool = True, whole: int = 0
) -> tuple[list[tuple[Claim, Any]], list[Parcel]]:
    """Claims the parcel's first `most` rows, or all of them if there are no more than `whole`.

    Returns each claim with its row, and the parcels that hold the rest. The rest of a delivered parcel is split in two,
    whose messages are to be sent, so that the work spreads over the workers. A parcel whose message is still on its way
    is only shortened.
    """

    def action(transaction: Transaction) -> tuple[list[tuple[Claim, Any]], list[Parcel]]:
        work = UnitOfWork(transaction)
        parcel = take(work, parcel_id) if is_delivered else _shorten(work, parcel_id, most)
        if parcel is None or parcel.low is None or parcel.high is None:
            return [], []
        if deferred.will_branches_be_swept(work, parcel.task_id):
            return [], []
        if paused := transaction.first_paused(parcel.queue, by.queue):
            take(work, parcel_id)
            pause(work, parcel._replace(queue=paused))
            return [], []
        high = parcel.high
        cut = high if high - parcel.low <= max(most, whole) else parcel.low + most
        where = {"join": parcel.task_id, "low": parcel.low, "high": cut, "at": work.now}
        claimant = {f"by_{name}": value for name, value in by._asdict().items() if name != "queue"}
        found = list(work.execute(_CLAIM, **where, **claimant))
        found.sort(key=lambda row: row.branch)
        if found:
            work.note_many([row.id for row in found], [row.attempt for row in found], State.RUNNING)
        claimed = [(Claim(*row[: len(CLAIMED)]), row) for row in found]
        # If the claimed range had no queued branch, look whether the rest has any before passing it on.
        has_rest = cut != high and (found or work.execute(_ANY_BRANCH, join=parcel.task_id, low=cut, high=high).first())
        if not has_rest:
            if not is_delivered:
                take(work, parcel_id)
            return claimed, []
        if not is_delivered:
            return claimed, [parcel._replace(low=cut)]
        # Split at a whole number of claims, so that no claim comes out short.
        if high - cut <= 2 * whole:
            middle = cut  # the rest is too small to split
        else:
            claims_left = (high - cut) // most
            middle = cut + claims_left // 2 * most
        _write(work, parcel, [(low, top) for low, top in ((cut, middle), (middle, high)) if low < top])
        return claimed, work.effects.parcels

    return database.transact(action, [stripe], shared=True)


def scatter(database: Database, parcel_id: str, stripe: int, most: int) -> list[Parcel]:
    """Cuts the parcel into ones of `most` rows or fewer, whose messages are to be sent."""

    def action(transaction: Transaction) -> list[Parcel]:
        work = UnitOfWork(transaction)
        parcel = take(work, parcel_id)
        if parcel is None or parcel.low is None or parcel.high is None:
            return []
        low, high = parcel.low, parcel.high
        if work.execute(_ANY_BRANCH, join=parcel.task_id, low=low, high=high).first():
            size = max(min(most, ceil((high - low) / _FIRST_PIECES)), ceil((high - low) / _MOST_PIECES))
            _write(work, parcel, _cut(low, high, size))
        return work.effects.parcels

    return database.transact(action, [stripe], shared=True)


def _shorten(work: UnitOfWork, parcel_id: str, most: int) -> Parcel | None:
    """Takes the first `most` rows off the parcel, and returns the parcel as it was before.

    The parcel is changed in place, so a process that gets its message meanwhile finds the rest.
    """
    found = work.execute(_SHORTEN, parcel=parcel_id, most=most).first()
    return None if found is None else Parcel._make(found)._replace(low=found.low - most)


def _cut(low: int, high: int, size: int) -> list[tuple[int, int]]:
    return [(start, min(start + size, high)) for start in range(low, high, size)]


def _write(work: UnitOfWork, template: Parcel, ranges: Sequence[tuple[int | None, int | None]]) -> None:
    """Writes a copy of `template` for each range, and adds the copies to the effects."""
    template = template._replace(sent_at=work.now if work.publishes else IN_OUTBOX, worker_id=None, backoff=None)
    new = [template._replace(id=new_id(), low=low, high=high) for low, high in ranges]
    varying = {name: [getattr(parcel, name) for parcel in new] for name in ("id", "low", "high")}
    common = {name: value for name, value in template._asdict().items() if name not in varying}
    work.flush()
    insert_many(work.transaction.connection, parcels, common, varying)
    work.effects.parcels += new
