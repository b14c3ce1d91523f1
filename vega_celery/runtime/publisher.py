"""Sends messages after a commit. Nothing here raises for a broker that is down: the outbox has the message."""

import logging
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kombu import serialization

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


class _Owner(NamedTuple):
    id: str
    stripe: int


@dataclass
class _Sending:
    left: deque[StoredMessage | Parcel]
    is_final: bool  # this process serves the tasks, so a row that it cannot send never will be
    unsent: list[str] = field(default_factory=list)
    dropped: list[tuple[StoredMessage | Parcel, bytes | None]] = field(default_factory=list)
    hidden: dict[float, list[str]] = field(default_factory=dict)  # by the seconds for which the broker hides them

    def refuse(self, error: BaseException, is_sure: bool = False) -> None:
        item = self.left.popleft()
        if is_sure or self.is_final:
            self.dropped.append((item, codec.encode_error(error, "json")))
        else:
            self.unsent.append(item.id)


def send(
    runtime: Runtime, mail: Sequence[StoredMessage | Parcel], producer: Any = None, is_final: bool = False
) -> None:
    """With `is_final`, a message that cannot be read, or that the broker refuses, fails its task."""
    sending, database = _Sending(deque(mail), is_final), runtime.database
    try:
        with suppress(BrokerDown):
            while sending.left:
                _send_until_error(runtime, sending, producer)
                producer = None
    finally:
        if ids := [*sending.unsent, *(item.id for item in sending.left)]:
            outbox.put_back(database, ids)
    for seconds, ids in sending.hidden.items():
        outbox.delay(database, ids, seconds)
    if not runtime.settings.track_sends:
        # A worker that does not track may run these, and the row would never hear of it.
        outbox.never_again(database, [item.id for item in mail])
    for item, error in sending.dropped:
        drop(runtime, item, error)


def send_unsent(runtime: Runtime, ids: list[str]) -> None:
    for at in range(0, len(ids), BATCH):
        if runtime.broker.is_resting:
            return
        send(runtime, outbox.take_unsent(runtime.database, ids[at : at + BATCH]))


def _send_until_error(runtime: Runtime, sending: _Sending, given: Any) -> None:
    connection = None
    try:
        with runtime.broker.producer(given, confirms=sending.is_final) as producer:
            connection = producer.connection
            while sending.left:
                _send_next(runtime, sending, producer)
    except BrokerDown:
        raise
    except Exception as error:
        time_limits.reraise(error)
        if connection is None:
            raise
        # Without confirms, RabbitMQ's answer to one message is raised when a later one is published.
        is_own = runtime.broker.driver != "amqp" or bool(connection.transport_options.get("confirm_publish"))
        if not is_own or broker_errors.of(error, connection) is Meaning.REFUSAL:
            sending.refuse(broker_errors.reason(error), is_own)
        else:
            # It stays marked as sent, and so is sent again as a lost message is, without holding up the outbox.
            logger.error("The broker did not take the message of %s, which waits: %r", sending.left.popleft().id, error)


def _send_next(runtime: Runtime, sending: _Sending, producer: Any) -> None:
    item = sending.left[0]
    try:
        message = _message(runtime, item)
        content_type, encoding, body = serialization.dumps(message.body, message.options.pop("serializer", None))
    except Exception as error:
        time_limits.reraise(error)
        sending.refuse(error)
        return
    if message.has_expired:
        sending.dropped.append((item, None))
    else:
        # kombu would find the same, after copying each queue.
        declare = [it for it in message.options["declare"] if hash(it) not in producer.connection.declared_entities]
        options = {
            "confirm_timeout": _CONFIRM_SECONDS,
            **message.options,
            "declare": declare,
            **retry_options(producer),
        }
        producer.publish(body, content_type=content_type, content_encoding=encoding, headers=message.headers, **options)
        if seconds := _hidden_for(message, runtime.broker.driver):
            sending.hidden.setdefault(seconds, []).append(item.id)
        if message.owes_event:
            runtime.broker.send_task_sent_event(messages.sent_event(message, item.queue), producer)
    sending.left.popleft()


def _message(runtime: Runtime, item: StoredMessage | Parcel) -> Message:
    if isinstance(item, StoredMessage):
        message = messages.for_row(runtime.app, runtime.database.id, item, runtime.accept)
    else:
        message = messages.for_parcel(runtime.app, runtime.database.id, item)
    message.headers[messages.HEADER][messages.SENDER] = runtime.database.app.id or ""
    return message


def drop(runtime: Runtime, item: StoredMessage | Parcel, error: bytes | None) -> None:
    """Ends the rows of a message that will never run: with the error, or without one as cancelled."""

    def end(work: UnitOfWork, _: object) -> None:
        if isinstance(item, StoredMessage):
            cancelling.drop(work, item.id, item.epoch, error)
        else:
            cancelling.drop_parcel(work, item.id, error)

    owner = _Owner(item.id if isinstance(item, StoredMessage) else item.task_id, item.stripe)
    setbacks.attempt(runtime, agenda.MESSAGE, [owner], end)


def _hidden_for(message: Message, driver: str) -> float:
    """SQS's own delay, or that of RabbitMQ's plug-in for delayed messages."""
    with suppress(TypeError, ValueError):
        if driver == "sqs":
            return min(
                max(float(message.options.get("delay_seconds") or message.options.get("DelaySeconds") or 0), 0), 900
            )
        if driver == "amqp" and message.options["exchange"]:
            return max(float(message.headers.get("x-delay") or 0), 0) / 1000
    return 0
