"""What follows a task in Celery's own canvas: its links, the rest of its chain, and its chord.

Each step gets the same id however often it is sent, so the tracked ones start once.
"""

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from celery import signature, states
from celery.app.task import Context
from kombu.exceptions import ContentDisallowed, SerializationError

from vega_celery.lifecycle.drafts import call_id
from vega_celery.runtime import ambient, codec
from vega_celery.runtime.drafting import is_tracked
from vega_celery.settle import stand_ins

if TYPE_CHECKING:
    from vega_celery.runtime.core import Runtime

logger = logging.getLogger("vega_celery")

WILL_NEVER_WORK = (SerializationError, ContentDisallowed, TypeError, ValueError, LookupError, NotImplementedError)

# Where a signature keeps those that it is made of.
_PARTS = {"chain": ("tasks",), "group": ("tasks",), "chord": ("header", "body")}


def pass_on(runtime: "Runtime", backend: Any, request: Any, result: Any, parent_id: str | None, store: bool) -> None:
    """What Celery does after a success. The next steps are the task's siblings, not its children."""
    lineage = {"parent_id": request.id, "root_id": request.root_id or request.id}
    if runtime.app.conf.task_inherit_parent_priority:
        lineage["priority"] = (request.delivery_info or {}).get("priority")

    def start(step: Any, **rest: Any) -> None:
        try:
            signature(step, app=runtime.app).apply_async((result,), **rest, **lineage)
        except WILL_NEVER_WORK as error:
            if runtime.is_eager:
                raise  # the step has run, and this is its own error
            logger.exception("%s, which follows task %s, cannot be started", step["task"], request.id)
            _fail_unstarted(runtime, backend, request, step, rest.get("chain", []), error)

    with ambient.outside_any_task(parent_id):
        for link in with_fixed_ids(request.callbacks, request.id, "link") or ():
            start(link)
        if request.chain:
            start(with_fixed_ids(request.chain[-1], request.id, "chain"), chain=request.chain[:-1])
        backend.mark_as_done(request.id, result, request, store)


def with_fixed_ids(given: Any, task_id: str, place: str) -> Any:
    """A copy of a signature, or of a list of them, in which every step has an id."""
    if not isinstance(given, dict):
        return given and [with_fixed_ids(step, task_id, f"{place} {at}") for at, step in enumerate(given)]
    kind, step = given.get("subtask_type"), {**given, "options": dict(given.get("options") or {})}
    if kind in _PARTS:
        parts = {name: with_fixed_ids(given["kwargs"][name], task_id, f"{place} {name}") for name in _PARTS[kind]}
        if isinstance(parts.get("header"), list):
            header = {"task": "celery.group", "subtask_type": "group", "kwargs": {"tasks": parts["header"]}}
            parts["header"] = with_fixed_ids(header, task_id, f"{place} header")
        step["kwargs"] = {**given["kwargs"], **parts}
    # The id of a chain or chord is that of its last step.
    if kind not in ("chain", "chord") and step["options"].get("task_id") is None:
        step["options"]["task_id"] = call_id(task_id, 0, place)
    return step


def leaves(given: Any) -> Iterator[Any]:
    """The single tasks in a signature, or in a list of them, in order."""
    if not isinstance(given, dict):
        for step in given or ():
            yield from leaves(step)
    elif given.get("subtask_type") in _PARTS:
        yield from leaves([given["kwargs"][name] for name in _PARTS[given["subtask_type"]]])
    else:
        yield given


def end_steps(backend: Any, request: Any, steps: list[Any], error: BaseException, state: str) -> None:
    """Records that these steps will never start, and counts them in their chords."""
    # Celery itself does not look inside a group.
    nested = leaves([step for step in steps if step.get("subtask_type") in _PARTS])
    members = [{"options": {name: leaf["options"].get(name) for name in ("task_id", "reply_to")}} for leaf in nested]
    # Celery ends a chain only along with a task's own result, so a spare id takes that.
    rest = Context(id=call_id(request.id, 0, "rest"), chain=[*steps, *members])
    backend.mark_as_failure(rest.id, error, None, rest, call_errbacks=False, state=state)


def chord_reads_stored_results(backend: Any) -> bool:
    """Only Redis keeps a chord's parts apart from its members' own results."""
    from celery.backends.redis import RedisBackend

    return not isinstance(backend, RedisBackend)


def _fail_unstarted(
    runtime: "Runtime", backend: Any, request: Any, step: Any, rest: list[Any], error: Exception
) -> None:
    end_steps(backend, request, [*rest, step], error, states.FAILURE)
    errbacks: list[Any] = []
    for node in (step, *leaves(step)):
        given = node["options"].get("link_error") or ()
        errbacks += [it for it in ([given] if isinstance(given, dict) else given) if it not in errbacks]
    step_id = step["options"].get("task_id") or request.id
    if step.get("subtask_type") not in _PARTS and is_tracked(runtime.app.tasks.get(step["task"])):
        stored, parent_id = codec.encode_error(error, "json"), ambient.current().parent_id
        runtime.apply(lambda work: stand_ins.refuse(work, step_id, step["task"], stored, parent_id))
    failed = Context(
        id=step_id,
        task=step["task"],
        root_id=request.root_id,
        delivery_info=request.delivery_info or {},
        errbacks=with_fixed_ids(errbacks, step_id, "errback"),
    )
    backend.mark_as_failure(step_id, error, None, failed, store_result=False)
