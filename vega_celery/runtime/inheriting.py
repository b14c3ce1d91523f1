"""What is started late, outside its predecessor's context, gets that task's custom headers and its own, and no others.

The process that starts it may be serving another customer, and Celery's overrides and receivers would say so.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import Context
from functools import cache
from typing import Any

from kombu.utils import json

from vega_celery.runtime import ambient, django_link, messages, signatures

_PATIENCE = 1.0
_MARK = "vega_inherits"
"""A header that brings the right ones through whatever composes the message."""


def _inherited() -> dict[str, Any] | None:
    predecessor = ambient.current().predecessor
    return None if predecessor is None else predecessor.headers


def marked(options: dict[str, Any]) -> dict[str, Any]:
    """The options of a call. Routers and overrides see the inherited headers too."""
    inherited, own = _inherited(), options.get("headers") or {}
    if inherited is None:
        return options
    if not inherited and not own:
        return options
    # As text, since an override may change the values of headers in place.
    right = json.dumps({**inherited, **(json.loads(own[_MARK]) if _MARK in own else own)})
    return {**options, "headers": {**json.loads(right), _MARK: right}}


def mark(steps: Any) -> None:
    """Changes signatures in place. The headers of a group or chain would replace those of its steps."""
    for node in signatures.nodes(steps) if _inherited() is not None else ():
        options = node.get("options") or {}
        if options.get("headers") or node.get("subtask_type") not in signatures.PARTS:
            node["options"] = marked(options)


def has_a_say(headers: dict[str, Any] | None) -> bool:
    return _inherited() is not None or _MARK in (headers or ())


def rewrite(headers: dict[str, Any]) -> None:
    """Changes the headers of a composed message."""
    after, right = ambient.current().predecessor, headers.pop(_MARK, None)
    if after is not None and after.headers is not None:
        for name in messages.custom_headers(headers):
            del headers[name]
        headers.update(after.headers if right is None else json.loads(right))
        if headers.get("parent_id") is None:  # a chord's body, which Celery gives the running task's
            headers.update(parent_id=after.task_id, root_id=after.root_id or after.task_id)


def apart(job: Callable[[], object]) -> None:
    """Runs `job` where no task or request has left its context: in a thread of the product's own."""
    if threading.current_thread().name.startswith("vega-"):
        _and_tidy(job)
        return
    # An errback may need a lock that this thread's transaction holds, so the wait is short and the job goes on.
    done, _ = wait([_thread(os.getpid()).submit(Context().run, _and_tidy, job)], _PATIENCE)
    for finished in done:
        finished.result()


def _and_tidy(job: Callable[[], object]) -> None:
    try:
        job()
    finally:
        django_link.close_old_connections()


@cache
def _thread(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "vega-late")
