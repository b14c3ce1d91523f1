"""A join's life: its gate opens, branches arrive, and it is decided once.

The decision is the change of `phase` from waiting to decided, under the tree's lock.
"""

from vega_celery.joins import merge, rules
from vega_celery.joins.rules import Decision
from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Kind, Merge, Phase, Role
from vega_celery.lifecycle.events import JOIN_REDUNDANT
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.settle import arming, cycles
from vega_celery.settle.work import Work
from vega_celery.signals import cascade
from vega_celery.store import branches, waits
from vega_celery.store.rows import Row
from vega_celery.store.waits import Why


def open_gate(work: Work, join: Row) -> None:
    plan = join.rule
    join.phase = Phase.WAITING.value
    join.wake_at = None if plan.deadline is None else work.now + plan.deadline
    if join.total:
        if join.takes_input and (value := work.blob(join, "input")) is not None:
            branches.feed(work, join, value)
        if plan.max_parallel is None:
            for ids in branches.release_riders(work, join):
                work.to_admit += work.rows(ids).values()
        else:
            widen(work, join, plan.max_parallel)
    if join.borrows:
        arming.arm(work, join, waits.of(work, join, [Why.BRANCH]))
    if join.key_slot is not None:
        cycles.refuse(work, join)
    evaluate(work, join)


def widen(work: Work, join: Row, places: int) -> None:
    """Lets that many more branches of a join with `max_parallel` start."""
    while places and join.next_branch < join.total and is_waiting(join):
        low, join.next_branch = join.next_branch, min(join.next_branch + places, join.total)
        idle = branches.idle_between(work, join, low, join.next_branch)
        work.to_admit += idle
        for row in idle:
            if row.role == Role.BRANCH:
                row.windowed = True
                places -= 1


def is_waiting(join: Row) -> bool:
    return join.phase == Phase.WAITING and join.verdict is None


def arrive(work: Work, join: Row, branch_id: str, branch: Row | None) -> None:
    if branch is not None and branch.verdict is State.SUCCESS:
        join.succeeded += 1
    else:
        join.failed += 1
    if join.phase != Phase.DECIDED and join.verdict is None:
        evaluate(work, join)
    elif join.kind == Kind.JOIN and (branch is None or branch.reason != CancelReason.PARENT):
        work.note(join, JOIN_REDUNDANT, "late", branch_id)


def note_stray(work: Work, row: Row, why: str) -> None:
    """Records on the row's joins that a signal from it changed nothing."""
    ids = [row.parent_id] if row.role == Role.BRANCH and row.parent_id else []
    for join in work.rows(ids + waits.borrowers(work, row)).values():
        if join.kind == Kind.JOIN:
            work.note(join, JOIN_REDUNDANT, why, row.id)


def evaluate(work: Work, join: Row) -> None:
    if not is_waiting(join) or join.id in work.building:
        return
    pending = join.total - join.succeeded - join.failed
    decision = rules.decide(join.rule, join.succeeded, join.failed, pending, join.is_open)
    if decision is None:
        join.slack = rules.slack(join.rule, join.succeeded, pending, join.is_open)
    else:
        _decide(work, join, decision, timed_out=False)


def reach_deadline(work: Work, join: Row) -> None:
    decision = rules.decide(join.rule, join.succeeded, join.total - join.succeeded, 0, False)
    _decide(work, join, decision or Decision.FAIL, timed_out=True)


def _decide(work: Work, join: Row, decision: Decision, timed_out: bool) -> None:
    plan = join.rule
    join.phase, join.slack, join.wake_at = Phase.DECIDED.value, 0, None
    if decision is Decision.FAIL:
        work.fail(join, *merge.join_failed(branches.outcomes(work, join, False), join.total, timed_out))
        return
    value = values.NONE
    if plan.merge != Merge.NONE:
        try:
            value = merge.merged(plan, join.named, branches.outcomes(work, join, True))
        except merge.NotFlat as not_flat:
            work.fail(join, not_flat.error, not_flat.task_id)
            return
    if (plan.cancel_rest or timed_out) and join.succeeded + join.failed < join.total:
        cascade.sweep(work, join, join.id, losers_only=True)
    _fire(work, join, value)


def _fire(work: Work, join: Row, value: bytes) -> None:
    plan = join.rule
    if plan.runs_then:
        join.takes_input = plan.then_takes_value
        join.input = value if plan.then_takes_value else None
        join.due_at = None if plan.then_delay is None else work.now + plan.then_delay
        work.send(join)
    elif plan.has_then_steps:
        steps = branches.then_steps(work, join)
        if steps[0].takes_input and steps[0].state is State.IDLE:
            steps[0].input = value
        work.to_admit += steps
        arming.follow(work, join, steps[-1])
    else:
        work.succeed(join, value)
