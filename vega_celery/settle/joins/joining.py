"""A join's life: its gate opens, branches arrive, and it is decided once.

The decision is the change of `phase` from waiting to decided, under the tree's lock.
"""

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Kind, Merge, Phase, Role
from vega_celery.lifecycle.events import JOIN_REDUNDANT
from vega_celery.lifecycle.jobs import Job
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.lifecycle.timers import Timer
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.settle import cascade, cycles, taking, waiting
from vega_celery.settle.joins import failures, merge, rules
from vega_celery.settle.joins.rules import Decision
from vega_celery.store import branches, deferred, outcomes, tree, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import BYTES_PER_UNIT, UnitOfWork

_MOST_FED_BYTES = 8 << 20  # how much input one statement writes to branches
_WIDENED_AT_ONCE = 200
_CATCH_UP_SECONDS = 0.05


def open_gate(work: UnitOfWork, join: Row) -> None:
    """Lets the join's branches start, and begins to wait for them. A join that is still being written is put off."""
    if join.is_open and deferred.of_task(work, join, Job.SEAL):
        work.defer(Job.GATE, join)
        return
    join.phase = Phase.WAITING.value
    start_clock(work, join)
    if join.total:
        release(work, join, work.blob(join, "input") if join.takes_input else None, 0)
    if join.borrows:
        waiting.arm(work, join, waits.of(work, join, [WaitKind.BRANCH]))
    if join.key_slot is not None:
        cycles.refuse(work, join)
    evaluate(work, join)


def start_clock(work: UnitOfWork, join: Row) -> None:
    """Sets the timer of the join's deadline, if it has one."""
    join.set_timer(Timer.DEADLINE, None if join.rule.deadline is None else work.now + join.rule.deadline)


