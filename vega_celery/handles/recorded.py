"""What a handle does in a workflow's body, where each of its answers is recorded."""

import json
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from vega_celery.lifecycle import values
from vega_celery.lifecycle.columns import DEFAULTS
from vega_celery.lifecycle.states import FINAL
from vega_celery.lifecycle.workflows import Call, CallKind
from vega_celery.runtime import checks
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.workflows import waiting
from vega_celery.runtime.workflows.record import Asked
from vega_celery.runtime.workflows.workflow import Workflow
from vega_celery.store.reads import task_reads
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def wait(workflow: Workflow, task_id: str, timeout: float | timedelta | None) -> Call:
    return waiting.wait(workflow, task_id, workflow.name_of(task_id), timeout)


def value_of(workflow: Workflow, wait: Call, propagate: bool) -> Any:
    """Without `propagate` the task's error is returned. A timeout is raised all the same."""
    if wait.saw_failure and not propagate:
        return workflow.error_of(wait)
    return workflow.answer(wait)


def look(workflow: Workflow, task_id: str) -> Any:
    """The task's row, with its state log, as it was when the body first came here. None if it had none."""

    def read() -> dict[str, Any] | None:
        database = workflow.runtime.database
        for found in task_reads.tasks_by_id(database, [task_id] if checks.is_storable(task_id) else []):
            return {**found._asdict(), "states": task_reads.states(database, task_id) if found.attempt else None}
        return None

    with workflow.calling(_asked(workflow, CallKind.LOOK, "a look at", task_id)) as opened:
        if opened.is_due:
            row = through_outage(read)
            call = opened.call.answered(json.dumps(row, default=values.to_json_field).encode())
            if row is not None:
                opened.call = call._replace(target=task_id, saw=row["state"] if row["state"] in FINAL else None)
                workflow.change(opened, None)  # which also keeps the task from being pruned
            else:
                workflow.write(opened, call)
    stored = _value(workflow, opened.call)
    if stored is None:
        return None
    # A column that a later release has added has its default.
    return SimpleNamespace(**DEFAULTS | {name: values.from_json_field(value) for name, value in stored.items()})


def act(workflow: Workflow, what: str, task_id: str, change: Callable[[UnitOfWork], Any], stops: bool = False) -> Any:
    """Commits a change to the task, once, and gives what the change returned. With `stops`, it is a cancel."""

    def make(work: UnitOfWork, _: Row, call: Call) -> Call:
        call = call.answered(values.to_json(change(work)))
        verdict = work.row(task_id).verdict if stops else None
        return call._replace(saw=None if verdict is None else verdict.value)

    with workflow.calling(_asked(workflow, CallKind.ACT, f"{what}() of", task_id), task_id) as opened:
        if opened.is_due:
            workflow.change(opened, make)
    return _value(workflow, opened.call)


def _asked(workflow: Workflow, kind: CallKind, what: str, task_id: str) -> Asked:
    digest = workflow.digests.of(what, workflow.digests.of_task(task_id))
    return Asked(kind.value, f"{what} {workflow.name_of(task_id)}", digest)


def _value(workflow: Workflow, call: Call) -> Any:
    if call.has_error:
        raise workflow.error_of(call)
    return json.loads(call.value or b"null")
