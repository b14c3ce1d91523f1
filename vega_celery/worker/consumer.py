"""Looks at each message in the worker's consumer, before Celery makes a request of it, or drops it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from celery.concurrency import thread
from celery.exceptions import InvalidTaskError

from vega_celery.runtime import aliases, celery_private
from vega_celery.runtime.broker.messages import CARRIER, HEADER, SENDER, VegaHeader
from vega_celery.runtime.tracked import is_tracked
from vega_celery.worker import main_process
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.upkeep.schedule import Upkeep

if TYPE_CHECKING:
    from celery import Celery
    from celery.worker.consumer import Consumer
    from kombu import Message

logger = logging.getLogger("vega_celery")


def hook_into(consumer: Consumer, main: MainProcess, upkeep: Upkeep) -> None:
    """Wraps the consumer's handlers for unknown and undecodable messages, and each task's strategy."""
    original_on_unknown = consumer.on_unknown_task
    original_on_undecodable = consumer.on_decode_error
    original_update = consumer.update_strategies

    def on_unknown(body: Any, message: Message, error: Exception) -> Any:
        """Leaves the message for a worker that knows its task. Celery would tell the backend that the task failed."""
        headers: dict[str, Any] = message.headers or {}
        header = VegaHeader.of(headers)
        name = headers.get("task")
        refuse = partial(original_on_unknown, body, message, error)
        if not isinstance(name, str) or not isinstance(headers.get("id"), str):
            return refuse()
        if header is None:
            return upkeep.unknown_tasks.hold_plain(consumer, message, name, refuse)
        upkeep.roster.hear(headers[HEADER].get(SENDER))
        return upkeep.unknown_tasks.pass_over(consumer, message, name, header)

    def on_undecodable(message: Message, error: Exception) -> Any:
        main.deferred_writes.drop(message, error)
        return original_on_undecodable(message, error)

    def update_strategies() -> None:
        original_update()
        strategies = consumer.strategies  # type: ignore[attr-defined]
        for name, strategy in strategies.items():
            if name == CARRIER or is_tracked(consumer.app.tasks.get(name)):
                strategies[name] = _screened(strategy, consumer, upkeep)
            else:
                strategies[name] = _leaving_tracked(strategy, consumer.app)
        for name, task in consumer.app.tasks.items():
            strategies.update(dict.fromkeys(aliases.of(task), strategies[name]))

    consumer.on_unknown_task = on_unknown  # type: ignore[method-assign,assignment]
    consumer.on_decode_error = on_undecodable  # type: ignore[method-assign,assignment]
    consumer.update_strategies = update_strategies  # type: ignore[method-assign]
    if isinstance(consumer.pool, thread.TaskPool):
        celery_private.restore_prefetch_in_the_loop(consumer)


def _screened(strategy: Callable[..., Any], consumer: Consumer, upkeep: Upkeep) -> Callable[..., Any]:
    """Notes which app a message came from, and passes over a parcel of a task that this worker does not track."""

    def screen(message: Message, *rest: Any) -> Any:
        fields = (message.headers or {}).get(HEADER)
        if isinstance(fields, dict):
            upkeep.roster.hear(fields.get(SENDER))
            header = VegaHeader.of(message.headers) if fields.get("carries") else None
            if header is not None and not is_tracked(consumer.app.tasks.get(header.carries)):
                return upkeep.unknown_tasks.pass_over(consumer, message, header.carries, header)
        return strategy(message, *rest)

    return screen


def _leaving_tracked(strategy: Callable[..., Any], app: Celery[Any]) -> Callable[..., Any]:
    """Wraps the strategy of a task that this worker does not track, to drop the task's tracked messages unrun.

    A worker that does track the task will send each such message again.
    """

    def checked(message: Message, body: Any, ack: Any, *rest: Any) -> Any:
        # With `track_sends` off, this worker is meant to run a retry that a tracking worker has sent.
        if HEADER not in (message.headers or ()) or not main_process.of(app).runtime.settings.track_sends:
            return strategy(message, body, ack, *rest)
        logger.error(
            "Task %s[%s] is not run: its sender tracks it, and this worker does not. Give both the same vega_track.",
            message.headers.get("task"),
            message.headers.get("id"),
        )
        return ack(logger, ())

    return checked


def rejecting_malformed(strategy: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a strategy to reject a tracked message whose body has the wrong shape.

    Such a message would kill this consumer, and then each consumer that the broker gave it to.
    """

    def checked(message: Message, body: Any, *callbacks: Any) -> Any:
        must_check = body is None and HEADER in (message.headers or ())
        if must_check and not _is_task_payload(message.payload):
            raise InvalidTaskError("the message's body is not [args, kwargs, options]")
        return strategy(message, body, *callbacks)

    return checked


def _is_task_payload(payload: object) -> bool:
    if not isinstance(payload, list | tuple) or len(payload) != 3:
        return False
    args, kwargs, options = payload
    return isinstance(args, list | tuple) and isinstance(kwargs, dict) and isinstance(options, dict | None)
