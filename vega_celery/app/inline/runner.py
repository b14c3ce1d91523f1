"""Does the work of broker and worker in the caller's process. It claims and settles rows as a real worker does."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from celery.app.trace import build_tracer
from celery.exceptions import NotRegistered

from vega_celery.lifecycle.drafts import new_id
from vega_celery.runtime import ambient, celery_private, codec
from vega_celery.runtime.broker import messages
from vega_celery.runtime.celery_results import reporter
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.tracked import Tracked, is_tracked
from vega_celery.settle import attempts, cancelling, forgetting, timers
from vega_celery.settle.attempts import Ending, How
from vega_celery.settle.flow.releasing import Outcome
from vega_celery.store import forgotten, outbox, reports, temporary
from vega_celery.store.claims import Claimant
from vega_celery.store.database import Database
from vega_celery.store.outbox import StoredMessage
from vega_celery.store.reads import task_reads
from vega_celery.store.unit_of_work import UnitOfWork
from vega_celery.worker import claiming
from vega_celery.worker.running import TracedAttempt

_MAX_NESTED_DRAINS = 20
_depth = ContextVar("vega_drains", default=0)
# By a tree's root id: the thread that is running the tree, or None once the call that started it has returned.
_runners: "WeakKeyDictionary[Database, dict[str, int | None]]" = WeakKeyDictionary()


class _InlineAttempt(TracedAttempt):
    """An attempt outside a pool: it has no time limit, and leaves nothing for a background thread to write."""

    is_in_a_pool = False

    def trace(self, tracer: Callable[..., Any], args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
        traced = super().trace(tracer, args, kwargs, request)
        if self.mismatch is not None:
            raise self.mismatch  # the test must see it, since no operator will
        return traced


def run_eagerly(runtime: Runtime, task_id: str | None) -> None:
    """Runs what a call has made due, on the caller's thread: no other thread sees the caller's transaction."""
    database = runtime.database
    this_thread = threading.get_ident()
    runners = _runners.setdefault(database, {})
    found = next(iter(task_reads.tasks_by_id(database, [task_id] if task_id else [])), None)
    root_id = None if found is None else found.root_id
    since = 0
    workflow = ambient.workflow()
    if _depth.get() > _MAX_NESTED_DRAINS or (workflow is not None and not workflow.is_in_step):
        # The enclosing drain will run the task. So a long line of calls does not exhaust the stack, and a workflow
        # parks and is replayed as it would be on a worker.
        runners.setdefault(root_id or "", None)
        return
    if _depth.get():
        # Only the new task and what comes after it, so that siblings do not nest.
        since = found.seq if found else task_reads.newest_seq(database) + 1

    def is_mine(row: task_reads.Found) -> bool:
        # A root that is not listed was just written by another thread, which is about to run it.
        return row.root_id == root_id or runners.get(row.root_id, 0) in (None, this_thread)

    is_taken = runners.get(root_id or "") is not None
    if root_id and not is_taken:
        runners[root_id] = this_thread
    try:
        drain([runtime], since, skips_countdowns=True, wanted=is_mine)
    finally:
        if root_id and not is_taken:
            runners[root_id] = None


def drain(
    runtimes: Sequence[Runtime],
    since: int = 0,
    skips_countdowns: bool = False,
    wanted: Callable[[task_reads.Found], bool] | None = None,
    aged: Callable[[int], float] = lambda seq: 0,
) -> int:
    """Runs all that is due among the rows from number `since` on, and returns how many bodies ran.

    `aged` gives the seconds that are pretended to have passed since a row was written.
    """
    first = runtimes[0]
    ran = 0
    database = first.database
    with _as_in_a_worker():
        while True:
            if due := [row.id for row in filter(wanted, temporary.timers(database, since, skips_countdowns))]:
                first.apply(partial(timers.wake, ids=due, early=True))
            elif owed := list(filter(wanted, temporary.reports(database, since))):
                for row in owed:
                    _report(_runtime_for(runtimes, row.name), row.id)
            elif unsent := list(filter(wanted, temporary.unsent(database, since))):
                for row in unsent:
                    for stored in outbox.take_unsent(database, [row.id]):
                        ran += _deliver(_runtime_for(runtimes, row.name), stored, aged(row.seq))
            elif not _release(first):
                if ran and (ids := forgotten.due(database, float("inf"))):
                    first.apply(partial(forgetting.look_again, ids=ids))
                return ran


def _release(runtime: Runtime) -> bool:
    """Releases what flow control allows. False if that was nothing."""
    outcomes = [runtime.release(queue) for queue in temporary.holding_queues(runtime.database)]
    return any(outcome is not Outcome.NOTHING_TO_DO for outcome in outcomes)


@contextmanager
def _as_in_a_worker() -> Iterator[None]:
    """Leaves the caller's task, and hides its event loop, which is blocked, so that an async body can have its own."""
    token = _depth.set(_depth.get() + 1)
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        with ambient.outside_any_task(None):
            yield
    finally:
        _depth.reset(token)
        if loop is not None:
            asyncio._set_running_loop(loop)
            asyncio.set_event_loop(loop)


