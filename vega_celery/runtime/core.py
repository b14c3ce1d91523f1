"""One app's connection to its store: commits a change, then does what the commit made necessary."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import count
from typing import Any, ClassVar, TypeVar

from celery import Celery
from celery.backends.rpc import RPCBackend
from kombu import Producer
from kombu.serialization import prepare_accept_content

from vega_celery.lifecycle.errors import SetupError
from vega_celery.runtime import app_id, django_link, time_limits
from vega_celery.runtime.broker.connection import Broker
from vega_celery.runtime.mode import Mode
from vega_celery.runtime.settings import DEFAULT_DATABASE, Settings, configured_database
from vega_celery.runtime.task_names import TaskNames
from vega_celery.settle import deferred_jobs, step
from vega_celery.settle.flow import releasing
from vega_celery.settle.flow.releasing import Outcome
from vega_celery.store import stopwatch, temporary
from vega_celery.store.apps import Ownership
from vega_celery.store.connections.engines import Source
from vega_celery.store.database import Database
from vega_celery.store.flow.lines import stripe_of_queue
from vega_celery.store.unit_of_work import Effects, UnitOfWork

T = TypeVar("T")

logger = logging.getLogger("vega_celery")

UPKEEP_THREAD = "vega-upkeep"
_LONGEST_PAUSE = 0.11  # SQLite sleeps at most 0.1 s between two tries for its lock

_freed_while_sending: ContextVar[set[str] | None] = ContextVar("vega_freed", default=None)
_pinned: ContextVar[tuple[Runtime, Mode] | None] = ContextVar("vega_mode", default=None)


class Runtime:
    """What one app needs at run time: its settings, its store, its broker and its mode."""

    _instances: ClassVar[weakref.WeakValueDictionary[int, Runtime]] = weakref.WeakValueDictionary()
    _numbers = count()

    def __init__(
        self, app: Celery[Any], source: Source | None, chooser: Callable[[Runtime], Callable[[], Mode]]
    ) -> None:
        """`chooser` makes the function that says which mode this runtime is in."""
        self.app = app
        self.source = source
        self.broker = Broker(app)
        self.task_names = TaskNames(app)
        self.has_broker = True  # False in the `vega` command when it is given no app
        self.is_live_worker = False  # a worker that started with eager mode off
        self.leave_to_upkeep: Callable[[dict[str, int]], object] = lambda trees: None
        self._database: Database | None = None
        self._django_database_name: list[Any] | None = None  # set if the store is in Django's database
        self._choose_mode = chooser(self)
        self._instances[next(self._numbers)] = self

    @classmethod
    def all(cls) -> list[Runtime]:
        """The runtimes that are still their apps' current runtime, newest first."""
        newest_first = reversed(list(cls._instances.values()))
        return [runtime for runtime in newest_first if runtime.app.vega.runtime is runtime]  # type: ignore[attr-defined]

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(self.app)

    @cached_property
    def accept(self) -> set[str]:
        """The content types that the app's `accept_content` allows."""
        return set(prepare_accept_content(self.app.conf.accept_content) or ())

    @cached_property
    def replies_by_message(self) -> bool:
        """Whether the result backend is `rpc://`, which sends each result to its caller as a message."""
        return isinstance(self.app.backend, RPCBackend)

    @property
    def reports_events(self) -> bool:
        return bool(self.app.conf.worker_send_task_events or self.app.conf.task_send_sent_event)

    @property
    def mode(self) -> Mode:
        pinned = _pinned.get()
        return pinned[1] if pinned is not None and pinned[0] is self else self._choose_mode()

    def in_one_mode(self, call: Callable[..., T], *args: Any) -> T:
        """Chooses the mode once for all of a call, since Celery's settings are slow to read.

        A mode that runs bodies in place is chosen each time, since a body may change the settings.
        """
        mode = self.mode
        token = _pinned.set((self, mode) if mode.publishes else None)
        try:
            return call(*args)
        finally:
            _pinned.reset(token)

    @property
    def database(self) -> Database:
        """The store of the current mode."""
        return self.mode.database

    @property
    def configured_database(self) -> Database:
        """The store that the settings name, opened on first use."""
        if self._database is None or (self._django_database_name and self._django_has_switched_database()):
            self._database = self._open()
        return self._database

    @cached_property
    def temporary_database(self) -> Database:
        return temporary.temporary_database(self)

    def close(self) -> None:
        self.broker.close()
        if self._database is not None:
            self._database.close()

    def apply(
        self, change: Callable[[UnitOfWork], T], stripes: Iterable[int] = (), producer: Producer | None = None
    ) -> T:
        """Commits `change` through the settle step, calls `follow_up`, and returns what `change` returned."""
        database = self.database
        django_link.refuse_to_wait_for_own_lock(database)
        self.task_names.store(database)
        result, effects = self.commit(change, stripes)
        self.follow_up(effects, producer)
        return result

    def commit(self, change: Callable[[UnitOfWork], T], stripes: Iterable[int]) -> tuple[T, Effects]:
        """The first half of `apply`, for a caller that calls `follow_up` later."""
        mode = self.mode
        return step.apply(mode.database, change, stripes, mode.publishes)

    def follow_up(self, effects: Effects, producer: Producer | None = None) -> None:
        """Sends a commit's messages and reports, releases what it has made room for, and does its deferred jobs.

        The change is committed, so nothing here may fail the caller. Upkeep does whatever is left undone.
        """
        self._after_commit(effects, producer)
        if effects.trees and is_upkeep():
            self.leave_to_upkeep(effects.trees)
        elif effects.trees:
            self._finish_deferred_jobs(effects.trees)

    def go_on(self, root_id: str, stripe: int, alone: bool = False) -> dict[str, int]:
        """Runs one transaction of a tree's deferred jobs. Returns the trees that have more: stripes, by root id."""
        began = time.monotonic()
        _, effects = self.commit(partial(deferred_jobs.go_on, root_id=root_id, stripe=stripe, alone=alone), [stripe])
        committed = time.monotonic()
        self._after_commit(effects, None)
        if effects.trees and not self.database.is_postgres and not self.database.is_temporary:
            # SQLite's other writers do not queue: they sleep and try again. This pause lets them find the lock free.
            pause = min(committed - began, _LONGEST_PAUSE)
            time.sleep(max(0.0, committed + pause - time.monotonic()))
        return effects.trees

    def release(self, queue: str, leads: bool = False) -> Outcome:
        """Runs one transaction that releases tasks which flow control holds back, and sends their messages."""
        outcome, effects = self.commit(partial(releasing.release, queue=queue, leads=leads), [stripe_of_queue(queue)])
        freed: set[str] = set()
        token = _freed_while_sending.set(freed)
        try:
            self.mode.after_commit(effects, None)
        finally:
            _freed_while_sending.reset(token)
        return Outcome.CUT_SHORT if queue in freed else outcome

    def release_all(self, queue: str, seconds: float = 0) -> None:
        """Releases once, and again for that long if there may be more. Upkeep does the rest, also after an error."""
        until = time.monotonic() + seconds
        try:
            while self.release(queue) is Outcome.CUT_SHORT and time.monotonic() < until:
                pass
        except Exception as error:
            time_limits.reraise(error)
            logger.warning("The tasks held back in queue %s are left to the workers' upkeep: %r", queue, error)

    def _after_commit(self, effects: Effects, producer: Producer | None) -> None:
        self.mode.after_commit(effects, producer)
        if (freed := _freed_while_sending.get()) is not None:
            freed |= effects.queues  # a line of expired tasks would otherwise exhaust the stack
            return
        for queue in effects.queues:
            self.release_all(queue)

    @stopwatch.paused
    def _finish_deferred_jobs(self, trees: dict[str, int]) -> None:
        while trees:
            root_id = next(iter(trees))
            try:
                trees |= self.go_on(root_id, trees.pop(root_id))
            except Exception as error:
                time_limits.reraise(error)
                logger.warning("The rest of the work in tree %s is left to the workers' upkeep: %r", root_id, error)

    def _django_has_switched_database(self) -> bool:
        """Django's test runner changes the name of the database when it takes over."""
        return self._django_database_name != _database_name(django_link.default_connection())

    def _open(self) -> Database:
        source = self.source or configured_database(self.app)
        settings = self.settings
        if source is None and (django := django_link.default_connection()) is not None:
            self._django_database_name = _database_name(django)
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


def _database_name(django_connection: Any) -> list[Any]:
    """The name is wrapped in a list, so that the result is true even if the name is empty."""
    return [django_connection.settings_dict["NAME"]]


def is_upkeep() -> bool:
    """Whether this is upkeep's thread.

    That thread leaves reports to another thread, so that a result backend cannot hold up the timers.
    """
    return threading.current_thread().name == UPKEEP_THREAD


def runtime_of(app: Celery[Any]) -> Runtime:
    vega = getattr(app, "vega", None)
    if vega is None:
        raise SetupError(f"{app!r} has no Vega: create one with Vega(app)")
    runtime: Runtime = vega.runtime
    return runtime
