"""Sends messages after a commit. Nothing here raises for a broker that is down: the outbox has the message."""

import logging
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from kombu import Connection, Producer, serialization

from vega_celery.runtime import codec, setbacks, time_limits
from vega_celery.runtime.broker import errors as broker_errors
from vega_celery.runtime.broker import messages
from vega_celery.runtime.broker.connection import BrokerDown, retry_options
from vega_celery.runtime.broker.errors import Meaning
from vega_celery.runtime.broker.messages import Message
from vega_celery.runtime.core import Runtime
from vega_celery.settle import cancelling
from vega_celery.store import agenda, outbox
from vega_celery.store.outbox import StoredMessage
from vega_celery.store.parcels import Parcel
from vega_celery.store.sql import BATCH
from vega_celery.store.unit_of_work import UnitOfWork

logger = logging.getLogger("vega_celery")

_CONFIRM_SECONDS = 10
_MAX_SQS_DELAY_SECONDS = 900


class _Row(NamedTuple):
    """The row against which a failure to drop a message is counted."""

    id: str
    stripe: int


@dataclass
class _SendState:
    """How far one call of `send` has got."""

    remaining: deque[StoredMessage | Parcel]
    is_final: bool  # this process serves the tasks, so no process can send a message that this process cannot
    unsent: list[str] = field(default_factory=list)  # ids to put back in the outbox
    # Each with its stored error, or with None if the message has expired.
    dropped: list[tuple[StoredMessage | Parcel, bytes | None]] = field(default_factory=list)
    delayed: dict[float, list[str]] = field(default_factory=dict)  # ids, by the seconds for which the broker hides them

    def refuse(self, error: BaseException, is_certain: bool = False) -> None:
        """The next message cannot be sent. It is dropped if no later try could do better, and otherwise put back."""
        item = self.remaining.popleft()
        if is_certain or self.is_final:
            self.dropped.append((item, codec.encode_error(error, "json")))
        else:
            self.unsent.append(item.id)


def send(
    runtime: Runtime, items: Sequence[StoredMessage | Parcel], producer: Producer | None = None, is_final: bool = False
) -> None:
    """Publishes the messages, and puts those that it could not send back in the outbox.

    With `is_final`, a message that cannot be read, or that the broker refuses, fails its task.
    """
    state = _SendState(deque(items), is_final)
    database = runtime.database
    try:
        with suppress(BrokerDown):
            while state.remaining:
                _send_until_error(runtime, state, producer)
                producer = None  # after an error, go on with a producer from the pool
    finally:
        if ids := [*state.unsent, *(item.id for item in state.remaining)]:
            outbox.put_back(database, ids)
    for seconds, ids in state.delayed.items():
        outbox.delay(database, ids, seconds)
    if not runtime.settings.track_sends:
        # A worker that does not track may run these tasks without a change to their rows, so none is resent.
        outbox.never_again(database, [item.id for item in items])
    for item, error in state.dropped:
        drop(runtime, item, error)


def send_unsent(runtime: Runtime, ids: list[str]) -> None:
    """Takes these messages from the outbox and sends them, in batches, until the broker is found to be down."""
    for start in range(0, len(ids), BATCH):
        if runtime.broker.is_resting:
            return
        send(runtime, outbox.take_unsent(runtime.database, ids[start : start + BATCH]))


def _send_until_error(runtime: Runtime, state: _SendState, given_producer: Producer | None) -> None:
    """Sends with one producer. An error that is no outage takes one message off `state.remaining`, and returns."""
    connection = None
    try:
        with runtime.broker.producer(given_producer, confirms=state.is_final) as producer:
            connection = producer.connection
            while state.remaining:
                _send_next(runtime, state, producer)
    except BrokerDown:
        raise
    except Exception as error:
        time_limits.reraise(error)
        if connection is None:
            raise
        # Without confirms, RabbitMQ's answer to one message is raised when a later message is published.
        is_about_this_message = runtime.broker.driver != "amqp" or _has_confirms(connection)
        if not is_about_this_message or broker_errors.of(error, connection) is Meaning.REFUSAL:
            state.refuse(broker_errors.reason(error), is_about_this_message)
        else:
            # The message stays marked as sent, so it is sent again like a lost message, and does not block the outbox.
            item = state.remaining.popleft()
            logger.error("The broker did not take the message of %s, which waits: %r", item.id, error)


def _has_confirms(connection: Connection) -> bool:
    return bool(connection.transport_options.get("confirm_publish"))  # type: ignore[union-attr]


def _send_next(runtime: Runtime, state: _SendState, producer: Producer) -> None:
    item = state.remaining[0]
    try:
        message = _build_message(runtime, item)
        content_type, encoding, body = serialization.dumps(message.body, message.options.pop("serializer", None))
    except Exception as error:
        time_limits.reraise(error)
        state.refuse(error)
        return
    if message.has_expired:
        state.dropped.append((item, None))
    else:
        # kombu would also skip what is already declared, but only after copying each queue.
        declare = [
            entity
            for entity in message.options["declare"]
            if hash(entity) not in producer.connection.declared_entities  # type: ignore[operator, union-attr]
        ]
        options = {
            "confirm_timeout": _CONFIRM_SECONDS,
            **message.options,
            "declare": declare,
            **retry_options(producer),
        }
        producer.publish(body, content_type=content_type, content_encoding=encoding, headers=message.headers, **options)
        if seconds := _broker_delay(message, runtime.broker.driver):
            state.delayed.setdefault(seconds, []).append(item.id)
        if message.owes_event:
            runtime.broker.send_task_sent_event(messages.sent_event(message, item.queue), producer)
    state.remaining.popleft()


def _build_message(runtime: Runtime, item: StoredMessage | Parcel) -> Message:
    database = runtime.database
    if isinstance(item, StoredMessage):
        message = messages.for_row(runtime.app, database.id, item, runtime.accept)
    else:
        message = messages.for_parcel(runtime.app, database.id, item)
    message.headers[messages.HEADER][messages.SENDER] = database.app.id or ""
    return message


def drop(runtime: Runtime, item: StoredMessage | Parcel, error: bytes | None) -> None:
    """Ends the rows of a message that will never run. They fail with `error`, or are cancelled if that is None."""

    def end(work: UnitOfWork, _: object) -> None:
        if isinstance(item, StoredMessage):
            cancelling.drop(work, item.id, item.epoch, error)
        else:
            cancelling.drop_parcel(work, item.id, error)

    row = _Row(item.id if isinstance(item, StoredMessage) else item.task_id, item.stripe)
    setbacks.attempt(runtime, agenda.MESSAGE, [row], end)


def _broker_delay(message: Message, driver: str) -> float:
    """The seconds for which the broker hides the message: SQS's delay, or that of RabbitMQ's plug-in for delays."""
    with suppress(TypeError, ValueError):
        if driver == "sqs":
            seconds = float(message.options.get("delay_seconds") or message.options.get("DelaySeconds") or 0)
            return min(max(seconds, 0), _MAX_SQS_DELAY_SECONDS)
        if driver == "amqp" and message.options["exchange"]:
            return max(float(message.headers.get("x-delay") or 0), 0) / 1000
    return 0
