"""Merges the outcomes of a join's branches into one value."""

import heapq
from collections.abc import Iterable

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Merge, Plan
from vega_celery.lifecycle.errors import JoinFailed
from vega_celery.lifecycle.states import State
from vega_celery.settle.joins import failures
from vega_celery.store.outcomes import Outcome, Outcomes, Selection
from vega_celery.store.tree import PAGE

MAX_BYTES = 256 << 20
"""PostgreSQL can send back a value of under 512 MiB, and building one takes several times its size in memory."""
_BYTES_PER_BRANCH = 8


class Unmergeable(Exception):
    """Has the stored error that the join fails with, and the id of the branch at fault, if any."""

    def __init__(self, message: str, task_id: str | None = None) -> None:
        self.error = values.stored_error(JoinFailed, message, failures=[])
        self.task_id = task_id


def merged(plan: Plan, named: bool, outcomes: Outcomes, store_id: str) -> bytes:
    """The stored value that a join fires with. Raises `Unmergeable`."""
    if plan.need is None:
        chosen = _all_outcomes(outcomes)
    else:
        successes = outcomes.read(Selection.SUCCEEDED, results=True)
        earliest = heapq.nsmallest(plan.need, successes, key=lambda outcome: outcome.finished_at or 0)
        winners = sorted(earliest)  # in the order of the branches
        _require_size(sum(winner.size for winner in winners), len(winners))
        if plan.merge == Merge.ONE:
            return _value(outcomes, winners[0]) or values.NONE
        chosen = winners
    if plan.merge == Merge.FLAT:
        dicts = (_flat_part(outcome, _value(outcomes, outcome)) for outcome in chosen if outcome.succeeded)
        return values.pack(values.FLAT, dicts)
    parts = (
        (outcome.name, _value(outcomes, outcome) if outcome.succeeded else failures.as_value(outcome, store_id))
        for outcome in chosen
    )
    return values.pack(values.DICT if named else values.LIST, parts)


def real_outcomes(named: bool, outcomes: Outcomes, store_id: str) -> bytes:
    """The value for a compensation, in which a branch that finished its work despite a cancel gives its result."""

    def value_of(outcome: Outcome) -> bytes | None:
        return outcomes.result_of(outcome) if outcome.state == State.SUCCESS else failures.as_value(outcome, store_id)

    parts = ((outcome.name, value_of(outcome)) for outcome in _all_outcomes(outcomes))
    return values.pack(values.DICT if named else values.LIST, parts)


def why_missing(task_id: str) -> str:
    return (
        f"the value of task {task_id} is needed and was not kept: it could not be stored, "
        "or came from a task that ran with ignore_result"
    )


def _value(outcomes: Outcomes, outcome: Outcome) -> bytes | None:
    if values.is_missing(outcome.result):
        raise Unmergeable(why_missing(outcome.task_id), outcome.task_id)
    return outcomes.result_of(outcome)


def _all_outcomes(outcomes: Outcomes) -> Iterable[Outcome]:
    """Every outcome, after a check of their total size. A single page is measured as read, which saves a statement."""
    if outcomes.total > PAGE:
        _require_size(outcomes.size(), outcomes.total)
        return outcomes.read(errors=True, results=True)
    page = list(outcomes.read(errors=True, results=True))
    _require_size(sum(outcome.size for outcome in page), len(page))
    return page


def _require_size(size: int, count: int) -> None:
    size += count * _BYTES_PER_BRANCH
    if size > MAX_BYTES:
        raise Unmergeable(
            f"the values of {count:,} branches come to {size:,} bytes, and a join merges at most {MAX_BYTES:,}: "
            "let the branches store large results themselves, and return where, or use merge='none'"
        )


def _flat_part(outcome: Outcome, result: bytes | None) -> tuple[None, bytes | None]:
    if not values.is_dict(result):
        message = f"merge='flat' needs a dict from each branch, and branch {failures.branch_of(outcome)!r} gave none"
        raise Unmergeable(message, outcome.task_id)
    return None, result
