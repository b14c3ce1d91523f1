"""Runs the settle step: commits a change to a task, and draws its consequences in the same transaction.

A task is *stopped* when others can count it: it ended, or its cancel was accepted. It has *ended* when its
state is final. The two differ only while it is `cancelling`.

A transaction has a budget. Once it is over budget, the consequences that can safely come later are stored as deferred
jobs, which later transactions do.
"""

import heapq
from collections import deque
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from typing import TypeVar

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Kind, Phase, Role
from vega_celery.lifecycle.jobs import Job
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.lifecycle.waits import ON_END, ON_VERDICT, Wait, WaitKind
from vega_celery.settle import admission, cascade, key_policies, placeholders, promises
from vega_celery.settle.flow import holding
from vega_celery.settle.joins import compensation, joining, merge
from vega_celery.settle.workflows import parking
from vega_celery.store import deferred, offers, outbox, rules, tree, waits, workflows
from vega_celery.store.database import Database, Transaction
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import FEW, Effects, UnitOfWork

T = TypeVar("T")

# In a wait, in place of a branch's number: the branch is the join's own child. Such a wait is never deferred, so the
# branch is counted in the transaction that ends it.
_OWN_BRANCH = -1


def apply(
    database: Database, change: Callable[[UnitOfWork], T], stripes: Iterable[int] = (), publishes: bool = True
) -> tuple[T, Effects]:
    """Commits `change` with its consequences. `change` is called again if the transaction has to start again."""

    def run(transaction: Transaction) -> tuple[T, Effects]:
        work = UnitOfWork(transaction, publishes, is_bounded=True)
        result = change(work)
        drain(work)
        holding.screen(work)
        outbox.collect(work)
        work.flush()
        work.flush_events()
        return result, work.effects

    return database.transact(run, stripes)


def drain(work: UnitOfWork) -> None:
    """Draws the consequences that are queued in `work`, until none is left.

    Stopping comes before starting, so nothing starts that this transaction is about to cancel.
    """
    while True:
        if work.stopped:
            _on_stopped(work, _take_all(work.stopped))
        elif work.ended:
            _on_ended(work, _take_all(work.ended))
        elif work.waits_to_deliver:
            _, _, waiter, wait, target = heapq.heappop(work.waits_to_deliver)
            if work.is_over_budget and wait.branch != _OWN_BRANCH:
                work.defer_wait(target or waiter, wait)
            else:
                deliver(work, waiter, wait, target)
        elif work.freed_keys:
            key = next(iter(work.freed_keys))
            if heir := key_policies.hand_over(work, key):
                admission.proceed(work, heir)
            else:
                del work.freed_keys[key]
        elif work.to_admit:
            row = work.to_admit.popleft()
            if not work.is_over_budget:
                admission.admit(work, row)
            elif row.state is State.IDLE:
                work.defer(Job.ADMIT, row)
        elif work.to_evaluate:
            joining.evaluate(work, work.to_evaluate.popleft())
        elif work.to_compensate:
            _, _, join = heapq.heappop(work.to_compensate)
            if work.is_over_budget:
                work.defer(Job.COMPENSATE, join)
            else:
                compensate(work, join)
        else:
            return


def compensate(work: UnitOfWork, row: Row) -> None:
    """Goes on with a join's compensation or a workflow's undos. The workflow's key is free once they have ended."""
    compensation.start_when_stopped(work, row)
    if row.is_workflow:
        free_key(work, row)


def announce(work: UnitOfWork, rows: list[Row], kinds: Collection[WaitKind]) -> None:
    """Takes the armed waits of these kinds on `rows`, and queues or defers their delivery."""
    # `OWNER` waits are all taken now: a deferred job would also take those that the owner's next attempt arms.
    are_all_taken = list(kinds) == [WaitKind.OWNER]
    taken = waits.take(work, rows, kinds, are_all_taken)
    if len(taken) >= waits.MOST_TAKEN and not are_all_taken:
        for row in rows:
            if row.watched:
                work.defer(Job.ANNOUNCE, row, detail=" ".join(kinds))
    if len(taken) > FEW:
        for wait in waits.oldest_first(work, taken):
            work.defer_wait(work.row(wait.target_id), wait)
        return
    waiters = work.rows(wait.waiter_id for wait in taken)
    for wait in taken:
        if wait.waiter_id in waiters:
            work.queue_delivery(waiters[wait.waiter_id], wait, work.row(wait.target_id))


def _take_all(queue: deque[Row]) -> list[Row]:
    rows = list(queue)
    queue.clear()
    return rows


def _on_stopped(work: UnitOfWork, rows: list[Row]) -> None:
    for row in rows:
        row.slack = 0
        never_ran = row.kind != Kind.TASK and row.attempt == 0
        if row.state is State.ERROR and (row.cascades or never_ran):
            cascade.cancel_descendants(work, row, row.id)
        elif row.state is State.ERROR:
            placeholders.abandon_replacement(work, row)
        _tell_join(work, row, Kind.JOIN)
    announce(work, rows, ON_VERDICT)


