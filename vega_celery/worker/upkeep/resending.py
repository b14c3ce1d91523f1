"""The resend job: sends the outbox, and sends again the messages that the broker lost.

It covers only the queues that this worker serves, and sends only the tasks that it knows.

A message's age alone says nothing, since a queue may just be long. A message counts as lost only on evidence that it
has left the broker: the queue was seen empty, or a later message of the same priority has arrived. The evidence then
ripens for half a lease, so that a worker which has the message in memory has had time to say so.

A broker can hide a message in ways that nobody here knows of, so each row's re-sends also back off.
"""

from __future__ import annotations

import logging
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from celery.worker import state

from vega_celery.lifecycle.sending import EARLIEST_SEND, IN_OUTBOX, PASSED_OVER
from vega_celery.runtime import celery_private, publisher, rescues
from vega_celery.runtime.broker import errors as broker_errors
from vega_celery.runtime.broker.connection import BrokerDown
from vega_celery.runtime.broker.routing import ANY_QUEUE
from vega_celery.store import outbox
from vega_celery.store.agenda import Agenda
from vega_celery.store.sql import BATCH
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.upkeep.heartbeat import Heartbeat

if TYPE_CHECKING:
    from kombu import Connection

logger = logging.getLogger("vega_celery")

Evidence = dict[tuple[str, int | None], float]
"""By queue and priority (None for all): whatever was sent before this time has left the broker."""

# Half-open ranges of `sent_at`.
_UNSENT = (IN_OUTBOX, PASSED_OVER)
_PASSED_OVER = (PASSED_OVER, EARLIEST_SEND)

_BATCHES_PER_TICK = 5
_SQS_DISORDER = 900.0  # SQS keeps no order, and may hide a message for this many seconds


class Resender:
    def __init__(self, main: MainProcess, heartbeat: Heartbeat) -> None:
        self._main, self._heartbeat = main, heartbeat
        self._next_look = 0.0
        self._ripening: deque[tuple[float, Evidence]] = deque()  # each with the time at which it is ripe
        self._ripe: Evidence = {}
        self._next_offer = 0.0
        self._begun_at_last_offer = 0  # Celery's count of the tasks that this worker has begun

    def resend(self, agenda: Agenda) -> None:
        main = self._main
        if main.runtime.broker.is_resting:
            return
        if agenda.has_unsent:
            for queue in main.queues:
                self._send(queue, priority=None, sent=_UNSENT)
        if agenda.has_passed_over and agenda.now >= self._next_offer:
            self._next_offer = agenda.now + main.tick
            self._offer_again()
        if agenda.now >= self._next_look:
            self._next_look = agenda.now + main.beat_interval
            if evidence := self._gather(agenda.now):
                self._ripening.append((agenda.now + main.lease / 2, evidence))
        if not self._heartbeat.is_steady(agenda.now):
            self._ripening.clear()  # other workers, too, may have been unable to say which messages they hold
        while self._ripening and self._ripening[0][0] <= agenda.now:
            _, ripened = self._ripening.popleft()
            self._ripe |= ripened
        unfinished: Evidence = {}
        for (queue, priority), before in self._ripe.items():
            if self._send(queue, priority, (EARLIEST_SEND, before)):
                unfinished[queue, priority] = before
        self._ripe = unfinished

    def _offer_again(self) -> None:
        """Sends again the messages that were passed over by a worker which does not know their tasks.

        While this worker is busy, that other worker would get them all again. So a busy worker sends at most two for
        each task that it has begun since its last offer.
        """
        main = self._main
        begun = state.all_total_count[0] - self._begun_at_last_offer
        self._begun_at_last_offer = state.all_total_count[0]
        most = BATCH if main.has_room else min(2 * begun, BATCH)
        if not most:
            return
        for queue in main.queues:
            messages, parcels = outbox.take_overdue(
                main.runtime.database, queue, main.task_names, _PASSED_OVER, most=most
            )
            if messages or parcels:
                publisher.send(main.runtime, [*messages, *parcels], is_final=True)

    def _gather(self, now: float) -> Evidence:
        """Collects evidence for the queues that have an overdue message."""
        main = self._main
        # A message is marked as sent a moment before it is published.
        margin = main.lease / 3
        database = main.runtime.database
        overdue = outbox.with_overdue(database, main.queues, now - margin)
        arrived = main.deliveries.newest_sent(database.id) if overdue else {}
        disorder = margin + _SQS_DISORDER if main.runtime.broker.driver == "sqs" else margin
        # ANY_QUEUE is left out: an arrival from one of an exchange's queues says nothing of its other queues.
        evidence: Evidence = {
            (queue, priority): sent_at - disorder
            for (queue, priority), sent_at in arrived.items()
            if queue in overdue and queue
        }
        if overdue:
            with suppress(BrokerDown), main.runtime.broker.producer() as producer:
                for queue in overdue:
                    feeds = list(main.runtime.app.amqp.queues) if queue == ANY_QUEUE else [queue]
                    if _are_empty(producer.connection, feeds):  # type: ignore[arg-type]
                        evidence[queue, None] = now - margin
        return evidence

    def _send(self, queue: str, priority: int | None, sent: tuple[float, float]) -> bool:
        """Sends the queue's messages whose `sent_at` is in the range `sent`. Returns True if there may be more.

        It stops after a few batches, so that timers are not kept waiting.
        """
        main = self._main
        runtime, names = main.runtime, main.task_names
        for _ in range(_BATCHES_PER_TICK):
            messages, parcels = outbox.take_overdue(runtime.database, queue, names, sent, priority)
            if sent != _UNSENT:
                task_ids = [message.id for message in messages] + [parcel.task_id for parcel in parcels]
                rescues.note(rescues.LOST_MESSAGE, task_ids)
            if messages or parcels:
                publisher.send(runtime, [*messages, *parcels], is_final=True)
            if runtime.broker.is_resting:
                return False
            if max(len(messages), len(parcels)) < BATCH:
                # Nobody sends the message of a task that no worker knows, so it would never fail.
                if queue != ANY_QUEUE:
                    outbox.pass_over_unknown(runtime.database, queue, [*names, *runtime.app.tasks], sent, priority)
                return False
        main.wake_upkeep()
        return True


def _are_empty(connection: Connection, queues: list[str]) -> bool:
    """Whether all these queues are empty.

    A queue that the broker's user may not inspect gives False and not an error, so other queues are still inspected.
    """
    try:
        return not any(_length(connection, name) for name in queues)
    except Exception as error:
        if broker_errors.of(error, connection) is broker_errors.Meaning.OUTAGE:
            raise
        logger.warning("The broker does not say how long the queue %s is: %r", ", ".join(queues), error)
        return False


def _length(connection: Any, queue: str) -> int:
    if connection.transport.driver_type == "sqs":
        return celery_private.sqs_length(connection.default_channel, queue)
    if connection.transport.driver_type != "amqp":
        # Not passive: on Redis with `global_keyprefix`, a passive declare finds no queue, however full the queue is.
        return int(connection.default_channel.queue_declare(queue).message_count)
    # A separate channel, since AMQP closes the channel when the queue is missing.
    channel = connection.channel()
    try:
        return int(channel.queue_declare(queue, passive=True).message_count)
    except connection.channel_errors as error:
        if str(getattr(error, "reply_code", "")) != "404":
            raise
        return 0
    finally:
        channel.close()
