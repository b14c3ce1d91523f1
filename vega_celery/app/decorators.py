"""Makes a function a tracked task."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any

from celery import Celery, current_task

from vega_celery.app import event_loops
from vega_celery.calls import flow, keys, options
from vega_celery.runtime import aliases, checks
from vega_celery.runtime.ambient import current_context
from vega_celery.runtime.cancel_signal import POLL_SECONDS
from vega_celery.runtime.tracked import TaskOptions


def prepare(
    function: Callable[..., Any], given: dict[str, Any], app: Celery[Any], is_workflow: bool
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function and the options to give Celery's decorator."""
    given = dict(given)
    options.refuse_on_decorator(function.__name__, given, lambda: given.get("base") or app.Task)
    needs_models = given.get("pydantic") and any(given.get(name) is not None for name in ("key", *flow.KEYS))
    as_models = keys.models_for(function, given.get("pydantic_context")) if needs_models else None
    ours = {name: given.pop(name) for name in options.OF_A_TASK if name in given}
    ours["aliases"] = aliases.checked(ours.get("aliases"))
    declared = TaskOptions(**ours, as_models=as_models, is_workflow=is_workflow)
    keys.check_format("key", declared.key, function)
    flow.check_decorator(declared, function)
    keys.check_policy(declared.on_conflict, declared.key_limit)
    checks.flag("cascade_errors", declared.cascade_errors)
    if declared.max_recoveries is not None:
        checks.count("max_recoveries", declared.max_recoveries)
    body = _run_to_completion(function) if inspect.iscoroutinefunction(function) else function
    return body, {**given, "vega_options": declared}


def _run_to_completion(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an `async def` body in a plain function that runs it. A direct call still gives the coroutine.

    The wrapper goes inside Celery's own, so that autoretry and pydantic see what the coroutine returns or raises.
    """

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        coroutine = function(*args, **kwargs)
        is_plain_call = not current_task or current_task.request.called_directly or asyncio._get_running_loop()
        return coroutine if is_plain_call else event_loops.run(_until_aborted(coroutine))

    run.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return run


async def _until_aborted(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Awaits the body, and cancels it if the task is aborted."""
    context = current_context()
    if context.workflow is not None:
        # A workflow records its current step before it stops, so it is not cancelled in the middle of one.
        context.workflow.awaiting.body = asyncio.current_task()
        return await coroutine
    signal = context.signal
    body = asyncio.ensure_future(coroutine)
    try:
        while True:
            done, _ = await asyncio.wait([body], timeout=POLL_SECONDS * 2)
            if done or signal.aborted:
                break
    finally:
        # The loop outlives the task, so the body must have ended however this function exits.
        if body.cancel():
            await asyncio.wait([body])
    return body.result()
