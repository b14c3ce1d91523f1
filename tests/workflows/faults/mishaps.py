"""Workers' preludes that strike each run once, at the point that ends its name, such as "charge, before step".

A point is a side and a write. The sides are "before", "during" (in the transaction, with the commit still to come),
"committed" (with its messages still to be sent) and "after". A write is a kind of recorded call, or one of:
"beginning" (of a step with an undo), "promise" (its row), "carry-over", "reuse" (of a carried call), "park", "retry",
"end" (of the workflow) and "end of NAME" (of another task of the run).
"""

import os
import signal
import sqlite3
import threading
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from unittest import mock

import psycopg
from sqlalchemy.exc import OperationalError

from tests.support import current, faults, probe, until
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.workflows.workflow import Workflow
from vega_celery.settle.attempts import How
from vega_celery.store import outbox, shortcuts
from vega_celery.worker.running import TracedAttempt

_run = ContextVar("run", default=None)  # its name, and the claim of the task that is running
_write = ContextVar("write", default=None)


def dying():
    _install(lambda: os.kill(os.getpid(), signal.SIGKILL))


def stalling(gate):
    """The thread stands still until the gate is released."""
    released = threading.Event()
    threading.Thread(target=lambda: (probe.hold(gate, heed=False), released.set()), daemon=True).start()
    _install(released.wait)


def losing_connections():
    """The write fails as in an outage. If it was "committed", only its reply was lost."""

    def lose():
        if current.site.is_postgres:
            raise OperationalError("COMMIT", None, psycopg.OperationalError("server closed the connection"))
        raise OperationalError("COMMIT", None, sqlite3.OperationalError("disk I/O error"))

    _install(lose)


def struck(run):
    return bool(probe.notes(f"mishap {run}"))


def arm_again(run):
    (current.site.folder / "probe" / f"note-mishap {run}").unlink()


def stalling_worker(site, runs, gate="stall"):
    """Starts a worker with a thread for each of the runs to stall in."""
    return site.start_worker(pool="threads", concurrency=len(runs) + 4, prelude=partial(stalling, gate))


def all_stalled(site, runs):
    """Waits until each run has stalled, and nothing else is under way."""
    claims = [probe.noted(f"mishap {run}")[0] for run in runs]
    active = "SELECT id, state, live_epoch FROM vega_tasks WHERE state IN ('queued', 'running') OR wake_at > 0"

    def busy():
        return [it for it in site.sql(active) if [it.id, it.live_epoch] not in claims]

    until(lambda: not busy(), busy)


def _install(strike):
    faults.instrument()

    def reach(side):
        run, claim = _run.get() or ("", None)
        if run.endswith(f", {side} {_write.get()}") and not struck(run):
            probe.note(f"mishap {run}", [claim.id, claim.epoch])
            strike()

    def trace(original, attempt, tracer, args, kwargs, request):
        with _set(_run, (kwargs.get("run", ""), attempt.claim)):
            return original(attempt, tracer, args, kwargs, request)

    def as_write(name_of):
        def write(original, *args, **options):
            with _set(_write, name_of(*args)):
                reach("before")
                result = original(*args, **options)
                reach("after")
                return result

        return write

    def collect(original, work):
        original(work)
        work.flush()
        reach("during")

    def commit(original, *args, **options):
        if result := original(*args, **options):
            reach("committed")
        return result

    _wrap(TracedAttempt, "trace", trace)
    _wrap(TracedAttempt, "commit", as_write(_name_of_ending))
    _wrap(Workflow, "write", as_write(lambda _, opened, call, *rest: _name_of_call(call)))
    _wrap(Workflow, "change", as_write(lambda _, opened, *rest: _name_of_call(opened.call)))
    _wrap(Workflow, "_write_promises", as_write(lambda workflow: "promise" if workflow._promises else None))
    _wrap(Workflow, "_read_record", as_write(lambda workflow: "carry-over" if _carries_over(workflow.claim) else None))
    _wrap(outbox, "collect", collect)
    _wrap(Runtime, "commit", commit)
    _wrap(shortcuts, "record", commit)
    _wrap(shortcuts, "succeed", commit)


def _name_of_call(call):
    if call.source is not None:
        return "reuse"
    return "beginning" if call.kind == "step" and not call.is_answered else call.kind


def _name_of_ending(attempt, ending):
    if not attempt.task.vega_options.is_workflow:
        return f"end of {attempt.task.name.rpartition('.')[2]}"
    return {How.PARKS: "park", How.RETRIES: "retry"}.get(ending.how, "end")


def _carries_over(claim):
    return claim.calls is None and (claim.retries or claim.origin_id)


def _wrap(owner, name, wrapper):
    original = getattr(owner, name)
    mock.patch.object(owner, name, lambda *args, **options: wrapper(original, *args, **options)).start()


@contextmanager
def _set(variable, value):
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
