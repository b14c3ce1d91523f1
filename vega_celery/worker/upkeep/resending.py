"""Sends the outbox, and again the messages that the broker lost, for the queues and tasks that this worker serves.

Age alone says nothing, since a queue may just be long. A message counts as lost only on evidence that it has left
the broker: the queue was seen empty, or a message sent after it, at its priority, has arrived. The evidence is
then left to ripen, so that a worker which has the message in memory has had time to say so.

A broker can hide a message in ways that nobody here knows of, so each row's re-sends also back off.
"""

import logging
from collections import deque
from contextlib import suppress
from typing import Any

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

logger = logging.getLogger("vega_celery")

Evidence = dict[tuple[str, int | None], float]
"""By queue and priority (None for all): whatever was sent before this time has left the broker."""

_UNSENT, _PASSED_OVER = (IN_OUTBOX, PASSED_OVER), (PASSED_OVER, EARLIEST_SEND)  # half-open ranges of `sent_at`
_BATCHES_PER_TICK = 5
_SQS_DISORDER = 900.0  # it keeps no order, and may hide a message for this long


class Resender:
    def __init__(self, main: MainProcess, heartbeat: Heartbeat) -> None:
        self._main, self._heartbeat = main, heartbeat
        self._next_look = 0.0
        self._ripening: deque[tuple[float, Evidence]] = deque()
        self._ripe: Evidence = {}
        self._next_offer, self._begun = 0.0, 0

    def resend(self, agenda: Agenda) -> None:
        main = self._main
        if main.runtime.broker.is_resting:
            return
        if agenda.has_unsent:
            for queue in main.queues:
                self._send(queue, None, _UNSENT)
        if agenda.has_passed_over and agenda.now >= self._next_offer:
            self._next_offer = agenda.now + main.tick
            self._offer_again()
        if agenda.now >= self._next_look:
            self._next_look = agenda.now + main.beat_interval
            if evidence := self._gather(agenda.now):
                self._ripening.append((agenda.now + main.lease / 2, evidence))
        if not self._heartbeat.is_steady(agenda.now):
            self._ripening.clear()  # holders could not speak up
        while self._ripening and self._ripening[0][0] <= agenda.now:
            self._ripe |= self._ripening.popleft()[1]
        self._ripe = {line: before for line, before in self._ripe.items() if self._send(*line, (EARLIEST_SEND, before))}

    def _offer_again(self) -> None:
        """While this worker is busy, the one that does not know these tasks would get them all again.

        So it then sends only in step with the tasks that it begins.
        """
        main = self._main
        begun, self._begun = state.all_total_count[0] - self._begun, state.all_total_count[0]
        most = BATCH if main.has_room else min(2 * begun, BATCH)
        for queue in main.queues if most else ():
            letters, parcels = outbox.take_overdue(
                main.runtime.database, queue, main.task_names, _PASSED_OVER, most=most
            )
            if letters or parcels:
                publisher.send(main.runtime, [*letters, *parcels], is_final=True)

    def _gather(self, now: float) -> Evidence:
        main = self._main
        # A message is marked as sent a moment before it is published.
        margin = main.lease / 3
        database = main.runtime.database
        overdue = outbox.with_overdue(database, main.queues, now - margin)
        arrived = main.deliveries.newest_sent(database.id) if overdue else {}
        disorder = margin + _SQS_DISORDER * (main.runtime.broker.driver == "sqs")
        # An arrival from one of an exchange's queues says nothing of the others.
        evidence: Evidence = {line: at - disorder for line, at in arrived.items() if line[0] in overdue and line[0]}
        if overdue:
            with suppress(BrokerDown), main.runtime.broker.producer() as producer:
                for queue in overdue:
                    feeds = list(main.runtime.app.amqp.queues) if queue == ANY_QUEUE else [queue]
                    if _are_empty(producer.connection, feeds):
                        evidence[queue, None] = now - margin
        return evidence

    def _send(self, queue: str, priority: int | None, sent: tuple[float, float]) -> bool:
        """True if there may be more. The work is cut short so that timers are not kept waiting."""
        main = self._main
        runtime, names = main.runtime, main.task_names
        for _ in range(_BATCHES_PER_TICK):
            letters, parcels = outbox.take_overdue(runtime.database, queue, names, sent, priority)
            if sent != _UNSENT:
                rescues.note(rescues.LOST_MESSAGE, [*(it.id for it in letters), *(it.task_id for it in parcels)])
            if letters or parcels:
                publisher.send(runtime, [*letters, *parcels], is_final=True)
            if max(len(letters), len(parcels)) < BATCH or runtime.broker.is_resting:
                return False
        main.wake_upkeep()
        return True


def _are_empty(connection: Any, queues: list[str]) -> bool:
    """A queue that this user may not look at is no evidence, and must not keep the others from being looked at."""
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
        # Not passive: on Redis with `global_keyprefix`, that finds no queue, however full it is.
        return int(connection.default_channel.queue_declare(queue).message_count)
    # A channel of its own, since AMQP closes it when the queue is missing.
    channel = connection.channel()
    try:
        return int(channel.queue_declare(queue, passive=True).message_count)
    except connection.channel_errors as error:
        if str(getattr(error, "reply_code", "")) != "404":
            raise
        return 0
    finally:
        channel.close()
