"""What follows a task in Celery's own canvas: its links, the rest of its chain, and its chord.

Each step gets the same id however often it is sent, so the tracked ones start once.
"""

import logging
from typing import TYPE_CHECKING, Any

from celery import signature, states
from celery.app.task import Context
from kombu.exceptions import ContentDisallowed, SerializationError

from vega_celery.lifecycle.drafts import call_id
from vega_celery.lifecycle.errors import KeyHeld
from vega_celery.runtime import ambient, codec, inheriting
from vega_celery.runtime.ambient import Predecessor
from vega_celery.runtime.drafting import is_tracked
from vega_celery.runtime.signatures import PARTS, leaves, with_fixed_ids
from vega_celery.settle import stand_ins

if TYPE_CHECKING:
    from vega_celery.runtime.core import Runtime

logger = logging.getLogger("vega_celery")

WILL_NEVER_WORK = (SerializationError, ContentDisallowed, TypeError, ValueError, LookupError, NotImplementedError)


def pass_on(
    runtime: "Runtime", backend: Any, request: Any, result: Any, parent_id: str | None, store: bool, after: Predecessor
) -> None:
    """What Celery does after a success. The next steps are the task's siblings, not its children."""
    lineage = {"parent_id": request.id, "root_id": request.root_id or request.id, "priority": None}
    if runtime.app.conf.task_inherit_parent_priority:
        lineage["priority"] = (request.delivery_info or {}).get("priority")

    def start(step: Any, **rest: Any) -> Any:
        inheriting.mark(step)
        try:
            return signature(step, app=runtime.app).apply_async((result,), **rest, **lineage)
        except (*WILL_NEVER_WORK, KeyHeld) as error:
            if runtime.is_eager:
                raise  # the step has run, and this is its own error
            logger.exception("%s, which follows task %s, cannot be started", step["task"], request.id)
            _fail_unstarted(runtime, backend, request, step, rest.get("chain", []), error)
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
        if request.chain:
            start(with_fixed_ids(request.chain[-1], after.run, "chain"), chain=request.chain[:-1])
        backend.mark_as_done(request.id, result, request, store)


def end_steps(backend: Any, request: Any, steps: list[Any], error: BaseException, state: str) -> None:
    """Records that these steps will never start, and counts them in their chords."""
    # Celery itself does not look inside a group.
    nested = leaves([step for step in steps if step.get("subtask_type") in PARTS])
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
    if step.get("subtask_type") not in PARTS and is_tracked(runtime.app.tasks.get(step["task"])):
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
