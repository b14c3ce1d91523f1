"""Where a composed message goes: its queue, and the queues and exchanges that each send declares."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import Exchange, Queue
from kombu.common import Broadcast

from vega_celery.runtime import checks

ANY_QUEUE = ""  # the exchange alone knows where the message goes

_OF_EXCHANGE = ("name", "type", "durable", "auto_delete", "arguments")
_OF_QUEUE = (
    *("name", "routing_key", "durable", "auto_delete", "no_declare", "queue_arguments", "binding_arguments"),
    *("expires", "message_ttl", "max_length", "max_length_bytes", "max_priority"),
)


def destination(app: Any, options: dict[str, Any]) -> str:
    """The first queue known here that gets a message which is published with these options."""
    exchange, routing_key = _name(options.get("exchange")), options.get("routing_key") or ""
    if not exchange:
        return checks.identifier("queue", routing_key)
    for known, kind, binding_key in _bound_to(app, exchange, options.get("declare") or ()):
        if kind == "fanout" or binding_key == routing_key or (kind == "topic" and _fits(binding_key, routing_key)):
            return checks.identifier("queue", known.name)
    return ANY_QUEUE


def is_broadcast(app: Any, exchange: Any, driver: str, also_known: Any = ()) -> bool:
    """On AMQP a fanout exchange with one ordinary queue is no broadcast. Elsewhere every consumer hears it."""
    name = _name(exchange)
    fed = {it.name: it for it, kind, _ in _bound_to(app, name, also_known) if kind == "fanout"} if name else {}
    return len(fed) > (driver == "amqp") or any(isinstance(it, Broadcast) for it in fed.values())


def describe(app: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The exchange and `declare` as JSON. Code for schema 0001 needs `queue`, and declares only that."""
    exchange, declared = _name(options.get("exchange")), list(options.get("declare") or ())
    first = next((it for it in declared if isinstance(it, Queue)), None)
    described = {"exchange": exchange}
    if first is None:
        described |= {"queue": None if exchange else options["routing_key"], "declare": []}
    else:
        described["queue"] = first.name if app.amqp.queues.get(first.name) is first else _describe(first)
    if others := [_describe(it) for it in declared if it is not first]:
        described["also_declare"] = others
    return described


def entities(app: Any, stored: dict[str, Any]) -> list[Any]:
    """Takes what `describe` added out of the stored options."""
    first, others = stored.pop("queue"), stored.pop("also_declare", [])
    described = others if "declare" in stored else [first, *others]
    return [Exchange(**it) if isinstance(it, dict) and "type" in it else queue(app, it) for it in described]


def queue(app: Any, described: Any) -> Any:
    if isinstance(described, dict):
        return Queue(**{**described, "exchange": Exchange(**described["exchange"])})
    return app.amqp.queues[described or app.conf.task_default_queue]


def moment(app: Any, name: str, value: Any) -> datetime:
    try:
        parsed = maybe_iso8601(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, datetime):
        raise TypeError(f"{name} must be a datetime, not {checks.brief(value)}")
    return maybe_make_aware(parsed, tz=app.timezone, naive_as_utc=False)


def _name(exchange: Any) -> Any:
    return exchange.name if isinstance(exchange, Exchange) else exchange or ""


def _bound_to(app: Any, exchange: str, also_known: Any) -> Iterator[tuple[Any, str, str]]:
    """Each binding's queue, type of exchange and key."""
    for known in (*also_known, *app.amqp.queues.values()):
        bindings: Any = (known, *known.bindings) if isinstance(known, Queue) else ()
        for binding in bindings:
            if binding.exchange is not None and binding.exchange.name == exchange:
                yield known, binding.exchange.type, binding.routing_key or ""


def _fits(pattern: str, routing_key: str) -> bool:
    """In a topic's pattern `*` stands for one word, and `#` for any number of them."""
    words = ({"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}.get(word) or re.escape(f".{word}") for word in pattern.split("."))
    return re.fullmatch("".join(words), f".{routing_key}") is not None


def _describe(entity: Any) -> dict[str, Any]:
    if isinstance(entity, Exchange):
        return {name: getattr(entity, name) for name in _OF_EXCHANGE}
    own = {name: getattr(entity, name) for name in _OF_QUEUE}
    return {**own, "exchange": _describe(entity.exchange or Exchange(""))}
