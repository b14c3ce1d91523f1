"""Tells Celery of one task's outcome, from its row, as the worker that ran it would have."""

from typing import Any

from celery import signature, states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError, WorkerLostError
from celery.utils.saferepr import saferepr
from kombu.utils import json
from kombu.utils.encoding import safe_repr

from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import TaskCancelled
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import State
from vega_celery.runtime import ambient, celery_private, codec
from vega_celery.runtime.ambient import Predecessor
from vega_celery.runtime.broker import messages
from vega_celery.runtime.celery_results import continuations, inheriting, signatures
from vega_celery.runtime.celery_results.backends import chord_reads_stored_results, for_backend
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import task_reads


def canvas_of(runtime: Runtime, row: task_reads.Found) -> tuple[dict[str, Any], Predecessor]:
    canvas = messages.load_canvas(row.known_as or row.id, row.canvas, runtime.accept)
    if "custom_headers" in canvas:
        headers = json.loads(canvas["custom_headers"])
    else:
        headers = messages.custom_headers(json.loads(row.options or b"{}").get("headers") or {})
    return canvas, Predecessor(row.run or row.id, headers, row.known_as or row.id, canvas.get("root_id"))


def pass_on(
    runtime: Runtime,
    row: task_reads.Found,
    canvas: dict[str, Any],
    request: Any,
    after: Predecessor,
    is_last_try: bool,
) -> None:
    with ambient.outside_any_task(None, after):
        if row.payload is not None and (request.errbacks or runtime.app.conf.result_extended):
            request.args, request.kwargs = codec.decode(row.payload, runtime.accept)
        inheriting.mark([request.errbacks, request.chord])
        # The place of an ended run in the backend belongs to the run that has its id now.
        has_place = row.known_as is None or row.name == Placeholder.FOLLOWER
        stores = has_place and row.keeps_result and not canvas.get("ignore_result")
        _tell(runtime, row, request, after, stores, has_place, is_last_try)


def request_for(runtime: Runtime, row: task_reads.Found, canvas: dict[str, Any], after: Predecessor) -> Any:
    return Context(
        id=row.known_as or row.id,
        task=row.name,
        correlation_id=row.known_as or row.id,
        called_directly=False,
        delivery_info={"routing_key": row.queue, "is_eager": runtime.mode.is_eager_request},
        callbacks=canvas.get("link"),
        errbacks=signatures.with_fixed_ids(canvas.get("link_error"), after.run, "errback"),
        group=canvas.get("group_id"),
        **{name: canvas.get(name) for name in ("chain", "chord", "group_index", "reply_to", "root_id")},
        **{"args": (), "kwargs": {}, "retries": row.retries, "hostname": row.worker},
        headers=dict(after.headers or {}),
    )


def _tell(
    runtime: Runtime,
    row: task_reads.Found,
    request: Any,
    after: Predecessor,
    stores: bool,
    has_place: bool,
    is_last: bool,
) -> None:
    task = runtime.app.tasks.get(row.name)
    backend = runtime.mode.backend_to_report_to(task)
    stores_errors = stores or bool(has_place and task and task.store_errors_even_if_ignored)
    if request.chord and request.group:
        celery_private.release_chord(backend, request.group)
    if row.reason is not None:
        hides_outcome = has_place and bool(request.chord) and chord_reads_stored_results(backend)
        is_stored = hides_outcome or (stores_errors and row.state == State.CANCELLED)
        _report_cancel(runtime.app, backend, request, row, is_stored)
        stores, stores_errors = stores and not hides_outcome, stores_errors and not hides_outcome
    if row.state == State.SUCCESS:
        result = codec.decode(row.result, runtime.accept)
        if values.shape(row.result) == values.DROPPED:
            _report_dropped(runtime, backend, request)
        elif row.result == values.IGNORED and task and task.vega_options.by_name:
            return  # as in Celery, nothing is recorded and nothing follows
        else:
            if row.result == values.IGNORED:
                request.callbacks = request.chain = None
            value = for_backend(backend, result)
            continuations.pass_on(runtime, backend, request, value, row.parent_id, stores, after, is_last)
        _send_event(runtime, "task-succeeded", row, result=saferepr(result, 1024), runtime=_runtime(row))
    elif row.state == State.ERROR:
        error, traceback = codec.decode_error(row.error, runtime.accept), codec.traceback_of(row.error)
        continuations.fail(runtime, backend, request, error, traceback, stores_errors, is_last)
        _send_event(runtime, "task-failed", row, exception=safe_repr(error), traceback=traceback)
    else:
        _send_event(runtime, "task-revoked", row, terminated=False, signum=None, expired=False)


def _report_dropped(runtime: Runtime, backend: Any, request: Any) -> None:
    """The store does not have the result, and nobody has passed it on. What was to follow must not get None."""
    if request.callbacks or request.chain or request.chord:
        continuations.fail(
            runtime, backend, request, WorkerLostError("its result was not stored, and is lost"), None, True
        )


def _report_cancel(app: Any, backend: Any, request: Any, row: task_reads.Found, stores: bool) -> None:
    """An accepted cancel ends the chain and fails the chord, even if the body went on to finish."""
    revoked = TaskRevokedError(str(TaskCancelled(row.reason, request.id, row.cause_id)))
    rest, request.chain = request.chain, None
    backend.mark_as_failure(request.id, revoked, None, request, stores, call_errbacks=False, state=states.REVOKED)
    if rest:
        continuations.end_steps(backend, request, rest, revoked, states.REVOKED)
    end_replacement(app, request, revoked)
    request.callbacks = request.errbacks = request.chord = None


def end_replacement(app: Any, request: Any, error: Exception) -> None:
    for errback in request.errbacks or ():
        if errback["task"] == messages.RELAY_ERROR:
            signature(errback, app=app)(request, error, None)


def _runtime(row: task_reads.Found) -> float:
    return float(row.finished_at - (row.started_at or row.created_at))


def _send_event(runtime: Runtime, kind: str, row: task_reads.Found, /, **fields: Any) -> None:
    if runtime.reports_events and row.known_as is None:
        runtime.mode.send_event(kind, row.worker, uuid=row.id, name=row.name, **fields)
