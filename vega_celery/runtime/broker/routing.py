"""Where a composed message goes: its queue, and the queues and exchanges that each send declares."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from typing import Any

from celery import Celery
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import Exchange, Queue
from kombu.common import Broadcast

from vega_celery.runtime import aliases, checks
from vega_celery.runtime.tracked import Tracked

ANY_QUEUE = ""  # the exchange alone knows where the message goes

_TOPIC_WILDCARDS = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}  # as regular expressions; each word follows a dot
_EXCHANGE_FIELDS = ("name", "type", "durable", "auto_delete", "arguments")
_QUEUE_FIELDS = (
    "name",
    "routing_key",
    "durable",
    "auto_delete",
    "no_declare",
    "queue_arguments",
    "binding_arguments",
    "expires",
    "message_ttl",
    "max_length",
    "max_length_bytes",
    "max_priority",
)


def destination(app: Celery[Any], options: dict[str, Any]) -> str:
    """The name of the first queue known to this process that gets a message published with these options."""
    exchange = _exchange_name(options.get("exchange"))
    routing_key = options.get("routing_key") or ""
    if not exchange:
        return checks.identifier("queue", routing_key)
    for known, kind, binding_key in _bindings_of(app, exchange, options.get("declare") or ()):
        matches_without_pattern = kind == "fanout" or binding_key == routing_key
        if matches_without_pattern or (kind == "topic" and _matches_topic(binding_key, routing_key)):
            return checks.identifier("queue", known.name)
    return ANY_QUEUE


def name_with_a_route(task: Tracked, args: Any, kwargs: Any, options: dict[str, Any]) -> str | None:
    """The name by which a renamed task is routed: its own if that has a route, and else its latest alias with one."""
    router: Any = options.get("router") or task.app.amqp.router
    names = (task.name, *reversed(aliases.of(task)))
    return next((name for name in names if router.lookup_route(name, args or (), kwargs or {}, options, task)), None)


def overlapping(app: Celery[Any], queues: Collection[str]) -> set[str]:
    """The other known queues whose messages an exchange may give to one of `queues` too."""
    bindings = [binding for binding in _bindings(list(app.amqp.queues.values())) if binding[1].name]
    keys = {(exchange.name, key) for known, exchange, key in bindings if known.name in queues}
    by_pattern = {
        exchange.name for known, exchange, _ in bindings if known.name in queues and exchange.type != "direct"
    }
    found = {known.name for known, it, key in bindings if (it.name, key) in keys or it.name in by_pattern}
    return found - set(queues)


def is_broadcast(
    app: Celery[Any], exchange: Exchange | str | None, driver: str, also_known: Iterable[object] = ()
) -> bool:
    """Whether a message to the exchange reaches more than one consumer.

    On AMQP, a fanout exchange with one ordinary queue is no broadcast. On other brokers every consumer gets the
    message.
    """
    name = _exchange_name(exchange)
    if not name:
        return False
    queues = {known.name: known for known, kind, _ in _bindings_of(app, name, also_known) if kind == "fanout"}
    most_without_broadcast = 1 if driver == "amqp" else 0
    return len(queues) > most_without_broadcast or any(isinstance(known, Broadcast) for known in queues.values())


def describe(app: Celery[Any], options: dict[str, Any]) -> dict[str, Any]:
    """The options `exchange` and `declare` in a form for JSON.

    Code for schema 0001 needs the option `queue`, and declares only that queue.
    """
    exchange = _exchange_name(options.get("exchange"))
    declared = list(options.get("declare") or ())
    first = next((entity for entity in declared if isinstance(entity, Queue)), None)
    described: dict[str, Any] = {"exchange": exchange}
    if first is None:
        described |= {"queue": None if exchange else options["routing_key"], "declare": []}
    else:
        described["queue"] = first.name if app.amqp.queues.get(first.name) is first else _describe(first)
    if others := [_describe(entity) for entity in declared if entity is not first]:
        described["also_declare"] = others
    return described


def entities(app: Celery[Any], stored: dict[str, Any]) -> list[Exchange | Queue]:
    """The queues and exchanges to declare. Removes the keys `queue` and `also_declare` from `stored`."""
    first = stored.pop("queue")
    others = stored.pop("also_declare", [])
    described = others if "declare" in stored else [first, *others]
    return [
        Exchange(**entity) if isinstance(entity, dict) and "type" in entity else queue(app, entity)
        for entity in described
    ]


def queue(app: Celery[Any], described: dict[str, Any] | str | None) -> Queue:
    """The queue with this stored description or name. With neither, the app's default queue."""
    if isinstance(described, dict):
        return Queue(**{**described, "exchange": Exchange(**described["exchange"])})
    return app.amqp.queues[described or app.conf.task_default_queue]


def moment(app: Celery[Any], name: str, value: Any) -> datetime:
    """The value of the option `name`, a datetime or ISO 8601 text, as an aware datetime."""
    try:
        parsed = maybe_iso8601(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, datetime):
        raise TypeError(f"{name} must be a datetime, not {checks.brief(value)}")
    return maybe_make_aware(parsed, tz=app.timezone, naive_as_utc=False)


def _exchange_name(exchange: Exchange | str | None) -> str:
    return exchange.name if isinstance(exchange, Exchange) else exchange or ""


def _bindings_of(app: Celery[Any], exchange: str, also_known: Iterable[object]) -> Iterator[tuple[Queue, str, str]]:
    """For each known binding to the exchange: the queue, the type of the exchange, and the binding's key."""
    for known, its_exchange, key in _bindings((*also_known, *app.amqp.queues.values())):
        if its_exchange.name == exchange:
            yield known, its_exchange.type, key


def _bindings(entities: Iterable[object]) -> Iterator[tuple[Queue, Exchange, str]]:
    for known in entities:
        if not isinstance(known, Queue):
            continue
        bindings: Any = (known, *known.bindings)
        for binding in bindings:
            if binding.exchange is not None:
                yield known, binding.exchange, binding.routing_key or ""


def _matches_topic(pattern: str, routing_key: str) -> bool:
    """In a topic's pattern `*` stands for one word, and `#` for any number of words."""
    words = (_TOPIC_WILDCARDS.get(word) or re.escape(f".{word}") for word in pattern.split("."))
    return re.fullmatch("".join(words), f".{routing_key}") is not None


def _describe(entity: Exchange | Queue) -> dict[str, Any]:
    if isinstance(entity, Exchange):
        return {name: getattr(entity, name) for name in _EXCHANGE_FIELDS}
    fields = {name: getattr(entity, name) for name in _QUEUE_FIELDS}
    return {**fields, "exchange": _describe(entity.exchange or Exchange(""))}
