"""Hooks the product into ordinary Celery workers."""

from typing import Any

from celery import bootsteps, signals

from vega_celery.app import tracking
from vega_celery.runtime import celery_private, wakeups
from vega_celery.runtime.broker.messages import CARRIER
from vega_celery.store.connections.errors import is_outage
from vega_celery.worker import consumer, main_process, requests, revokes
from vega_celery.worker.parcel import carrier
from vega_celery.worker.pool import preparing
from vega_celery.worker.upkeep.schedule import Upkeep


def install(app: Any) -> None:
    app.steps["worker"].add(UpkeepStep)
    app.steps["worker"].add(PoolStep)
    app.steps["consumer"].add(ConsumerStep)
    options = {"ignore_result": True, "send_events": False, "Request": requests.TrackedRequest, "shared": False}
    app.task(name=CARRIER, bind=True, base=carrier.Carrier, **options)(carrier.carry)


class UpkeepStep(bootsteps.StartStopStep):
    """Stopped by `worker_shutdown`, because steps stop before the pool has drained, and the lease must outlast it."""

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        celery_private.check(worker.app)
        tracking.track_registered(worker.app)
        if worker.task_events:
            worker.app.conf.worker_send_task_events = True  # `-E` does not set it, and pool processes must know
        wakeups.install()
        revokes.install()
        main = main_process.create(worker.app, worker.hostname)
        worker.app.vega_upkeep = self._upkeep = Upkeep(main)
        main.runtime.is_live_worker = not worker.app.conf.task_always_eager
        try:
            main.runtime.database.require_writable()
        except Exception as error:
            # A database that is down is waited for. One that cannot be used stops the worker now.
            if not is_outage(error):
                raise

    def start(self, parent: Any) -> None:
        self._upkeep.start()


class PoolStep(bootsteps.Step):
    requires = ("celery.worker.components:Pool",)

    def create(self, worker: Any) -> None:
        preparing.prepare(worker, main_process.of(worker.app), worker.app.vega_upkeep.stop)


class ConsumerStep(bootsteps.StartStopStep):
    def __init__(self, parent: Any, **options: Any) -> None:
        super().__init__(parent, **options)
        self._main = main_process.of(parent.app)
        consumer.hook_into(parent, self._main, parent.app.vega_upkeep)

    def start(self, parent: Any) -> None:
        self._main.consumer = parent

    def stop(self, parent: Any) -> None:
        self._main.consumer = None
        self._main.deliveries.drop_waiting()


@signals.task_rejected.connect
def _on_rejected(sender: Any, message: Any, exc: Exception | None, **_: Any) -> None:
    if main := main_process.find(sender.app):
        main.deferred_writes.drop(message, exc or ValueError("its message is not in Celery's format"))


@signals.worker_shutdown.connect
def _on_shutdown(sender: Any, **_: Any) -> None:
    if upkeep := getattr(sender.app, "vega_upkeep", None):
        upkeep.stop()
