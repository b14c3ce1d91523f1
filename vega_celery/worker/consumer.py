"""Looks at each message in the worker's consumer, before Celery makes a request of it, or drops it."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.exceptions import InvalidTaskError

from vega_celery.runtime.broker.messages import CARRIER, HEADER, SENDER, VegaHeader
from vega_celery.runtime.tracked import is_tracked
from vega_celery.worker import main_process
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.upkeep.schedule import Upkeep

logger = logging.getLogger("vega_celery")


def hook_into(consumer: Any, main: MainProcess, upkeep: Upkeep) -> None:
    celerys_on_unknown, celerys_on_undecodable = consumer.on_unknown_task, consumer.on_decode_error
    celerys_update = consumer.update_strategies

    def on_unknown(body: Any, message: Any, error: Exception) -> Any:
        """Celery would tell the result backend that the task has failed."""
        headers = message.headers or {}
        header, name = VegaHeader.of(headers), headers.get("task")
        refuse = partial(celerys_on_unknown, body, message, error)
        if not isinstance(name, str) or not isinstance(headers.get("id"), str):
            return refuse()
        if header is None:
            return upkeep.unknown_tasks.hold_plain(consumer, message, name, refuse)
        upkeep.roster.hear(headers[HEADER].get(SENDER))
        return upkeep.unknown_tasks.pass_over(consumer, message, name, header)

    def on_undecodable(message: Any, error: Exception) -> Any:
        main.deferred_writes.drop(message, error)
        return celerys_on_undecodable(message, error)

    def update_strategies() -> None:
        celerys_update()
        for name, handle in consumer.strategies.items():
            if name == CARRIER or is_tracked(consumer.app.tasks.get(name)):
                consumer.strategies[name] = _screened(handle, consumer, upkeep)
            else:
                consumer.strategies[name] = _leaving_tracked(handle, consumer.app)

    consumer.on_unknown_task, consumer.on_decode_error = on_unknown, on_undecodable
    consumer.update_strategies = update_strategies


def _screened(handle: Callable[..., Any], consumer: Any, upkeep: Upkeep) -> Callable[..., Any]:
    """Notes which app a message came from, and passes over a parcel of a task that this worker does not track."""

    def screen(message: Any, *rest: Any) -> Any:
        fields = (message.headers or {}).get(HEADER)
        if isinstance(fields, dict):
            upkeep.roster.hear(fields.get(SENDER))
            header = VegaHeader.of(message.headers) if fields.get("carries") else None
            if header is not None and not is_tracked(consumer.app.tasks.get(header.carries)):
                return upkeep.unknown_tasks.pass_over(consumer, message, header.carries, header)
        return handle(message, *rest)

    return screen


def _leaving_tracked(handle: Callable[..., Any], app: Any) -> Callable[..., Any]:
    """For a task that this worker does not track. A worker that does will send the message again."""

    def checked(message: Any, body: Any, ack: Any, *rest: Any) -> Any:
        # While sends are plain, a worker that does not track is meant to run the retry of one that does.
        if HEADER not in (message.headers or ()) or not main_process.of(app).runtime.settings.track_sends:
            return handle(message, body, ack, *rest)
        logger.error(
            "Task %s[%s] is not run: its sender tracks it, and this worker does not. Give both the same vega_track.",
            *(message.headers.get(name) for name in ("task", "id")),
        )
        return ack(logger, ())

    return checked


def rejecting_malformed(handle: Callable[..., Any]) -> Callable[..., Any]:
    """A body that decodes to the wrong shape would kill the consumer, and each next one that it is sent to."""

    def checked(message: Any, body: Any, *callbacks: Any) -> Any:
        if body is None and HEADER in (message.headers or ()):
            parts = message.payload
            kinds = (list | tuple, dict, dict | None)
            if not isinstance(parts, list | tuple) or len(parts) != 3 or not all(map(isinstance, parts, kinds)):
                raise InvalidTaskError("the message's body is not [args, kwargs, options]")
        return handle(message, body, *callbacks)

    return checked
