"""Reports one task's outcome to Celery, from its row, as the worker that ran the task would have."""

from __future__ import annotations

from typing import Any

from celery import Celery, signature, states
from celery.app.task import Context
from celery.backends.base import Backend
from celery.exceptions import TaskRevokedError, WorkerLostError
from kombu.utils import json

from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import TaskCancelled
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import State
from vega_celery.runtime import ambient, celery_private, codec
from vega_celery.runtime.ambient import Predecessor
from vega_celery.runtime.broker import messages
from vega_celery.runtime.celery_results import continuations, end_events, inheriting, signatures
from vega_celery.runtime.celery_results.backends import chord_reads_stored_results, for_backend
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import task_reads


def canvas_of(runtime: Runtime, row: task_reads.Found) -> tuple[dict[str, Any], Predecessor]:
    """The row's decoded canvas, and the row as the predecessor of the steps in that canvas."""
    canvas = messages.load_canvas(row.known_as or row.id, row.canvas, runtime.accept)
    if "custom_headers" in canvas:
        headers = json.loads(canvas["custom_headers"])
    else:
        headers = messages.custom_headers(json.loads(row.options or b"{}").get("headers") or {})
    return canvas, Predecessor(
        run=row.run or row.id, headers=headers, task_id=row.known_as or row.id, root_id=canvas.get("root_id")
    )


def pass_on(
    runtime: Runtime,
    row: task_reads.Found,
    canvas: dict[str, Any],
    request: Context,
    after: Predecessor,
    is_last_try: bool,
) -> None:
    """Stores the outcome in the result backend, starts or fails what follows the task, and sends the event."""
    with ambient.outside_any_task(None, after):
        if row.payload is not None and (request.errbacks or runtime.app.conf.result_extended):
            request.args, request.kwargs = codec.decode(row.payload, runtime.accept)
        inheriting.mark([request.errbacks, request.chord])
        # Once a rerun has taken an ended run's id, the backend's entry for that id belongs to the rerun.
        owns_backend_entry = row.known_as is None or row.name == Placeholder.FOLLOWER
        stores = owns_backend_entry and row.keeps_result and not canvas.get("ignore_result")
        _report_outcome(
            runtime, row, request, after, stores=stores, owns_backend_entry=owns_backend_entry, is_last_try=is_last_try
        )


def request_for(runtime: Runtime, row: task_reads.Found, canvas: dict[str, Any], after: Predecessor) -> Context:
    """The request that Celery's backend expects, made from the row. `pass_on` adds the arguments if they are needed."""
    return Context(
        id=row.known_as or row.id,
        task=row.name,
        correlation_id=row.known_as or row.id,
        called_directly=False,
        delivery_info={"routing_key": row.queue, "is_eager": runtime.mode.is_eager_request},
        callbacks=canvas.get("link"),
        errbacks=signatures.with_fixed_ids(canvas.get("link_error"), after.run, "errback"),
        group=canvas.get("group_id"),
        chain=canvas.get("chain"),
        chord=canvas.get("chord"),
        group_index=canvas.get("group_index"),
        reply_to=canvas.get("reply_to"),
        root_id=canvas.get("root_id"),
        args=(),
        kwargs={},
        retries=row.retries,
        hostname=row.worker,
        headers=dict(after.headers or {}),
    )


def _report_outcome(
    runtime: Runtime,
    row: task_reads.Found,
    request: Context,
    after: Predecessor,
    stores: bool,
    owns_backend_entry: bool,
    is_last_try: bool,
) -> None:
    task = runtime.app.tasks.get(row.name)
    backend = runtime.mode.backend_to_report_to(task)
    stores_errors = stores or bool(owns_backend_entry and task and task.store_errors_even_if_ignored)
    if request.chord and request.group:
        celery_private.release_chord(backend, request.group)
    if row.reason is not None:
        # A cancel was accepted. A chord that reads stored results must find the cancel there, and not the outcome.
        hides_outcome = owns_backend_entry and bool(request.chord) and chord_reads_stored_results(backend)
        is_stored = hides_outcome or (stores_errors and row.state == State.CANCELLED)
        _report_cancel(runtime.app, backend, request, row, is_stored)
        if hides_outcome:
            stores = stores_errors = False
    if row.state == State.SUCCESS:
        result = codec.decode(row.result, runtime.accept)
        if values.shape(row.result) == values.DROPPED:
            _report_dropped(runtime, backend, request)
        elif row.result == values.IGNORED and task and task.vega_options.by_name:  # type: ignore[attr-defined]
            return  # as in Celery, nothing is recorded and nothing follows
        else:
            if row.result == values.IGNORED:
                request.callbacks = request.chain = None
            value = for_backend(backend, result)
            continuations.pass_on(runtime, backend, request, value, row.parent_id, stores, after, is_last_try)
    elif row.state == State.ERROR:
        error = codec.decode_error(row.error, runtime.accept)
        traceback = codec.traceback_of(row.error)
        continuations.fail(runtime, backend, request, error, traceback, stores_errors, is_last_try)
    if row.is_monitored or runtime.reports_events:
        end_events.send(runtime, row)


def _report_dropped(runtime: Runtime, backend: Backend, request: Context) -> None:
    """Fails what follows a task whose result is lost, since the next steps must not get None in its place.

    The store does not have the result, and no process has passed the result on.
    """
    if request.callbacks or request.chain or request.chord:
        error = WorkerLostError("its result was not stored, and is lost")
        continuations.fail(runtime, backend, request, error, trace=None, store=True)


def _report_cancel(app: Celery[Any], backend: Backend, request: Context, row: task_reads.Found, stores: bool) -> None:
    """An accepted cancel ends the chain and fails the chord, even if the body went on to finish."""
    revoked = TaskRevokedError(str(TaskCancelled(row.reason, request.id, row.cause_id)))
    rest: Any = request.chain
    request.chain = None
    backend.mark_as_failure(request.id, revoked, None, request, stores, call_errbacks=False, state=states.REVOKED)  # type: ignore[arg-type]
    if rest:
        continuations.end_steps(backend, request, rest, revoked, states.REVOKED)
    end_replacement(app, request, revoked)
    request.callbacks = request.errbacks = request.chord = None


def end_replacement(app: Celery[Any], request: Context, error: Exception) -> None:
    """If the task is a step of a replacement's canvas, calls the errback that ends the replacement's placeholder."""
    for errback in request.errbacks or ():
        if errback["task"] == messages.RELAY_ERROR:
            signature(errback, app=app)(request, error, None)  # type: ignore[arg-type]
