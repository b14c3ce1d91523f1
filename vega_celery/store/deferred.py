"""The jobs that steps have left for later ones. A tree's jobs are taken under its lock."""

from collections.abc import Collection, Iterable

from sqlalchemy import Executable, bindparam, delete, func, select, update

from vega_celery.lifecycle.drafts import LANES
from vega_celery.lifecycle.jobs import Deferred, Job
from vega_celery.store.database import Database
from vega_celery.store.rows import Row
from vega_celery.store.schema import deferred
from vega_celery.store.sql import among, now
from vega_celery.store.step import Step

_d = deferred.c
_of_tree = _d.root_id == bindparam("root")
_is_job = _d.job == bindparam("of_job")
_FIRST = select(_d.job, _d.task_id).where(_of_tree).order_by(_d.job, _d.seq).limit(1)
_NEXT = select(_d.seq, *(_d[name] for name in Deferred._fields)).where(_of_tree, _is_job).order_by(_d.seq)
_REMOVE = delete(deferred).where(_of_tree, _is_job, _d.seq <= bindparam("last"))
_IN_TREE = select(_d.seq).where(_of_tree, _d.job <= bindparam("of_job")).limit(1)
_OF_TASK = select(_d.seq).where(_d.task_id == bindparam("task"), _is_job).limit(1)
_BUSY = select(_d.root_id).where(among(_d.root_id)).distinct()
_DUE = select(_d.root_id, _d.stripe).group_by(_d.root_id, _d.stripe).having(func.max(_d.due_at) <= now()).limit(100)
_of_task = (_of_tree, _is_job, _d.task_id == bindparam("task"))
_PUT_OFF = update(deferred).where(*_of_task).values(due_at=now() + bindparam("seconds"))
_DROP = delete(deferred).where(*_of_task)


def first(step: Step, root_id: str) -> tuple[Job, str] | None:
    """The tree's next job, and its task."""
    found = step.execute(_FIRST, root=root_id).first()
    return None if found is None else (Job(found.job), found.task_id)


def take(step: Step, root_id: str, job: Job, most: int) -> list[Deferred]:
    found = list(step.execute(_NEXT.limit(most), root=root_id, of_job=job.value))
    step.execute(_REMOVE, root=root_id, of_job=job.value, last=found[-1].seq)
    return [Deferred._make(it[1:]) for it in found]


def in_tree(step: Step, row: Row, up_to: Job = Job.ERASE) -> bool:
    """Whether the row's tree has that job, or one that comes before it."""
    return _finds(step, _IN_TREE, root=row.root_id, of_job=up_to.value)


def of_task(step: Step, row: Row, job: Job) -> bool:
    return _finds(step, _OF_TASK, task=row.id, of_job=job.value)


def busy_trees(step: Step, root_ids: Iterable[str]) -> Collection[str]:
    return set(step.execute(_BUSY, ids=set(root_ids)).scalars())


def will_be_swept(step: Step, row: Row) -> bool:
    """Whether a cancel that is on its way down will reach this unfinished row."""
    return not row.spared and _is_coming(step, row.root_id, row.parent_id, row.role in LANES)


def will_branches_be_swept(step: Step, join_id: str) -> bool:
    """The same for a join's unfinished branches."""
    join = step.find(join_id)
    return join is not None and _is_coming(step, join.root_id, join.id, is_lane=True)


def _is_coming(step: Step, root_id: str, parent_id: str | None, is_lane: bool) -> bool:
    if parent_id is None or not _finds(step, _IN_TREE, root=root_id, of_job=Job.SWEEP.value):
        return False
    while parent := step.find(parent_id):
        # A join that is not doomed sweeps only its unfinished branches.
        if parent.doom_id is not None or (is_lane and parent.plan is not None and of_task(step, parent, Job.SWEEP)):
            return True
        if parent.spared:
            return False
        parent_id, is_lane = parent.parent_id, parent.role in LANES and not parent.is_final
    return False


def due(database: Database) -> dict[str, int]:
    """The trees that nobody is going on with: their stripes, by their roots."""
    return {found.root_id: found.stripe for found in database.all(_DUE)}


def put_off(step: Step, root_id: str, job: Job, task_id: str, seconds: float) -> None:
    step.execute(_PUT_OFF, root=root_id, of_job=job.value, task=task_id, seconds=seconds)


def drop(step: Step, root_id: str, job: Job, task_id: str) -> None:
    step.execute(_DROP, root=root_id, of_job=job.value, task=task_id)


def _finds(step: Step, statement: Executable, **parameters: object) -> bool:
    return step.execute(statement, **parameters).first() is not None
