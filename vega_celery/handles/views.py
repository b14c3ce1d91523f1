"""Makes snapshots, steps, trees, events and Celery's result dicts from the rows that the store has read."""

import json
from datetime import datetime, timezone
from typing import Any

from celery import states
from kombu.utils.json import loads

from vega_celery.handles import arguments
from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Kind
from vega_celery.lifecycle.errors import TaskCancelled
from vega_celery.lifecycle.events import Detail, Event, describe
from vega_celery.lifecycle.flow import HeldBy, Rate
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.snapshots import Awaited, Counts, Node, Progress, Snapshot, Step, Unreadable
from vega_celery.lifecycle.states import UNSUCCESSFUL, CancelReason, State
from vega_celery.lifecycle.workflows import Answer, CallKind
from vega_celery.runtime import codec, state_log
from vega_celery.runtime.attempt import CUSTOM_STATE
from vega_celery.runtime.core import Runtime
from vega_celery.store import rules
from vega_celery.store.reads import task_reads
from vega_celery.store.reads.task_reads import Found

_LATEST_TIME = datetime(9999, 12, 30, tzinfo=timezone.utc).timestamp()  # it is a date in every time zone


def snapshot(runtime: Runtime, row: Found) -> Snapshot:
    state = State(row.state)
    is_cancelled = state in (State.CANCELLING, State.CANCELLED)
    has_cause = is_cancelled or (state is State.ERROR and row.reason is None)
    is_reused = rules.is_reused(row)
    return Snapshot(
        id=row.id,
        name=row.name,
        kind=row.kind,
        label=values.to_text(row.label),
        meta=None if row.meta is None else loads(row.meta),
        state=state,
        data=_data(runtime, row.result),
        error=None if row.error is None else codec.decode_error(row.error, runtime.accept),
        traceback=codec.traceback_of(row.error),
        reason=CancelReason(row.reason) if is_cancelled else None,
        cause_id=row.cause_id if has_cause else None,
        progress=_progress(row.progress),
        attempt=row.attempt,
        parent_id=row.parent_id,
        root_id=row.root_id,
        branch=row.branch if row.branch_name is None else json.loads(row.branch_name),
        key=row.key,
        worker=row.worker,
        queue=row.queue or None,
        arguments=values.to_text(row.shown) if runtime.settings.show_arguments or not runtime.has_broker else None,
        counts=None if row.kind == Kind.TASK else _counts(row),
        resumed_from=row.origin_id,
        resumed_as=row.resumed_id,
        created_at=to_datetime(row.created_at),
        due_at=_optional_datetime(row.due_at),
        started_at=_optional_datetime(row.started_at),
        finished_at=_optional_datetime(row.created_at if is_reused else row.finished_at),
        is_workflow=bool(row.is_workflow),
        is_promise=row.name == Placeholder.PROMISE,
        is_held=bool(row.is_held),
        waits_for=_awaited(row),
        throttle=None if row.throttle_key is None else str(Rate(row.throttle_claims, row.throttle_period)),
        throttle_key=row.throttle_key,
        fair_key=row.fair_key,
        held_by=None if row.held_by is None else HeldBy(row.held_by),
        is_resumed=state in UNSUCCESSFUL and bool(row.resumed_id or row.is_resumed_above),
        is_reused=is_reused,
        ignored_cancel=None if is_cancelled or row.reason is None else CancelReason(row.reason),
    )


def step(runtime: Runtime, row: Found) -> Step:
    """For a row of `step_reads`."""
    finished_at = None
    if row.answer != Answer.NONE:
        finished_at = row.at + (row.took or 0)
    elif row.kind != CallKind.STEP:
        finished_at = row.workflow_finished_at  # nobody knows when a step was cut short
    return Step(
        number=row.number + 1,
        name=row.name,
        state=step_state(row),
        value=_data(runtime, row.result),
        error=None if row.error is None else codec.decode_error(row.error, runtime.accept),
        traceback=codec.traceback_of(row.error),
        started_at=to_datetime(row.at),
        finished_at=_optional_datetime(finished_at),
        is_reused=row.source is not None and row.took == 0,  # a call that is made again has a source too
        undo_id=row.undo_id,
    )


