"""`self.replace()`: the replacement starts as a child, and the task ends as it does.

A replacement that is not one tracked node is run by Celery's own canvas, with a relay as its last step and
its errback. The relay ends a stand-in row, which the replaced task follows.
"""

from typing import Any

from celery import Signature, Task, chain, chord, group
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
from vega_celery.runtime.tracked import is_tracked
from vega_celery.settle import placeholders


def prepared(task: Any, replacement: Any) -> Any:
    """With the checks and the count of Celery's own `replace`."""
    is_chain = isinstance(replacement, celery_private.Chain)
    if "chord" in replacement.options:
        raise ImproperlyConfigured("A signature replacing a task must not be part of a chord")
    if is_chain and not replacement.tasks:
        raise ImproperlyConfigured("Cannot replace with an empty chain")
    for step in (replacement, *(replacement.tasks if is_chain else ())):
        step.set(replaced_task_nesting=task.request.get("replaced_task_nesting", 0) + 1)
    return replacement


def start(attempt: Attempt, replacement: Any) -> str:
    """The id of the row to follow."""
    runtime, app = attempt.runtime, attempt.runtime.app
    if isinstance(replacement, JoinSignature) or (
        _is_one_tracked_task(app, replacement) and runtime.settings.track_sends
    ):
        # Whatever follows the replaced task needs the value.
        earlier = len(attempt.call_of)
        result = replacement.apply_async(ignore_result=False)
        # An override of `apply_async` need not return the result.
        started = [str(result.id)] if isinstance(result, AsyncResult) else list(attempt.call_of)[earlier:]
        if not started:
            raise ValueError(f"{replacement.task} cannot replace {attempt.task.name}: an override did not send it")
        return started[-1]
    nesting = {"replaced_task_nesting": replacement.options.get("replaced_task_nesting")}
    if isinstance(replacement, group) and (not runtime.mode.uses_backend(app) or not replacement.tasks):
        return str(app.vega.wait_all(replacement, **nesting).id)
    place = starter.place(runtime, None, {}, lambda: (Placeholder.REPLACEMENT.value.encode(), b""))
    is_traceable = runtime.settings.track_sends and _has_rows(app, replacement)
    stand_in_id = starter.start(runtime, replacement_draft(is_traceable), place)
    try:
        _with_relay(attempt, replacement, stand_in_id, nesting).apply_async()
    except Exception as error:
        _end(runtime, stand_in_id, None, error=codec.encode_error(error, "json"))
        raise
    return stand_in_id


def _with_relay(attempt: Attempt, replacement: Any, stand_in_id: str, nesting: dict[str, Any]) -> Any:
    app = attempt.runtime.app
    queue = (attempt.task.request.delivery_info or {}).get("routing_key")
    serializer = _last_serializer(app, replacement) or attempt.serializer
    relay = app.signature(RELAY, (stand_in_id, serializer), serializer=serializer, **nesting)
    relay = relay.set(queue=queue) if queue in app.amqp.queues else relay
    steps = replacement.unchain_tasks() if isinstance(replacement, celery_private.Chain) else [replacement]
    # In a chain, Celery takes a group of one for that one task, whose value would come without its list.
    if isinstance(steps[-1], group):
        whole = chain(*steps[:-1], chord(steps[-1], relay, app=app).set(**nesting), app=app)
    else:
        whole = chain(replacement, relay, app=app)
    whole.link_error(app.signature(RELAY_ERROR, (stand_in_id,)))
    return whole


def register(app: Any, tracked: Any) -> None:
    tracked(name=RELAY, bind=True, ignore_result=True)(_relay)

    # Celery calls an errback in place, with the error, only if it is unbound and takes these arguments.
    def relay_error(request: Any, error: BaseException, traceback: Any, stand_in_id: str) -> None:
        stored = None if isinstance(error, TaskRevokedError) else codec.encode_error(error, "json")
        _end(runtime_of(app), stand_in_id, None, error=stored)

    app.task(name=RELAY_ERROR, base=Task, shared=False)(relay_error)


def _relay(task: Any, result: Any, stand_in_id: str, serializer: str, **added_by_overrides: Any) -> None:
    _end(runtime_of(task.app), stand_in_id, task.request, result=codec.encode(result, serializer))


def _end(runtime: Runtime, stand_in_id: str, relay: Any, **outcome: bytes | None) -> None:
    replacing = relay and ambient.Replacing(stand_in_id, relay.get("replaced_task_nesting") or 1)
    with ambient.within(ambient.current()._replace(replacing=replacing)):
        through_outage(lambda: runtime.apply(lambda work: placeholders.end(work, stand_in_id, **outcome)))


def _last_serializer(app: Any, replacement: Any) -> Any:
    """That of the step whose result the relay carries."""
    for last in list(signatures.leaves(replacement))[-1:]:
        return last["options"].get("serializer") or getattr(app.tasks.get(last["task"]), "serializer", None)
    return None


def _has_rows(app: Any, replacement: Any) -> bool:
    """Whether the store sees all of it, so that `vega check` can tell when it is stuck. A chord may be polled."""
    is_polled = chord_reads_stored_results(app.backend)
    steps = replacement.unchain_tasks() if isinstance(replacement, celery_private.Chain) else [replacement]
    has_parts = any(step.get("subtask_type") in signatures.PARTS for step in steps)
    return not (is_polled and has_parts) and all(
        is_tracked(app.tasks.get(it["task"])) for it in signatures.leaves(steps)
    )


def _is_one_tracked_task(app: Any, given: Any) -> bool:
    return type(given) is Signature and is_tracked(app.tasks.get(given.task))
