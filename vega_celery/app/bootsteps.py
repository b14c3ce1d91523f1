"""The bootsteps and signal receivers that put vega-celery into an ordinary Celery worker."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from celery import Celery, bootsteps, signals

from vega_celery.app import tracking
from vega_celery.runtime import celery_private, wakeups
from vega_celery.runtime.broker.messages import CARRIER
from vega_celery.store.connections.errors import is_outage
from vega_celery.worker import consumer, main_process, requests, revokes, sources
from vega_celery.worker.parcel import carrier
from vega_celery.worker.pool import preparing
from vega_celery.worker.upkeep.schedule import Upkeep

if TYPE_CHECKING:
    from celery.worker.consumer import Consumer
    from celery.worker.worker import WorkController
    from kombu import Message


def install(app: Celery[Any]) -> None:
    app.steps["worker"].add(UpkeepStep)
    app.steps["worker"].add(PoolStep)
    app.steps["consumer"].add(ConsumerStep)
    app.steps["consumer"].add(SourcesStep)
    app.task(
        name=CARRIER,
        bind=True,
        base=carrier.Carrier,
        ignore_result=True,
        send_events=False,
        Request=requests.TrackedRequest,
        shared=False,
    )(carrier.carry)


class UpkeepStep(bootsteps.StartStopStep):
    """Sets up the worker's main process, and starts upkeep.

    `worker_shutdown` stops upkeep, since the lease must outlast the pool, and bootsteps stop before it has drained.
    """

    def __init__(self, worker: WorkController, **options: Any) -> None:
        super().__init__(worker, **options)
        celery_private.check(worker.app)
        tracking.track_registered(worker.app)
        if worker.task_events:  # type: ignore[attr-defined]
            worker.app.conf.worker_send_task_events = True  # `-E` does not set it, and pool processes must know
        wakeups.install()
        revokes.install()
        main = main_process.create(worker.app, worker.hostname)  # type: ignore[attr-defined]
        worker.app.vega_upkeep = self._upkeep = Upkeep(main)
        main.runtime.is_live_worker = not worker.app.conf.task_always_eager
        try:
            main.runtime.database.require_writable()
        except Exception as error:
            # The worker waits for a database that is down. Any other error of the database stops the worker now.
            if not is_outage(error):
                raise

    def start(self, parent: WorkController) -> None:
        given: Any = parent
        main_process.of(parent.app).concurrency = max(given.concurrency, given.max_concurrency or 0)
        self._upkeep.start()


class PoolStep(bootsteps.Step):
    """Prepares the pool after Celery has created it, and before it starts."""

    requires = ("celery.worker.components:Pool",)

    def create(self, worker: WorkController) -> None:
        preparing.prepare(worker, main_process.of(worker.app), worker.app.vega_upkeep.stop)


class ConsumerStep(bootsteps.StartStopStep):
    """Hooks into the consumer, and tells the main process while the consumer is running."""

    def __init__(self, parent: Consumer, **options: Any) -> None:
        super().__init__(parent, **options)
        self._main = main_process.of(parent.app)
        consumer.hook_into(parent, self._main, parent.app.vega_upkeep)  # type: ignore[attr-defined]

    def start(self, parent: Consumer) -> None:
        self._main.consumer = parent

    def stop(self, parent: Consumer) -> None:
        self._main.consumer = None
        self._main.deliveries.drop_waiting()


class SourcesStep(bootsteps.StartStopStep):
    """Starts with each new connection, after Celery has made the consumer of tasks and before that consumes."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def start(self, parent: Consumer) -> None:
        sources.note_on(parent.task_consumer.channel)  # type: ignore[attr-defined]


@signals.task_rejected.connect
def _on_rejected(sender: Consumer, message: Message, exc: Exception | None, **_: Any) -> None:
    if main := main_process.find(sender.app):
        main.deferred_writes.drop(message, exc or ValueError("its message is not in Celery's format"))


@signals.worker_shutdown.connect
def _on_shutdown(sender: WorkController, **_: Any) -> None:
    if upkeep := getattr(sender.app, "vega_upkeep", None):
        upkeep.stop()
