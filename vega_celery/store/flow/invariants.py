"""What holds of flow control in a healthy store. A line, a turn or a throttle may be empty, and a pass spent."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, Select, and_, case, exists, func, select

from vega_celery.lifecycle.flow import NO_KEY
from vega_celery.lifecycle.sending import PAUSED
from vega_celery.lifecycle.states import State
from vega_celery.store import rules
from vega_celery.store.schema import claim_log, events, lines, parcels, passes, tasks, throttles, turns, waiters

_ROUNDING = 0.0005  # seconds

_task = tasks.c
_line = lines.c
_waiter = waiters.c


def all_rules() -> Iterator[tuple[str, str, Select[Any]]]:
    """As the rules of `store/invariants.py`."""
    yield (
        "line",
        "it is held back and has no place in its line",
        select(_task.id).where(rules.is_held_back(_task), ~_is_in_its_line(), ~_is_in_a_paused_parcel()),
    )
    yield (
        "waiter",
        "it has a place in a line and is not held back",
        select(_waiter.task_id).where(~exists().where(_task.id == _waiter.task_id, rules.is_held_back(_task))),
    )
    yield "turn", "its line waits for no turn or throttle", _first_of_each_lost_line()
    yield "pass", "it was sent past its throttle or its turn", select(_task.id).where(_was_sent_with_no_pass())
    yield "burst", "it began though its throttle was used up", select(_task.id).where(_began_too_soon())


def _is_in_its_line() -> ColumnElement[bool]:
    """A release reads a line only from its head on, and takes the rate from the waiter."""

    def if_throttled(column: ColumnElement[Any], otherwise: str | None = None) -> ColumnElement[Any]:
        return case((rules.is_throttled(_task), column), else_=otherwise)

    return exists().where(
        _waiter.task_id == _task.id,
        _waiter.seq == _task.seq,
        _waiter.claims.is_not_distinct_from(if_throttled(_task.throttle_claims)),
        _waiter.period.is_not_distinct_from(if_throttled(_task.throttle_period)),
        _line.id == _waiter.line_id,
        _line.head <= _waiter.seq,
        *(_line[name] == func.coalesce(_task[name], NO_KEY) for name in ("app", "queue", "fair_key")),
        _line.throttle_key + "" == if_throttled(_task.throttle_key, NO_KEY),  # `||` keeps the planner off its index
    )


def _is_in_a_paused_parcel() -> ColumnElement[bool]:
    parcel = parcels.c
    return _task.rides & exists().where(
        parcel.task_id == _task.parent_id,
        parcel.low <= _task.branch,
        _task.branch < parcel.high,
        parcel.sent_at + 0 == PAUSED,
    )


def _first_of_each_lost_line() -> Select[Any]:
    in_line = _waiter.line_id == _line.id
    first = select(_waiter.task_id).where(in_line).order_by(_waiter.seq).limit(1).scalar_subquery()
    awaited = (exists().where(table.c.id == _line.waits_for) for table in (turns, throttles))
    return select(first).select_from(lines).where(exists().where(in_line), *(~it for it in awaited))


def _was_sent_with_no_pass() -> ColumnElement[bool]:
    """Judges only a message that was sent as its row was queued, and not since.

    One that was passed over may lose its pass, and nothing shows that once it has been sent again.
    """
    event, own = events.c, passes.c
    return and_(
        _task.state == State.QUEUED.value,
        rules.needs_pass(_task),
        exists().where(event.task_id == _task.id, event.what == State.QUEUED.value, event.at == _task.sent_at),
        ~exists().where(own.task_id == _task.id, own.epoch == _task.epoch),
    )


def _began_too_soon() -> ColumnElement[bool]:
    """Judges a task's latest claim by its own rate, if the log has it and keeps it for just that period.

    The log names no task, so the claim is known by its time. Of several at one instant, any may be the task's.
    """
    claim, earlier = claim_log.c, claim_log.alias("earlier").c
    until = _task.started_at + _task.throttle_period
    logged = exists().where(
        claim.until.between(until - _ROUNDING, until + _ROUNDING),
        claim.throttle_key + "" == _task.throttle_key,  # `||` keeps the planner on the index on `until`
        claim.at == _task.started_at,
    )
    was_used_up = (
        exists()
        .where(
            earlier.throttle_key == claim.throttle_key,
            earlier.number == claim.number - _task.throttle_claims,
            earlier.at + _task.throttle_period >= claim.at,
        )
        .correlate(tasks, claim_log)
    )
    return _task.throttle_key.is_not(None) & logged & ~logged.where(~was_used_up)
