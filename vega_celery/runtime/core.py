"""One app's connection to its store: commits a change, then does what the commit made necessary."""

import logging
import threading
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeVar

from celery.backends.rpc import RPCBackend
from celery.exceptions import SoftTimeLimitExceeded
from kombu.serialization import prepare_accept_content

from vega_celery.lifecycle.errors import SetupError
from vega_celery.runtime import reporter
from vega_celery.runtime.publisher import Publisher
from vega_celery.runtime.settings import DEFAULT_DATABASE, Settings, configured_database
from vega_celery.settle import consequences
from vega_celery.settle.work import Work
from vega_celery.store import outbox
from vega_celery.store.database import Database
from vega_celery.store.engines import Source
from vega_celery.store.step import Effects

T = TypeVar("T")

logger = logging.getLogger("vega_celery")

UPKEEP_THREAD = "vega-upkeep"


class Runtime:
    def __init__(self, app: Any, source: Source | None, has_broker: bool = True) -> None:
        self.app = app
        self.has_broker = has_broker
        self.publisher = Publisher(self)
        self._source = source

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(self.app)

    @cached_property
    def database(self) -> Database:
        settings = self.settings
        source = self._source or configured_database(self.app) or DEFAULT_DATABASE
        return Database(
            source, schema=settings.schema, auto_migrate=settings.auto_migrate, lease=settings.lease_seconds
        )

    @cached_property
    def accept(self) -> set[str]:
        return set(prepare_accept_content(self.app.conf.accept_content) or ())

    @cached_property
    def replies_by_message(self) -> bool:
        return isinstance(self.app.backend, RPCBackend)

    @property
    def reports_events(self) -> bool:
        return bool(self.app.conf.worker_send_task_events or self.app.conf.task_send_sent_event)

    @property
    def is_inline(self) -> bool:
        return False

    def apply(self, change: Callable[[Work], T], stripes: Iterable[int] = (), producer: Any = None) -> T:
        result, effects = consequences.apply(self.database, change, stripes, self.has_broker)
        self.follow_up(effects, producer)
        return result

    def follow_up(self, effects: Effects, producer: Any = None) -> None:
        """The change is committed, so nothing here may fail the caller. Upkeep does whatever is left undone."""
        if not self.has_broker:
            return
        try:
            if effects.revokes:
                self.publisher.revoke(effects.revokes)
            if effects.letters or effects.parcels:
                self.publisher.send([*effects.letters, *effects.parcels], producer)
            self.publisher.send_unsent(effects.unsent)
            if effects.reports and not is_upkeep() and not self.publisher.is_resting:
                reporter.report(self, outbox.take_these_reports(self.database, effects.reports[: outbox.BATCH]))
        except SoftTimeLimitExceeded:
            raise
        except Exception as error:
            logger.warning("A follow-up failed, and is left to the workers' upkeep: %r", error, exc_info=True)


def is_upkeep() -> bool:
    """Upkeep leaves reports to a thread of their own, so that a result backend cannot hold up its timers."""
    return threading.current_thread().name == UPKEEP_THREAD


def runtime_of(app: Any) -> Runtime:
    vega = getattr(app, "vega", None)
    if vega is None:
        raise SetupError(f"{app!r} has no Vega: create one with Vega(app)")
    runtime: Runtime = vega.runtime
    return runtime
