"""Makes a function a tracked task."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from celery import current_task

from vega_celery.runtime import checks, green, keying
from vega_celery.runtime.context import current_context
from vega_celery.runtime.drafting import TaskOptions
from vega_celery.signals.signal import NAP

_OWN = [field.name for field in fields(TaskOptions) if field.name != "by_name"]


def prepare(function: Callable[..., Any], options: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function and the options to give Celery's decorator, but for the base class."""
    options = dict(options)
    own = TaskOptions(**{name: options.pop(name) for name in _OWN if name in options})
    keying.check_format(own.key, function)
    keying.check_policy(own.on_conflict, own.key_limit)
    checks.flag("cascade_errors", own.cascade_errors)
    if own.max_recoveries is not None:
        checks.count("max_recoveries", own.max_recoveries)
    body = _run_to_completion(function) if inspect.iscoroutinefunction(function) else function
    return body, {**options, "vega_options": own}


def _run_to_completion(function: Callable[..., Any]) -> Callable[..., Any]:
    """Inside Celery's own wrappers, so that autoretry and pydantic see what the coroutine does."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        coroutine = function(*args, **kwargs)
        is_plain_call = not current_task or current_task.request.called_directly or asyncio._get_running_loop()
        if is_plain_call:
            return coroutine
        green.keep_loops_apart()
        return asyncio.run(_until_aborted(coroutine))

    run.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return run


async def _until_aborted(coroutine: Any) -> Any:
    signal, body = current_context().signal, asyncio.ensure_future(coroutine)
    while not body.done():
        await asyncio.wait([body], timeout=NAP * 2)
        if not body.done() and signal.aborted:
            body.cancel()
            break
    return await body