def _tell_join(work: UnitOfWork, row: Row, kind: Kind) -> None:
    """If the row is a branch of a parent of this kind, queues its arrival there.

    A join counts a branch when the branch stops. A scope counts it only when it ends.
    """
    join = work.find(row.parent_id) if row.role == Role.BRANCH else None
    if join is not None and join.kind == kind:
        wait = Wait(join.id, WaitKind.BRANCH, row.id, branch=_OWN_BRANCH, branch_name=None, pending=False)
        work.queue_delivery(join, wait, row)


def _on_ended(work: UnitOfWork, rows: list[Row]) -> None:
    for row in rows:
        _tell_join(work, row, Kind.SCOPE)
        if rules.will_never_run_again(row.state, row.keeps_payload):
            _erase_arguments(work, row)
        work.owe_report(row, is_taken=row.id in work.reported_by_caller)
        if not rules.has_no_consequence(row):
            _draw_consequences(work, row)
    announce(work, rows, ON_END)


def _erase_arguments(work: UnitOfWork, row: Row) -> None:
    if (row.compensates and not row.is_workflow) or row.rule.has_then_steps:
        compensation.release_arguments(work, row)
    row.set(dict.fromkeys(rules.ARGUMENTS))


def _draw_consequences(work: UnitOfWork, row: Row) -> None:
    """Whatever is added here needs a column in `rules.CONSEQUENCES`, which keeps the shortcuts off such a row."""
    if row.windowed and row.parent_id is not None:
        joining.widen(work, work.row(row.parent_id), 1)
    free_key(work, row)
    if compensation.is_owed(row):
        work.queue_compensation(row)
    if row.state is State.SUCCESS and row.calls is not None:
        workflows.erase_for_success(work, row)
        if row.retries or row.origin_id is not None:
            offers.remove_all(work, row)


def free_key(work: UnitOfWork, row: Row) -> None:
    """Gives up the ended row's key or its place in line. A holder waits until its cancelled descendants have ended."""
    if row.key is None or row.key_turn is None or (row.is_workflow and compensation.is_owed(row)):
        return
    may_have_cancelled_children = row.has_children and (row.doom_id is not None or row.kind != Kind.TASK)
    if row.key_slot is not None and may_have_cancelled_children:
        if waits.is_armed(work, row, WaitKind.RELEASE):
            return
        if deferred.in_tree(work, row, up_to=Job.SWEEP):
            work.defer(Job.FREE_KEY, row)
            return
        # Only `cancelling` descendants are waited for. A descendant that has yet to start could need this very key.
        cancelling = work.rows(found.id for found in islice(tree.cancelling(work, row), tree.PAGE))
        for straggler in cancelling.values():
            waits.watch(work, row, WaitKind.RELEASE, straggler)
        if cancelling:
            return
    key_policies.leave(work, row, row.key)
    work.freed_keys[row.key] = None


def deliver(work: UnitOfWork, waiter: Row, wait: Wait, target: Row | None) -> None:
    """Tells `waiter` that its wait is over. `target` is None if that task was pruned before the wait was armed."""
    if wait.kind == WaitKind.RESULT and target is not None and target.parent_id == waiter.id:
        work.effects.followers[target.id] = waiter.id
    if target is not None and wait.kind in ON_VERDICT and waiter.verdict is None:
        promises.receive(target)
    if wait.kind == WaitKind.AWAIT:
        parking.deliver(work, waiter, wait, target)
    elif wait.kind == WaitKind.BRANCH:
        joining.arrive(work, waiter, wait.target_id, target)
    elif wait.kind == WaitKind.STOP:
        waiter.blockers -= 1
        if waiter.blockers <= 0:
            work.queue_compensation(waiter)
    elif wait.kind == WaitKind.RELEASE:
        free_key(work, waiter)
    elif waiter.verdict is not None:
        return
    elif wait.kind == WaitKind.OWNER:
        if waiter.state is State.IDLE and not waiter.spared:
            # The waiter was started in a cancelled tree while the body unwound, and did not turn out to be clean-up.
            doom_id = None if target is None else target.doom_id
            cascade.cancel(work, waiter, CancelReason.PARENT, doom_id or wait.target_id)
        elif waiter.is_open and waiter.phase != Phase.DECIDED:
            cascade.cancel(work, waiter, CancelReason.ORPHANED_INTENT, wait.target_id)
    elif target is not None and target.verdict is State.SUCCESS:
        _deliver_success(work, waiter, wait, target)
    elif target is not None and target.verdict is State.ERROR and wait.kind != WaitKind.AFTER:
        work.fail(waiter, work.blob(target, "error"), target.id)
    elif not deferred.will_be_swept(work, waiter):  # the reason `parent` outranks `dep-failure`
        cascade.cancel(work, waiter, CancelReason.DEP_FAILURE, wait.target_id)
        work.blame(waiter, wait.target_id)


def _deliver_success(work: UnitOfWork, waiter: Row, wait: Wait, target: Row) -> None:
    if wait.kind == WaitKind.RESULT:
        result = work.blob(target, "result") if target.keeps_result else values.UNKEPT
        work.succeed(waiter, result if waiter.keeps_result else None)
        return
    if wait.kind == WaitKind.FEED and waiter.takes_input:
        result = work.blob(target, "result")
        if values.is_missing(result):
            work.fail(waiter, values.stored_error(ValueError, merge.why_missing(target.id)), target.id)
            return
        waiter.input = result or values.NONE
    waiter.blockers -= 1
    if waiter.blockers == 0:
        admission.dependencies_met(work, waiter)
