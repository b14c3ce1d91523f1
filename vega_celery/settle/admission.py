"""A row's way from `idle` to its start: dependencies, then the key's policy, its time, and the key."""

from vega_celery.lifecycle.drafts import Phase
from vega_celery.lifecycle.jobs import Job
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.timers import Timer
from vega_celery.lifecycle.waits import GATES, WaitKind
from vega_celery.settle import cycles, key_policies, waiting
from vega_celery.settle.joins import joining
from vega_celery.store import waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def admit(work: UnitOfWork, row: Row) -> None:
    if row.state is not State.IDLE:
        return
    if not row.has_gates:
        dependencies_met(work, row)
        return
    gates = waits.of(work, row, [*GATES, WaitKind.RESULT])
    row.blockers = len(gates)
    work.move(row, State.PARKED_DEPS)
    waiting.arm(work, row, gates)


def dependencies_met(work: UnitOfWork, row: Row) -> None:
    if row.delay is not None:
        row.due_at, row.delay = work.now + row.delay, None
    if row.key is not None and not key_policies.contend(work, row, row.key):
        work.defer(Job.SUPERSEDE, row)
    elif row.verdict is None:
        proceed(work, row)


def proceed(work: UnitOfWork, row: Row) -> None:
    """Goes on when the row is due and has its key. Also called when either comes about."""
    is_gated_join = row.phase == Phase.GATED
    is_due = work.is_due(row)
    if is_due and row.key is not None and row.key_slot is None and not key_policies.take(work, row, row.key):
        work.move(row, State.PARKED_COORDINATOR)
        cycles.refuse(work, row)
    elif not is_gated_join:
        work.send(row)
    else:
        if row.state is not State.PARKED_DEPS:
            work.move(row, State.PARKED_DEPS)
        if is_due:
            joining.open_gate(work, row)
        else:
            row.set_timer(Timer.DUE, row.due_at)
