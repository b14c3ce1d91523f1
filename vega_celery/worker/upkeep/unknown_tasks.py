"""Leaves the message of a task that this worker does not know for a worker that does, as in a rolling deploy."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from celery.contrib.migrate import republish
from celery.exceptions import NotRegistered

from vega_celery.runtime import codec, publisher
from vega_celery.runtime.broker.messages import VegaHeader
from vega_celery.store import outbox
from vega_celery.store.agenda import Agenda
from vega_celery.store.sql import BATCH
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.upkeep.heartbeat import Heartbeat
from vega_celery.worker.upkeep.roster import Roster

logger = logging.getLogger("vega_celery")

LEASES_UNTIL_UNREGISTERED = 4


@dataclass
class _Held:
    message: Any
    name: str
    since: float
    is_sent_again: bool | None = None


class UnknownTasks:
    def __init__(self, main: MainProcess, heartbeat: Heartbeat, roster: Roster) -> None:
        self._main, self._heartbeat, self._roster = main, heartbeat, roster
        self._received: deque[tuple[str, VegaHeader]] = deque()
        self._held: deque[_Held] = deque()
        self._unknown_since: dict[tuple[str, str], float] = {}  # by queue and task
        self._told: set[str] = set()
        self._next_look = 0.0

    def pass_over(self, consumer: Any, message: Any, name: str, header: VegaHeader) -> None:
        """In the consumer. The row has the message, and a worker that knows the task sends it again."""
        if name not in self._told:
            self._told.add(name)
            logger.warning("This worker does not track the task %s, and leaves it for one that does", name)
        self._received.append((message.headers["id"], header))
        message.ack_log_error(logger, consumer.connection_errors)
        self._main.wake_upkeep()

    def hold_plain(self, consumer: Any, message: Any, name: str, refuse: Callable[[], object]) -> None:
        """In the consumer, for a message with no row, such as a link sent by a worker that does not know its task.

        It goes back to the broker if another worker of its queue tracks that task. Else it is Celery's to refuse.
        """
        if (message.delivery_info or {}).get("exchange"):
            refuse()  # sent again, it would reach the exchange's other queues twice
            return
        held = _Held(message, name, time.monotonic())
        self._held.append(held)

        def look() -> None:
            if held.is_sent_again:
                message.ack_log_error(logger, consumer.connection_errors)
            elif held.is_sent_again is not None or time.monotonic() > held.since + self._main.lease:
                held.is_sent_again = False
                refuse()
            else:
                later()

        later = partial(consumer.timer.call_after, self._main.tick, consumer.call_soon, (look,))
        later()

    def record(self) -> None:
        """Through an outage these wait here. If the worker dies first, they are lost messages like any other."""
        database = self._main.runtime.database
        while some := [self._received[at] for at in range(min(len(self._received), BATCH))]:
            own = [(task_id, header.epoch) for task_id, header in some if header.store == database.id]
            outbox.pass_over(database, own)
            for _ in some:
                self._received.popleft()

    def send_held_again(self) -> None:
        """After a pause, and not from the consumer, which would be the first to ask the broker for it."""
        main, began = self._main, time.monotonic()
        while self._held and self._held[0].since + main.tick <= began:
            held = self._held[0]
            queue, peers = held.message.delivery_info.get("routing_key"), self._roster.peers(time.monotonic() - began)
            is_known = any(peer.tasks and peer.may_run(queue, held.name) for peer in peers)
            if is_known and held.is_sent_again is None:
                with main.runtime.broker.producer(confirms=True) as producer:
                    republish(producer, held.message)
            held.is_sent_again = bool(held.is_sent_again is None and is_known)
            self._held.popleft()

    def fail_unregistered(self, agenda: Agenda) -> None:
        main = self._main
        if not agenda.has_passed_over or not self._heartbeat.is_steady(agenda.now):
            self._unknown_since = {}
            return
        if agenda.now < self._next_look:
            return
        self._next_look = agenda.now + main.beat_interval
        runtime, peers, own = main.runtime, self._roster.peers(), set(main.task_names)
        self._unknown_since = {
            (queue, name): self._unknown_since.get((queue, name), agenda.now)
            for queue, name in outbox.names_passed_over(runtime.database, main.queues)
            if name not in own and not any(peer.may_run(queue, name) for peer in peers)
        }
        for (queue, name), since in self._unknown_since.items():
            if agenda.now - since >= LEASES_UNTIL_UNREGISTERED * main.lease:
                mail = outbox.passed_over(runtime.database, queue, name)
                logger.error("No worker of the queue %r knows the task %s, so %d fail", queue, name, len(mail))
                for item in mail:
                    publisher.drop(runtime, item, codec.encode_error(NotRegistered(name), "json"))
                self._next_look = 0.0 if len(mail) >= BATCH else self._next_look
