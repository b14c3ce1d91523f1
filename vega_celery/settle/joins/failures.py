"""The stored form of a join's failures. Its size is bounded, however wide the join is and however deep they nest.

A `JoinFailed` that cannot hold all its failures has `refers`, by which a reader finds them in the store: the task
whose own error has them, or the join whose branches they are.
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

_CAUSE_LENGTH = 500
_MOST_LISTED, _MOST_LISTED_BYTES = 1000, 1 << 20
_LARGEST_NESTED = 4096


def join_failed(join: Row, outcomes: Outcomes, store_id: str, at: float, timed_out: bool) -> tuple[bytes, str | None]:
    """The stored `JoinFailed`, and the task that failed first. At a deadline, unfinished branches have failed."""
    listed, size, is_whole = list[Outcome](), 0, True
    for outcome in outcomes.read(Selection.FAILED_OR_PENDING if timed_out else Selection.FAILED, errors=True):
        if len(listed) == _MOST_LISTED or size > _MOST_LISTED_BYTES:
            is_whole = False
            break
        listed.append(outcome)
        size += outcome.size

    first, ended = None, 0
    for outcome in listed if is_whole else outcomes.read(Selection.FAILED):
        ended += not outcome.is_pending
        first = min(first or outcome, outcome, key=_by_time)
    first = first or next(iter(listed), None)

    more: Record = {"failures": [_record(it, store_id) for it in listed]}
    said = ["its deadline came while its block was still open"] if join.is_open and timed_out else []
    if first is not None:
        first = first if is_whole else first._replace(error=error_of(outcomes.execute, first.task_id))
        cause, more["began"] = _cause(first, _record(first, store_id))
        count = join.total - join.succeeded if timed_out else ended
        said += [f"branch {branch_of(first)!r} (task {first.task_id}) {cause}"]
        said += [f"{count} of {outcomes.total} branches did not succeed"]
    if not is_whole:
        more["refers"] = {"store": store_id, "join": outcomes.join_id, "total": outcomes.total}
        more["refers"] |= {"borrows": outcomes.borrows, "at": at, "timed_out": timed_out}
    return values.stored_error(JoinFailed, "; ".join(said), **more), first and first.task_id


def as_value(outcome: Outcome, store_id: str) -> bytes:
    return values.FAILURE + values.to_json(_record(outcome, store_id))


def branch_of(outcome: Outcome) -> Any:
    return outcome.branch if outcome.name is None else json.loads(outcome.name)


def referred_to(execute: Execute, error: Record) -> list[Record]:
    """All the failures of a stored `JoinFailed`. Of tasks that were pruned or forgotten, only those that it holds."""
    refers, listed = error.get("refers") or {}, error.get("failures") or []
    if "task" in refers:
        whole = json.loads(error_of(execute, refers["task"]) or "{}")
        return referred_to(execute, whole) if whole.get("refers") != refers else listed
    if "join" not in refers:
        return listed
    known = {record["task_id"] for record in listed}
    return listed + [_record(it, refers["store"]) for it in _as_decided(execute, refers) if it.task_id not in known]


def _as_decided(execute: Execute, refers: Record) -> Iterator[Outcome]:
    """A branch that ended after the decision, or by it, had not ended then."""
    outcomes = Outcomes(execute, refers["join"], refers["total"], refers["borrows"])
    for it in outcomes.read(errors=True):
        ended_later = it.finished_at is not None and it.finished_at > refers["at"]
        is_by_the_join = it.reason == CancelReason.PARENT and it.cause_id == refers["join"]
        if it.is_pending or is_by_the_join or (ended_later and it.reason is None):
            if refers["timed_out"]:
                yield it._replace(state=State.RUNNING.value, reason=None)
        elif not it.succeeded:
            yield it


def _by_time(outcome: Outcome) -> tuple[Any, ...]:
    return outcome.is_pending, outcome.finished_at is None, outcome.finished_at or 0


def _cause(first: Outcome, record: Record) -> tuple[str, str]:
    """What the branch did, and what began it all, which the end of a long line of joins must still say."""
    error = record["error"] or {}
    cause = f"failed with {error['type']}: {error['message']}" if error else f"was cancelled ({record['reason']})"
    began = error.get("began") or f"task {first.task_id} {cause[:_CAUSE_LENGTH]}"
    if len(cause) > _CAUSE_LENGTH and "began" in error:
        return f"failed with {error['type']}, since {began}", began
    return cause[:_CAUSE_LENGTH], began


def _record(outcome: Outcome, store_id: str) -> Record:
    error, reason = json.loads(outcome.error or "null"), outcome.reason
    if outcome.is_pending:
        error = values.error_record(DeadlineExceeded, "it had not ended by the join's deadline")
    elif outcome.state is None:
        reason = CancelReason.DEP_FAILURE.value
    elif error and error.get("failures") and len(outcome.error or b"") > _LARGEST_NESTED:
        error |= {"failures": [], "refers": {"store": store_id, "task": outcome.task_id}}
    return {"branch": branch_of(outcome), "task_id": outcome.task_id, "error": error, "reason": reason}
