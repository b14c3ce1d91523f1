"""A start with a `task_id` gets the task that has that id. In a workflow, that task may be undone or out of date."""

from collections import defaultdict
from collections.abc import Collection

from vega_celery.lifecycle.drafts import lineage
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.workflows import STARTS
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.workflows import matching
from vega_celery.runtime.workflows.workflow import OpenCall, Workflow
from vega_celery.store.reads import task_reads


def is_undone(workflow: Workflow, task_id: str) -> bool:
    """Whether the task, or one that it is part of, has been handed to an undo or a compensation."""
    return any(map(_is_spent, _ancestries(workflow, [task_id]).values()))


def must_renew(opened: OpenCall, ids: Collection[str]) -> bool:
    """Whether the parts of a new join, which ask for these ids, get others. It may stop the run in doubt."""
    workflow = opened.workflow
    ancestries = _ancestries(workflow, ids)
    if not ancestries or opened.call.generation:
        return bool(ancestries)
    started = {call.target for call in workflow.record.calls if call.kind in STARTS and not call.is_reused}
    renews = False
    for task_id, rows in ancestries.items():
        is_own = any(lineage(row.lineage, row.id, row.created_at) == workflow.claim.own_lineage for row in rows)
        is_earlier = is_own and not any(row.id in started for row in rows)
        has_failed = any(row.id == task_id and row.state in (State.ERROR, State.CANCELLED) for row in rows)
        if _is_spent(rows) or (is_earlier and has_failed):
            renews = True
        elif is_earlier:
            with workflow.stopping_in_doubt(opened.call):
                renews |= matching.may_run_beside_holder(opened.call, workflow.record.carried)
    return renews


def _is_spent(ancestry: list[task_reads.Found]) -> bool:
    return any(row.spent for row in ancestry)


def _ancestries(workflow: Workflow, ids: Collection[str]) -> dict[str, list[task_reads.Found]]:
    found = defaultdict(list)
    for row in through_outage(lambda: task_reads.ancestry(workflow.runtime.database, ids)) if ids else ():
        found[row.of_id].append(row)
    return found
