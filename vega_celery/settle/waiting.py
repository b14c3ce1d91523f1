"""Makes a row begin to wait for other tasks."""

from collections.abc import Sequence

from vega_celery.lifecycle.waits import Wait, WaitKind
from vega_celery.settle import cycles
from vega_celery.store import waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import FEW, UnitOfWork


def arm(work: UnitOfWork, row: Row, written: Sequence[Wait]) -> None:
    """Arms the row's waits. Each is delivered as soon as its target has a verdict, which may be now."""
    if work.is_bounded and len(written) > FEW:
        for wait in written:
            work.defer_wait(row, wait)
        return
    targets = work.rows(wait.target_id for wait in written)
    undecided = {}
    for wait in written:
        target = targets.get(wait.target_id)
        if target is None or target.verdict is not None:
            work.queue_delivery(row, wait, target)
        else:
            undecided[target.id] = target
    kinds = {WaitKind(wait.kind) for wait in written}
    waits.arm(work, row, kinds, list(undecided.values()))
    if undecided:
        cycles.refuse(work, row, undecided)


def follow(work: UnitOfWork, row: Row, target: Row) -> None:
    """Makes the row, which is parked, end as `target` does."""
    if target.verdict is None:
        waits.watch(work, row, WaitKind.RESULT, target)
        cycles.refuse(work, row, [target.id])
    else:
        work.queue_delivery(row, waits.add(work, row, WaitKind.RESULT, target.id), target)
