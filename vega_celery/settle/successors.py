"""What a task's success starts in Celery's canvas: its links, the next step of its chain, and its chord's body.

They are the task's siblings, and no body calls them. So a resume that reuses the task must itself see to them.
"""

from collections.abc import Iterator
from typing import Any

from vega_celery.lifecycle.drafts import BRANCH_ROLES, Role, successor_ids
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import State
from vega_celery.settle.runs import latest
from vega_celery.store import branches
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def were_withheld(row: Any) -> bool:
    """Whether the task succeeded after its cancel was accepted, and so started none of them."""
    return row.state == State.SUCCESS and row.reason is not None and row.successors is not None


def are_owed(work: UnitOfWork, row: Row) -> bool:
    """Whether a resume that reuses the task is to start them. Only the winners of a race with `cancel_rest` do."""
    if not were_withheld(row):
        return False
    join = work.find(row.parent_id) if row.role in BRANCH_ROLES else None
    if join is None or join.rule.need is None or not join.rule.cancel_rest:
        return True
    ended_at = row.finished_at if row.role == Role.BRANCH else None
    # The join has not counted these, and the resumed join will.
    ahead = sum(
        other.role == Role.BRANCH and (ended_at is None or (other.finished_at or 0, other.seq) < (ended_at, row.seq))
        for other in branches.all_rows(work, join, range(join.total))
        if other.state is State.SUCCESS and other.reason is not None
    )
    return join.succeeded + ahead < join.rule.need


def are_on_their_way(work: UnitOfWork, found: Any) -> bool:
    """Whether a report may yet start one. In a tree that has been resumed by then, it would be cancelled for good."""
    if not found.owes_successors:
        return False
    ids = _ids(work.row(found.id))
    return len(work.rows(ids)) < len(set(ids))


def undone(work: UnitOfWork, reused: Row) -> Iterator[Row]:
    """Those to resume, at any distance from the row: they did not succeed, or their own were withheld."""
    seen = {reused.id}
    succeeded = [reused]
    while succeeded:
        row = succeeded.pop()
        for step in work.rows(_ids(row)).values():
            # A given id may be that of a task elsewhere.
            if step.id in seen or step.parent_id not in (row.parent_id, row.id) or step.resumed_id is not None:
                continue
            seen.add(step.id)
            if step.state is State.SUCCESS and not were_withheld(step):
                succeeded.append(step)
            elif step.is_final and step.placeholder in (None, Placeholder.FOLLOWER):
                yield step


def was_left_behind(work: UnitOfWork, existing: Row, parent: Row | None) -> bool:
    """Whether a successor with a given id failed in a run that has been resumed, and `parent` is in a later run.

    The task before it has then run again, as after an undo.
    """
    run = latest(work, existing)
    return bool(run.is_resumed_above) and parent is not None and parent.root_id != run.root_id


def _ids(row: Row) -> list[str]:
    return successor_ids(row.successors, row.run or row.id)
