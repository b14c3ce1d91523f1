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
from vega_celery.runtime import app_id, django_link, reporter, time_limits
from vega_celery.runtime.publisher import Publisher
from vega_celery.runtime.sandbox import Sandbox, temporary_database
from vega_celery.runtime.settings import DEFAULT_DATABASE, Settings, configured_database
from vega_celery.runtime.task_names import TaskNames
from vega_celery.settle import consequences, jobs
from vega_celery.settle.work import Work
from vega_celery.store import stopwatch
from vega_celery.store.apps import Ownership
from vega_celery.store.database import Database
from vega_celery.store.engines import Source
from vega_celery.store.step import Effects

T = TypeVar("T")

logger = logging.getLogger("vega_celery")

UPKEEP_THREAD = "vega-upkeep"
_LONGEST_REST = 0.11  # SQLite's own between two tries is 0.1 s at most


class Runtime:
    _instances: ClassVar["weakref.WeakValueDictionary[int, Runtime]"] = weakref.WeakValueDictionary()
    _numbers = count()

    def __init__(self, app: Any, source: Source | None) -> None:
        self.app = app
        self.has_broker = True
        self.is_live_worker = False  # a worker that started with eager mode off
        self.publisher = Publisher(self)
        self.task_names = TaskNames(app)
        self.leave_to_upkeep: Callable[[dict[str, int]], object] = lambda trees: None
        self.source = source
        self._database: Database | None = None
        self._djangos_name: Any = None  # which changes when Django's test runner takes over
        self._instances[next(self._numbers)] = self

    @classmethod
    def all(cls) -> list["Runtime"]:
        """Newest first."""
        return [runtime for runtime in reversed(list(cls._instances.values())) if runtime.app.vega.runtime is runtime]

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(self.app)

    @property
    def database(self) -> Database:
        if self.is_inline:
            return self._temporary if Sandbox.active is None else Sandbox.active.database
        if self._database is None or (
            self._djangos_name and self._djangos_name != _name(django_link.default_connection())
        ):
            self._database = self._open()
        return self._database

    @cached_property
    def _temporary(self) -> Database:
        return temporary_database(self)

    def _open(self) -> Database:
        source, settings = self.source or configured_database(self.app), self.settings
        if source is None and (django := django_link.default_connection()) is not None:
            self._djangos_name = _name(django)
            if django_link.is_in_memory(django):
                return self._temporary
            source = django_link.source(django)
        options = {"schema": settings.schema, "auto_migrate": settings.auto_migrate, "lease": settings.lease_seconds}
        database = Database(source or DEFAULT_DATABASE, **options)  # type: ignore[arg-type]
        if self.has_broker:
            database.app = Ownership(app_id.of(self.app), settings.adopts)
        return database

    def close(self) -> None:
        self.publisher.close()
        if self._database is not None:
            self._database.close()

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
    def is_eager(self) -> bool:
        return Sandbox.active is None and self.always_eager

    @property
    def is_inline(self) -> bool:
        """Whether tasks run in this process, from a throw-away store."""
        return Sandbox.active is not None or self.always_eager

    @property
    def always_eager(self) -> bool:
        """Celery's settings are slow to read, and this one is read for every statement. Only tests change it."""
        return not self.is_live_worker and bool(self.app.conf.task_always_eager)

    @property
    def is_temporary(self) -> bool:
        return self.is_inline or self.database is vars(self).get("_temporary")

    def run_if_eager(self, task_id: str | None = None) -> None:
        if self.is_eager:
            from vega_celery.worker import inline  # it imports this module

            inline.run_eagerly(self, task_id)

    def apply(self, change: Callable[[Work], T], stripes: Iterable[int] = (), producer: Any = None) -> T:
        database = self.database
        django_link.refuse_to_wait_for_own_lock(database)
        self.task_names.store(database)
        result, effects = self._commit(change, stripes)
        self.follow_up(effects, producer)
        return result

    def follow_up(self, effects: Effects, producer: Any = None) -> None:
        """The change is committed, so nothing here may fail the caller. Upkeep does whatever is left undone."""
        self._tell_others(effects, producer)
        if effects.trees and is_upkeep():
            self.leave_to_upkeep(effects.trees)
        elif effects.trees:
            self._finish(effects.trees)

    @stopwatch.paused
    def _finish(self, trees: dict[str, int]) -> None:
        while trees:
            root_id = next(iter(trees))
            try:
                trees |= self.go_on(root_id, trees.pop(root_id))
            except Exception as error:
                time_limits.reraise(error)
                logger.warning("The rest of the work in tree %s is left to the workers' upkeep: %r", root_id, error)

    def go_on(self, root_id: str, stripe: int, alone: bool = False) -> dict[str, int]:
        """One step of a tree's deferred jobs. Returns the trees that have more."""
        began = time.monotonic()
        _, effects = self._commit(partial(jobs.go_on, root_id=root_id, stripe=stripe, alone=alone), [stripe])
        took = time.monotonic() - began
        self._tell_others(effects, None)
        if effects.trees and not self.database.is_postgres and not self.is_temporary:
            # SQLite's other writers do not queue. They try again after a rest, and must then find it free.
            time.sleep(max(0.0, min(took, _LONGEST_REST) - (time.monotonic() - began - took)))
        return effects.trees

    def _commit(self, change: Callable[[Work], T], stripes: Iterable[int]) -> tuple[T, Effects]:
        return consequences.apply(self.database, change, stripes, self.has_broker and not self.is_inline)

    def _tell_others(self, effects: Effects, producer: Any) -> None:
        if not self.has_broker or self.is_inline:
            return
        try:
            reporter.forget(self, effects.forgets)  # before a new run with that id can store its result
            if effects.revokes:
                self.publisher.revoke(effects.revokes)
            if effects.letters or effects.parcels:
                self.publisher.send([*effects.letters, *effects.parcels], producer)
            self.publisher.send_unsent(effects.unsent)
            if effects.reports and not is_upkeep() and not self.publisher.is_resting:
                reporter.report_or_hand_over(self, effects)
        except Exception as error:
            time_limits.reraise(error)
            logger.warning("A follow-up failed, and is left to the workers' upkeep: %r", error, exc_info=True)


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
