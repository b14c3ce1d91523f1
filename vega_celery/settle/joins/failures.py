"""Stores and reads a join's failures. The stored size is bounded, however wide the join and however deep joins nest.

A `JoinFailed` that cannot hold all its failures has `refers`, by which a reader finds them in the store. It names
either the task whose own error has them, or the join whose branches they are.
"""

import json
from collections.abc import Iterator
from typing import Any

from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import DeadlineExceeded, JoinFailed
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.lifecycle.values import Record
from vega_celery.store.outcomes import Execute, Outcome, Outcomes, Selection, error_of
from vega_celery.store.rows import Row

_LONGEST_CAUSE = 500
_MOST_LISTED = 1000
_MOST_LISTED_BYTES = 1 << 20
_LARGEST_NESTED = 4096  # bytes. Of a branch's larger `JoinFailed`, the failures are referred to and not copied.


def join_failed(join: Row, outcomes: Outcomes, store_id: str, at: float, timed_out: bool) -> tuple[bytes, str | None]:
    """The stored `JoinFailed`, and the task that failed first. At a deadline, unfinished branches have failed."""
    listed, is_whole = _list_failures(outcomes, timed_out)

    first: Outcome | None = None
    ended = 0
    failed = listed if is_whole else outcomes.read(Selection.FAILED)
    for outcome in failed:
        if not outcome.is_pending:
            ended += 1
        if first is None or _by_time(outcome) < _by_time(first):
            first = outcome
    if first is None and listed:
        first = listed[0]

    details: Record = {"failures": [_record(outcome, store_id) for outcome in listed]}
    clauses = []
    if join.is_open and timed_out:
        clauses.append("its deadline came while its block was still open")
    if first is not None:
        if not is_whole:
            first = first._replace(error=error_of(outcomes.execute, first.task_id))
        cause, began = _cause(first, _record(first, store_id))
        details["began"] = began
        count = join.total - join.succeeded if timed_out else ended
        clauses.append(f"branch {branch_of(first)!r} (task {first.task_id}) {cause}")
        clauses.append(f"{count} of {outcomes.total} branches did not succeed")
    if not is_whole:
        details["refers"] = {
            "store": store_id,
            "join": outcomes.join_id,
            "total": outcomes.total,
            "borrows": outcomes.borrows,
            "at": at,
            "timed_out": timed_out,
        }
    error = values.stored_error(JoinFailed, "; ".join(clauses), **details)
    return error, None if first is None else first.task_id


def _list_failures(outcomes: Outcomes, timed_out: bool) -> tuple[list[Outcome], bool]:
    """As many failures as one error may hold, and whether those are all."""
    listed: list[Outcome] = []
    size = 0
    selection = Selection.FAILED_OR_PENDING if timed_out else Selection.FAILED
    for outcome in outcomes.read(selection, errors=True):
        if len(listed) == _MOST_LISTED or size > _MOST_LISTED_BYTES:
            return listed, False
        listed.append(outcome)
        size += outcome.size
    return listed, True


def as_value(outcome: Outcome, store_id: str) -> bytes:
    """A failed branch as it appears in a merged value."""
    return values.FAILURE + values.to_json(_record(outcome, store_id))


def branch_of(outcome: Outcome) -> Any:
    """The branch's name, or else its number."""
    return outcome.branch if outcome.name is None else json.loads(outcome.name)


def referred_to(execute: Execute, error: Record) -> list[Record]:
    """All the failures of a stored `JoinFailed`. Those of pruned or forgotten tasks are there only if it lists them."""
    refers = error.get("refers") or {}
    listed = error.get("failures") or []
    if "task" in refers:
        whole = json.loads(error_of(execute, refers["task"]) or "{}")
        return referred_to(execute, whole) if whole.get("refers") != refers else listed
    if "join" not in refers:
        return listed
    known = {record["task_id"] for record in listed}
    unlisted = (outcome for outcome in _as_decided(execute, refers) if outcome.task_id not in known)
    return listed + [_record(outcome, refers["store"]) for outcome in unlisted]


def _as_decided(execute: Execute, refers: Record) -> Iterator[Outcome]:
    """The failures as they stood when the join was decided.

    A branch that ended after the decision, or that the decision cancelled, was still pending then.
    """
    outcomes = Outcomes(execute, refers["join"], refers["total"], refers["borrows"])
    for outcome in outcomes.read(errors=True):
        ended_later = outcome.finished_at is not None and outcome.finished_at > refers["at"]
        is_cancelled_by_join = outcome.reason == CancelReason.PARENT and outcome.cause_id == refers["join"]
        if outcome.is_pending or is_cancelled_by_join or (ended_later and outcome.reason is None):
            if refers["timed_out"]:
                yield outcome._replace(state=State.RUNNING.value, reason=None)
        elif not outcome.succeeded:
            yield outcome


def _by_time(outcome: Outcome) -> tuple[bool, bool, float]:
    return outcome.is_pending, outcome.finished_at is None, outcome.finished_at or 0


def _cause(first: Outcome, record: Record) -> tuple[str, str]:
    """Two phrases: what the branch did, and the original failure, which the outermost of nested joins still names."""
    error = record["error"] or {}
    cause = f"failed with {error['type']}: {error['message']}" if error else f"was cancelled ({record['reason']})"
    began = error.get("began") or f"task {first.task_id} {cause[:_LONGEST_CAUSE]}"
    if len(cause) > _LONGEST_CAUSE and "began" in error:
        return f"failed with {error['type']}, since {began}", began
    return cause[:_LONGEST_CAUSE], began


def _record(outcome: Outcome, store_id: str) -> Record:
    error = json.loads(outcome.error or "null")
    reason = outcome.reason
    if outcome.is_pending:
        error = values.error_record(DeadlineExceeded, "it had not ended by the join's deadline")
    elif outcome.state is None:
        reason = CancelReason.DEP_FAILURE.value
    elif error and error.get("failures") and len(outcome.error or b"") > _LARGEST_NESTED:
        error |= {"failures": [], "refers": {"store": store_id, "task": outcome.task_id}}
    return {"branch": branch_of(outcome), "task_id": outcome.task_id, "error": error, "reason": reason}
