"""`self.replace()`: the replacement starts as a child, and the replaced task ends as the replacement does.

A replacement other than one tracked task or join is run by Celery's own canvas, with a relay task as its last step
and another as its errback. The relay ends a placeholder row, which the replaced task follows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from celery import Celery, Signature, Task, chain, chord, group
from celery.app.task import Context
from celery.exceptions import ImproperlyConfigured, TaskRevokedError
from celery.result import AsyncResult

from vega_celery.calls import starter
from vega_celery.calls.joins.call import JoinSignature
from vega_celery.lifecycle.placeholders import Placeholder, replacement_draft
from vega_celery.runtime import ambient, celery_private, codec
from vega_celery.runtime.attempt import Attempt
from vega_celery.runtime.broker.messages import RELAY, RELAY_ERROR
from vega_celery.runtime.celery_results import signatures
from vega_celery.runtime.celery_results.backends import chord_reads_stored_results
from vega_celery.runtime.core import Runtime, runtime_of
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.tracked import Tracked, is_tracked
from vega_celery.settle import placeholders


def prepared(task: Tracked, replacement: Any) -> Any:
    """Checks the replacement and counts its nesting, as Celery's own `replace` does."""
    is_chain = isinstance(replacement, celery_private.Chain)
    if "chord" in replacement.options:
        raise ImproperlyConfigured("A signature replacing a task must not be part of a chord")
    if is_chain and not replacement.tasks:
        raise ImproperlyConfigured("Cannot replace with an empty chain")
    steps = replacement.tasks if is_chain else ()
    for step in (replacement, *steps):
        step.set(replaced_task_nesting=task.request.get("replaced_task_nesting", 0) + 1)
    return replacement


def start(attempt: Attempt, replacement: Any) -> str:
    """Starts the replacement, and returns the id of the row that the replaced task is to follow."""
    runtime = attempt.runtime
    app = runtime.app
    if isinstance(replacement, JoinSignature) or (
        _is_one_tracked_task(app, replacement) and runtime.settings.track_sends
    ):
        return _start_tracked(attempt, replacement)
    nesting = {"replaced_task_nesting": replacement.options.get("replaced_task_nesting")}
    if isinstance(replacement, group) and (not runtime.mode.uses_backend(app) or not replacement.tasks):
        return str(app.vega.wait_all(replacement, **nesting).id)  # type: ignore[attr-defined]
    ambient.refuse_in_workflow("a replacement that is not one tracked task or join", "return a join's handle")
    if attempt.workflow is not None:
        raise RuntimeError("self.replace() is refused inside a step")
    place = starter.place(
        runtime, Placeholder.REPLACEMENT.value, None, {}, lambda: (Placeholder.REPLACEMENT.value.encode(), b"")
    )
    is_traceable = runtime.settings.track_sends and _has_rows(app, replacement)
    placeholder_id = starter.start(runtime, replacement_draft(is_traceable), place)
    try:
        _with_relay(attempt, replacement, placeholder_id, nesting).apply_async()
    except Exception as error:
        _end_placeholder(runtime, placeholder_id, None, error=codec.encode_error(error, "json"))
        raise
    return placeholder_id


def _start_tracked(attempt: Attempt, replacement: Signature[Any]) -> str:
    earlier_calls = len(attempt.call_by_task_id)
    # Whatever follows the replaced task needs the value.
    result = replacement.apply_async(ignore_result=False)
    # An override of `apply_async` need not return the result.
    started = [str(result.id)] if isinstance(result, AsyncResult) else list(attempt.call_by_task_id)[earlier_calls:]
    if not started:
        raise ValueError(f"{replacement.task} cannot replace {attempt.task.name}: an override did not send it")
    return started[-1]


def _with_relay(attempt: Attempt, replacement: Any, placeholder_id: str, nesting: dict[str, Any]) -> Any:
    """The canvas that runs the replacement, and then relays its outcome to the placeholder."""
    app = attempt.runtime.app
    queue = (attempt.task.request.delivery_info or {}).get("routing_key")
    serializer = _last_serializer(app, replacement) or attempt.serializer
    relay = app.signature(RELAY, (placeholder_id, serializer), serializer=serializer, **nesting)
    if queue in app.amqp.queues:
        relay = relay.set(queue=queue)  # type: ignore[arg-type]
    steps = _steps(replacement)
    # In a chain, Celery unwraps a group of one task, whose value would then come without its list.
    if isinstance(steps[-1], group):
        canvas = chain(*steps[:-1], chord(steps[-1], relay, app=app).set(**nesting), app=app)
    else:
        canvas = chain(replacement, relay, app=app)
    canvas.link_error(app.signature(RELAY_ERROR, (placeholder_id,)))
    return canvas


def register(app: Celery[Any], tracked_task: Callable[..., Any]) -> None:
    """Adds the two relay tasks to the app. `tracked_task` is the decorator `vega.task`."""
    tracked_task(name=RELAY, bind=True, ignore_result=True)(_relay)

    # Celery calls an errback in place, with the error, only if it is unbound and takes these arguments.
    def relay_error(request: Context, error: BaseException, traceback: Any, placeholder_id: str) -> None:
        stored = None if isinstance(error, TaskRevokedError) else codec.encode_error(error, "json")
        _end_placeholder(runtime_of(app), placeholder_id, None, error=stored)

    app.task(name=RELAY_ERROR, base=Task, shared=False)(relay_error)


def _relay(task: Tracked, result: Any, placeholder_id: str, serializer: str, **added_by_overrides: Any) -> None:
    _end_placeholder(runtime_of(task.app), placeholder_id, task.request, result=codec.encode(result, serializer))


def _end_placeholder(
    runtime: Runtime, placeholder_id: str, relay_request: Context | None, **outcome: bytes | None
) -> None:
    replacing = None
    if relay_request is not None:
        replacing = ambient.Replacing(placeholder_id, relay_request.get("replaced_task_nesting") or 1)
    with ambient.within(ambient.current()._replace(replacing=replacing)):
        through_outage(lambda: runtime.apply(lambda work: placeholders.end(work, placeholder_id, **outcome)))


def _steps(replacement: Any) -> list[Any]:
    return replacement.unchain_tasks() if isinstance(replacement, celery_private.Chain) else [replacement]


def _last_serializer(app: Celery[Any], replacement: Signature[Any]) -> str | None:
    """The serialiser of the step whose result the relay carries."""
    leaves = list(signatures.leaves(replacement))
    if not leaves:
        return None
    last = leaves[-1]
    return last["options"].get("serializer") or getattr(app.tasks.get(last["task"]), "serializer", None)


def _has_rows(app: Celery[Any], replacement: Signature[Any]) -> bool:
    """Whether every step of the replacement gets a row, so that `vega check` can tell when it is stuck."""
    is_polled = chord_reads_stored_results(app.backend)
    steps = _steps(replacement)
    has_parts = any(step.get("subtask_type") in signatures.PARTS for step in steps)
    if is_polled and has_parts:
        return False  # Celery may poll for a chord's results, and the store does not see that
    return all(is_tracked(app.tasks.get(leaf["task"])) for leaf in signatures.leaves(steps))


def _is_one_tracked_task(app: Celery[Any], replacement: Signature[Any]) -> bool:
    return type(replacement) is Signature and is_tracked(app.tasks.get(replacement.task))  # type: ignore[arg-type]
