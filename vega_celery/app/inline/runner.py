"""Plays broker and worker in the caller's process. Claims and settles are those of a real worker."""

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
from vega_celery.runtime.tracked import is_tracked
from vega_celery.settle import attempts, cancelling, forgetting, timers
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import forgotten, outbox, reports, temporary
from vega_celery.store.claims import Claimant
from vega_celery.store.database import Database
from vega_celery.store.outbox import StoredMessage
from vega_celery.store.reads import task_reads
from vega_celery.store.unit_of_work import UnitOfWork
from vega_celery.worker import claiming
from vega_celery.worker.running import TracedAttempt

_DEEPEST = 20
_depth = ContextVar("vega_drains", default=0)
# By root: the thread that is running that tree, or None once its call has returned.
_runners: "WeakKeyDictionary[Database, dict[str, int | None]]" = WeakKeyDictionary()


class _InlineAttempt(TracedAttempt):
    """It has no time limit of its own, and leaves nothing for a background thread to write."""

    is_in_a_pool = False


def run_eagerly(runtime: Runtime, task_id: str | None) -> None:
    """Runs what a call has made due, on the caller's thread, since only that sees the caller's transaction."""
    database, me = runtime.database, threading.get_ident()
    runners = _runners.setdefault(database, {})
    found = next(iter(task_reads.tasks_by_id(database, [task_id] if task_id else [])), None)
    root_id, since = found and found.root_id, 0
    if _depth.get() > _DEEPEST:
        # The drain that this call is in runs it, so a long line of calls does not exhaust the stack.
        runners.setdefault(root_id or "", None)
        return
    if _depth.get():
        # Only the new task and what comes after it, so that siblings do not nest.
        since = found.seq if found else task_reads.newest_seq(database) + 1

    def is_mine(row: task_reads.Found) -> bool:
        # A root that is not listed was just written by another thread, which is about to run it.
        return row.root_id == root_id or runners.get(row.root_id, 0) in (None, me)

    is_taken = runners.get(root_id or "") is not None
    if root_id and not is_taken:
        runners[root_id] = me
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
    first, ran = runtimes[0], 0
    database = first.database
    with _as_in_a_worker():
        while True:
            if due := [row.id for row in filter(wanted, temporary.timers(database, since, skips_countdowns))]:
                first.apply(partial(timers.wake, ids=due, early=True))
            elif owed := list(filter(wanted, temporary.reports(database, since))):
                for row in owed:
                    _report(_serving(runtimes, row.name), row.id)
            elif unsent := list(filter(wanted, temporary.unsent(database, since))):
                for row in unsent:
                    for letter in outbox.take_unsent(database, [row.id]):
                        ran += _deliver(_serving(runtimes, row.name), letter, aged(row.seq))
            else:
                if ran and (ids := forgotten.due(database, float("inf"))):
                    first.apply(partial(forgetting.look_again, ids=ids))
                return ran


@contextmanager
def _as_in_a_worker() -> Iterator[None]:
    """The caller's event loop is blocked meanwhile. It is hidden, so that an `async def` body can have its own."""
    token, loop = _depth.set(_depth.get() + 1), asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        with ambient.outside_any_task(None):
            yield
    finally:
        _depth.reset(token)
        if loop is not None:
            asyncio._set_running_loop(loop)
            asyncio.set_event_loop(loop)


def _serving(runtimes: Sequence[Runtime], name: str) -> Runtime:
    return next((it for it in runtimes if is_tracked(it.app.tasks.get(name))), runtimes[0])


def _report(runtime: Runtime, task_id: str) -> None:
    """Tried once, here and after a run: a second try would fall into some later, unrelated call."""
    try:
        reporter.report(runtime, reports.take(runtime.database, [task_id]))
    finally:
        reports.mark_made(runtime.database, [task_id])


def _deliver(runtime: Runtime, letter: StoredMessage, aged: float) -> bool:
    """False if the message is dropped."""
    task, error = runtime.app.tasks.get(letter.name), None
    try:
        if not is_tracked(task):
            raise NotRegistered(letter.name)
        message = messages.for_row(runtime.app, runtime.database.id, letter, runtime.accept)
    except Exception as unreadable:
        error = codec.encode_error(unreadable, "json")
    if error is not None or message.options.get("expiration", float("inf")) <= aged:
        runtime.apply(lambda work: cancelling.drop(work, letter.id, letter.epoch, error))
        return False
    try:
        _run(runtime, task, letter, message)
    except BaseException as escaped:
        # No worker will recover it, and it may hold a key.
        runtime.apply(partial(_fail, task_id=letter.id, error=codec.encode_error(escaped, "json")))
        raise
    if letter.canvas is not None:
        temporary.give_up_report(runtime.database, letter.id)
    return True


def _run(runtime: Runtime, task: Any, letter: StoredMessage, message: messages.Message) -> None:
    args, kwargs, embedded = message.body
    hostname = socket.gethostname()
    request: dict[str, Any] = {**message.headers, **embedded}
    request["hostname"] = hostname
    request["delivery_info"] = {
        "is_eager": True,
        "exchange": "",
        "routing_key": letter.queue,
        "priority": letter.priority,
    }
    request["properties"] = {
        claiming.CLAIMANT: Claimant(new_id(), "inline", hostname),
        messages.SERIALIZER: message.options.get("serializer"),
    }
    tracer = claiming.Tracer(task, build_tracer(task.name, task, eager=True, app=runtime.app), _InlineAttempt)
    with celery_private.as_in_worker_task():
        tracer(letter.id, args, kwargs, request)


def _fail(work: UnitOfWork, task_id: str, error: bytes) -> None:
    row = work.find(task_id)
    if row is not None and row.live_epoch is not None:
        attempts.settle(work, task_id, row.live_epoch, Ending(How.RAISED, error))
