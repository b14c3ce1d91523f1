"""Celery's and the transport's options for a message, routed once and stored, so that every send is alike."""

from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import Exchange, Queue, compression
from kombu.utils import json

from vega_celery.runtime import checks

ANY_QUEUE = ""  # the exchange alone knows where the message goes


def route(app: Any, task: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> tuple[bytes, str, int | None]:
    """The stored options, and the queue and priority that they come to."""
    options = dict(options)
    router = options.pop("router", None) or app.amqp.router
    options = router.route(options, options.pop("route_name", None) or task.name, args, kwargs, task)
    options = {name: value for name, value in options.items() if value is not None}
    if "expires" in options:
        options["expires"] = _expiry(app, options["expires"]).isoformat()
    for name in ("time_limit", "soft_time_limit"):
        if name in options:
            checks.seconds(name, options[name])
    if options.get("compression"):
        try:
            compression.get_encoder(options["compression"])
        except (KeyError, TypeError):
            raise ValueError(f"unknown compression {checks.brief(options['compression'])}") from None
    if not isinstance(options.get("headers", {}), dict):
        raise TypeError(f"headers must be a dict, not {checks.brief(options['headers'])}")
    if isinstance(options.get("exchange"), Exchange):
        options.setdefault("exchange_type", options["exchange"].type)
        options["exchange"] = options["exchange"].name
    queue = options.get("queue")
    destination = _destination(app, queue, options)
    if isinstance(queue, Queue):
        options["queue"] = queue.name if app.amqp.queues.get(queue.name) == queue else _describe(queue)
    priority = options.get("priority")
    try:
        stored = json.dumps(options, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        raise TypeError(f"the options of {task.name} cannot be stored: {error}") from None
    return stored, destination, None if priority is None else min(checks.count("priority", priority), 255)


def load(stored: bytes | None) -> dict[str, Any]:
    options = dict(_parsed(stored or b"{}"))
    if isinstance(described := options.get("queue"), dict):
        options["queue"] = Queue(**{**described, "exchange": Exchange(**described["exchange"])})
    return options


def moment(app: Any, name: str, value: Any) -> datetime:
    try:
        parsed = maybe_iso8601(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, datetime):
        raise TypeError(f"{name} must be a datetime, not {checks.brief(value)}")
    return maybe_make_aware(parsed, tz=app.timezone, naive_as_utc=False)


@lru_cache(maxsize=256)
def _parsed(stored: bytes) -> Any:
    return json.loads(stored)


def _expiry(app: Any, value: Any) -> datetime:
    if isinstance(value, datetime | str):
        return moment(app, "expires", value)
    expiry: datetime = app.now() + timedelta(seconds=checks.seconds("expires", value, signed=True))
    return expiry


def _destination(app: Any, queue: Any, options: dict[str, Any]) -> str:
    """Follows what Celery's `send_task_message` does with a queue, an exchange and a routing key."""
    exchange, routing_key = options.get("exchange"), options.get("routing_key")
    exchange_type = options.get("exchange_type") or getattr(queue.exchange, "type", "direct")
    if (not exchange or not routing_key) and exchange_type == "direct":
        return checks.identifier("queue", queue.name)
    binding = (exchange or queue.exchange.name, routing_key or queue.routing_key)
    for known in (queue, *app.amqp.queues.values()):
        if known.exchange is not None and (known.exchange.name, known.routing_key) == binding:
            return checks.identifier("queue", known.name)
    return ANY_QUEUE


def _describe(queue: Any) -> dict[str, Any]:
    exchange = queue.exchange or Exchange("")
    kept = ("name", "routing_key", "durable", "auto_delete", "queue_arguments", "max_priority", "no_declare")
    return {
        **{name: getattr(queue, name) for name in kept},
        "exchange": {name: getattr(exchange, name) for name in ("name", "type", "durable", "auto_delete")},
    }
