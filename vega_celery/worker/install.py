"""Hooks the product into ordinary Celery workers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery import bootsteps, platforms, signals
from celery.utils.functional import maybe_list
from celery.worker import state
from celery.worker.control import Panel

from vega_celery.runtime import celery_private, revoking, tracking
from vega_celery.runtime.messages import CARRIER, HEADER, Stamp
from vega_celery.runtime.publisher import SENDER
from vega_celery.runtime.task_names import is_tracked
from vega_celery.signals import bell
from vega_celery.store.errors import is_outage
from vega_celery.worker import carrying, node, pools, requests


class Upkeep(bootsteps.StartStopStep):
    """Stopped by `worker_shutdown`, because steps stop before the pool has drained, and the lease must outlast it."""

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        celery_private.check(worker.app)
        tracking.track_registered(worker.app)
        if worker.task_events:
            worker.app.conf.worker_send_task_events = True  # `-E` does not set it, and pool processes must know
        bell.install()
        _hear_revokes()
        self.node = node.create(worker.app, worker.hostname)
        self.node.runtime.is_live_worker = not worker.app.conf.task_always_eager
        try:
            self.node.runtime.database.require_writable()
        except Exception as error:
            # A database that is down is waited for. One that cannot be used stops the worker now.
            if not is_outage(error):
                raise

    def start(self, parent: Any) -> None:
        self.node.start()


class Dropped(bootsteps.StartStopStep):
    """Hears of the messages that the consumer drops, or gives back."""

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        on_decode_error, celerys_update = consumer.on_decode_error, consumer.update_strategies
        on_unknown_task = consumer.on_unknown_task

        def unknown(body: Any, message: Any, error: Exception) -> Any:
            """Celery would tell the result backend that the task has failed."""
            own, headers = node.of(consumer.app), message.headers or {}
            stamp, name = Stamp.of(headers), headers.get("task")
            if not isinstance(name, str) or not isinstance(headers.get("id"), str):
                return on_unknown_task(body, message, error)
            if stamp is None:
                refuse = partial(on_unknown_task, body, message, error)
                return own.unknown_tasks.hold_plain(consumer, message, name, refuse)
            own.roster.hear(headers[HEADER].get(SENDER))
            return own.unknown_tasks.pass_over(consumer, message, name, stamp)

        def undecodable(message: Any, error: Exception) -> Any:
            node.of(consumer.app).errands.drop(message, error)
            return on_decode_error(message, error)

        def update_strategies() -> None:
            celerys_update()
            for name, handle in consumer.strategies.items():
                if name != CARRIER and not is_tracked(consumer.app.tasks.get(name)):
                    consumer.strategies[name] = requests.leaving_stamped(handle, consumer.app)
                else:
                    consumer.strategies[name] = _screened(handle, consumer)

        consumer.on_decode_error, consumer.update_strategies = undecodable, update_strategies
        consumer.on_unknown_task = unknown

    def start(self, parent: Any) -> None:
        node.of(parent.app).consumer = parent

    def stop(self, parent: Any) -> None:
        own = node.of(parent.app)
        own.consumer = None
        own.deliveries.drop_waiting()


def _screened(handle: Callable[..., Any], consumer: Any) -> Callable[..., Any]:
    """Notes which app a message came from, and passes over a parcel of a task that this worker does not track."""
    own = node.of(consumer.app)

    def screen(message: Any, *rest: Any) -> Any:
        header = (message.headers or {}).get(HEADER)
        if isinstance(header, dict):
            own.roster.hear(header.get(SENDER))
            stamp = Stamp.of(message.headers) if header.get("carries") else None
            if stamp is not None and not is_tracked(consumer.app.tasks.get(stamp.carries)):
                return own.unknown_tasks.pass_over(consumer, message, stamp.carries, stamp)
        return handle(message, *rest)

    return screen


def into(app: Any) -> None:
    app.steps["worker"].add(Upkeep)
    app.steps["worker"].add(pools.FitPool)
    app.steps["consumer"].add(Dropped)
    options = {
        "ignore_result": True,
        "send_events": False,
        "Request": requests.TrackedRequest,
        "shared": False,
    }
    app.task(name=CARRIER, bind=True, base=carrying.Carrier, **options)(carrying.carry)


def _node_of(sender: Any) -> node.Node | None:
    return getattr(sender.app, "vega_node", None)


def _hear_revokes() -> None:
    """Celery has no signal for a revoke that arrives, so its control command is wrapped."""
    commands: Any = Panel.data
    celerys = commands["revoke"]
    if hasattr(celerys, "is_vegas"):
        return

    def revoke(panel: Any, task_id: Any, vega: bool = False, **options: Any) -> Any:
        ids = revoking.ids_in(maybe_list(task_id))
        own = _node_of(panel)
        if own is None or not vega:
            if own is not None:
                own.errands.revoke(list(ids))
                if options.get("terminate"):
                    own.errands.terminate(ids, platforms.signals.signum(options.get("signal") or "TERM"))
            return celerys(panel, task_id, **options)
        # The cancel is in the store already, and only the row knows what the result backend is to say.
        own.deliveries.ring_for(ids)
        state.revoked.update(ids)
        return {"ok": f"tasks {ids} flagged as revoked"}

    revoke.is_vegas = True  # type: ignore[attr-defined]
    commands["revoke"] = revoke


@signals.task_rejected.connect
def _on_rejected(sender: Any, message: Any, exc: Exception | None, **_: Any) -> None:
    if own := _node_of(sender):
        own.errands.drop(message, exc or ValueError("its message is not in Celery's format"))


@signals.worker_shutdown.connect
def _on_shutdown(sender: Any, **_: Any) -> None:
    if own := _node_of(sender):
        own.stop()
