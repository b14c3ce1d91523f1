"""One process's connections to the broker. No connection waits long for a broker that is down."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from celery import Celery
from kombu import Connection, Producer

from vega_celery.runtime import time_limits
from vega_celery.runtime.broker import errors
from vega_celery.runtime.broker.errors import Meaning

logger = logging.getLogger("vega_celery")

_REST_SECONDS = 1.0
_MOST_REVOKES = 1000
_TIMEOUTS = {
    "redis": {"socket_timeout": 3, "socket_connect_timeout": 3},
    "amqp": {"read_timeout": 3, "write_timeout": 3},
}


class BrokerDown(Exception):
    """The broker cannot be reached, or could not be a moment ago."""


class _Pool:
    """Producers that keep their connections between uses. kombu's pool binds a producer anew for each message."""

    def __init__(self, connection: Connection, limit: int) -> None:
        self._connection = connection
        self._places = threading.Semaphore(limit)
        self._idle: list[Producer] = []

    def take(self) -> Producer:
        self._places.acquire()
        try:
            return self._idle.pop()
        except IndexError:
            return Producer(self._connection.clone(), auto_declare=False)

    def give_back(self, producer: Producer, is_sound: bool) -> None:
        """After an error the producer is dropped, since it may have been left in the middle of an exchange."""
        if is_sound:
            self._idle.append(producer)
        self._places.release()
        if not is_sound:
            _drop(producer)

    def close(self) -> None:
        while self._idle:
            _drop(self._idle.pop())


def _drop(producer: Producer) -> None:
    with suppress(Exception):
        producer.connection.collect()  # type: ignore[union-attr]


class Broker:
    def __init__(self, app: "Celery[Any]") -> None:
        self._app = app
        self._rests_until = 0.0
        self._pools: dict[tuple[int, bool], _Pool] = {}  # by process id, and whether publishes are confirmed

    @property
    def is_resting(self) -> bool:
        """After a failure the broker is left alone for a moment, so that callers do not each wait for it."""
        return time.monotonic() < self._rests_until

    @cached_property
    def driver(self) -> str:
        """kombu's name for the kind of broker, such as "amqp", "redis" or "sqs"."""
        with self._app.connection_for_write() as connection:
            return str(connection.transport.driver_type)

    @cached_property
    def _event_dispatcher(self) -> Any:
        return self._app.events.Dispatcher(enabled=False)

    @contextmanager
    def producer(self, given: Producer | None = None, confirms: bool = False) -> Iterator[Producer]:
        """A connected producer: `given`, or a producer from the pool.

        Raises `BrokerDown` for an outage, and any other error as it is.
        """
        if self.is_resting:
            raise BrokerDown
        pool = self._pool(confirms)
        producer = given or pool.take()
        connection: Connection = producer.connection  # type: ignore[assignment]
        began = time.monotonic()
        is_connected = is_sound = False
        try:
            if not connection.connected:
                connection.ensure_connection(**_immediate_retries(max(len(connection.alt) - 1, 0)))
                if not given:
                    producer.revive(connection.default_channel)
            is_connected = True
            yield producer
            is_sound = True
        except Exception as error:
            time_limits.reraise(error)
            if is_connected and errors.of(error, connection) is not Meaning.OUTAGE:
                raise
            now = time.monotonic()
            self._rests_until = now + max(_REST_SECONDS, min(now - began, 5))
            logger.warning("The broker cannot be reached, so messages wait in the database: %r", error)
            raise BrokerDown from error
        finally:
            if not given:
                pool.give_back(producer, is_sound)

    def close(self) -> None:
        for confirms in (False, True):
            if pool := self._pools.pop((os.getpid(), confirms), None):
                pool.close()

    def _pool(self, confirms: bool) -> _Pool:
        """This process's pool. Celery's pool is not used: its sockets wait for ever on a broker that is silent."""
        app = self._app
        uses_confirms = confirms and self.driver == "amqp"
        key = (os.getpid(), uses_confirms)
        if key not in self._pools:
            options = {**_TIMEOUTS.get(self.driver, {}), **app.conf.broker_transport_options}
            if uses_confirms:
                options["confirm_publish"] = True
            connection = app.connection_for_write(transport_options=options)
            self._pools[key] = _Pool(connection, app.conf.broker_pool_limit or 10)
        return self._pools[key]

    def revoke(self, ids: list[str]) -> None:
        """Broadcasts a revoke, so that workers learn of a cancel sooner.

        Workers also find every cancel in the database, which is how they learn of those that this leaves out.
        """
        with self._best_effort("A revoke"), self.producer() as producer:
            if "fanout" in producer.connection.transport.implements.exchange_type:  # type: ignore[union-attr]
                # The message that `control.revoke` sends, but without that method's endless retries.
                mailbox = self._app.control.mailbox  # type: ignore[attr-defined]
                producer.publish(
                    {"method": "revoke", "arguments": {"task_id": ids[:_MOST_REVOKES], "vega": True}},
                    exchange=mailbox.exchange.name,
                    declare=[mailbox.exchange],
                    headers={"clock": 0, "expires": 0},
                    serializer=mailbox.serializer,
                    **retry_options(producer),
                )

    def pass_on_event(self, event: Any, **options: Any) -> None:
        with self._best_effort("An event"), self.producer() as producer:
            producer.publish(event, **{**options, **retry_options(producer)})

    def send_task_sent_event(self, fields: dict[str, Any], producer: Producer) -> None:
        with self._best_effort("An event"):
            self._event_dispatcher.publish("task-sent", fields, producer)

    @contextmanager
    def _best_effort(self, what: str) -> Iterator[None]:
        """Ignores an outage in the block, and only logs any other error but a soft time limit."""
        try:
            yield
        except BrokerDown:
            pass
        except Exception as error:
            time_limits.reraise(error)
            logger.warning("%s could not be sent: %r", what, error)


def _immediate_retries(retries: int) -> dict[str, Any]:
    """A retry policy without pauses. kombu moves on to the next of several brokers only when it retries."""
    return {"max_retries": retries, "interval_start": 0, "interval_step": 0, "interval_max": 0}


def retry_options(producer: Producer) -> dict[str, Any]:
    """Options for `publish`. It retries at least once, which replaces a pooled connection that the broker closed."""
    return {"retry": True, "retry_policy": _immediate_retries(max(len(producer.connection.alt), 1))}  # type: ignore[union-attr]
