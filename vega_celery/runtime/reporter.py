"""Celery's side of a task's end: the result backend, events, links, the rest of a chain, and a chord's count.

It is owed from the commit that ends the task until the row is marked, so a crash repeats it and never loses it.
Tasks that it starts get the same id each time, so the tracked ones start once.
"""

import logging
from typing import TYPE_CHECKING, Any

from celery import Signature, signature, states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import TaskRevokedError, WorkerLostError
from celery.utils.saferepr import saferepr
from kombu.exceptions import ContentDisallowed, SerializationError
from kombu.utils.encoding import safe_repr

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import call_id
from vega_celery.lifecycle.errors import TaskCancelled
from vega_celery.lifecycle.states import State
from vega_celery.runtime import ambient, codec, messages, routing
from vega_celery.store import outbox, reads

if TYPE_CHECKING:
    from vega_celery.runtime.core import Runtime

logger = logging.getLogger("vega_celery")

_WILL_NEVER_WORK = (
    SerializationError,
    ContentDisallowed,
    TypeError,
    ValueError,
    LookupError,
    NotImplementedError,
)


def report(runtime: "Runtime", ids: list[str]) -> None:
    """Reports rows that this process has taken."""
    done = []
    try:
        for row in reads.for_report(runtime.database, ids):
            try:
                _report(runtime, row)
            except _WILL_NEVER_WORK:
                logger.exception("The end of task %s cannot be passed on to Celery", row.id)
            if row.canvas is None:
                done.append(row.id)
            else:
                outbox.mark_reported(runtime.database, [row.id])
    finally:
        if done:
            outbox.mark_reported(runtime.database, done)


def pass_on(app: Any, backend: Any, request: Any, result: Any, parent_id: str | None, store: bool) -> None:
    """What Celery does after a success. The next steps are the task's siblings, not its children."""
    lineage = {"parent_id": request.id, "root_id": request.root_id or request.id}
    if app.conf.task_inherit_parent_priority:
        lineage["priority"] = (request.delivery_info or {}).get("priority")
    with ambient.outside_any_task(parent_id):
        for number, link in enumerate(request.callbacks or ()):
            _with_fixed_id(app, link, request.id, f"link {number}").apply_async((result,), **lineage)
        if request.chain:
            step = _with_fixed_id(app, request.chain[-1], request.id, "chain")
            step.apply_async((result,), chain=request.chain[:-1], **lineage)
        backend.mark_as_done(request.id, result, request, store)


def _with_fixed_id(app: Any, given: Any, task_id: str, call: str) -> Any:
    step = signature(given, app=app)
    if type(step) is Signature and step.id is None:
        return step.clone(task_id=call_id(task_id, 0, call))
    return step


def _report(runtime: "Runtime", row: reads.Found) -> None:
    app = runtime.app
    task = app.tasks.get(row.name)
    backend = backend_for(runtime, task)
    canvas = messages.load_canvas(row.id, row.canvas, runtime.accept)
    args, kwargs = (), {}
    if row.payload is not None and (canvas.get("link_error") or app.conf.result_extended):
        args, kwargs = codec.decode(row.payload, runtime.accept)
    request: Any = Context(
        id=row.id,
        task=row.name,
        correlation_id=row.id,
        called_directly=False,
        delivery_info={"routing_key": row.queue, "is_eager": runtime.is_inline},
        callbacks=canvas.get("link"),
        errbacks=canvas.get("link_error"),
        group=canvas.get("group_id"),
        **{name: canvas.get(name) for name in ("chain", "chord", "group_index", "reply_to", "root_id")},
        **{"args": args, "kwargs": kwargs, "retries": row.retries, "hostname": row.worker},
        headers=routing.load(row.options).get("headers") or {},
    )
    stores = row.keeps_result and not canvas.get("ignore_result")
    stores_errors = stores or bool(task and task.store_errors_even_if_ignored)
    if row.reason is not None:
        _report_cancel(app, backend, request, row, stores_errors)
    if row.state == State.SUCCESS:
        result = codec.decode(row.result, runtime.accept)
        if row.result == values.DROPPED:
            _report_dropped(backend, request)
        elif row.result == values.IGNORED and task and task.vega_options.by_name:
            return  # as in Celery, nothing is recorded and nothing follows
        else:
            if row.result == values.IGNORED:
                request.callbacks = request.chain = None
            pass_on(app, backend, request, for_backend(backend, result), row.parent_id, stores)
        _send_event(runtime, "task-succeeded", row, result=saferepr(result, 1024), runtime=_runtime(row))
    elif row.state == State.ERROR:
        error, traceback = codec.decode_error(row.error, runtime.accept), codec.traceback_of(row.error)
        with ambient.outside_any_task(None):
            backend.mark_as_failure(row.id, error, traceback, request, store_result=stores_errors)
        _send_event(runtime, "task-failed", row, exception=safe_repr(error), traceback=traceback)
    else:
        _send_event(runtime, "task-revoked", row, terminated=False, signum=None, expired=False)


def _report_dropped(backend: Any, request: Any) -> None:
    """Only the worker had the result, and it did not get to pass it on. What was to follow must not get None."""
    if request.callbacks or request.chain or request.chord:
        with ambient.outside_any_task(None):
            backend.mark_as_failure(
                request.id, WorkerLostError("its result was not stored, and is lost"), None, request
            )


def _report_cancel(app: Any, backend: Any, request: Any, row: reads.Found, stores: bool) -> None:
    """An accepted cancel ends the chain and fails the chord, even if the body went on to finish."""
    revoked = TaskRevokedError(str(TaskCancelled(row.reason, row.id, row.cause_id)))
    end = {"call_errbacks": False, "state": states.REVOKED}
    with ambient.outside_any_task(None):
        if row.state == State.CANCELLED:
            backend.mark_as_failure(row.id, revoked, None, request, store_result=stores, **end)
        else:
            if request.chord:
                backend.on_chord_part_return(request, states.REVOKED, revoked)
            if request.chain:
                # Celery ends a chain only along with a task's own result, so a spare id takes that.
                rest = Context(id=call_id(row.id, 0, "rest"), chain=request.chain)
                backend.mark_as_failure(rest.id, revoked, None, rest, **end)
        for errback in request.errbacks or ():
            if errback["task"] == messages.RELAY_ERROR:
                signature(errback, app=app)(request, revoked, None)
    request.callbacks = request.errbacks = request.chain = request.chord = None


def backend_for(runtime: "Runtime", task: Any) -> Any:
    """Tasks that run inline leave the result backend alone, as Celery's eager ones do."""
    if runtime.is_inline and not (task and task.store_eager_result):
        return DisabledBackend(runtime.app)
    return (task or runtime.app).backend


def for_backend(backend: Any, result: Any) -> Any:
    return result if backend.serializer in ("json", "pickle") else codec.mark_failures(result)


def _runtime(row: reads.Found) -> float:
    return float(row.finished_at - (row.started_at or row.created_at))


def _send_event(runtime: "Runtime", kind: str, row: reads.Found, /, **fields: Any) -> None:
    if runtime.reports_events and not runtime.is_inline:
        with runtime.app.events.default_dispatcher(hostname=row.worker) as dispatcher:
            dispatcher.send(kind, uuid=row.id, name=row.name, **fields)
