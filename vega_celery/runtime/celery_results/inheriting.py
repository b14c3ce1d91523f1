"""Gives the right custom headers to a step that is started late, outside its predecessor's context.

Such a step gets its predecessor's custom headers and its own, and no others. Overrides of Celery's methods, and
receivers of its signals, would give the step the headers of the process that starts it, which does not know the
customer that the step is for.
"""

from typing import Any

from celery import current_task
from kombu.utils import json

from vega_celery.runtime import ambient
from vega_celery.runtime.broker import messages
from vega_celery.runtime.celery_results import signatures

_MARK = "vega_inherits"
"""A header that carries the right headers, as JSON, through whatever code composes the message."""


def _inherited_headers() -> dict[str, Any] | None:
    """The predecessor's custom headers, or None unless a step is being started late."""
    predecessor = ambient.current().predecessor
    return None if predecessor is None else predecessor.headers


def marked(options: dict[str, Any]) -> dict[str, Any]:
    """The options of a call, with the inherited headers and the mark added. Routers and overrides see them too."""
    inherited = _inherited_headers()
    own = options.get("headers") or {}
    if inherited is None or not (inherited or own):
        return options
    if _MARK in own:
        own = json.loads(own[_MARK])
    # The mark holds the headers as text, since an override may change the values of headers in place.
    headers_json = json.dumps({**inherited, **own})
    return {**options, "headers": {**json.loads(headers_json), _MARK: headers_json}}


def mark(steps: Any) -> None:
    """Applies `marked` to these signatures and their parts, in place.

    A group, chain or chord is marked only if it has headers already, since its headers replace those of its steps.
    """
    if _inherited_headers() is None:
        return
    for node in signatures.nodes(steps):
        options = node.get("options") or {}
        if options.get("headers") or node.get("subtask_type") not in signatures.PARTS:
            node["options"] = marked(options)


def must_rewrite(headers: dict[str, Any] | None) -> bool:
    """Whether a message with these headers must go through `rewrite`."""
    return _inherited_headers() is not None or _MARK in (headers or ())


def rewrite(headers: dict[str, Any]) -> None:
    """Removes the mark from a composed message. If the step starts late, also corrects its headers and parent."""
    predecessor = ambient.current().predecessor
    headers_json = headers.pop(_MARK, None)
    if predecessor is None or predecessor.headers is None:
        return
    for name in messages.custom_headers(headers):
        del headers[name]
    headers.update(predecessor.headers if headers_json is None else json.loads(headers_json))
    # Celery takes the running task for the parent of a chord's body.
    running_id = current_task.request.id if current_task else None
    if headers.get("parent_id") in (None, running_id):
        headers.update(parent_id=predecessor.task_id, root_id=predecessor.root_id or predecessor.task_id)