def release(work: UnitOfWork, join: Row, value: bytes | None, low: int) -> None:
    """Gives `value` to the idle branches from `low` on and lets them start, a page in each transaction."""
    places = join.rule.max_parallel
    size = max(1, min(tree.PAGE, _MOST_FED_BYTES // (len(value or b"") + 1)))
    if value is not None:
        branches.feed(work, join, value, low, size)
    if places is None and lets_branches_start(join):
        work.to_admit += work.rows(branches.queue_in_parcels(work, join, low, size)).values()
    if low + size < join.total and (value is not None or places is None):
        work.defer(Job.OPEN, join, position=low + size, data=value)
    elif places is not None:
        widen(work, join, places)


def widen(work: UnitOfWork, join: Row, places: int) -> None:
    """Lets that many more branches of a join with `max_parallel` start."""
    while places and join.next_branch < join.total and is_waiting(join):
        low = join.next_branch
        join.next_branch = min(low + min(places, _WIDENED_AT_ONCE), join.total)
        idle = branches.idle_between(work, join, low, join.next_branch)
        work.to_admit += idle
        for row in idle:
            if row.role == Role.BRANCH:
                row.windowed = True
                places -= 1
        if places and work.is_over_budget:
            work.defer(Job.WIDEN, join, position=places)
            return


def lets_branches_start(join: Row) -> bool:
    """Whether the join's branches may start. After a join has fired they still may, unless it cancels the rest."""
    runs_on = join.phase == Phase.DECIDED and join.rule.need is not None and not join.rule.cancel_rest
    return is_waiting(join) or (runs_on and join.doom_id is None)


def takes_values(work: UnitOfWork, join: Row) -> bool:
    """Whether anyone gets the merged value."""
    plan = join.rule
    if plan.merge == Merge.NONE or (plan.runs_then and not plan.then_takes_value):
        return False
    if not plan.has_then_steps:
        return True
    steps = branches.then_steps(work, join)
    return not steps or steps[0].takes_input


def is_waiting(join: Row) -> bool:
    return join.phase == Phase.WAITING and join.verdict is None


def arrive(work: UnitOfWork, join: Row, branch_id: str, branch: Row | None) -> None:
    """Counts a branch's verdict. `branch` is None for a borrowed task that was pruned, which counts as failed."""
    if branch is not None and branch.verdict is State.SUCCESS:
        join.succeeded += 1
    else:
        join.failed += 1
    is_reused_part = branch is not None and branch.likeness is not None and branch.attempt == 0
    if is_waiting(join) and is_reused_part and join.rule.need is not None:
        work.to_evaluate.append(join)
    elif join.phase != Phase.DECIDED and join.verdict is None:
        evaluate(work, join)
    elif join.kind == Kind.JOIN and (branch is None or branch.reason != CancelReason.PARENT):
        work.note(join, JOIN_REDUNDANT, "late", branch_id)


def note_stray(work: UnitOfWork, row: Row, why: str) -> None:
    """Records on the row's joins that a message or an outcome of the row changed nothing."""
    ids = [row.parent_id] if row.role == Role.BRANCH and row.parent_id else []
    for join in work.rows(ids + waits.borrowers(work, row)).values():
        if join.kind == Kind.JOIN:
            work.note(join, JOIN_REDUNDANT, why, row.id)


def evaluate(work: UnitOfWork, join: Row) -> None:
    """Decides a waiting join if its counts allow that, and otherwise updates its `slack`."""
    if not is_waiting(join) or join.id in work.building:
        return
    pending = join.total - join.succeeded - join.failed
    decision = rules.decide(join.rule, join.succeeded, join.failed, pending, join.is_open)
    if decision is None:
        join.slack = rules.slack(join.rule, join.succeeded, pending, join.is_open)
    else:
        _decide(work, join, decision, timed_out=False)


def reach_deadline(work: UnitOfWork, join: Row) -> None:
    if join.borrows and deferred.of_task(work, join, Job.WAIT):
        # A borrowed branch may have ended in time, and not be counted yet.
        join.set_timer(Timer.DEADLINE, work.now + _CATCH_UP_SECONDS)
    else:
        decision = rules.at_deadline(join.rule, join.succeeded, join.total, join.is_open)
        _decide(work, join, decision, timed_out=True)


def _decide(work: UnitOfWork, join: Row, decision: Decision, timed_out: bool) -> None:
    plan = join.rule
    branch_outcomes = outcomes.of(work, join)
    store_id = work.transaction.database.id
    join.phase = Phase.DECIDED.value
    join.slack = 0
    join.wake_at = None
    if decision is Decision.FAIL:
        error, cause_id = failures.join_failed(join, branch_outcomes, store_id, work.now, timed_out)
        work.fail(join, error, cause_id)
        return
    value = values.NONE
    if plan.merge == Merge.FLAT or takes_values(work, join):
        try:
            value = merge.merged(plan, join.named, branch_outcomes, store_id)
        except merge.Unmergeable as unmergeable:
            work.fail(join, unmergeable.error, unmergeable.task_id)
            return
        work.budget_left -= len(value) // BYTES_PER_UNIT
    # Even if no branch is pending: a chain's earlier steps go on after its last step has been cancelled and counted.
    if (plan.cancel_rest or timed_out) and join.succeeded < join.total:
        cascade.sweep(work, join, join.id, losers_only=True)
    _fire(work, join, value)


def _fire(work: UnitOfWork, join: Row, value: bytes) -> None:
    """Hands the merged value to the join's `then`. Without a `then`, the join succeeds with the value."""
    plan = join.rule
    if plan.runs_then:
        join.takes_input = plan.then_takes_value
        join.input = value if plan.then_takes_value else None
        if not taking.takes_earlier_outcome(work, join):
            join.due_at = None if plan.then_delay is None else work.now + plan.then_delay
            work.send(join)
    elif plan.has_then_steps:
        steps = branches.then_steps(work, join)
        if steps[0].takes_input and steps[0].state is State.IDLE:
            steps[0].input = value
        work.to_admit += steps
        waiting.follow(work, join, steps[-1])
    else:
        work.succeed(join, value)
