"""What a start from a workflow's body needs besides the start itself."""

from collections.abc import Callable, Sequence

from vega_celery.lifecycle.states import FINAL, State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.lifecycle.workflows import NO_CALL, Call, CallKind
from vega_celery.settle import runs, successors
from vega_celery.settle.joins import compensation
from vega_celery.settle.workflows import undoing
from vega_celery.store import tree, waits, workflows
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

_PAUSE_SECONDS = 0.2

NOT_OWN = "undo= is refused on a shared or detached task, since others may rely on what it did"


class NotYet(Exception):
    """The task that a start is to take over from has not stopped. The workflow parks on `wait`, and tries again."""

    def __init__(self, work: UnitOfWork, task_id: str | None) -> None:
        """With no task to wait for, the tree has deferred jobs or links to send, which take a moment."""
        until = work.now + _PAUSE_SECONDS if task_id is None else None
        self.wait = Call(NO_CALL, CallKind.WAIT.value, "", "", target=task_id, until=until)


def start(
    work: UnitOfWork, workflow: Row, call: Call, write: Callable[[UnitOfWork], str], joins: Sequence[Call]
) -> Call:
    """Starts a task or a join with `write`, which returns its id. It takes branches from the carried `joins`."""
    earlier = work.find(call.target)
    for taken_over in work.rows(it.target for it in (call, *joins) if it.target is not None).values():
        require_stopped(work, runs.latest(work, taken_over))
    workflows.set_details(work, workflow, joins)
    row = work.row(write(work))
    if call.undo is not None and row.root_id != workflow.root_id and earlier is None:
        raise ValueError(NOT_OWN)
    if row.attempt == 0 and not row.is_final:
        row.keeps_result = True  # it may be a task that another caller started
    return call.answered()._replace(target=row.id)


def require_stopped(work: UnitOfWork, earlier: Row) -> None:
    """A retry comes at once, while a failed child may still be stopping its tasks or running its undos."""
    if earlier.verdict is None or earlier.state is State.SUCCESS:
        return
    if not earlier.is_final:
        raise NotYet(work, earlier.id)
    unsettled = next(tree.unsettled(work, earlier), earlier if compensation.is_owed(earlier) else None)
    if unsettled is not None and unsettled.state not in FINAL:
        raise NotYet(work, unsettled.id)
    if unsettled is not None:
        stops = waits.of(work, work.row(unsettled.id), [WaitKind.STOP])
        raise NotYet(work, next((wait.target_id for wait in stops if wait.pending), None))
    below = tree.descendants(work, earlier, spared=True)
    if any(successors.are_on_their_way(work, found) for found in below):
        raise NotYet(work, None)
    undos = undoing.unsuccessful(work, below)
    if resumed := next((undo for undo in undos if not undo.is_final), None):
        raise NotYet(work, resumed.id)
    undoing.require_undone(earlier, undos)
