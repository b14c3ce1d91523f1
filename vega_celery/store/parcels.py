"""Branches that travel together: one message stands for a range of a join's rows."""

from typing import Any, NamedTuple, Protocol

from sqlalchemy import bindparam, delete, insert, select, update

from vega_celery.lifecycle.drafts import new_id
from vega_celery.lifecycle.states import State
from vega_celery.store.claims import CLAIMED, Claim, Claimant
from vega_celery.store.database import Database, Transaction
from vega_celery.store.rows import Row
from vega_celery.store.schema import parcels, tasks
from vega_celery.store.step import Step


class Route(Protocol):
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


_TAKE = delete(parcels).where(parcels.c.id == bindparam("parcel")).returning(*parcels.c)
_riding = (
    (tasks.c.parent_id == bindparam("join"))
    & (tasks.c.branch >= bindparam("low"))
    & (tasks.c.branch < bindparam("high"))
    & (tasks.c.state == State.QUEUED.value)
    & tasks.c.rides
)
_RIDERS = select(tasks.c.id).where(_riding)
_ANY_RIDER = _RIDERS.limit(1)
_CLAIM = (
    update(tasks)
    .where(_riding)
    .values(
        state=State.RUNNING.value,
        epoch=tasks.c.epoch + 1,
        live_epoch=tasks.c.epoch + 1,
        attempt=tasks.c.attempt + 1,
        claim=bindparam("token"),
        worker_id=bindparam("by"),
        worker=bindparam("hostname"),
        started_at=bindparam("at"),
        wake_at=tasks.c.backup_after + bindparam("at"),
        rides=False,
    )
    .returning(*CLAIMED, tasks.c.payload, tasks.c.options, tasks.c.branch)
)


def add(step: Step, task: Row, route: Route, low: int | None, high: int | None, epoch: int | None = None) -> None:
    where = (route.name, route.queue, route.priority, route.options)
    _post(step, [Parcel(new_id(), task.id, task.stripe, low, high, epoch, *where, 0.0)])


def take(step: Step, parcel_id: str) -> Parcel | None:
    """Deleting the parcel is what makes a duplicate of its message do nothing."""
    found = step.execute(_TAKE, parcel=parcel_id).first()
    return None if found is None else Parcel._make(found)


def riders(step: Step, parcel: Parcel) -> list[Row]:
    ids = step.execute(_RIDERS, join=parcel.task_id, low=parcel.low, high=parcel.high).scalars()
    return list(step.rows(ids).values())


def claim(
    database: Database, parcel_id: str, stripe: int, most: int, by: Claimant
) -> tuple[list[tuple[Claim, Any]], list[Parcel]]:
    """Claims the parcel's first rows, and splits the rest in two so that the work spreads over the workers."""

    def work(transaction: Transaction) -> tuple[list[tuple[Claim, Any]], list[Parcel]]:
        step = Step(transaction)
        parcel = take(step, parcel_id)
        if parcel is None or parcel.low is None or parcel.high is None:
            return [], []
        cut, high = min(parcel.low + most, parcel.high), parcel.high
        where = {"join": parcel.task_id, "low": parcel.low, "high": cut, "at": step.now}
        found = list(step.execute(_CLAIM, **where, token=by.token, by=by.worker_id, hostname=by.hostname))
        found.sort(key=lambda row: row.branch)
        if found:
            step.note_many([row.id for row in found], [row.attempt for row in found], State.RUNNING)
        if cut < high and (found or step.execute(_ANY_RIDER, join=parcel.task_id, low=cut, high=high).first()):
            # Split at a whole number of claims, so that no claim comes out short.
            middle = cut + (high - cut) // most // 2 * most
            halves = [(low, top) for low, top in ((cut, middle), (middle, high)) if low < top]
            _post(step, [parcel._replace(id=new_id(), low=low, high=top) for low, top in halves])
        return [(Claim(*row[: len(CLAIMED)]), row) for row in found], step.effects.parcels

    return database.transact(work, [stripe], shared=True)


def _post(step: Step, new: list[Parcel]) -> None:
    sent_at = step.now if step.has_broker else 0.0
    new = [parcel._replace(sent_at=sent_at, worker_id=None, backoff=None) for parcel in new]
    step.execute(insert(parcels).values([parcel._asdict() for parcel in new]))
    step.effects.parcels += new
