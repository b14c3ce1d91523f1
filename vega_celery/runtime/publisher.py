"""Sends messages after a commit. Nothing here raises for a broker that is down: the outbox has the message."""

import logging
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from kombu import serialization
from kombu.pools import ProducerPool

from vega_celery.runtime import broker_errors, codec, messages, setbacks, time_limits
from vega_celery.runtime.broker_errors import Meaning
from vega_celery.runtime.messages import Message
from vega_celery.settle import cancelling
from vega_celery.settle.work import Work
from vega_celery.store import agenda, outbox
from vega_celery.store.outbox import Letter
from vega_celery.store.parcels import Parcel

if TYPE_CHECKING:
    from vega_celery.runtime.core import Runtime

logger = logging.getLogger("vega_celery")

SENDER = "app"
"""In the `vega` header: the app that published the message."""

_REST_SECONDS = 1.0
_CONFIRM_SECONDS = 10
_MOST_REVOKES = 1000
_TIMEOUTS = {
    "redis": {"socket_timeout": 3, "socket_connect_timeout": 3},
    "amqp": {"read_timeout": 3, "write_timeout": 3},
}


class BrokerDown(Exception):
    pass


class _Owner(NamedTuple):
    id: str
    stripe: int


@dataclass
class _Sending:
    left: deque[Letter | Parcel]
    is_final: bool  # this process serves the tasks, so a row that it cannot send never will be
    unsent: list[str] = field(default_factory=list)
    dropped: list[tuple[Letter | Parcel, bytes | None]] = field(default_factory=list)
    hidden: dict[float, list[str]] = field(default_factory=dict)  # by the seconds for which the broker hides them

    def refuse(self, error: BaseException, is_sure: bool = False) -> None:
        item = self.left.popleft()
        if is_sure or self.is_final:
            self.dropped.append((item, codec.encode_error(error, "json")))
        else:
            self.unsent.append(item.id)


