"""Celery's task events for the branches of a parcel, whose messages the worker's main process never sees."""

import logging
import time
from collections import deque
from typing import Any

from vega_celery.runtime.broker import messages
from vega_celery.runtime.broker.connection import BrokerDown
from vega_celery.runtime.core import Runtime

logger = logging.getLogger("vega_celery")

_IN_ONE_MESSAGE = 200


class Events:
    """Takes the place of the worker's dispatcher. Events are kept until `flush`, and sent together."""

    def __init__(self, runtime: Runtime, hostname: str, enabled: bool) -> None:
        self._runtime, self._hostname, self.enabled = runtime, hostname, enabled
        self._unsent: deque[tuple[str, dict[str, Any]]] = deque()

    def send(self, kind: str, **fields: Any) -> None:
        if self.enabled:
            self._unsent.append((kind, {"timestamp": time.time(), **fields}))

    def begin(self, request: dict[str, Any], message: messages.Message, queue: str) -> None:
        """Queues the events that come before a branch's body: sent (if still owed), received and started."""
        if self.enabled:
            fields = messages.sent_event(messages.Message(message.body, request, message.options), queue)
            if message.owes_event:
                self.send("task-sent", **fields)
            for name in ("queue", "exchange", "routing_key"):
                del fields[name]
            self.send("task-received", **{**fields, "name": request["shadow"] or request["task"]})
            self.send("task-started", uuid=request["id"])

    def flush(self) -> None:
        """Sends the queued events. Two threads must not call this at once. Events that cannot be sent are dropped."""
        unsent = [self._unsent.popleft() for _ in range(len(self._unsent))]
        if not unsent:
            return
        try:
            with self._runtime.broker.producer() as producer:
                dispatcher = self._runtime.app.events.Dispatcher(
                    producer.connection,
                    self._hostname,
                    buffer_group={"task"},
                    buffer_limit=_IN_ONE_MESSAGE,
                    buffer_while_offline=False,
                )
                for kind, fields in unsent:
                    dispatcher.send(kind, **fields)
                dispatcher.flush()
        except BrokerDown:
            pass
        except Exception as error:
            logger.warning("Events could not be sent: %r", error)
