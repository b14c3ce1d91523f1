"""A message for routed options that never went through `send_task`: an eager call, or a row of schema 0001.

Celery fires no publish signal for the first, and the caller of the second has gone. So none is fired here.
"""

import inspect
from typing import Any

from celery.app.amqp import AMQP
from celery.utils.functional import maybe_list

_IN_MESSAGE = frozenset(inspect.signature(AMQP.as_task_v2).parameters)


def compose(
    app: Any, task_id: str, name: str, args: Any, kwargs: Any, routed: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The body, and the other arguments of `Producer.publish`."""
    options = {option: value for option, value in routed.items() if value is not None}
    options["callbacks"], options["errbacks"] = (maybe_list(options.pop(it, None)) for it in ("link", "link_error"))
    headers, properties, body, _ = AMQP.as_task_v2(app.amqp, task_id, name, args, kwargs, **options)
    headers |= options.pop("headers", {})
    queue, exchange, routing_key = (options.pop(it, None) for it in ("queue", "exchange", "routing_key"))
    if options.pop("exchange_type", queue.exchange.type) == "direct" and not (exchange and routing_key):
        exchange, routing_key = "", queue.name
    elif exchange is None:
        exchange, routing_key = queue.exchange.name, routing_key or queue.routing_key
    return body, {
        "serializer": app.conf.task_serializer,
        "compression": app.conf.task_compression,
        "delivery_mode": queue.exchange.delivery_mode or app.conf.task_default_delivery_mode,
        **{it: value for it, value in options.items() if it not in _IN_MESSAGE and it not in headers["stamps"]},
        **properties,
        **{"exchange": exchange, "routing_key": routing_key, "declare": [queue], "headers": headers},
    }
