"""The unknown-tasks job: leaves the message of a task that this worker does not know for a worker that does.

That happens in a rolling deploy. A task that no worker of its queue knows fails, or is held, after a few leases.
"""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from celery.contrib.migrate import republish
from celery.exceptions import NotRegistered

from vega_celery.runtime import codec, publisher
from vega_celery.runtime.broker.messages import VegaHeader
from vega_celery.store import outbox
from vega_celery.store.agenda import Agenda
from vega_celery.store.connections.errors import is_outage
from vega_celery.store.sql import BATCH
from vega_celery.worker import adopting
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.turns import Turns
from vega_celery.worker.upkeep.heartbeat import Heartbeat
from vega_celery.worker.upkeep.roster import Roster

if TYPE_CHECKING:
    from celery.worker.consumer import Consumer
    from kombu import Message

logger = logging.getLogger("vega_celery")

LEASES_UNTIL_UNREGISTERED = 4


@dataclass
class _HeldMessage:
    """A message with no row, kept unacknowledged until upkeep has decided what becomes of it."""

    message: Message
    name: str
    since: float
    is_sent_again: bool | None = None  # None until upkeep has decided, or the consumer has stopped waiting


class UnknownTasks:
    def __init__(self, main: MainProcess, heartbeat: Heartbeat, roster: Roster) -> None:
        self._main, self._heartbeat, self._roster = main, heartbeat, roster
        self._unrecorded: deque[tuple[str, VegaHeader]] = deque()
        self._turns = Turns()
        self._held: deque[_HeldMessage] = deque()
        self._unknown_since: dict[tuple[str, str], float] = {}  # by queue and task
        self._warned_of: set[str] = set()
        self._next_look = 0.0

    def pass_over(self, consumer: Consumer, message: Message, name: str, header: VegaHeader) -> None:
        """Acknowledges a tracked message unrun, in the consumer. A worker that knows the task sends the stored copy."""
        if name not in self._warned_of:
            self._warned_of.add(name)
            logger.warning("This worker does not track the task %s, and leaves it for one that does", name)
        self._unrecorded.append((message.headers["id"], header))
        message.ack_log_error(logger, consumer.connection_errors)  # type: ignore[attr-defined]
        self._main.wake_upkeep()

    def hold_plain(self, consumer: Consumer, message: Message, name: str, refuse: Callable[[], object]) -> None:
        """Holds a message with no row, such as a link sent by a worker that does not know the link's task.

        Called in the consumer. The message goes back to the broker if another worker of its queue tracks the task.
        If the app has ever tracked it, as before a rename, it gets a row. Otherwise `refuse` hands it to Celery.
        """
        if (message.delivery_info or {}).get("exchange"):
            refuse()  # sent again, the message would reach the exchange's other queues twice
            return
        held = _HeldMessage(message, name, time.monotonic())
        self._held.append(held)

        def look() -> None:
            """Runs in the consumer every tick, until upkeep has decided or a lease has passed."""
            if held.is_sent_again:
                message.ack_log_error(logger, consumer.connection_errors)  # type: ignore[attr-defined]
            elif held.is_sent_again is not None or time.monotonic() > held.since + self._main.lease:
                held.is_sent_again = False
                refuse()
            else:
                later()

        later = partial(consumer.timer.call_after, self._main.tick, consumer.call_soon, (look,))
        later()

    def record(self) -> None:
        """Marks the rows of passed-over messages in the store.

        During an outage the marks wait here. If the worker dies first, the messages are lost messages like any other.
        """
        self._turns.run(self._record)

    def _record(self) -> None:
        database = self._main.runtime.database
        # Read by index, since the consumer may append meanwhile, and a deque cannot be iterated while it changes.
        count = len(self._unrecorded)
        for start in range(0, count, BATCH):
            batch = [self._unrecorded[index] for index in range(min(count - start, BATCH))]
            in_this_store = [(task_id, header.epoch) for task_id, header in batch if header.store == database.id]
            locked = outbox.pass_over(database, in_this_store)
            for entry in batch:
                self._unrecorded.popleft()
                if entry[0] in locked:
                    self._unrecorded.append(entry)  # with no mark, only a worker that knows the task would ever end it

    def send_held_again(self) -> None:
        """Publishes again each held message whose task is or was tracked.

        This is done after a pause, and not by the consumer, which would be the first to ask the broker for the message.
        """
        main = self._main
        began = time.monotonic()
        while self._held and self._held[0].since + main.tick <= began:
            held = self._held[0]
            queue: Any = held.message.delivery_info.get("routing_key")
            peers = self._roster.peers(max_age=time.monotonic() - began)
            is_known = any(peer.tasks and peer.may_run(queue, held.name) for peer in peers)
            is_sent = held.is_sent_again is None and self._send_again(held, is_known)
            held.is_sent_again = held.is_sent_again is None and is_sent
            self._held.popleft()

    def _send_again(self, held: _HeldMessage, is_known: bool) -> bool:
        runtime = self._main.runtime
        if is_known:
            with runtime.broker.producer(confirms=True) as producer:
                republish(producer, held.message)
            return True
        if not self._roster.was_ever_tracked(held.name):
            return False
        try:
            adopting.adopt_unknown(runtime, held.message)
        except Exception as error:
            if is_outage(error):
                raise
            logger.exception("A message of the unknown task %s could not be stored", held.name)
            return False
        return True

    def fail_unregistered(self, agenda: Agenda) -> None:
        """Fails the passed-over tasks that no live worker of their queue has known for several leases."""
        main = self._main
        if not agenda.has_passed_over or not self._heartbeat.is_steady(agenda.now):
            self._unknown_since = {}
            return
        if agenda.now < self._next_look:
            return
        self._next_look = agenda.now + main.beat_interval
        runtime = main.runtime
        peers = self._roster.peers()
        known_here = set(main.task_names)
        self._unknown_since = {
            (queue, name): self._unknown_since.get((queue, name), agenda.now)
            for queue, name in outbox.names_passed_over(runtime.database, main.queues)
            if name not in known_here and not any(peer.may_run(queue, name) for peer in peers)
        }
        for (queue, name), since in self._unknown_since.items():
            if agenda.now - since >= LEASES_UNTIL_UNREGISTERED * main.lease:
                messages = outbox.passed_over(runtime.database, queue, name)
                said = "No worker of the queue %r knows the task %s, so %d fail, or are held if they are a workflow's"
                logger.error(said, queue, name, len(messages))
                for message in messages:
                    publisher.drop(runtime, message, codec.encode_error(NotRegistered(name), "json"))
                if len(messages) >= BATCH:
                    self._next_look = 0.0  # there may be more
