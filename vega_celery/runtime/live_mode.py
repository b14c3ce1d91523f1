"""The mode in which tasks go through the broker to workers."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery import Task
from celery.backends.base import Backend
from kombu import Producer

from vega_celery.lifecycle.waits import Wanted
from vega_celery.runtime import celery_private, checks, publisher, time_limits, waiting, waking
from vega_celery.runtime.broker import messages
from vega_celery.runtime.broker.connection import BrokerDown
from vega_celery.runtime.broker.messages import Message
from vega_celery.runtime.cancel_signal import CancelWatch
from vega_celery.runtime.celery_results import reporter
from vega_celery.runtime.celery_results.backends import has_backend
from vega_celery.runtime.core import Runtime, is_upkeep
from vega_celery.runtime.mode import BackendOwner, Mode, Waiter
from vega_celery.runtime.tracked import Tracked
from vega_celery.runtime.waiters import LiveWaiter
from vega_celery.store.database import Database
from vega_celery.store.unit_of_work import Effects

logger = logging.getLogger("vega_celery")


class LiveMode(Mode):
    composes_with_apply = False
    has_parcels = True
    is_eager_request = False

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def database(self) -> Database:
        return self._runtime.configured_database

    def after_commit(self, effects: Effects, producer: Producer | None) -> None:
        runtime = self._runtime
        if not self.publishes:
            return
        try:
            reporter.forget(runtime, effects.forgets)  # before a rerun under a forgotten id can store its result
            if effects.revokes:
                runtime.broker.revoke(effects.revokes)
            if effects.messages or effects.parcels:
                publisher.send(runtime, [*effects.messages, *effects.parcels], producer)
            publisher.send_unsent(runtime, effects.unsent)
            if effects.reports and not is_upkeep() and not runtime.broker.is_resting:
                reporter.report_or_hand_over(runtime, effects)
        except Exception as error:
            time_limits.reraise(error)
            logger.warning("A follow-up failed, and is left to the workers' upkeep: %r", error, exc_info=True)

    def leaves_to_celery(self, task: Tracked, needs_a_row: bool) -> bool:
        return not self._runtime.settings.track_sends

    @property
    def publishes(self) -> bool:
        return self._runtime.has_broker

    def broadcast(self, message: Message, producer: Producer | None) -> bool:
        headers = {**message.headers, messages.CALL_HEADER: messages.BROADCAST}
        with self._runtime.app.producer_or_acquire(producer) as acquired:
            acquired.publish(message.body, headers=headers, **message.options)
        return True

    def revoke(self, celery_revoke: Callable[[], object]) -> None:
        celery_revoke()

    def expect_reply(self) -> None:
        """Declares the caller's reply queue. A reply of the `rpc://` backend is lost unless that queue exists."""
        runtime = self._runtime
        if runtime.replies_by_message and not celery_private.is_in_worker_task():
            with suppress(BrokerDown), runtime.broker.producer() as producer:
                producer.maybe_declare(runtime.app.backend.binding)  # type: ignore[attr-defined]

    def pass_on_event(self, event: Any, **options: Any) -> None:
        self._runtime.broker.pass_on_event(event, **options)

    def send_event(self, kind: str, hostname: str | None, /, **fields: Any) -> None:
        with self._runtime.app.events.default_dispatcher(hostname=hostname) as dispatcher:
            dispatcher.send(kind, **fields)

    def uses_backend(self, owner: BackendOwner) -> bool:
        return has_backend(owner)

    def backend_to_report_to(self, task: "Task[Any, Any] | None") -> Backend:
        return (task or self._runtime.app).backend

    def gives_up_report(self, task_id: str, error: Exception, is_hopeless: bool) -> bool:
        return False

    def watch(self, token: str) -> CancelWatch:
        return CancelWatch(self.database, token)

    def refuse_to_wait_in_a_task(self) -> None:
        waiting.refuse_in_a_task()

    def waiter(self, task_id: str, wanted: Wanted) -> Waiter:
        database = self.database
        # While `track_sends` is off, the outcome may reach only the result backend.
        has_waker = self._runtime.settings.track_sends and not database.is_temporary and checks.is_storable(task_id)
        return LiveWaiter(waking.of(database) if has_waker else None, task_id, wanted)
