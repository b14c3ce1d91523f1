"""Leaves the message of a task that this worker does not know for a worker that does, as in a rolling deploy."""

import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from celery.exceptions import NotRegistered

from vega_celery.runtime import codec
from vega_celery.runtime.messages import Stamp
from vega_celery.store import outbox
from vega_celery.store.agenda import Agenda

if TYPE_CHECKING:
    from vega_celery.worker.node import Node

logger = logging.getLogger("vega_celery")

LEASES_UNTIL_UNREGISTERED = 4


class UnknownTasks:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._received: deque[tuple[str, Stamp]] = deque()
        self._questions: deque[tuple[str, list[bool]]] = deque()
        self._unknown_since: dict[tuple[str, str], float] = {}  # by queue and task
        self._told: set[str] = set()
        self._next_look = 0.0

    def pass_over(self, consumer: Any, message: Any, name: str, stamp: Stamp) -> None:
        """In the consumer. The row has the message, and a worker that knows the task sends it again."""
        if name not in self._told:
            self._told.add(name)
            logger.warning("This worker does not track the task %s, and leaves it for one that does", name)
        self._received.append((message.headers["id"], stamp))
        message.ack_log_error(logger, consumer.connection_errors)
        self._node.wake_upkeep()

    def hold_plain(self, consumer: Any, message: Any, name: str, refuse: Callable[[], object]) -> None:
        """In the consumer, for a message with no row, such as a link sent by a worker that does not know its task.

        It goes back to the broker if another worker tracks that task. Else it is Celery's to refuse.
        """
        answer: list[bool] = []
        self._questions.append((name, answer))
        self._node.wake_upkeep()
        give_up_at = time.monotonic() + self._node.heartbeat.lease

        def look() -> None:
            if answer == [True]:
                message.reject_log_error(logger, consumer.connection_errors, requeue=True)
            elif answer or time.monotonic() > give_up_at:
                refuse()
            else:
                later()

        later = partial(consumer.timer.call_after, self._node.tick, consumer.call_soon, (look,))
        later()

    def record(self) -> None:
        """Through an outage these wait here. If the worker dies first, they are lost messages like any other."""
        database = self._node.runtime.database
        while some := [self._received[at] for at in range(min(len(self._received), outbox.BATCH))]:
            own = [(task_id, stamp.epoch) for task_id, stamp in some if stamp.store == database.id]
            outbox.pass_over(database, own)
            for _ in some:
                self._received.popleft()
        if asked := len(self._questions):
            known = {name for peer in self._node.roster.peers() for name in peer.tasks or ()}
            for name, answer in (self._questions.popleft() for _ in range(asked)):
                answer.append(name in known)

    def fail_unregistered(self, node: "Node", agenda: Agenda) -> None:
        if not agenda.has_passed_over or not node.heartbeat.is_steady(agenda.now):
            self._unknown_since = {}
            return
        if agenda.now < self._next_look:
            return
        self._next_look = agenda.now + node.heartbeat.interval
        runtime, peers, own = node.runtime, node.roster.peers(), set(node.task_names)
        self._unknown_since = {
            (queue, name): self._unknown_since.get((queue, name), agenda.now)
            for queue, name in outbox.names_passed_over(runtime.database, node.queues)
            if name not in own and not any(peer.may_run(queue, name) for peer in peers)
        }
        for (queue, name), since in self._unknown_since.items():
            if agenda.now - since >= LEASES_UNTIL_UNREGISTERED * node.heartbeat.lease:
                mail = outbox.passed_over(runtime.database, queue, name)
                logger.error("No worker of the queue %r knows the task %s, so %d fail", queue, name, len(mail))
                for item in mail:
                    runtime.publisher.drop(item, codec.encode_error(NotRegistered(name), "json"))
                self._next_look = 0.0 if len(mail) >= outbox.BATCH else self._next_look
