"""Makes the reports that are owed to Celery, and decides what happens when a report fails.

A report is Celery's side of a task's end: the result backend, events, links, the rest of a chain, and a chord's count.
It is owed from the commit that ends the task until the row is marked, so a crash repeats a report and never loses it.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from celery import states
from celery.app.task import Context
from celery.backends.base import Backend, DisabledBackend

from vega_celery.lifecycle.errors import VegaError
from vega_celery.lifecycle.states import State
from vega_celery.runtime import ambient, setbacks, time_limits, wakeups
from vega_celery.runtime.broker import messages
from vega_celery.runtime.celery_results import continuations, outcomes, signatures
from vega_celery.runtime.celery_results import errors as report_errors
from vega_celery.runtime.celery_results.backends import has_backend
from vega_celery.runtime.core import Runtime
from vega_celery.store import reports
from vega_celery.store import setbacks as stored_setbacks
from vega_celery.store.agenda import REPORT
from vega_celery.store.reads import task_reads
from vega_celery.store.sql import BATCH
from vega_celery.store.unit_of_work import Effects

logger = logging.getLogger("vega_celery")


def is_needed(runtime: Runtime, owner: Any, ignores_result: bool = False) -> bool:
    """Whether the end of a call is reported even if it has no canvas. `owner` is its task, or for a join, the app."""
    if runtime.reports_events:
        return True
    return has_backend(owner) and (not ignores_result or bool(owner.store_errors_even_if_ignored))


def report(runtime: Runtime, ids: list[str]) -> None:
    """Makes the reports of rows that this process has taken with `reports.take`."""
    report_rows(runtime, task_reads.for_report(runtime.database, ids), is_first_try=True)


def report_rows(
    runtime: Runtime,
    rows: Sequence[task_reads.Found],
    may_go_on: Callable[[], bool] = lambda: True,
    is_first_try: bool = False,
) -> None:
    """Makes each row's report, for as long as `may_go_on` allows.

    A report that meets an outage, or that is not reached, is due again a lease after it was taken.
    """
    database = runtime.database
    done = []  # rows without a canvas, which are marked together at the end
    earlier = {} if is_first_try else stored_setbacks.read(database, REPORT, [row.id for row in rows])
    try:
        for row in rows:
            if not may_go_on():
                return
            is_last_try = earlier.get(row.id, stored_setbacks.Setback()).failures + 1 >= setbacks.MOST_FAILURES
            if not _try_report(runtime, row, is_last_try):
                continue
            if row.canvas is None:
                done.append(row.id)
            else:
                reports.mark_made(database, [row.id])
            if row.id in earlier:
                stored_setbacks.clear(database, REPORT, [row.id])
    finally:
        if done:
            reports.mark_made(database, done)


def backend_needed(runtime: Runtime, row: task_reads.Found) -> Hashable:
    """A key that is equal for rows whose reports need the same result backend. None if the report needs none."""
    try:
        task = runtime.app.tasks.get(row.name)
        backend = runtime.mode.backend_to_report_to(task)
        canvas = messages.load_canvas(row.known_as or row.id, row.canvas, runtime.accept)
        uses_backend = row.keeps_result and not canvas.get("ignore_result")
        if row.state == State.SUCCESS:
            # Celery subscribes to the result of each step that it sends.
            steps = signatures.leaves([*canvas.get("link", ()), *canvas.get("chain", ())[-1:]])
            uses_backend |= not all(_ignores_result(runtime, step) for step in steps)
        else:
            has_steps_to_fail = bool(canvas.get("chain") or canvas.get("link_error"))
            uses_backend |= has_steps_to_fail or bool(task and task.store_errors_even_if_ignored)
        if isinstance(backend, DisabledBackend) or not (uses_backend or canvas.get("chord")):
            return None
        return "" if backend is runtime.app.backend else row.name
    except Exception:
        return ""  # the report itself will meet the same error, and deal with it


def _ignores_result(runtime: Runtime, step: dict[str, Any]) -> bool:
    task = runtime.app.tasks.get(step["task"])
    return bool(step["options"].get("ignore_result", task is not None and task.ignore_result))


def _try_report(runtime: Runtime, row: task_reads.Found, is_last_try: bool) -> bool:
    """Tries the row's report once. Returns True if the report is no longer owed: it was made, or given up."""
    backend = request = None
    try:
        backend = runtime.mode.backend_to_report_to(runtime.app.tasks.get(row.name))
        canvas, after = outcomes.canvas_of(runtime, row)
        request = outcomes.request_for(runtime, row, canvas, after)
        outcomes.pass_on(runtime, row, canvas, request, after, is_last_try)
    except Exception as error:
        time_limits.reraise(error)
        is_hopeless = isinstance(error, report_errors.WILL_NEVER_WORK)
        if runtime.mode.gives_up_report(row.id, error, is_hopeless):
            return True
        if backend is None or report_errors.is_outage(error, backend):
            logger.warning("The end of task %s waits to be passed on to Celery: %r", row.id, error)
            return False
        is_last = is_hopeless or is_last_try
        if is_last:
            _fail_what_waits(runtime, row, backend, request, error)
        pause = setbacks.count(runtime, REPORT, row.id, error, end=lambda *_: None, is_last=is_last)
        if not is_last and pause is not None:
            reports.put_off(runtime.database, row.id, pause)
            return False
    return True


