"""`Vega`, which an application creates once for its Celery app, and through which it reaches most features."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from celery import Celery

from vega_celery.app import bootsteps, celery_hooks, decorators, spawning, tracking
from vega_celery.app.inline import modes
from vega_celery.app.typing import Decorator
from vega_celery.calls import blocks, bulk, finding, pausing, promises, replacing
from vega_celery.calls.drafting import task_id_of
from vega_celery.calls.finding import ErrorGroup, Filters
from vega_celery.calls.joins import methods as join_methods
from vega_celery.calls.joins.call import JoinCall
from vega_celery.calls.joins.methods import JoinMethod
from vega_celery.calls.promises import Promise
from vega_celery.calls.transaction_block import TransactionBlock
from vega_celery.handles import recorded, views
from vega_celery.handles.handle import Handle, existing
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.lifecycle.events import Event
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.runtime import ambient, checks, waiting
from vega_celery.runtime.core import Runtime
from vega_celery.settle import cancelling, pruning
from vega_celery.settle.pruning import OnProgress
from vega_celery.store import indexing, invariants
from vega_celery.store.connections import engines
from vega_celery.store.flow import pauses
from vega_celery.store.invariants import Finding
from vega_celery.store.reads import stream, task_reads

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Vega:
    """Tracks a Celery app's tasks in a database. Creating it opens no connection."""

    def __init__(self, app: Celery[Any], database: engines.Source | None = None) -> None:
        if not isinstance(app, Celery):
            raise TypeError(f"Vega takes a Celery app first, not {checks.brief(app)}")
        self.app = app
        source = database if database is None or callable(database) else engines.resolve(database)
        self.runtime = Runtime(app, source, modes.chooser)
        self.wait_all = JoinMethod(self.runtime, join_methods.wait_all)
        self.wait_one = JoinMethod(self.runtime, join_methods.wait_one)
        self.wait_n = JoinMethod(self.runtime, join_methods.wait_n)
        self.map = JoinMethod(self.runtime, join_methods.map)
        self.task: Decorator = partial(self._task, False)
        """`app.task` for a tracked task, with options such as `key`, `throttle`, `fair_key` and `max_recoveries`."""
        self.workflow: Decorator = partial(self._task, True)
        """`vega.task` for a body that may wait. It is replayed from its record each time that it goes on."""
        is_first = not hasattr(app, "vega")
        app.vega = self  # type: ignore[attr-defined]
        spawning.travel_with(self, made_in=sys._getframe(1).f_globals.get("__name__"))
        if is_first:
            celery_hooks.install(app)
            tracking.watch_registry(app)
            bootsteps.install(app)
            replacing.register(app, self.task)

    def _task(self, is_workflow: bool, function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        def decorate(function: Callable[..., Any]) -> Any:
            body, prepared = decorators.prepare(function, options, self.app, is_workflow)
            return self.app.task(**{"shared": False, **prepared})(body)

        return decorate if function is None else decorate(function)

    def open_join(self, then: Any = None, **options: Any) -> AbstractContextManager[blocks.OpenJoin]:
        """A `wait_all` that takes branches, through `add`, until its block ends."""
        return blocks.open_join(self.runtime, then, options)

    def start_join(self, call: JoinCall, fed: tuple[Any, ...]) -> Handle[Any]:
        """Starts the join that a `JoinSignature` describes."""
        return join_methods.start(self.runtime, call, fed)

    def scope(self, label: str | None = None, **options: Any) -> AbstractContextManager[blocks.Scope]:
        """Puts the tasks started in the block under one handle, which cancels them all."""
        return blocks.scope(self.runtime, {"label": label, **options})

    def transaction(self, session_or_connection: Any = None) -> TransactionBlock:
        """Tasks started in the block are written in the caller's transaction, and run only if it commits.

        For an `AsyncSession` or an `AsyncConnection`, write `async with`.
        """
        return TransactionBlock(self.runtime, session_or_connection)

    def handle(self, task_id: str) -> Handle[Any]:
        """The handle of a stored task. Raises `UnknownTask` if there is none with this id."""
        if isinstance(task_id, str) and not (task_id and checks.is_storable(task_id)):
            raise UnknownTask(task_id)
        task_id = task_id_of("handle", task_id)
        workflow = ambient.recorder(self.runtime)
        found = (
            task_reads.standing(self.runtime.database, task_id)
            if workflow is None
            else recorded.look(workflow, task_id)
        )
        if found is None:
            raise UnknownTask(task_id)
        return Promise(task_id, app=self.app) if found.name == Placeholder.PROMISE else existing(self.runtime, task_id)

    def promise(self, name: str) -> Promise:
        """The handle of a value that comes from outside. Every process gets the same promise for a name."""
        return promises.named(self.runtime, name)

    def find(self, *, limit: int | None = 100, **filters: Unpack[Filters]) -> list[Snapshot]:
        """Snapshots of the tasks that match, newest first. `limit=None` gives all."""
        limit = None if limit is None else checks.count("limit", limit)
        return finding.find(self.runtime, finding.filter_of(filters), limit)

    def count(self, **filters: Unpack[Filters]) -> int:
        return finding.search(self.runtime, finding.filter_of(filters)).total

    def errors(self, **filters: Unpack[Filters]) -> list[ErrorGroup]:
        """The failures that match, grouped by task name, error type and place. The group seen last comes first."""
        return finding.errors(self.runtime, finding.filter_of(filters))[0]

    def resume(
        self, *, dry_run: bool = False, on_progress: bulk.OnProgress | None = None, **filters: Unpack[Filters]
    ) -> bulk.Tally:
        """Resumes each match once, from the top of its unbroken line of failed ancestors."""
        sweep = bulk.Resumes(self.runtime, finding.filter_of(filters))
        return (sweep.preview if dry_run else sweep.act)(on_progress=on_progress).tally

    def cancel(
        self, *, dry_run: bool = False, on_progress: bulk.OnProgress | None = None, **filters: Unpack[Filters]
    ) -> bulk.Tally:
        """Cancels each match that has not stopped, with all below it. Compensations and clean-up are skipped."""
        sweep = bulk.Cancels(self.runtime, finding.filter_of(filters))
        return (sweep.preview if dry_run else sweep.act)(on_progress=on_progress).tally

    def subscribe(self, cursor: str | None = None, *, follow: bool = True) -> Iterator[Event]:
        """Every task's events, from the first or from after an event's `cursor`, and with `follow` for ever."""
        reader = stream.Reader(
            self.runtime.database, stream.Cursor() if cursor is None else stream.Cursor.parse(cursor)
        )

        def events() -> Iterator[Event]:
            pauses = waiting.pauses()
            while True:
                before = reader.cursor.last
                for row in reader.read():
                    yield views.event(row, str(reader.cursor))
                if not follow:
                    return
                if reader.cursor.last != before:
                    pauses = waiting.pauses()  # there were events, so the pauses begin again with the shortest
                time.sleep(next(pauses))

        return events()

    def clear(self, queue: str) -> int:
        """Cancels every task of the queue that has not started, and returns how many."""
        ambient.refuse_in_workflow("vega.clear", "call it with ctx.step")
        database = self.runtime.database
        queue = checks.identifier("queue", queue)
        cleared = 0
        after = 0
        until = task_reads.newest_seq(database)
        while rows := task_reads.waiting_in(database, queue, after, until):
            ids = [row.id for row in rows]
            after = rows[-1].seq
            cleared += self.runtime.apply(partial(cancelling.clear, ids=ids, queue=queue), [row.stripe for row in rows])
        self.runtime.mode.after_call()
        return cleared

    def pause(self, queue: str) -> bool:
        """Once this has returned, no task of the queue begins, on any worker. False if it was paused already."""
        return pausing.pause(self.runtime, queue)

    def unpause(self, queue: str) -> bool:
        """Lets the queue's tasks begin again. False if it was not paused."""
        return pausing.unpause(self.runtime, queue)

    def paused(self) -> list[str]:
        """The names of the paused queues."""
        ambient.refuse_in_workflow("vega.paused", "call it with ctx.step")
        return list(pauses.since(self.runtime.database))

    def prune(self, older_than: float | timedelta, dry_run: bool = False, on_progress: OnProgress | None = None) -> int:
        """Deletes tasks that ended that long ago and that nothing needs. Returns how many.

        `on_progress(looked_at, of_about, deleted)` is called after each batch.
        """
        return pruning.prune(self.runtime.database, checks.seconds("older_than", older_than), dry_run, on_progress)

    def check(self) -> list[Finding]:
        """Every broken invariant. A healthy store has none."""
        return invariants.check(self.runtime.database)

    def migrate(self) -> None:
        """Creates or upgrades the tables, whatever `vega_auto_migrate` says."""
        self.runtime.database.migrate()
        indexing.finish(self.runtime.database)
