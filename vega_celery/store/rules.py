"""The rules that the settle step shares with statements that change rows without reading them.

Each rule works in two ways. Given a `Row` and plain values, it returns plain values. Given a table's columns and SQL
expressions, it returns SQL. So the settle step, the shortcuts, a parcel's claim and the cascade cannot drift apart.
"""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, and_, case, not_, or_, true

from vega_celery.lifecycle.columns import TYPES
from vega_celery.lifecycle.states import State

CONSEQUENCES = (
    "watched",  # others wait for it
    "key_turn",  # its key passes on
    "compensates",  # its compensation is to start, or its branches no longer need their arguments
    "windowed",  # the next branch gets its place under `max_parallel`
    "twin_epoch",  # its backup loses its claim
    "is_held",  # its error is cleared
    "is_workflow",  # its wait is over, and its record is erased in part
)
"""The columns that, when set, give a row's end more to do than to be recorded, reported and counted by its join.

The settle step draws such consequences only for rows that have one of these set, and no shortcut ends such a row.
"""

ARGUMENTS = ("payload", "options", "input", "undo")
"""The columns that may hold a caller's secrets."""

LEFT_THE_QUEUE = {"sent_at": None, "worker_id": None, "rides": False}
"""What a row that stops being queued is set to."""


def has_no_consequence(row: Any, but: Collection[str] = ()) -> Any:
    """Whether none of the `CONSEQUENCES` is set, leaving out those in `but`."""
    return _all(*(_is_unset(row, name) for name in CONSEQUENCES if name not in but))


def is_throttled(row: Any) -> Any:
    """Whether the row's next claim counts against a throttle. A workflow's wake-up does not."""
    return _all(_is_set(row.throttle_key), _is_unset(row, "is_waking"))


def needs_pass(row: Any) -> Any:
    """Whether flow control decides when the row is queued, also while its queue is not paused."""
    return _any(_is_set(row.fair_key), is_throttled(row))


def waits_for_key(row: Any) -> Any:
    return _all(row.state == State.PARKED_COORDINATOR.value, _is_set(row.key), _is_unset(row, "key_slot"))


def is_held_back(row: Any) -> Any:
    """Whether a pause, a throttle or its turn holds the row. It has its key by then."""
    return _all(row.state == State.PARKED_COORDINATOR.value, _not(waits_for_key(row)))


def is_in_flow(row: Any) -> Any:
    """Whether the row has a place in a line, or a pass."""
    return _any(is_held_back(row), _all(row.state == State.QUEUED.value, needs_pass(row)))


def claimed(row: Any, at: Any, by: Any) -> dict[str, Any]:
    """What a `Claimant`'s claim sets, besides the state. The row's timer becomes the time at which a backup starts."""
    return {
        **LEFT_THE_QUEUE,
        "epoch": row.epoch + 1,
        "live_epoch": row.epoch + 1,
        "attempt": row.attempt + _either(row.is_waking, 0, 1),
        "is_waking": None,
        "claim": by.token,
        "worker_id": by.worker_id,
        "worker": by.hostname,
        "is_monitored": _either(by.is_monitored, True, row.is_monitored),
        "started_at": _either(row.is_waking, row.started_at, at),
        "wake_at": _after(at, row.backup_after),
    }


def recorded(row: Any, number: Any, has_undo: Any, is_progress: Any) -> dict[str, Any]:
    """What a workflow's row is set to when it records a call. Progress wipes out its losses so far."""
    return {
        "is_workflow": True,
        "calls": _either(_exceeds(row.calls, number), row.calls, number + 1),
        "compensates": _either(has_undo, True, row.compensates),
        "recoveries": _either(is_progress, 0, row.recoveries),
        "shared_losses": _either(is_progress, None, row.shared_losses),
    }


def ended(at: Any) -> dict[str, Any]:
    """What every final state sets."""
    return {"finished_at": at, "worker_id": None, "wake_at": None}


def report_delay(lease: float, is_taken: bool, is_made: bool) -> float | None:
    """How long after a task's end its report is due for upkeep. None if it is not owed.

    The process that ends a task may have taken the report on itself. It then has a lease in which to make it.
    """
    if not is_taken:
        return 0.0
    return None if is_made else lease


def report_at(row: Any, ended_at: Any, delay: Any = 0.0) -> Any:
    """When upkeep is to make the row's report. Empty if the row needs no report, or if `delay` is empty."""
    return _either(row.reports, _after(ended_at, delay), None)


def will_never_run_again(state: Any, keeps_payload: Any) -> Any:
    """Whether a row's arguments can be erased. Any other row may still run, or be resumed."""
    return _all(state == State.SUCCESS.value, _not(keeps_payload))


def is_reused(row: Any) -> Any:
    """A row that has taken an earlier run's result also has the time at which that ended, which decides a race."""
    return _all(_is_set(row.origin_id), _exceeds(row.created_at, row.finished_at))


def is_unresolved(row: Any) -> Any:
    """Whether the row is held, or has ended without success and no resume has taken its place."""
    is_unsuccessful = _any(row.state == State.ERROR.value, row.state == State.CANCELLED.value)
    is_left = _all(is_unsuccessful, _not(_is_set(row.resumed_id)), _is_unset(row, "is_resumed_above"))
    return _any(is_left, _is_set(row.is_held))


def erased_arguments(row: Any, state: Any, keeps_payload: Any) -> dict[str, Any]:
    """The assignments that erase the arguments, for a statement that gives the row this `state` and `keeps_payload`."""
    is_erased = will_never_run_again(state, keeps_payload)
    return {name: _either(is_erased, None, row[name]) for name in ARGUMENTS}


def erased_canvas(row: Any, keeps_payload: Any, is_reported: Any) -> Any:
    """A success keeps its canvas for its report, for a run after a compensation, and if a cancel has withheld it."""
    is_erased = _all(will_never_run_again(row.state, keeps_payload), is_reported, _not(_is_set(row.reason)))
    return _either(is_erased, None, row.canvas)


def _is_unset(row: Any, name: str) -> Any:
    value = getattr(row, name)
    if TYPES[name] is bool:
        return _not(value)
    if TYPES[name] == bool | None:
        return value.is_not(true()) if _is_sql(value) else not value
    # `value + 1` is NULL just when `value` is, but PostgreSQL's planner cannot match it to the column's partial index.
    return (value + 1).is_(None) if _is_sql(value) else value is None


def _is_set(value: Any) -> Any:
    return value.is_not(None) if _is_sql(value) else value is not None


def _is_sql(value: Any) -> bool:
    return isinstance(value, ColumnElement)


def _not(condition: Any) -> Any:
    return not_(condition) if _is_sql(condition) else not condition


def _all(*conditions: Any) -> Any:
    return and_(*conditions) if any(map(_is_sql, conditions)) else all(conditions)


def _any(*conditions: Any) -> Any:
    return or_(*conditions) if any(map(_is_sql, conditions)) else any(conditions)


def _either(condition: Any, then: Any, otherwise: Any) -> Any:
    if _is_sql(condition):
        return case((condition, then), else_=otherwise)
    return then if condition else otherwise


def _exceeds(value: Any, other: Any) -> Any:
    """`value > other`. As in SQL, it does not hold if either is empty."""
    return False if value is None or other is None else value > other


def _after(at: Any, seconds: Any) -> Any:
    """`at + seconds`. As in SQL, the sum is empty if `seconds` is empty."""
    return None if seconds is None else at + seconds
