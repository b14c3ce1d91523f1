"""A workflow's starts. A replay gives the recorded task, and composes nothing, so no override or signal sees it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from uuid import UUID

from celery.canvas import Signature
from celery.result import AsyncResult

from vega_celery.calls import starter
from vega_celery.calls.drafting import Drafter
from vega_celery.calls.parts import Answered, Part
from vega_celery.handles.handle import Handle
from vega_celery.lifecycle.drafts import Policy, dump_drafts
from vega_celery.lifecycle.errors import KeyHeld
from vega_celery.lifecycle.workflows import CallKind
from vega_celery.runtime import aliases, celery_private, checks
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.tracked import Tracked, is_tracked
from vega_celery.runtime.workflows import given_ids
from vega_celery.runtime.workflows.record import Asked
from vega_celery.runtime.workflows.workflow import OpenCall, Undo, Workflow
from vega_celery.settle.records.starts import NOT_OWN


def check_undo(runtime: Runtime, given: Any) -> Undo:
    """Raises unless `given` is a tracked task, or its signature."""
    signature = given.s() if is_tracked(given) else given
    task = None
    if type(signature) is Signature:
        task = celery_private.task_of(signature) or runtime.app.tasks.get(signature.task)  # type: ignore[arg-type]
    if task is not None and not is_tracked(task):
        raise TypeError(f"undo must be a tracked task, and {signature.task} is not: decorate it with @vega.task")
    if not is_tracked(task):
        raise TypeError(f"undo must be the signature of one tracked task, as in refund.s(), not {checks.brief(given)}")
    if misplaced := [name for name in ("after", "task_id", "parent") if name in signature.options]:
        raise ValueError(f"an undo starts when its turn comes, so {task.name} cannot be given {misplaced[0]}=")
    return partial(_draft_undo, runtime, task, signature)


def _draft_undo(runtime: Runtime, task: Tracked, signature: Any) -> bytes:
    drafter = Drafter(runtime, task, dict(signature.options), is_part=True, is_fed=not signature.immutable)
    try:
        draft = Part(drafter).call(signature.args, signature.kwargs)
    except Answered:
        raise ValueError(
            f"an override of apply_async has locked the undo {task.name}: use key= in place of the lock"
        ) from None
    except TypeError as error:
        raise TypeError(
            f"{error}. An undo gets the call's value as its first argument, unless it is made with .si()"
        ) from None
    # Any other policy could drop the undo.
    return dump_drafts([draft if draft.key is None else draft.but(key_policy=Policy.QUEUE.value)])


def start_task(
    workflow: Workflow, task: Tracked, send: Callable[..., Any], args: Any, kwargs: Any, options: dict[str, Any]
) -> Any:
    """`send` is the task's `apply_async`, with its overrides."""
    undo = undo_of(workflow, options, task.vega_options.on_conflict)
    arguments = (args or (), kwargs or {})
    digest = workflow.digests.spelled("start", aliases.spelled(task), *arguments)
    asked = Asked(
        CallKind.START.value, task.name, digest, arguments, given_id=given_id_in(options), aliases=aliases.of(task)
    )
    task_id = start(workflow, asked, undo, lambda opened: send(args, kwargs, **without_used_id(opened, options)))
    if task_id is None:
        return None  # an override did not send it
    result = task.AsyncResult(task_id)
    if isinstance(result, Handle):
        result.bind_to_row(task_id)
    return result


def start(workflow: Workflow, asked: Asked, undo: Undo | None, make: Callable[[OpenCall], Any]) -> str | None:
    """Returns the id of the task. `starter` records the call, in the transaction that writes the task."""
    with workflow.calling(asked, undo=undo) as opened:
        if opened.is_due:
            result = make(opened)
            if opened.is_due:
                _record_unsent(opened, result)
    if opened.call.has_error:
        error = workflow.error_of(opened.call)
        if isinstance(error, KeyHeld):
            error.holder = Handle(error.holder_id, app=workflow.runtime.app)
        raise error
    workflow.note_start(opened.call)
    if opened.call.target is not None and asked.kind in (CallKind.START, CallKind.OPEN):
        starter.note_unwinding(workflow.runtime, opened.call.target)
    return opened.call.target


def given_id_in(options: Mapping[str, Any]) -> str | None:
    """None also for an id that cannot be stored, which the start itself refuses."""
    given = options.get("task_id")
    return str(given) if isinstance(given, str | UUID) and checks.is_storable(str(given)) else None


def without_used_id(opened: OpenCall, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, without a `task_id` that belongs to another call of an earlier attempt, or to undone work."""
    call, given_id = opened.call, given_id_in(options)
    is_used = given_id is not None and (
        call.given_id is None or (call.target is None and given_ids.is_undone(opened.workflow, given_id))
    )
    return {**options, "task_id": None} if is_used else dict(options)


def _record_unsent(opened: OpenCall, result: Any) -> None:
    """An override has answered the call in its own way: with another task, one that exists, or nothing."""
    task_id = str(result.id) if isinstance(result, AsyncResult) else None
    if opened.call.undo is not None and task_id not in opened.started:
        raise ValueError(f"an override of apply_async did not start {opened.call.name}, and {NOT_OWN}")
    opened.call = opened.call.answered()._replace(target=task_id)
    opened.workflow.change(opened, None)


def undo_of(workflow: Workflow, options: dict[str, Any], default_policy: str | None) -> Undo | None:
    """Takes `undo` out of the options, and checks it."""
    given = options.pop("undo", None)
    if given is None:
        return None
    is_shared = (options.get("on_conflict") or default_policy) == Policy.SHARE
    if is_shared or ("parent" in options and options["parent"] is None):
        raise ValueError(NOT_OWN)
    return workflow.check_undo(given)