def _runtime_for(runtimes: Sequence[Runtime], name: str) -> Runtime:
    """The first runtime whose app tracks the task, or else the first of all."""
    return next((runtime for runtime in runtimes if is_tracked(runtime.app.tasks.get(name))), runtimes[0])


def _report(runtime: Runtime, task_id: str) -> None:
    """A report is tried only once, here as in `_deliver`: a second try would fall into a later, unrelated call."""
    try:
        reporter.report(runtime, reports.take(runtime.database, [task_id]))
    finally:
        reports.mark_made(runtime.database, [task_id])


def _deliver(runtime: Runtime, stored: StoredMessage, aged: float) -> bool:
    """Runs the message's task. Returns False if it did not run: its message was dropped, or it was held back."""
    task = runtime.app.tasks.get(stored.name)
    error = None
    try:
        if not is_tracked(task):
            raise NotRegistered(stored.name)
        message = messages.for_row(runtime.app, runtime.database.id, stored, runtime.accept)
    except Exception as unreadable:
        error = codec.encode_error(unreadable, "json")
    if error is not None or message.options.get("expiration", float("inf")) <= aged:
        runtime.apply(lambda work: cancelling.drop(work, stored.id, stored.epoch, error))
        return False
    try:
        has_run = _run(runtime, task, stored, message)  # type: ignore[arg-type]
    except BaseException as escaped:
        # No worker will recover the task, and it may hold a key.
        runtime.apply(partial(_fail, task_id=stored.id, error=codec.encode_error(escaped, "json")))
        raise
    if has_run and stored.canvas is not None:
        temporary.give_up_report(runtime.database, stored.id)
    return has_run


def _run(runtime: Runtime, task: Tracked, stored: StoredMessage, message: messages.Message) -> bool:
    args, kwargs, embedded = message.body
    hostname = socket.gethostname()
    request: dict[str, Any] = {**message.headers, **embedded}
    request["hostname"] = hostname
    request["delivery_info"] = {
        "is_eager": True,
        "exchange": "",
        "routing_key": stored.queue,
        "priority": stored.priority,
    }
    request["properties"] = {
        claiming.CLAIMANT: Claimant(new_id(), "inline", hostname),
        messages.SERIALIZER: message.options.get("serializer"),
    }
    celerys_tracer = build_tracer(task.name, task, eager=True, app=runtime.app)
    attempts_made = []

    def once_claimed(*given: Any) -> Any:
        attempts_made.append(stored.id)
        return celerys_tracer(*given)

    tracer = claiming.Tracer(task, once_claimed, _InlineAttempt)
    with celery_private.as_in_worker_task():
        tracer(stored.id, args, kwargs, request)
    return bool(attempts_made)


def _fail(work: UnitOfWork, task_id: str, error: bytes) -> None:
    row = work.find(task_id)
    if row is not None and row.live_epoch is not None:
        attempts.settle(work, task_id, row.live_epoch, Ending(How.RAISED, error))