def step_state(row: Found) -> State:
    if row.answer != Answer.NONE:
        return State.SUCCESS if row.answer == Answer.VALUE else State.ERROR
    state = State(row.workflow_state)
    if state.is_final:
        return State.CANCELLED
    return state if row.kind == CallKind.STEP else State.PARKED_DEPS


def celery_meta(runtime: Runtime, row: Found) -> dict[str, Any]:
    """The row as the dict that one of Celery's result backends would return."""
    meta = {
        "task_id": row.id,
        "name": row.name,
        "worker": row.worker,
        "queue": row.queue,
        "retries": row.retries,
        "date_done": _optional_datetime(row.finished_at),
        "traceback": codec.traceback_of(row.error),
    }
    if row.state == State.SUCCESS and row.result != values.IGNORED:
        return {**meta, "status": states.SUCCESS, "result": codec.decode(row.result, runtime.accept)}
    if row.state == State.ERROR:
        return {**meta, "status": states.FAILURE, "result": codec.decode_error(row.error, runtime.accept)}
    if row.state == State.CANCELLED:
        return {**meta, "status": states.REVOKED, "result": TaskCancelled(row.reason, row.id, row.cause_id)}
    if not row.attempt and row.state != State.SUCCESS:
        return {**meta, "status": states.PENDING, "result": None}
    return {**meta, **_status_from_state_log(runtime, row)}


def _status_from_state_log(runtime: Runtime, row: Found) -> dict[str, Any]:
    """The status and result of a task that has begun and has no outcome to show, from the last state that it logged."""
    # A task that is to run again reads as RETRY, and a task that succeeded as SUCCESS. The log only adds a result.
    fixed_status: str | None = states.SUCCESS if row.state == State.SUCCESS else None
    if row.state in (State.QUEUED, State.PARKED_COORDINATOR) and not row.is_waking:  # a wake is no retry
        fixed_status = states.RETRY
    log = []
    if fixed_status is not None or row.progress is not None:
        # A row from a workflow's record has its log with it.
        log = state_log.load(row.states if hasattr(row, "states") else task_reads.states(runtime.database, row.id))
    if log and log[-1].attempt == row.attempt:
        state = log[-1].state
        if state == fixed_status or (fixed_status is None and state not in states.READY_STATES):
            return log[-1].celery_meta(runtime.accept)
    elif fixed_status is None and not log and (progress := _progress(row.progress)) and CUSTOM_STATE in progress.extra:
        # Code for schema 0001 keeps no log, so the custom state is only in the progress.
        info = {name: value for name, value in progress.extra.items() if name != CUSTOM_STATE}
        return {"status": progress.extra[CUSTOM_STATE], "result": info or None}
    return {"status": fixed_status or states.STARTED, "result": None}


def tree(runtime: Runtime, rows: list[Found], top_id: str) -> Node:
    nodes = {task.id: Node(task) for task in arguments.if_shown(runtime, [snapshot(runtime, row) for row in rows])}
    for row in rows:
        if row.id != top_id:
            nodes[row.parent_id].children.append(nodes[row.id])
    return nodes[top_id]


def event(row: Found, cursor: str | None = None) -> Event:
    at, detail = to_datetime(row.at), row.detail and Detail.load(row.detail)
    return Event(row.task_id, *describe(row.what, row.reason), row.attempt, at, row.cause_id, cursor, detail)


def _awaited(row: Found) -> Awaited | None:
    if row.awaited_name is None:
        return None
    return Awaited(row.awaited_name, row.awaited_target, _optional_datetime(row.wake_at))


def _counts(row: Found) -> Counts:
    pending = row.total - row.succeeded - row.failed
    return Counts(row.total, row.succeeded, row.failed, pending)


def _progress(stored: bytes | None) -> Progress | None:
    """Fields that this release does not know are ignored."""
    if stored is None:
        return None
    known_fields = json.loads(stored)[: len(Progress.__dataclass_fields__)]
    return Progress(*known_fields)


def _data(runtime: Runtime, stored: bytes | None) -> Any:
    try:
        return codec.decode(stored, runtime.accept)
    except Exception as error:
        return Unreadable(str(error))


def to_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(min(seconds, _LATEST_TIME), timezone.utc)


def _optional_datetime(seconds: Any) -> Any:
    """For a column that may be NULL. None and 0 are returned as they are."""
    return to_datetime(seconds) if seconds else seconds
