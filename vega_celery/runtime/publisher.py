"""Sends messages after a commit. Nothing here raises for a broker that is down: the outbox has the message."""

import logging
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from celery.exceptions import SoftTimeLimitExceeded
from kombu.exceptions import OperationalError
from kombu.pools import ProducerPool

from vega_celery.runtime import codec, messages, tracing
from vega_celery.settle import cancelling
from vega_celery.store import outbox
from vega_celery.store.outbox import Letter
from vega_celery.store.parcels import Parcel

if TYPE_CHECKING:
    from vega_celery.runtime.core import Runtime

logger = logging.getLogger("vega_celery")

_REST_SECONDS = 1.0
_MOST_REVOKES = 1000
_TIMEOUTS = {
    "redis": {"socket_timeout": 3, "socket_connect_timeout": 3},
    "amqp": {"read_timeout": 3, "write_timeout": 3},
}
# One more try, at once, replaces a pooled connection that the broker has closed.
_RETRY = {"max_retries": 1, "interval_start": 0, "interval_step": 0, "interval_max": 0}


class BrokerDown(Exception):
    pass


class Publisher:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._rests_until = 0.0
        self._pools: dict[int, Any] = {}  # by process

    @property
    def is_resting(self) -> bool:
        """After a failure the broker is left alone for a moment, so that callers do not each wait for it."""
        return time.monotonic() < self._rests_until

    @contextmanager
    def producer(self, given: Any = None) -> Iterator[Any]:
        if self.is_resting:
            raise BrokerDown
        with nullcontext(given) if given else self._pool().acquire(block=True) as producer:
            connection = producer.connection
            began = time.monotonic()
            try:
                if not connection.connected:
                    connection.ensure_connection(max_retries=0)
                yield producer
            except (
                OperationalError,
                OSError,
                *connection.connection_errors,
                *connection.channel_errors,
            ) as error:
                now = time.monotonic()
                self._rests_until = now + max(_REST_SECONDS, min(now - began, 5))
                logger.warning("The broker cannot be reached, so messages wait in the database: %r", error)
                raise BrokerDown from error

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.connections.force_close_all()

    def _pool(self) -> Any:
        """Not Celery's own pool, whose sockets wait for ever on a broker that has stopped answering."""
        if os.getpid() not in self._pools:
            app = self._runtime.app
            with app.connection_for_write() as plain:
                timeouts = _TIMEOUTS.get(plain.transport.driver_type, {})
            connection = app.connection_for_write(transport_options={**timeouts, **app.conf.broker_transport_options})
            limit = app.conf.broker_pool_limit or 10
            self._pools[os.getpid()] = ProducerPool(connection.Pool(limit), limit=limit)
        return self._pools[os.getpid()]

    def send(self, mail: Sequence[Letter | Parcel], producer: Any = None, must_read: bool = False) -> None:
        """With `must_read`, this process serves the tasks, so a row that it cannot read never will be."""
        left, unsent, store_id = deque(mail), [], self._runtime.database.id
        dropped: list[tuple[Letter | Parcel, bytes | None]] = []
        try:
            with self.producer(producer) as acquired:
                while left:
                    try:
                        if not self._publish(acquired, left[0], store_id):
                            dropped.append((left[0], None))
                    except _Unsendable as unsendable:
                        if must_read:
                            dropped.append((left[0], codec.encode_error(unsendable.args[0], "json")))
                        else:
                            unsent.append(left[0])
                    left.popleft()
        except BrokerDown:
            pass
        if left or unsent:
            outbox.put_back(self._runtime.database, [item.id for item in (*left, *unsent)])
        if not self._runtime.settings.track_sends:
            # A worker that does not track may run these, and the row would never hear of it.
            outbox.never_again(self._runtime.database, [item.id for item in mail])
        for item, error in dropped:
            self._drop(item, error)

    def send_unsent(self, ids: list[str]) -> None:
        for at in range(0, len(ids), outbox.BATCH):
            if self.is_resting:
                return
            self.send(outbox.take_unsent(self._runtime.database, ids[at : at + outbox.BATCH]))

    def revoke(self, ids: list[str]) -> None:
        """Makes a cancel arrive sooner. Workers also find it in the database, as they must for the rest."""
        try:
            with self.producer() as producer:
                if "fanout" in producer.connection.transport.implements.exchange_type:
                    # What `control.revoke` sends, without its endless retries.
                    mailbox = self._runtime.app.control.mailbox
                    producer.publish(
                        {"method": "revoke", "arguments": {"task_id": ids[:_MOST_REVOKES], "vega": True}},
                        exchange=mailbox.exchange.name,
                        declare=[mailbox.exchange],
                        headers={"clock": 0, "expires": 0},
                        serializer=mailbox.serializer,
                        retry=True,
                        retry_policy=_RETRY,
                    )
        except BrokerDown:
            pass

    def _publish(self, producer: Any, item: Letter | Parcel, store_id: str) -> bool:
        """False if the message has expired."""
        runtime, connection = self._runtime, producer.connection
        try:
            if isinstance(item, Letter):
                message = messages.for_letter(runtime.app, store_id, item, runtime.accept)
            else:
                message = messages.for_parcel(runtime.app, store_id, item)
            queue = runtime.app.amqp.queues.get(item.queue) if message.options.get("queue") == item.queue else None
            if queue is not None and hash(queue) in connection.declared_entities:
                message.options.setdefault("declare", [])  # kombu would find the same, after copying the queue
            if not message.has_expired:
                with tracing.resumed(message.options["headers"]) if tracing.is_on() else nullcontext():
                    runtime.app.amqp.send_task_message(
                        producer, message.name, message.content, retry=True, retry_policy=_RETRY, **message.options
                    )
        except (OperationalError, OSError, *connection.connection_errors, *connection.channel_errors):
            raise
        except SoftTimeLimitExceeded:
            raise
        except Exception as error:
            raise _Unsendable(error) from error
        return not message.has_expired

    def _drop(self, item: Letter | Parcel, error: bytes | None) -> None:
        if isinstance(item, Letter):
            self._runtime.apply(lambda work: cancelling.drop(work, item.id, item.epoch, error), [item.stripe])
        else:
            self._runtime.apply(lambda work: cancelling.drop_parcel(work, item.id, error), [item.stripe])


class _Unsendable(Exception):
    pass
