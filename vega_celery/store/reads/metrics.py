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

_LONGEST_TRANSACTION = 60  # seconds
_event = events.c
_task = tasks.c


class Mark(NamedTuple):
    """The newest event that could be seen. Lower numbers may still be held by transactions before `horizon`."""

    seq: int
    horizon: int
    at: float


def _sums() -> Executable:
    before = events.alias("before").c

    def since(state: State) -> ColumnElement[Any]:
        """When the task entered `state`, if that is the state which this event ends."""
        # `seq + 0` cannot use the index on `seq`, so the planner finds the earlier events by their task.
        return (
            select(case((before.what == state.value, before.at)))
            .where(before.task_id == _event.task_id, before.seq + 0 < _event.seq)
            .where(one_of(before.what, set(State) - {State.CANCELLING}))
            .order_by((before.seq + 0).desc())
            .limit(1)
            .scalar_subquery()
        )

    began = case(
        (_event.what == State.RUNNING.value, since(State.QUEUED)),
        ((_event.attempt > 0) & one_of(_event.what, set(State) - ACTIVE), since(State.RUNNING)),
    )
    due = case(((_event.what == State.RUNNING.value) & (_task.due_at <= _event.at), _task.due_at))
    counted = one_of(_event.what, [*FINAL, State.RUNNING, JOIN_REDUNDANT]) | (
        (_event.attempt > 0) & one_of(_event.what, [State.QUEUED, State.PARKED_DEPS])
    )
    timed = (
        select(_task.name, _task.queue, _event.what, _event.reason, _event.at, began.label("began"), due.label("due"))
        .where(_event.seq > bindparam("after"), _event.seq <= bindparam("until"), counted, _task.id == _event.task_id)
        .where(_event.reason.is_distinct_from("unstarted"))
        .cte("timed")
        .prefix_with("MATERIALIZED")
        .c
    )
    seconds = timed.at - case((timed.due > timed.began, timed.due), else_=timed.began)
    bucket = case(
        *((seconds <= literal_column(str(bound)), literal_column(str(index))) for index, bound in enumerate(BOUNDS)),
        (timed.began.is_not(None), literal_column(str(len(BOUNDS)))),
    ).label("bucket")
    groups = (timed.name, timed.queue, timed.what, timed.reason, bucket)
    return select(*groups, func.count().label("events"), func.sum(seconds).label("seconds")).group_by(*groups)


_SUMS = _sums()
_NEXT = select(func.min(_event.seq)).where(_event.seq > bindparam("after"))


def mark(database: Database) -> Mark:
    seq, at = list(database.all(select(func.max(_event.seq), now()))[0])
    return Mark(seq or 0, newest_transaction(database) if database.is_postgres else 0, at)


def settled(database: Database, marks: list[Mark]) -> int:
    """How many of the marks have no event still to come below them.

    Any long transaction on the server holds a mark back. So a mark also counts as settled once it is older than any
    transaction of the settle step could be.
    """
    if not database.is_postgres:
        return len(marks)
    oldest, at = list(database.all(select(func.txid_snapshot_xmin(func.txid_current_snapshot()), now()))[0])
    return sum(taken.horizon < oldest or at - taken.at > _LONGEST_TRANSACTION for taken in marks)


def next_seq(database: Database, after: int) -> int | None:
    seq: int | None = database.all(_NEXT, after=after)[0][0]
    return seq


def sums(database: Database, after: int, until: int) -> list[Found]:
    """Counts of events, in groups.

    For a start, `seconds` and `bucket` measure the wait in the queue. For any other event they measure the attempt.
    """
    return database.by_index(_SUMS, after=after, until=until)
