"""Starts or fails what follows a task in Celery's own canvas: its links, the rest of its chain, and its chord.

Each step gets the same id however often it is sent, so a tracked step starts only once.
"""

from __future__ import annotations

import copy
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from celery import Signature, signature, states
from celery.app.task import Context
from celery.backends.base import Backend
from celery.result import AsyncResult

from vega_celery.lifecycle.drafts import call_id
from vega_celery.runtime import ambient, celery_private, codec
from vega_celery.runtime.ambient import Predecessor
from vega_celery.runtime.broker.messages import RELAY_ERROR
from vega_celery.runtime.celery_results import errors as report_errors
from vega_celery.runtime.celery_results import inheriting
from vega_celery.runtime.celery_results.signatures import PARTS, leaves, with_fixed_ids
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.tracked import is_tracked
from vega_celery.settle import placeholders

logger = logging.getLogger("vega_celery")


def pass_on(
    runtime: Runtime,
    backend: Backend,
    request: Context,
    result: Any,
    parent_id: str | None,
    store: bool,
    after: Predecessor,
    is_last_try: bool = False,
) -> None:
    """Does what Celery does after a success. The next steps are the task's siblings, not its children.

    Whatever has been passed on is removed from the request. On the last try, a step that cannot be started for any
    reason but an outage is failed, and its error is raised once the other steps have been started.
    """
    given_up: list[Exception] = []
    lineage: dict[str, Any] = {"parent_id": request.id, "root_id": request.root_id or request.id, "priority": None}
    if runtime.app.conf.task_inherit_parent_priority:
        lineage["priority"] = (request.delivery_info or {}).get("priority")

    def start(step: dict[str, Any], **options: Any) -> AsyncResult[Any] | None:
        inheriting.mark(step)
        try:
            return signature(step, app=runtime.app).apply_async((result,), **options, **lineage)
        except Exception as error:
            if runtime.mode.runs_steps_in_place or not _is_hopeless(error, backend, is_last_try):
                raise
            logger.exception("%s, which follows task %s, cannot be started", step["task"], request.id)
            fail_unstarted(runtime, backend, request, step, options.get("chain", []), error)
            if is_last_try:
                given_up.append(error)
            return None

    with ambient.outside_any_task(parent_id, after):
        links = with_fixed_ids(request.callbacks, after.run, "link") or []
        # Celery sends several links as one group. Here each member of that group is sent separately, so that a link
        # which cannot start does not stop the others.
        grouped = [link for link in links if link.get("subtask_type") != "group"] if len(links) > 1 else []
        for link in links:
            if not any(link is member for member in grouped):
                start(link)
        group_id = call_id(after.run, 0, "links")
        results = [
            start(link, group_id=group_id, group_index=index, add_to_parent=False) for index, link in enumerate(grouped)
        ]
        if results and (caller := runtime.app.current_worker_task):
            started = [link_result for link_result in results if link_result is not None]
            caller.add_trail(runtime.app.GroupResult(group_id, started))
        request.callbacks = None
        if request.chain:
            start(with_fixed_ids(request.chain[-1], after.run, "chain"), chain=request.chain[:-1])
            request.chain = None
        if request.chord:
            celery_private.keep_chord_on_exit(backend)
        with ambient.within(ambient.current()._replace(starts_chord=bool(request.chord))):
            backend.mark_as_done(request.id, result, request, store)  # type: ignore[arg-type]
        request.chord = None
    if given_up:
        raise given_up[0]


def fail(
    runtime: Runtime,
    backend: Backend,
    request: Context,
    error: BaseException,
    trace: str | None,
    store: bool,
    is_last_try: bool = False,
) -> None:
    """Does what Celery does after a failure. Each errback is called separately, so a failing errback stops no other."""
    backend.mark_as_failure(request.id, error, trace, request, store_result=store, call_errbacks=False)  # type: ignore[arg-type]
    request.chain = request.chord = None
    given_up: list[Exception] = []
    for errback in request.errbacks or ():
        errback_request = copy.copy(request)
        errback_request.errbacks = [errback]
        try:
            backend.mark_as_failure(request.id, error, trace, errback_request, store_result=False)  # type: ignore[arg-type]
        except Exception as errback_error:
            errback_raised = _came_from_body(errback_error) and errback["task"] != RELAY_ERROR
            if runtime.mode.runs_steps_in_place or not (
                errback_raised or _is_hopeless(errback_error, backend, is_last_try)
            ):
                raise
            logger.exception("The errback %s of task %s failed", errback["task"], request.id)
            if not errback_raised:
                _add_failed_placeholder(runtime, errback, errback_error)
                if is_last_try:
                    given_up.append(errback_error)
    if given_up:
        raise given_up[0]


def _is_hopeless(error: Exception, backend: Backend, is_last_try: bool) -> bool:
    """Whether a step that met this error will never be started."""
    if isinstance(error, report_errors.WILL_NEVER_WORK):
        return True
    return is_last_try and not report_errors.is_outage(error, backend)


def _came_from_body(error: Exception) -> bool:
    """Whether the body of an errback that Celery called in place raised the error.

    Celery 5.6 lets such an error through, and 5.7 only logs it.
    """
    return any(frame.f_code is Signature.__call__.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def end_steps(backend: Backend, request: Context, steps: list[Any], error: BaseException, state: str) -> None:
    """Records that these steps will never start, and counts them in their chords."""
    # Celery itself does not look inside a group.
    nested = leaves([step for step in steps if step.get("subtask_type") in PARTS])
    members = [{"options": {name: leaf["options"].get(name) for name in ("task_id", "reply_to")}} for leaf in nested]
    # Celery ends a chain only when it also stores a task's own result, so that result goes under an unused id.
    rest = Context(id=call_id(request.id, 0, "rest"), chain=[*steps, *members])  # type: ignore[arg-type]
    backend.mark_as_failure(rest.id, error, None, rest, call_errbacks=False, state=state)  # type: ignore[arg-type]


def fail_unstarted(
    runtime: Runtime, backend: Backend, request: Context, step: dict[str, Any], rest: list[Any], error: Exception
) -> None:
    """Fails a step that cannot be started, and the `rest` of its chain, and calls the step's errbacks."""
    end_steps(backend, request, [*rest, step], error, states.FAILURE)
    errbacks: list[Any] = []
    for node in (step, *leaves(step)):
        given = node["options"].get("link_error") or ()
        node_errbacks = [given] if isinstance(given, dict) else given
        errbacks += [errback for errback in node_errbacks if errback not in errbacks]
    step_id: Any = step["options"].get("task_id") or request.id
    _add_failed_placeholder(runtime, step, error)
    step_request = Context(
        id=step_id,
        task=step["task"],
        root_id=request.root_id,
        delivery_info=request.delivery_info or {},
        errbacks=with_fixed_ids(errbacks, step_id, "errback"),
    )
    fail(runtime, backend, step_request, error, None, store=False)


def _add_failed_placeholder(runtime: Runtime, step: Mapping[str, Any], error: Exception) -> None:
    """If a step that could not be started is a tracked task, gives the step a row that holds the error."""
    step_id = step["options"].get("task_id")
    if step_id and step.get("subtask_type") not in PARTS and is_tracked(runtime.app.tasks.get(step["task"])):
        stored = codec.encode_error(error, "json")
        parent_id = ambient.current().parent_id
        runtime.apply(lambda work: placeholders.record_unstarted(work, step_id, step["task"], stored, parent_id))
