"""Does the jobs that earlier transactions deferred. A job looks at its rows afresh, since they may have changed."""

from vega_celery.lifecycle import batches
from vega_celery.lifecycle.drafts import Phase
from vega_celery.lifecycle.jobs import Deferred, Job
from vega_celery.lifecycle.waits import ON_VERDICT, Wait, WaitKind
from vega_celery.settle import admission, building, cascade, cycles, giving_up, resuming, reusing, step
from vega_celery.settle.joins import compensation, joining
from vega_celery.store import deferred, tree, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import FEW, UnitOfWork

# How many jobs of a kind are taken at once, where that is more than one.
_TAKEN_TOGETHER = {Job.SWEEP: tree.NARROW, Job.WAIT: FEW, Job.ADMIT: FEW, Job.SPEND: FEW}


def go_on(work: UnitOfWork, root_id: str, stripe: int, alone: bool = False) -> None:
    """Does the tree's next job, and more while the budget lasts. `work.effects` names the tree if any may be left.

    With `alone` it does only one job, and as little as it can, so that an error is known to be that job's.
    """
    if alone:
        work.budget_left = 0
    while (first := deferred.first(work, root_id)) is not None:
        kind, _ = first
        most = 1 if alone else _TAKEN_TOGETHER.get(kind, 1)
        jobs = deferred.take(work, root_id, kind, most)
        rows = work.rows(job.task_id for job in jobs)
        jobs = [job for job in jobs if job.task_id in rows]
        # A job that was taken is done even over budget: if it were put back, it would lose its place in the order.
        if kind is Job.SWEEP:
            cascade.go_on(work, jobs)
        elif kind is Job.WAIT:
            _arm_or_deliver(work, jobs)
        else:
            for job in jobs:
                _do(work, kind, rows[job.task_id], job)
                step.drain(work)
        step.drain(work)
        if work.is_over_budget:
            deferred.postpone_upkeep(work, root_id)
            work.effects.trees[root_id] = stripe
            return
    work.effects.trees.pop(root_id, None)


def give_up(work: UnitOfWork, row: Row, error: bytes, job: Job) -> None:
    """Drops the row's jobs of a kind that keeps failing, and fails the row."""
    deferred.drop(work, row, job)
    if job is Job.WRITE:
        deferred.drop(work, row, Job.SEAL)  # the join stays open, so no resume takes it for complete
    giving_up.fail(work, row, error)


def _arm_or_deliver(work: UnitOfWork, jobs: list[Deferred]) -> None:
    targets = work.rows(job.other_id or "" for job in jobs)
    for job in jobs:
        waiter = work.row(job.task_id)
        target_id = job.other_id or ""
        target = targets.get(target_id)
        wait = Wait(
            waiter_id=waiter.id,
            kind=job.detail or "",
            target_id=target_id,
            branch=job.position or 0,
            branch_name=None,
            pending=False,
        )
        if target is not None and target.verdict is None and wait.kind in ON_VERDICT:
            waits.arm_one(work, wait, target)
            cycles.refuse(work, waiter, [target.id])
        else:
            step.deliver(work, waiter, wait, target)
        step.drain(work)


def _do(work: UnitOfWork, kind: Job, row: Row, job: Deferred) -> None:
    position = job.position or 0
    match kind:
        case Job.SUPERSEDE if row.verdict is None and row.key_turn is None:
            admission.dependencies_met(work, row)
        case Job.ANNOUNCE:
            step.announce(work, [row], [WaitKind(word) for word in (job.detail or "").split()])
        case Job.ADMIT:
            admission.admit(work, row)
        case Job.OPEN:
            joining.release(work, row, job.data, position)
        case Job.WIDEN:
            joining.widen(work, row, position)
        case Job.WRITE if job.other_id is not None:
            earlier = work.row(job.other_id)
            entries = reusing.inherit_batch(work, earlier, job.data, row.total, may_differ=job.detail is not None)
            building.add_batch(work, row, entries)
        case Job.WRITE:
            building.add_batch(work, row, batches.load(job.data or b""))
        case Job.SEAL:
            building.seal(work, row)
        case Job.GATE if row.phase == Phase.GATED and row.verdict is None:
            joining.open_gate(work, row)
        case Job.RESTART if reused := work.find(job.other_id):
            resuming.restart_below(work, reusing.leftovers(work, reused), row)
        case Job.FREE_KEY:
            step.free_key(work, row)
        case Job.COMPENSATE:
            step.compensate(work, row)
        case Job.SPEND if job.other_id is None:
            compensation.spend(work, row, position)
        case Job.SPEND if borrowed := work.find(job.other_id):
            borrowed.spent = True
        case Job.ERASE:
            compensation.release_arguments(work, row, job.position)
        case Job.MARK:
            resuming.mark_below(work, row, job.position)
