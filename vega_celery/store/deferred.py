"""The jobs that transactions have deferred to later ones. A tree's jobs are taken under the tree's lock."""

from collections.abc import Collection, Iterable

from sqlalchemy import Executable, bindparam, delete, func, select, update

from vega_celery.lifecycle.drafts import BRANCH_ROLES
from vega_celery.lifecycle.jobs import Deferred, Job
from vega_celery.store.database import Database
from vega_celery.store.rows import Row
from vega_celery.store.schema import deferred, tasks
from vega_celery.store.sql import among, now
from vega_celery.store.unit_of_work import UnitOfWork

_job = deferred.c
_of_tree = _job.root_id == bindparam("root")
_is_job = _job.job == bindparam("of_job")
_FIRST = select(_job.seq, _job.job, _job.task_id).where(_of_tree).order_by(_job.job, _job.seq).limit(1)
_TOUCH = (
    update(deferred)
    .where(_job.seq == _FIRST.with_only_columns(_job.seq).correlate(None).scalar_subquery())
    .values(due_at=bindparam("at"))
)
_NEXT = select(_job.seq, *(_job[name] for name in Deferred._fields)).where(_of_tree, _is_job).order_by(_job.seq)
_REMOVE = delete(deferred).where(_of_tree, _is_job, _job.seq <= bindparam("last"))
_IN_TREE = select(_job.seq).where(_of_tree, _job.job <= bindparam("of_job")).limit(1)
_IN_TREE_OF = select(_job.seq).where(tasks.c.id == bindparam("task"), _job.root_id == tasks.c.root_id, _is_job).limit(1)
_BUSY = select(_job.root_id).where(among(_job.root_id)).distinct()
_DUE = (
    select(_job.root_id, _job.stripe)
    .group_by(_job.root_id, _job.stripe)
    .having(func.max(_job.due_at) <= now() - bindparam("seconds"))
    .limit(100)
)
_of_task = (_job.task_id == bindparam("task")) & _is_job
_PUT_OFF = update(deferred).where(_of_task)
_DROP = delete(deferred).where(_of_task)
_OF_TASK = select(_job.seq).where(_of_task).limit(1)


def first(work: UnitOfWork, root_id: str) -> tuple[Job, str] | None:
    """The tree's next job, and its task."""
    found = work.execute(_FIRST, root=root_id).first()
    return None if found is None else (Job(found.job), found.task_id)


def take(work: UnitOfWork, root_id: str, job: Job, most: int) -> list[Deferred]:
    """Deletes and returns the tree's oldest jobs of this kind. The tree must have at least one."""
    found = list(work.execute(_NEXT.limit(most), root=root_id, of_job=job.value))
    work.execute(_REMOVE, root=root_id, of_job=job.value, last=found[-1].seq)
    return [Deferred._make(stored[1:]) for stored in found]


def in_tree(work: UnitOfWork, row: Row, up_to: Job = Job.ERASE) -> bool:
    """Whether the row's tree has a job of the kind `up_to`, or of a kind that comes before it."""
    return _finds(work, _IN_TREE, root=row.root_id, of_job=up_to.value)


def of_task(work: UnitOfWork, row: Row, job: Job) -> bool:
    """Whether the row itself has a deferred job of this kind."""
    return _finds(work, _OF_TASK, task=row.id, of_job=job.value)


def busy_trees(work: UnitOfWork, root_ids: Iterable[str]) -> Collection[str]:
    """The roots among `root_ids` whose trees have deferred jobs."""
    return set(work.execute(_BUSY, ids=set(root_ids)).scalars())


def will_be_swept(work: UnitOfWork, row: Row) -> bool:
    """Whether a cancel that is on its way down will reach this unfinished row."""
    return bool(path_of_sweep(work, row))


def path_of_sweep(work: UnitOfWork, row: Row) -> list[Row]:
    """The ancestors that a deferred cancel has to pass to reach the row, from the one that it has got to.

    Empty if no cancel is coming.
    """
    return [] if row.spared else _path_of_sweep(work, row.parent_id, row.role in BRANCH_ROLES)


def will_branches_be_swept(work: UnitOfWork, join_id: str) -> bool:
    return bool(_path_of_sweep(work, join_id, is_branch_row=True))


def _path_of_sweep(work: UnitOfWork, parent_id: str | None, is_branch_row: bool) -> list[Row]:
    if parent_id is None or parent_id in work.in_trees_with_no_sweep:
        return []
    if not _finds(work, _IN_TREE_OF, task=parent_id, of_job=Job.SWEEP.value):
        work.in_trees_with_no_sweep.add(parent_id)
        return []
    path = []
    while parent := work.find(parent_id):
        path.append(parent)
        if parent.doom_id is not None:
            return path[::-1]
        # Without a `doom_id`, a join's sweep cancels only its unfinished branches.
        if is_branch_row and parent.plan is not None and of_task(work, parent, Job.SWEEP):
            return path[::-1]
        if parent.spared:
            break
        parent_id = parent.parent_id
        is_branch_row = parent.role in BRANCH_ROLES and not parent.is_final
    return []


def postpone_upkeep(work: UnitOfWork, root_id: str) -> None:
    """Records that this process is going on with the tree's jobs, so that upkeep leaves them for another lease."""
    work.execute(_TOUCH, root=root_id, at=work.jobs_due_at)


def due(database: Database, for_seconds: float = 0) -> dict[str, int]:
    """The trees whose jobs no process is going on with: each tree's stripe, by its root's id."""
    return {found.root_id: found.stripe for found in database.all(_DUE, seconds=float(for_seconds))}


def put_off(work: UnitOfWork, row: Row, job: Job, seconds: float) -> None:
    """Delays the job, and moves it to its own task's tree.

    There it holds up no other job that waited for the same task.
    """
    work.execute(
        _PUT_OFF, of_job=job.value, task=row.id, root_id=row.root_id, stripe=row.stripe, due_at=work.now + seconds
    )


def drop(work: UnitOfWork, row: Row, job: Job) -> None:
    work.execute(_DROP, of_job=job.value, task=row.id)


def _finds(work: UnitOfWork, statement: Executable, **parameters: object) -> bool:
    return work.execute(statement, **parameters).first() is not None
