"""Takes a row from `idle` to its start: first its dependencies, then its key's policy, its due time and its key."""

from vega_celery.lifecycle.drafts import Kind, Phase
from vega_celery.lifecycle.jobs import Job
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.timers import Timer
from vega_celery.lifecycle.waits import GATES, WaitKind
from vega_celery.settle import cycles, key_policies, promises, taking, waiting
from vega_celery.settle.joins import joining
from vega_celery.store import waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def admit(work: UnitOfWork, row: Row) -> None:
    """Lets an idle row go on, or parks it until its dependencies are met."""
    if row.state is not State.IDLE:
        return
    if row.placeholder in (Placeholder.PROMISE, Placeholder.DECISION):
        promises.admit(work, row)
        return
    if not row.has_gates:
        dependencies_met(work, row)
        return
    gates = waits.of(work, row, [*GATES, WaitKind.RESULT])
    row.blockers = len(gates)
    work.move(row, State.PARKED_DEPS)
    waiting.arm(work, row, gates)


def dependencies_met(work: UnitOfWork, row: Row) -> None:
    """Starts the row's countdown, applies its key's policy, and lets the row proceed unless that cancelled it."""
    if row.kind == Kind.TASK and taking.takes_earlier_outcome(work, row):
        return
    if row.delay is not None:
        row.due_at = work.now + row.delay
        row.delay = None
    if row.key is not None and not key_policies.contend(work, row, row.key):
        work.defer(Job.SUPERSEDE, row)
    elif row.verdict is None:
        proceed(work, row)


def proceed(work: UnitOfWork, row: Row) -> None:
    """Queues a task, or opens a join's gate, once the row is due and has its key.

    It is called again when the row becomes due, and when the row is handed its key.
    """
    is_gated_join = row.phase == Phase.GATED
    is_due = work.is_due(row)
    # A row asks for its key only once it is due.
    if is_due and row.key is not None and row.key_slot is None and not key_policies.take(work, row, row.key):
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
