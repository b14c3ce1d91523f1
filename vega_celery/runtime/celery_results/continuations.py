"""What follows a task in Celery's own canvas: its links, the rest of its chain, and its chord.

Each step gets the same id however often it is sent, so the tracked ones start once.
"""

import copy
import logging
import traceback
from typing import Any

from celery import Signature, signature, states
from celery.app.task import Context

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
    backend: Any,
    request: Any,
    result: Any,
    parent_id: str | None,
    store: bool,
    after: Predecessor,
    is_last_try: bool = False,
) -> None:
    """What Celery does after a success. The next steps are the task's siblings, not its children.

    What has been passed on is taken off the request. On the last try, a step that cannot be started for any reason
    but an outage is failed, and its error is raised once the others have gone.
    """
    given_up: list[Exception] = []
    lineage = {"parent_id": request.id, "root_id": request.root_id or request.id, "priority": None}
    if runtime.app.conf.task_inherit_parent_priority:
        lineage["priority"] = (request.delivery_info or {}).get("priority")

    def start(step: Any, **rest: Any) -> Any:
        inheriting.mark(step)
        try:
            return signature(step, app=runtime.app).apply_async((result,), **rest, **lineage)
        except Exception as error:
            if runtime.mode.runs_steps_in_place or not _is_hopeless(error, backend, is_last_try):
                raise
            logger.exception("%s, which follows task %s, cannot be started", step["task"], request.id)
            fail_unstarted(runtime, backend, request, step, rest.get("chain", []), error)
            given_up.extend([error] * is_last_try)
            return None

    with ambient.outside_any_task(parent_id, after):
        links = with_fixed_ids(request.callbacks, after.run, "link") or []
        # Celery sends several as a group. Here each goes by itself, so that one which cannot start stops no other.
        grouped = [link for link in links if len(links) > 1 and link.get("subtask_type") != "group"]
        for link in links:
            if not any(link is member for member in grouped):
                start(link)
        group_id = call_id(after.run, 0, "links")
        started = [start(it, group_id=group_id, group_index=at, add_to_parent=False) for at, it in enumerate(grouped)]
        if started and (caller := runtime.app.current_worker_task):
            caller.add_trail(runtime.app.GroupResult(group_id, [it for it in started if it is not None]))
        request.callbacks = None
        if request.chain:
            start(with_fixed_ids(request.chain[-1], after.run, "chain"), chain=request.chain[:-1])
            request.chain = None
        if request.chord:
            celery_private.keep_chord_on_exit(backend)
        with ambient.within(ambient.current()._replace(starts_chord=bool(request.chord))):
            backend.mark_as_done(request.id, result, request, store)
        request.chord = None
    if given_up:
        raise given_up[0]


def fail(
    runtime: Runtime,
    backend: Any,
    request: Any,
    error: BaseException,
    trace: str | None,
    store: bool,
    is_last_try: bool = False,
) -> None:
    """What Celery does after a failure. Each errback goes by itself, so that one which fails stops no other."""
    backend.mark_as_failure(request.id, error, trace, request, store_result=store, call_errbacks=False)
    request.chain = request.chord = None
    given_up: list[Exception] = []
    for errback in request.errbacks or ():
        alone = copy.copy(request)
        alone.errbacks = [errback]
        try:
            backend.mark_as_failure(request.id, error, trace, alone, store_result=False)
        except Exception as failed:
            is_own = _came_from_body(failed) and errback["task"] != RELAY_ERROR
            if runtime.mode.runs_steps_in_place or not (is_own or _is_hopeless(failed, backend, is_last_try)):
                raise
            logger.exception("The errback %s of task %s failed", errback["task"], request.id)
            if not is_own:
                _refuse(runtime, errback, failed)
                given_up.extend([failed] * is_last_try)
    if given_up:
        raise given_up[0]


def _is_hopeless(error: Exception, backend: Any, is_last_try: bool) -> bool:
    return isinstance(error, report_errors.WILL_NEVER_WORK) or (
        is_last_try and not report_errors.is_outage(error, backend)
    )


def _came_from_body(error: Exception) -> bool:
    """Celery 5.7 logs the error of an errback that it calls in place, and 5.6 raises it."""
    return any(frame.f_code is Signature.__call__.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def end_steps(backend: Any, request: Any, steps: list[Any], error: BaseException, state: str) -> None:
    """Records that these steps will never start, and counts them in their chords."""
    # Celery itself does not look inside a group.
    nested = leaves([step for step in steps if step.get("subtask_type") in PARTS])
    members = [{"options": {name: leaf["options"].get(name) for name in ("task_id", "reply_to")}} for leaf in nested]
    # Celery ends a chain only along with a task's own result, so a spare id takes that.
    rest = Context(id=call_id(request.id, 0, "rest"), chain=[*steps, *members])
    backend.mark_as_failure(rest.id, error, None, rest, call_errbacks=False, state=state)


def fail_unstarted(runtime: Runtime, backend: Any, request: Any, step: Any, rest: list[Any], error: Exception) -> None:
    end_steps(backend, request, [*rest, step], error, states.FAILURE)
    errbacks: list[Any] = []
    for node in (step, *leaves(step)):
        given = node["options"].get("link_error") or ()
        errbacks += [it for it in ([given] if isinstance(given, dict) else given) if it not in errbacks]
    step_id = step["options"].get("task_id") or request.id
    _refuse(runtime, step, error)
    failed = Context(
        id=step_id,
        task=step["task"],
        root_id=request.root_id,
        delivery_info=request.delivery_info or {},
        errbacks=with_fixed_ids(errbacks, step_id, "errback"),
    )
    fail(runtime, backend, failed, error, None, store=False)


def _refuse(runtime: Runtime, step: Any, error: Exception) -> None:
    """Gives a tracked step that could not be started a row, which has the error."""
    step_id = step["options"].get("task_id")
    if step_id and step.get("subtask_type") not in PARTS and is_tracked(runtime.app.tasks.get(step["task"])):
        stored, parent_id = codec.encode_error(error, "json"), ambient.current().parent_id
        runtime.apply(lambda work: placeholders.refuse(work, step_id, step["task"], stored, parent_id))
