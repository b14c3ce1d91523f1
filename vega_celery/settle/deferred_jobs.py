"""Does the jobs that earlier steps had no room for. Each looks at the rows as they are now, which may have moved on."""

from vega_celery.lifecycle import batches
from vega_celery.lifecycle.drafts import Phase
from vega_celery.lifecycle.jobs import Deferred, Job
from vega_celery.lifecycle.waits import ON_VERDICT, Wait, WaitKind
from vega_celery.settle import admission, building, cascade, cycles, giving_up, step
from vega_celery.settle.joins import compensation, joining
from vega_celery.store import deferred, tree, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import FEW, UnitOfWork

_TAKEN_TOGETHER = {Job.SWEEP: tree.NARROW, Job.WAIT: FEW, Job.ADMIT: FEW, Job.SPEND: FEW}


def go_on(work: UnitOfWork, root_id: str, stripe: int, alone: bool = False) -> None:
    """Does the tree's next job, and more while the step has room. The effects name the tree if there may be more.

    With `alone` it does as little as it can, so that an error is that job's own.
    """
    work.room = 0 if alone else work.room
    while (first := deferred.first(work, root_id)) is not None:
        job = first[0]
        taken = deferred.take(work, root_id, job, 1 if alone else _TAKEN_TOGETHER.get(job, 1))
        rows = work.rows(it.task_id for it in taken)
        taken = [it for it in taken if it.task_id in rows]
        # What is taken is done whatever it costs: put back, it would lose its place.
        if job is Job.SWEEP:
            cascade.go_on(work, taken)
        elif job is Job.WAIT:
            _wait(work, taken)
        else:
            for one in taken:
                _do(work, job, rows[one.task_id], one)
                step.drain(work)
        step.drain(work)
        if work.is_over_budget:
            deferred.keep(work, root_id)
            work.effects.trees[root_id] = stripe
            return
    work.effects.trees.pop(root_id, None)


def give_up(work: UnitOfWork, row: Row, error: bytes, job: Job) -> None:
    deferred.drop(work, row, job)
    if job is Job.WRITE:
        deferred.drop(work, row, Job.SEAL)  # it stays open, so no resume takes the branches so far for all
    giving_up.fail(work, row, error)


def _wait(work: UnitOfWork, taken: list[Deferred]) -> None:
    targets = work.rows(it.other_id or "" for it in taken)
    for one in taken:
        waiter, target = work.row(one.task_id), targets.get(one.other_id or "")
        wait = Wait(waiter.id, one.detail or "", one.other_id or "", one.position or 0, None, False)
        if target is not None and target.verdict is None and wait.kind in ON_VERDICT:
            waits.arm_one(work, wait, target)
            cycles.refuse(work, waiter, [target.id])
        else:
            step.deliver(work, waiter, wait, target)
        step.drain(work)


def _do(work: UnitOfWork, job: Job, row: Row, one: Deferred) -> None:
    position = one.position or 0
    match job:
        case Job.SUPERSEDE if row.verdict is None and row.key_turn is None:
            admission.dependencies_met(work, row)
        case Job.ANNOUNCE:
            step.announce(work, [row], [WaitKind(kind) for kind in (one.detail or "").split()])
        case Job.ADMIT:
            admission.admit(work, row)
        case Job.OPEN:
            joining.release(work, row, one.data, position)
        case Job.WIDEN:
            joining.widen(work, row, position)
        case Job.WRITE:
            building.add_batch(work, row, batches.load(one.data or b""))
        case Job.SEAL:
            building.seal(work, row)
        case Job.GATE if row.phase == Phase.GATED and row.verdict is None:
            joining.open_gate(work, row)
        case Job.FREE_KEY:
            step.free_key(work, row)
        case Job.COMPENSATE:
            compensation.start_when_stopped(work, row)
        case Job.SPEND if one.other_id is None:
            compensation.spend(work, row, position)
        case Job.SPEND if lent := work.find(one.other_id):
            lent.spent = True
        case Job.ERASE:
            compensation.release_arguments(work, row, one.position)
