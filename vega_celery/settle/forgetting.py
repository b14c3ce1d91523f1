"""Erases a task's value on request, once nothing that is unfinished or can be resumed needs it."""

import json

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Kind
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.store import forgotten, pruning, rules
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def forget(work: UnitOfWork, task_id: str) -> None:
    row = work.find(task_id)
    if row is not None and not _erase(work, row):
        forgotten.add(work, row.id)


def look_again(work: UnitOfWork, ids: list[str]) -> None:
    waiting = [row.id for row in work.rows(ids).values() if not _erase(work, row)]
    forgotten.put_off(work, waiting)
    forgotten.remove(work, [task_id for task_id in ids if task_id not in waiting])


def _erase(work: UnitOfWork, row: Row) -> bool:
    """False while there is more to do. A report that is under way can still write to the result backend."""
    if not row.is_final or _is_needed(work, row):
        return False
    if row.state is State.SUCCESS:
        row.result = values.FORGOTTEN
    elif (error := work.blob(row, "error")) is not None:
        kind = {name: json.loads(error)[name] for name in ("module", "type")}
        row.error = values.to_json({**kind, "message": "it was forgotten"})
    row.progress = row.states = None
    if row.known_as is None:
        work.effects.forgets.append((row.name, row.id))
    return row.report_at is None


def _is_needed(work: UnitOfWork, row: Row) -> bool:
    if row.report_at is not None and work.blob(row, "canvas") is not None:
        return True
    takers = [
        it.waiter_id
        for it in pruning.waits_on(work, [row.id])
        if it.kind in (WaitKind.FEED, WaitKind.RESULT, WaitKind.BRANCH)
    ]
    if not all(_is_done(work, it) or _has_compensated(it, row) for it in work.rows(takers).values()):
        return True
    # A body that runs again finds its earlier children, also those in its scopes and joins.
    parent = work.find(row.parent_id)
    if parent is not None and _has_compensated(parent, row):
        return False
    while parent is not None and _is_done(work, parent):
        parent = None if parent.kind == Kind.TASK else work.find(parent.parent_id)
    return parent is not None


def _has_compensated(join: Row, branch: Row) -> bool:
    """A resume never reuses a result that was handed to a compensation."""
    return branch.spent and join.is_final and not join.compensates


def _is_done(work: UnitOfWork, row: Row) -> bool:
    """It will never run again: it succeeded, or its latest resumed run did."""
    while row.state is not State.SUCCESS and (resumed := work.find(row.resumed_id)):
        row = resumed
    return bool(rules.will_never_run_again(row.state, row.keeps_payload))