def _fail_what_waits(
    runtime: Runtime, row: task_reads.Found, backend: Backend, request: Context | None, cause: Exception
) -> None:
    """Fails the links, chain and chord that are still on the request, and a result that was never stored."""
    task_id = row.known_as or row.id
    error = VegaError(f"the end of task {task_id} could not be passed on: {cause!r}"[:1000])

    def fail_result() -> None:
        is_stored = row.known_as is None and row.keeps_result and not isinstance(backend, DisabledBackend)
        if is_stored and (runtime.replies_by_message or backend.get_state(task_id) not in states.READY_STATES):
            backend.store_result(task_id, error, states.FAILURE, request=request)

    jobs: list[Callable[[], object]] = [fail_result]
    if request is not None:
        links = signatures.with_fixed_ids(request.callbacks, row.run or row.id, "link") or []
        # A link counts as a chain of one step. Celery keeps a chain in reverse, so the next step is the last item.
        chains: list[Any] = [[link] for link in links] if row.state == State.SUCCESS else []
        if request.chain:
            chains.append(request.chain)
        for chain in chains:
            jobs.append(partial(continuations.fail_unstarted, runtime, backend, request, chain[-1], chain[:-1], error))
        if request.chord:
            jobs.append(partial(backend.on_chord_part_return, request, states.FAILURE, error))
        if row.state != State.SUCCESS:
            jobs.append(partial(outcomes.end_replacement, runtime.app, request, error))
    for job in jobs:
        try:
            predecessor = None
            if request is not None:
                _, predecessor = outcomes.canvas_of(runtime, row)
            with ambient.outside_any_task(row.parent_id, predecessor):
                job()
        except Exception as failed:
            if report_errors.is_outage(failed, backend):
                raise
            logger.exception("What waits for task %s cannot be failed", row.id)


def report_or_hand_over(runtime: Runtime, effects: Effects) -> None:
    """After a commit, makes the reports of rows that have no canvas, and leaves the others to a worker.

    This thread may be serving another customer, so a canvas is left to a worker's own thread. The exception is a task
    that the running task replaces: in Celery too, the replacement starts what follows the replaced task.
    """
    database = runtime.database
    replacing = ambient.current().replacing
    replaced: list[str] = []
    if replacing is not None:
        child_id = replacing.task_id
        while len(replaced) < replacing.nesting and (parent_id := effects.followers.get(child_id or "")):
            replaced.append(parent_id)
            child_id = parent_id
    taken = reports.take(database, replaced) if replaced else []
    taken += reports.take(database, effects.reports[:BATCH], with_canvas=False)
    if len(taken) < len(effects.reports):
        wakeups.wake(wakeups.REPORTS)
    if taken:
        report(runtime, taken)


def forget(runtime: Runtime, tasks: list[tuple[str, str]]) -> None:
    """Removes results from the result backend. Each task is given as its name and its id."""
    for name, task_id in tasks:
        owner = runtime.app.tasks.get(name) or runtime.app
        try:
            if has_backend(owner):
                owner.backend.forget(task_id)
        except Exception as error:
            time_limits.reraise(error)
            logger.warning("The result backend could not forget task %s: %r", task_id, error)
