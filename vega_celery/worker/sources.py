"""Notes which queue each message came from. kombu gives only its exchange and routing key."""

from collections.abc import Callable
from typing import Any

_QUEUE = "vega_queue"


def note_on(channel: Any) -> None:
    """Call before the channel consumes. It covers the queues that a worker adds later, too."""
    basic_consume = channel.basic_consume

    def consume(queue: str, *, callback: Callable[[Any], Any], **options: Any) -> Any:
        def receive(message: Any) -> Any:
            if message.delivery_info is not None:
                message.delivery_info[_QUEUE] = queue
            return callback(message)

        return basic_consume(queue=queue, callback=receive, **options)

    channel.basic_consume = consume


def queue_of(message: Any) -> str:
    return str((message.delivery_info or {}).get(_QUEUE, ""))
