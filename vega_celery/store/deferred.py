"""The jobs that steps have left for later ones. A tree's jobs are taken under its lock."""

from collections.abc import Collection, Iterable

from sqlalchemy import Executable, bindparam, delete, func, select, update

from vega_celery.lifecycle.drafts import BRANCH_ROLES
from vega_celery.lifecycle.jobs import Deferred, Job
from vega_celery.store.database import Database
from vega_celery.store.rows import Row
from vega_celery.store.schema import deferred, tasks
from vega_celery.store.sql import among, now
from vega_celery.store.unit_of_work import UnitOfWork

_d = deferred.c
_of_tree = _d.root_id == bindparam("root")
_is_job = _d.job == bindparam("of_job")
_FIRST = select(_d.seq, _d.job, _d.task_id).where(_of_tree).order_by(_d.job, _d.seq).limit(1)
_TOUCH = (
    update(deferred)
    .where(_d.seq == _FIRST.with_only_columns(_d.seq).correlate(None).scalar_subquery())
    .values(due_at=bindparam("at"))
)
_NEXT = select(_d.seq, *(_d[name] for name in Deferred._fields)).where(_of_tree, _is_job).order_by(_d.seq)
_REMOVE = delete(deferred).where(_of_tree, _is_job, _d.seq <= bindparam("last"))
_IN_TREE = select(_d.seq).where(_of_tree, _d.job <= bindparam("of_job")).limit(1)
_IN_TREE_OF = select(_d.seq).where(tasks.c.id == bindparam("task"), _d.root_id == tasks.c.root_id, _is_job).limit(1)
_BUSY = select(_d.root_id).where(among(_d.root_id)).distinct()
_DUE = (
    select(_d.root_id, _d.stripe)
    .group_by(_d.root_id, _d.stripe)
    .having(func.max(_d.due_at) <= now() - bindparam("seconds"))
    .limit(100)
)
_of_task = (_d.task_id == bindparam("task")) & _is_job
_PUT_OFF = update(deferred).where(_of_task)
_DROP = delete(deferred).where(_of_task)
_OF_TASK = select(_d.seq).where(_of_task).limit(1)


def first(work: UnitOfWork, root_id: str) -> tuple[Job, str] | None:
    """The tree's next job, and its task."""
    found = work.execute(_FIRST, root=root_id).first()
    return None if found is None else (Job(found.job), found.task_id)


def take(work: UnitOfWork, root_id: str, job: Job, most: int) -> list[Deferred]:
    found = list(work.execute(_NEXT.limit(most), root=root_id, of_job=job.value))
    work.execute(_REMOVE, root=root_id, of_job=job.value, last=found[-1].seq)
    return [Deferred._make(it[1:]) for it in found]


def in_tree(work: UnitOfWork, row: Row, up_to: Job = Job.ERASE) -> bool:
    """Whether the row's tree has that job, or one that comes before it."""
    return _finds(work, _IN_TREE, root=row.root_id, of_job=up_to.value)


def of_task(work: UnitOfWork, row: Row, job: Job) -> bool:
    return _finds(work, _OF_TASK, task=row.id, of_job=job.value)


def busy_trees(work: UnitOfWork, root_ids: Iterable[str]) -> Collection[str]:
    return set(work.execute(_BUSY, ids=set(root_ids)).scalars())


def will_be_swept(work: UnitOfWork, row: Row) -> bool:
    """Whether a cancel that is on its way down will reach this unfinished row."""
    return bool(way_of_sweep(work, row))


def way_of_sweep(work: UnitOfWork, row: Row) -> list[Row]:
    """The ancestors that such a cancel has to pass, from the one that it has got to. Empty if none is coming."""
    return [] if row.spared else _way(work, row.parent_id, row.role in BRANCH_ROLES)


def will_branches_be_swept(work: UnitOfWork, join_id: str) -> bool:
    return bool(_way(work, join_id, is_lane=True))


def _way(work: UnitOfWork, parent_id: str | None, is_lane: bool) -> list[Row]:
    if parent_id is None or parent_id in work.in_trees_with_no_sweep:
        return []
    if not _finds(work, _IN_TREE_OF, task=parent_id, of_job=Job.SWEEP.value):
        work.in_trees_with_no_sweep.add(parent_id)
        return []
    way = []
    while parent := work.find(parent_id):
        way.append(parent)
        # A join that is not doomed sweeps only its unfinished branches.
        if parent.doom_id is not None or (is_lane and parent.plan is not None and of_task(work, parent, Job.SWEEP)):
            return way[::-1]
        if parent.spared:
            break
        parent_id, is_lane = parent.parent_id, parent.role in BRANCH_ROLES and not parent.is_final
    return []


def keep(work: UnitOfWork, root_id: str) -> None:
    """Says that someone is going on with the tree."""
    work.execute(_TOUCH, root=root_id, at=work.jobs_due_at)


def due(database: Database, for_seconds: float = 0) -> dict[str, int]:
    """The trees that nobody is going on with: their stripes, by their roots."""
    return {found.root_id: found.stripe for found in database.all(_DUE, seconds=float(for_seconds))}


def put_off(work: UnitOfWork, row: Row, job: Job, seconds: float) -> None:
    """The job moves to its own task's tree, where it holds up no other that waited for the same task."""
    work.execute(
        _PUT_OFF, of_job=job.value, task=row.id, root_id=row.root_id, stripe=row.stripe, due_at=work.now + seconds
    )


def drop(work: UnitOfWork, row: Row, job: Job) -> None:
    work.execute(_DROP, of_job=job.value, task=row.id)


def _finds(work: UnitOfWork, statement: Executable, **parameters: object) -> bool:
    return work.execute(statement, **parameters).first() is not None
