"""The merged value of a join's branches, or the error that says why there is none."""

import heapq
import json
from collections.abc import Iterable
from typing import Any

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Merge, Plan
from vega_celery.lifecycle.errors import DeadlineExceeded, JoinFailed
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.store.branches import Outcome

_CAUSE_LENGTH = 500


class NotFlat(Exception):
    def __init__(self, outcome: Outcome) -> None:
        message = f"merge='flat' needs a dict from each branch, and branch {_branch(outcome)!r} gave none"
        self.error = values.stored_error(JoinFailed, message, failures=[])
        self.task_id = outcome.task_id


def merged(plan: Plan, named: bool, outcomes: Iterable[Outcome]) -> bytes:
    if plan.need is not None:
        successes = (outcome for outcome in outcomes if outcome.succeeded)
        first = heapq.nsmallest(plan.need, successes, key=lambda outcome: outcome.finished_at or 0)
        outcomes = sorted(first, key=lambda outcome: outcome.branch)
        if plan.merge == Merge.ONE:
            return outcomes[0].result or values.NONE
    if plan.merge == Merge.FLAT:
        return values.pack(values.FLAT, (_flat_part(outcome) for outcome in outcomes if outcome.succeeded))
    parts = ((outcome.name, outcome.result if outcome.succeeded else _failure(outcome)) for outcome in outcomes)
    return values.pack(values.DICT if named else values.LIST, parts)


def real_outcomes(named: bool, outcomes: Iterable[Outcome]) -> bytes:
    """For a compensation: a branch that finished its work despite a cancel gives its value."""
    parts = ((it.name, it.result if it.state == State.SUCCESS else _failure(it)) for it in outcomes)
    return values.pack(values.DICT if named else values.LIST, parts)


def join_failed(outcomes: Iterable[Outcome], total: int, timed_out: bool) -> tuple[bytes, str | None]:
    """The stored `JoinFailed`, and the task that failed first."""
    failed = [it for it in outcomes if not it.succeeded and (timed_out or not it.is_pending)]
    first = min(failed, key=lambda it: (it.is_pending, it.finished_at is None, it.finished_at or 0))
    record = _record(first)
    error = record["error"]
    cause = f"failed with {error['type']}: {error['message']}" if error else f"was cancelled ({record['reason']})"
    message = (
        f"branch {record['branch']!r} (task {first.task_id}) {cause[:_CAUSE_LENGTH]}; "
        f"{len(failed)} of {total} branches did not succeed"
    )
    return values.stored_error(JoinFailed, message, failures=[_record(it) for it in failed]), first.task_id


def _flat_part(outcome: Outcome) -> tuple[None, bytes | None]:
    if not values.is_dict(outcome.result):
        raise NotFlat(outcome)
    return None, outcome.result


def _branch(outcome: Outcome) -> Any:
    return outcome.branch if outcome.name is None else json.loads(outcome.name)


def _failure(outcome: Outcome) -> bytes:
    return values.FAILURE + values.to_json(_record(outcome))


def _record(outcome: Outcome) -> values.Record:
    error, reason = json.loads(outcome.error or "null"), outcome.reason
    if outcome.is_pending:
        error = values.error_record(DeadlineExceeded, "it had not ended by the join's deadline")
    elif outcome.state is None:
        reason = CancelReason.DEP_FAILURE.value
    return {"branch": _branch(outcome), "task_id": outcome.task_id, "error": error, "reason": reason}
