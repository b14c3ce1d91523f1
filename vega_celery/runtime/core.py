"""One app's connection to its store: commits a change, then does what the commit made necessary."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import count
from typing import Any, ClassVar, TypeVar

from celery.backends.rpc import RPCBackend
from kombu.serialization import prepare_accept_content

from vega_celery.lifecycle.errors import SetupError
from vega_celery.runtime import app_id, django_link, time_limits
from vega_celery.runtime.broker.connection import Broker
from vega_celery.runtime.mode import Mode
from vega_celery.runtime.settings import DEFAULT_DATABASE, Settings, configured_database
from vega_celery.runtime.task_names import TaskNames
from vega_celery.settle import deferred_jobs, step
from vega_celery.store import stopwatch, temporary
from vega_celery.store.apps import Ownership
from vega_celery.store.connections.engines import Source
from vega_celery.store.database import Database
from vega_celery.store.unit_of_work import Effects, UnitOfWork

T = TypeVar("T")

logger = logging.getLogger("vega_celery")

UPKEEP_THREAD = "vega-upkeep"
_LONGEST_REST = 0.11  # SQLite's own between two tries is 0.1 s at most


class Runtime:
    _instances: ClassVar["weakref.WeakValueDictionary[int, Runtime]"] = weakref.WeakValueDictionary()
    _numbers = count()

    def __init__(self, app: Any, source: Source | None, chooser: Callable[["Runtime"], Callable[[], Mode]]) -> None:
        """`chooser` makes the function that says which mode this runtime is in."""
        self.app = app
        self.source = source
        self.broker = Broker(app)
        self.task_names = TaskNames(app)
        self.has_broker = True  # False in the `vega` command when it is given no app
        self.is_live_worker = False  # a worker that started with eager mode off
        self.leave_to_upkeep: Callable[[dict[str, int]], object] = lambda trees: None
        self._database: Database | None = None
        self._djangos_name: Any = None  # which changes when Django's test runner takes over
        self._choose_mode = chooser(self)
        self._instances[next(self._numbers)] = self

    @classmethod
    def all(cls) -> list["Runtime"]:
        """Newest first."""
        return [runtime for runtime in reversed(list(cls._instances.values())) if runtime.app.vega.runtime is runtime]

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(self.app)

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
    def mode(self) -> Mode:
        return self._choose_mode()

    @property
    def database(self) -> Database:
        return self._choose_mode().database

    @property
    def configured_database(self) -> Database:
        if self._database is None or (
            self._djangos_name and self._djangos_name != _name(django_link.default_connection())
        ):
            self._database = self._open()
        return self._database

    @cached_property
    def temporary_database(self) -> Database:
        return temporary.temporary_database(self)

    def close(self) -> None:
        self.broker.close()
        if self._database is not None:
            self._database.close()

    def apply(self, change: Callable[[UnitOfWork], T], stripes: Iterable[int] = (), producer: Any = None) -> T:
        """Commits `change` through the settle step, and follows it up."""
        database = self.database
        django_link.refuse_to_wait_for_own_lock(database)
        self.task_names.store(database)
        result, effects = self.commit(change, stripes)
        self.follow_up(effects, producer)
        return result

    def commit(self, change: Callable[[UnitOfWork], T], stripes: Iterable[int]) -> tuple[T, Effects]:
        """The first half of `apply`, for a caller that follows it up later."""
        mode = self.mode
        return step.apply(mode.database, change, stripes, mode.publishes)

    def follow_up(self, effects: Effects, producer: Any = None) -> None:
        """The change is committed, so nothing here may fail the caller. Upkeep does whatever is left undone."""
        self.mode.after_commit(effects, producer)
        if effects.trees and is_upkeep():
            self.leave_to_upkeep(effects.trees)
        elif effects.trees:
            self._finish(effects.trees)

    def go_on(self, root_id: str, stripe: int, alone: bool = False) -> dict[str, int]:
        """One transaction of a tree's deferred jobs. Returns the trees that have more."""
        began = time.monotonic()
        _, effects = self.commit(partial(deferred_jobs.go_on, root_id=root_id, stripe=stripe, alone=alone), [stripe])
        committed = time.monotonic()
        self.mode.after_commit(effects, None)
        if effects.trees and not self.database.is_postgres and not self.database.is_temporary:
            # SQLite's other writers do not queue. They try again after a rest, and must then find it free.
            rest = min(committed - began, _LONGEST_REST)
            time.sleep(max(0.0, committed + rest - time.monotonic()))
        return effects.trees

    @stopwatch.paused
    def _finish(self, trees: dict[str, int]) -> None:
        while trees:
            root_id = next(iter(trees))
            try:
                trees |= self.go_on(root_id, trees.pop(root_id))
            except Exception as error:
                time_limits.reraise(error)
                logger.warning("The rest of the work in tree %s is left to the workers' upkeep: %r", root_id, error)

    def _open(self) -> Database:
        source, settings = self.source or configured_database(self.app), self.settings
        if source is None and (django := django_link.default_connection()) is not None:
            self._djangos_name = _name(django)
            if django_link.is_in_memory(django):
                return self.temporary_database
            source = django_link.source(django)
        database = Database(
            source or DEFAULT_DATABASE,
            schema=settings.schema,
            auto_migrate=settings.auto_migrate,
            lease=settings.lease_seconds,
        )
        if self.has_broker:
            database.app = Ownership(app_id.of(self.app), settings.adopts)
        return database


def _name(django_connection: Any) -> Any:
    return [django_connection.settings_dict["NAME"]]


def is_upkeep() -> bool:
    """Upkeep leaves reports to a thread of their own, so that a result backend cannot hold up its timers."""
    return threading.current_thread().name == UPKEEP_THREAD


def runtime_of(app: Any) -> Runtime:
    vega = getattr(app, "vega", None)
    if vega is None:
        raise SetupError(f"{app!r} has no Vega: create one with Vega(app)")
    runtime: Runtime = vega.runtime
    return runtime
