"""Handles a call of a tracked task after its overrides have seen it: as a start, a retry, or a part of a join."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from celery.utils.saferepr import saferepr

from vega_celery.calls import composing, flow, options, parts, starter
from vega_celery.calls.composing import Send
from vega_celery.calls.drafting import Drafter
from vega_celery.handles.handle import Handle
from vega_celery.lifecycle.offers import Form
from vega_celery.lifecycle.workflows import CallKind
from vega_celery.runtime import ambient, codec
from vega_celery.runtime.attempt import Attempt
from vega_celery.runtime.broker.messages import Message
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.tracked import Tracked
from vega_celery.runtime.workflows import parts as workflow_parts


def make(runtime: Runtime, task: Tracked, send: Send, args: Any, kwargs: Any, given: dict[str, Any]) -> Any:
    """Makes the call, and returns the result for `apply_async` to return."""
    options.refuse_at_call(task, given)
    if part := parts.waiting_for(task, given.get("producer")):
        return part.compose(task, send, args, kwargs, given)
    attempt = starter.own_attempt(runtime)
    if attempt is not None and given.get("task_id") == attempt.id:
        if is_retry(runtime, given):
            return _retry(attempt, send, args, kwargs, given)
        # The task calls itself under its own id. Its row's end is final, and its chord counts it once, so this call
        # leaves the chord and gets a new id. A task that is tracked by name keeps the id for a rerun after that end.
        is_by_name = task.vega_options.by_name
        if given.get("retries") or is_by_name:
            task_id = attempt.id if is_by_name and attempt.is_over else None
            given = {**given, "task_id": task_id, "chord": None, "group_id": None, "group_index": None}
    return _start(Drafter(runtime, task, given), send, args, kwargs)


def is_retry(runtime: Runtime, given: Mapping[str, Any]) -> bool:
    """Whether `self.retry()` makes the call."""
    attempt = starter.own_attempt(runtime)
    return (
        attempt is not None
        and not attempt.is_over
        and given.get("task_id") == attempt.id
        and bool(given.get("retries"))
    )


def needs_a_row(runtime: Runtime, task: Tracked, given: dict[str, Any]) -> bool:
    """Whether the call cannot be left to Celery alone."""
    workflow = ambient.workflow()
    if workflow is not None and workflow.inside is not None and workflow.inside.call.kind == CallKind.START:
        return True
    return bool(is_retry(runtime, given) or parts.waiting_for(task, given.get("producer")))


def _start(drafter: Drafter, send: Send, args: Any, kwargs: Any) -> Any:
    runtime = drafter.runtime
    task = drafter.task
    given = drafter.given
    opened = starter.start_being_made()
    place = starter.place(
        runtime,
        task.name,
        drafter.given_id,
        given,
        lambda: (starter.name_in_call(runtime, task), drafter.digest(args, kwargs)),
    )
    started: list[str] = []

    def take(message: Message) -> None:
        producer = starter.producer_in(runtime, given)
        if composing.is_broadcast(runtime, message):
            _refuse_on_broadcast(drafter)
            if place.origin.is_recorded:
                raise ValueError(f"{task.name} has no row on a broadcast queue, so a workflow sends it inside ctx.step")
            if runtime.mode.broadcast(message, producer):
                return
        draft = drafter.draft(message, (args or (), kwargs or {}))
        if opened is not None and place.origin.is_recorded:
            workflow_parts.marked(opened, Form.START, draft, args, kwargs)
        is_json = message.options["serializer"] == "json"
        with nullcontext() if is_json else codec.trusting(draft.payload, draft.canvas):
            started.append(starter.start(runtime, draft, place, producer, reruns=task.vega_options.by_name))

    result = composing.compose(drafter, send, place.task_id, args, kwargs, take)
    if started and isinstance(result, Handle):
        result.bind_to_row(started[0])
        runtime.mode.raise_if_failed(result, given)
    return result


def _retry(attempt: Attempt, send: Send, args: Any, kwargs: Any, given: dict[str, Any]) -> Any:
    """`self.retry()` publishes before it raises. Here the retry is only drafted, and written when the attempt ends."""
    args = args or ()
    request = attempt.task.request
    is_fed = bool(attempt.fed and args and args[0] is attempt.fed[0])
    retry_options = {"serializer": attempt.serializer, **flow.NONE, **given, "key": None}
    has_same_arguments = tuple(args) == tuple(request.args or ()) and (kwargs or {}) == (request.kwargs or {})
    if attempt.workflow is not None:
        attempt.workflow.has_new_arguments = not has_same_arguments
    if has_same_arguments and not is_fed:
        # Celery would show the arguments that the first call had hidden with its own `argsrepr` or `kwargsrepr`.
        defaults = {"argsrepr": [saferepr(tuple(args)), saferepr(list(args))], "kwargsrepr": [saferepr(kwargs or {})]}
        custom = {name: request.get(name) for name in defaults if request.get(name) not in defaults[name]}
        retry_options = {**custom, **retry_options}
    drafter = Drafter(attempt.runtime, attempt.task, retry_options, is_fed=is_fed)
    first_own = 1 if is_fed else 0  # the row keeps a fed argument apart from the others

    def take(message: Message) -> None:
        attempt.retry = drafter.draft(message, (args[first_own:], kwargs or {}))
        attempt.retry.replaces = frozenset(given.keys() & flow.NONE)

    return composing.compose(drafter, send, attempt.claim.id, args[first_own:], kwargs, take)


def _refuse_on_broadcast(drafter: Drafter) -> None:
    """Raises if the call has a key or another option of ours, since a broadcast has no row."""
    declared = {"key": drafter.has_key, "throttle": drafter.flow.rate, "fair_key": drafter.flow.has_fair_key}
    needs = [name for name in options.OF_A_CALL if declared.get(name) or drafter.given.get(name) is not None]
    if needs:
        raise ValueError(f"{needs[0]}= needs a row, and {drafter.task.name} has none on a broadcast queue")
