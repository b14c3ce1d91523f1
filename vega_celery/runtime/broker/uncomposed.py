"""Composes a message from routed options that never went through `send_task`.

Those are the options of an eager call, or of a row of schema 0001. No publish signal is fired here: Celery fires none
for an eager call, and the caller that wrote such a row has gone.
"""

from __future__ import annotations

import inspect
from typing import Any

from celery import Celery
from celery.app.amqp import AMQP
from celery.utils.functional import maybe_list

_MESSAGE_PARAMETERS = frozenset(inspect.signature(AMQP.as_task_v2).parameters)


def compose(
    app: Celery[Any], task_id: str, name: str, args: Any, kwargs: Any, routed: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The body, and the other arguments of `Producer.publish`."""
    options = {option: value for option, value in routed.items() if value is not None}
    options["callbacks"] = maybe_list(options.pop("link", None))
    options["errbacks"] = maybe_list(options.pop("link_error", None))
    headers, properties, body, _ = AMQP.as_task_v2(app.amqp, task_id, name, args, kwargs, **options)
    headers |= options.pop("headers", {})
    queue = options.pop("queue", None)
    exchange = options.pop("exchange", None)
    routing_key = options.pop("routing_key", None)
    exchange_type = options.pop("exchange_type", queue.exchange.type)
    if exchange_type == "direct" and not (exchange and routing_key):
        exchange = ""
        routing_key = queue.name
    elif exchange is None:
        exchange = queue.exchange.name
        routing_key = routing_key or queue.routing_key
    publish_options = {
        option: value
        for option, value in options.items()
        if option not in _MESSAGE_PARAMETERS and option not in headers["stamps"]
    }
    return body, {
        "serializer": app.conf.task_serializer,
        "compression": app.conf.task_compression,
        "delivery_mode": queue.exchange.delivery_mode or app.conf.task_default_delivery_mode,
        **publish_options,
        **properties,
        "exchange": exchange,
        "routing_key": routing_key,
        "declare": [queue],
        "headers": headers,
    }