class Publisher:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._rests_until = 0.0
        self._pools: dict[tuple[int, bool], Any] = {}  # by process, and whether the broker confirms

    @property
    def is_resting(self) -> bool:
        """After a failure the broker is left alone for a moment, so that callers do not each wait for it."""
        return time.monotonic() < self._rests_until

    @cached_property
    def driver(self) -> str:
        with self._runtime.app.connection_for_write() as connection:
            return str(connection.transport.driver_type)

    @cached_property
    def _events(self) -> Any:
        return self._runtime.app.events.Dispatcher(enabled=False)

    @contextmanager
    def producer(self, given: Any = None, confirms: bool = False) -> Iterator[Any]:
        """Raises `BrokerDown` for an outage, and any other error as it is."""
        if self.is_resting:
            raise BrokerDown
        with nullcontext(given) if given else self._pool(confirms).acquire(block=True) as producer:
            connection, began, is_connected = producer.connection, time.monotonic(), False
            try:
                if not connection.connected:
                    connection.ensure_connection(**_at_once(max(len(connection.alt) - 1, 0)))
                is_connected = True
                yield producer
            except Exception as error:
                if not given:
                    with suppress(Exception):
                        connection.collect()  # it may have been left in the middle of an exchange
                time_limits.reraise(error)
                if is_connected and broker_errors.of(error, connection) is not Meaning.OUTAGE:
                    raise
                now = time.monotonic()
                self._rests_until = now + max(_REST_SECONDS, min(now - began, 5))
                logger.warning("The broker cannot be reached, so messages wait in the database: %r", error)
                raise BrokerDown from error

    def close(self) -> None:
        for confirms in (False, True):
            if pool := self._pools.pop((os.getpid(), confirms), None):
                pool.connections.force_close_all()

    def _pool(self, confirms: bool) -> Any:
        """Not Celery's own pool, whose sockets wait for ever on a broker that has stopped answering."""
        app, key = self._runtime.app, (os.getpid(), confirms and self.driver == "amqp")
        if key not in self._pools:
            options = {**_TIMEOUTS.get(self.driver, {}), **app.conf.broker_transport_options}
            connection = app.connection_for_write(
                transport_options=options | ({"confirm_publish": True} if key[1] else {})
            )
            limit = app.conf.broker_pool_limit or 10
            self._pools[key] = ProducerPool(connection.Pool(limit), limit=limit)
        return self._pools[key]

    def send(self, mail: Sequence[Letter | Parcel], producer: Any = None, is_final: bool = False) -> None:
        """With `is_final`, a message that cannot be read, or that the broker refuses, fails its task."""
        sending, database = _Sending(deque(mail), is_final), self._runtime.database
        try:
            with suppress(BrokerDown):
                while sending.left:
                    self._send_until_error(sending, producer)
                    producer = None
        finally:
            if ids := [*sending.unsent, *(item.id for item in sending.left)]:
                outbox.put_back(database, ids)
        for seconds, ids in sending.hidden.items():
            outbox.delay(database, ids, seconds)
        if not self._runtime.settings.track_sends:
            # A worker that does not track may run these, and the row would never hear of it.
            outbox.never_again(database, [item.id for item in mail])
        for item, error in sending.dropped:
            self.drop(item, error)

    def send_unsent(self, ids: list[str]) -> None:
        for at in range(0, len(ids), outbox.BATCH):
            if self.is_resting:
                return
            self.send(outbox.take_unsent(self._runtime.database, ids[at : at + outbox.BATCH]))

    def revoke(self, ids: list[str]) -> None:
        """Makes a cancel arrive sooner. Workers also find it in the database, as they must for the rest."""
        with self._at_best("A revoke"), self.producer() as producer:
            if "fanout" in producer.connection.transport.implements.exchange_type:
                # What `control.revoke` sends, without its endless retries.
                mailbox = self._runtime.app.control.mailbox
                producer.publish(
                    {"method": "revoke", "arguments": {"task_id": ids[:_MOST_REVOKES], "vega": True}},
                    exchange=mailbox.exchange.name,
                    declare=[mailbox.exchange],
                    headers={"clock": 0, "expires": 0},
                    serializer=mailbox.serializer,
                    **_retried(producer),
                )

    def pass_on_event(self, event: Any, **options: Any) -> None:
        if not self._runtime.is_inline:
            with self._at_best("An event"), self.producer() as producer:
                producer.publish(event, **{**options, **_retried(producer)})

    @contextmanager
    def _at_best(self, what: str) -> Iterator[None]:
        try:
            yield
        except BrokerDown:
            pass
        except Exception as error:
            time_limits.reraise(error)
            logger.warning("%s could not be sent: %r", what, error)

    def _send_until_error(self, sending: _Sending, given: Any) -> None:
        connection = None
        try:
            with self.producer(given, confirms=sending.is_final) as producer:
                connection = producer.connection
                while sending.left:
                    self._send_next(sending, producer)
        except BrokerDown:
            raise
        except Exception as error:
            time_limits.reraise(error)
            if connection is None:
                raise
            # Without confirms, RabbitMQ's answer to one message is raised when a later one is published.
            is_own = self.driver != "amqp" or bool(connection.transport_options.get("confirm_publish"))
            if not is_own or broker_errors.of(error, connection) is Meaning.REFUSAL:
                sending.refuse(broker_errors.reason(error), is_own)
            else:
                # It stays marked as sent, and so is sent again as a lost message is, without holding up the outbox.
                logger.error(
                    "The broker did not take the message of %s, which waits: %r", sending.left.popleft().id, error
                )

    def _send_next(self, sending: _Sending, producer: Any) -> None:
        item = sending.left[0]
        try:
            message = self._message(item)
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
            options = {"confirm_timeout": _CONFIRM_SECONDS, **message.options, "declare": declare, **_retried(producer)}
            producer.publish(
                body, content_type=content_type, content_encoding=encoding, headers=message.headers, **options
            )
            if seconds := _hidden_for(message, self.driver):
                sending.hidden.setdefault(seconds, []).append(item.id)
            if message.owes_event:
                with self._at_best("An event"):
                    self._events.publish("task-sent", messages.sent_event(message, item.queue), producer)
        sending.left.popleft()

    def _message(self, item: Letter | Parcel) -> Message:
        runtime = self._runtime
        if isinstance(item, Letter):
            message = messages.for_letter(runtime.app, runtime.database.id, item, runtime.accept)
        else:
            message = messages.for_parcel(runtime.app, runtime.database.id, item)
        message.headers[messages.HEADER][SENDER] = runtime.database.app.id or ""
        return message

    def drop(self, item: Letter | Parcel, error: bytes | None) -> None:
        """Ends the rows of a message that will never run: with the error, or without one as cancelled."""

        def end(work: Work, _: object) -> None:
            if isinstance(item, Letter):
                cancelling.drop(work, item.id, item.epoch, error)
            else:
                cancelling.drop_parcel(work, item.id, error)

        owner = _Owner(item.id if isinstance(item, Letter) else item.task_id, item.stripe)
        setbacks.attempt(self._runtime, agenda.MESSAGE, [owner], end)


def _at_once(retries: int) -> dict[str, int]:
    """kombu goes on to the next of several brokers only when it tries again."""
    return {"max_retries": retries, "interval_start": 0, "interval_step": 0, "interval_max": 0}


def _retried(producer: Any) -> dict[str, Any]:
    """One more try replaces a pooled connection that the broker has closed."""
    return {"retry": True, "retry_policy": _at_once(max(len(producer.connection.alt), 1))}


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
