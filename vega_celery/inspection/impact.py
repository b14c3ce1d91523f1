"""How many tasks a cancel or a resume would touch, as things stand."""

from dataclasses import dataclass

from vega_celery.lifecycle.drafts import Role
from vega_celery.lifecycle.states import ACTIVE, FINAL, State
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import causes, step_reads


@dataclass(frozen=True)
class Cancel:
    running: int
    waiting: int
    dependents: int
    """Tasks outside the subtree that wait directly for a task inside the subtree."""
    undoing: int
    """Workflows that have recorded a call with an undo."""


@dataclass(frozen=True)
class Resume:
    again: int
    """Tasks that have ended with no result to reuse, and so may run again."""
    reused: int
    unfinished: int
    failed_undo_id: str | None
    """An undo of the task, a workflow, which must be resumed first."""
    is_undo: bool


def of_cancel(runtime: Runtime, task_id: str) -> Cancel:
    groups = causes.subtree_tally(runtime.database, task_id, spared=False)
    live = [group for group in groups if group.state not in FINAL and group.reason is None]
    running = sum(group.tasks for group in live if group.state in ACTIVE)
    # Only a task that may wait or be waited for is tallied with its id.
    linked = {group.id for group in live if group.id is not None}
    dependents = causes.waiters(runtime.database, linked) - linked
    waiting = sum(group.tasks for group in live) - running
    undoing = sum(group.tasks for group in live if group.has_undos)
    return Cancel(running=running, waiting=waiting, dependents=len(dependents), undoing=undoing)


def of_resume(runtime: Runtime, task_id: str) -> Resume:
    groups = causes.subtree_tally(runtime.database, task_id, spared=True)
    unfinished = sum(group.tasks for group in groups if group.state not in FINAL)
    # An undo below the task is neither reused nor run again.
    ended = [group for group in groups if group.state in FINAL and not group.is_undo_below]
    reused = sum(group.tasks for group in ended if group.state == State.SUCCESS and not group.spent)
    again = sum(group.tasks for group in ended) - reused
    failed = step_reads.failed_undos(runtime.database, [task_id], most=1)
    row = causes.internal_columns(runtime.database, [task_id]).get(task_id)
    return Resume(
        again=again,
        reused=reused,
        unfinished=unfinished,
        failed_undo_id=failed[0].run_id if failed else None,
        is_undo=row is not None and row.role == Role.UNDO,
    )
