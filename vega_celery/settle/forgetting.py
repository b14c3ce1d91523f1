"""Erases a task's value on request, once nothing that is unfinished or can be resumed needs it."""

import json

from vega_celery.lifecycle import search, values
from vega_celery.lifecycle.drafts import Kind, Role
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.settle import promises
from vega_celery.store import forgotten, logs, pruning, rules, workflows
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def forget(work: UnitOfWork, task_id: str) -> None:
    """Erases the task's value now, or leaves the request for upkeep to look at again."""
    row = work.find(task_id)
    if row is not None and row.role == Role.UNDO:
        row.is_received = True
    if row is not None and not _erase(work, row):
        forgotten.add(work, row.id)


def look_again(work: UnitOfWork, ids: list[str]) -> None:
    """Tries again to erase these tasks' values, and puts off the requests that must still wait."""
    waiting = [row.id for row in work.rows(ids).values() if not _erase(work, row)]
    forgotten.put_off(work, waiting)
    forgotten.remove(work, [task_id for task_id in ids if task_id not in waiting])


def _erase(work: UnitOfWork, row: Row) -> bool:
    """Erases the row's value unless it is needed. Returns False if the row must be looked at again.

    A row whose report is owed must be looked at again too, since the report can still write to the result backend.
    """
    if not row.is_final or _is_needed(work, row):
        return False
    if row.state is State.SUCCESS:
        row.result = values.FORGOTTEN
    elif (error := work.blob(row, "error")) is not None:
        record = json.loads(error)
        row.error = values.to_json({"module": record["module"], "type": record["type"], "message": "it was forgotten"})
        row.error_text = search.fold(record["type"])
    if row.retries:
        forgotten.erase_retries(work, row.id)
    row.progress = row.states = None
    logs.forget(work, row)
    promises.receive(row)
    if row.calls is not None and _is_done(work, row):
        workflows.erase_values(work, row)
    if row.known_as is None:
        work.effects.forgets.append((row.name, row.id))
    return row.report_at is None


def _is_needed(work: UnitOfWork, row: Row) -> bool:
    """Whether the row's value may still be read: by its own canvas, a task that waits for it, or an ancestor."""
    if row.report_at is not None and work.blob(row, "canvas") is not None:
        return True
    receiver_ids = [
        wait.waiter_id
        for wait in pruning.waits_on(work, [row.id])
        if wait.kind in (WaitKind.FEED, WaitKind.RESULT, WaitKind.BRANCH, WaitKind.USES)
    ]
    receivers = work.rows(receiver_ids).values()
    if not all(_is_done(work, receiver) or _has_compensated(receiver, row) for receiver in receivers):
        return True
    # A body that runs again finds its earlier children, also those in its scopes and joins.
    parent = work.find(row.parent_id)
    if parent is not None and _has_compensated(parent, row):
        return False
    while parent is not None and _is_done(work, parent):
        parent = None if parent.kind == Kind.TASK else work.find(parent.parent_id)
    return parent is not None


def _has_compensated(join: Row, branch: Row) -> bool:
    """Whether the join has handed the branch's result to its compensation. A resume never reuses such a result."""
    return branch.spent and join.is_final and not join.compensates


def _is_done(work: UnitOfWork, row: Row) -> bool:
    """Whether the task will never run again: it succeeded, or its latest resumed run did."""
    while row.state is not State.SUCCESS and (resumed := work.find(row.resumed_id)):
        row = resumed
    return bool(rules.will_never_run_again(row.state, row.keeps_payload))
