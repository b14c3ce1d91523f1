"""Sums up a range of events in the database, so that the cost follows the traffic and not the store's size."""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Executable, bindparam, case, func, literal_column, select

from vega_celery.lifecycle.events import JOIN_REDUNDANT
from vega_celery.lifecycle.states import ACTIVE, FINAL, State
from vega_celery.store.database import Database
from vega_celery.store.reads.stream import newest_transaction
from vega_celery.store.reads.task_reads import Found
from vega_celery.store.schema import events, tasks
from vega_celery.store.sql import now, one_of

BOUNDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0, 3600.0, 21600.0)
"""The upper ends of the buckets, in seconds."""

_LONGEST_STEP = 60
_e, _t = events.c, tasks.c


class Mark(NamedTuple):
    """The newest event that could be seen. Lower numbers may still be held by transactions before `horizon`."""

    seq: int
    horizon: int
    at: float


def _sums() -> Executable:
    before = events.alias("before").c

    def since(state: State) -> ColumnElement[Any]:
        """When the task entered `state`, if that is the state which this event ends."""
        return (
            select(case((before.what == state.value, before.at)))
            .where(before.task_id == _e.task_id, before.seq + 0 < _e.seq)
            .where(one_of(before.what, set(State) - {State.CANCELLING}))
            .order_by((before.seq + 0).desc())
            .limit(1)
            .scalar_subquery()
        )

    began = case(
        (_e.what == State.RUNNING.value, since(State.QUEUED)),
        ((_e.attempt > 0) & one_of(_e.what, set(State) - ACTIVE), since(State.RUNNING)),
    )
    due = case(((_e.what == State.RUNNING.value) & (_t.due_at <= _e.at), _t.due_at))
    counted = one_of(_e.what, [*FINAL, State.RUNNING, JOIN_REDUNDANT]) | (
        (_e.attempt > 0) & one_of(_e.what, [State.QUEUED, State.PARKED_DEPS])
    )
    timed = (
        select(_t.name, _t.queue, _e.what, _e.reason, _e.at, began.label("began"), due.label("due"))
        .where(_e.seq > bindparam("after"), _e.seq <= bindparam("until"), counted, _t.id == _e.task_id)
        .where(_e.reason.is_distinct_from("unstarted"))
        .cte("timed")
        .prefix_with("MATERIALIZED")
        .c
    )
    seconds = timed.at - case((timed.due > timed.began, timed.due), else_=timed.began)
    bucket = case(
        *((seconds <= literal_column(str(bound)), literal_column(str(at))) for at, bound in enumerate(BOUNDS)),
        (timed.began.is_not(None), literal_column(str(len(BOUNDS)))),
    ).label("bucket")
    groups = (timed.name, timed.queue, timed.what, timed.reason, bucket)
    return select(*groups, func.count().label("events"), func.sum(seconds).label("seconds")).group_by(*groups)


_SUMS = _sums()
_NEXT = select(func.min(_e.seq)).where(_e.seq > bindparam("after"))


def mark(database: Database) -> Mark:
    seq, at = list(database.all(select(func.max(_e.seq), now()))[0])
    return Mark(seq or 0, newest_transaction(database) if database.is_postgres else 0, at)


def settled(database: Database, marks: list[Mark]) -> int:
    """How many of the marks have no event still to come below them.

    Any long transaction on the server holds a mark back, so one counts as settled once no step could still be open.
    """
    if not database.is_postgres:
        return len(marks)
    oldest, at = list(database.all(select(func.txid_snapshot_xmin(func.txid_current_snapshot()), now()))[0])
    return sum(it.horizon < oldest or at - it.at > _LONGEST_STEP for it in marks)


def next_seq(database: Database, after: int) -> int | None:
    seq: int | None = database.all(_NEXT, after=after)[0][0]
    return seq


def sums(database: Database, after: int, until: int) -> list[Found]:
    """Events in groups. `seconds` and `bucket` time the wait that a start ends, or the attempt that another ends."""
    return database.by_index(_SUMS, after=after, until=until)
