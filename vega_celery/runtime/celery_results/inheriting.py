"""What is started late, outside its predecessor's context, gets that task's custom headers and its own, and no others.

Celery's overrides and receivers would give it those of the process that starts it, which knows no customer.
"""

from typing import Any

from celery import current_task
from kombu.utils import json

from vega_celery.runtime import ambient
from vega_celery.runtime.broker import messages
from vega_celery.runtime.celery_results import signatures

_MARK = "vega_inherits"
"""A header that brings the right ones through whatever composes the message."""


def _inherited() -> dict[str, Any] | None:
    predecessor = ambient.current().predecessor
    return None if predecessor is None else predecessor.headers


def marked(options: dict[str, Any]) -> dict[str, Any]:
    """The options of a call. Routers and overrides see the inherited headers too."""
    inherited, own = _inherited(), options.get("headers") or {}
    if inherited is None or not (inherited or own):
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
        # Celery takes the running task for the parent of a chord's body.
        if headers.get("parent_id") in (None, current_task.request.id if current_task else None):
            headers.update(parent_id=after.task_id, root_id=after.root_id or after.task_id)
