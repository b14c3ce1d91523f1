"""The settle step: however a task ends, this draws every consequence in the same transaction.

A task is *stopped* when others can count it: it ended, or its cancel was accepted. It has *ended* when its
state is final. The two differ only while it is `cancelling`.

A step has a budget. Past it, what is merely late if it waits is committed as jobs, which later steps do.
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
from vega_celery.settle import admission, cascade, key_policies, placeholders
from vega_celery.settle.joins import compensation, joining, merge
from vega_celery.store import deferred, outbox, rules, tree, waits
from vega_celery.store.database import Database, Transaction
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import FEW, Effects, UnitOfWork

T = TypeVar("T")

_OWN = -1  # in place of a branch's number: it is the join's own child, and is counted in the step that ends it


def apply(
    database: Database, change: Callable[[UnitOfWork], T], stripes: Iterable[int] = (), has_broker: bool = True
) -> tuple[T, Effects]:
    """Commits `change` with all that follows from it. It may be called more than once."""

    def run(transaction: Transaction) -> tuple[T, Effects]:
        work = UnitOfWork(transaction, has_broker, is_bounded=True)
        result = change(work)
        drain(work)
        outbox.collect(work)
        work.flush()
        work.flush_events()
        return result, work.effects

    return database.transact(run, stripes)


def drain(work: UnitOfWork) -> None:
    """Stopping comes before starting, so nothing starts that this step is about to cancel."""
    while True:
        if work.stopped:
            _on_stopped(work, _all(work.stopped))
        elif work.ended:
            _on_ended(work, _all(work.ended))
        elif work.waits_to_deliver:
            waiter, wait, target = heapq.heappop(work.waits_to_deliver)[2:]
            if work.is_over_budget and wait.branch != _OWN:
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
        elif work.to_compensate:
            join = heapq.heappop(work.to_compensate)[2]
            if work.is_over_budget:
                work.defer(Job.COMPENSATE, join)
            else:
                compensation.start_when_stopped(work, join)
        else:
            return


def announce(work: UnitOfWork, rows: list[Row], kinds: Collection[WaitKind]) -> None:
    # The next attempt arms new waits on its owner, which a job for this attempt must not take.
    are_all_taken = list(kinds) == [WaitKind.OWNER]
    taken = waits.take(work, rows, kinds, are_all_taken)
    if len(taken) >= waits.MOST_TAKEN and not are_all_taken:
        for row in (row for row in rows if row.watched):
            work.defer(Job.ANNOUNCE, row, detail=" ".join(kinds))
    if len(taken) > FEW:
        for wait in waits.oldest_first(work, taken):
            work.defer_wait(work.row(wait.target_id), wait)
        return
    waiters = work.rows(wait.waiter_id for wait in taken)
    for wait in taken:
        if wait.waiter_id in waiters:
            work.tell(waiters[wait.waiter_id], wait, work.row(wait.target_id))


def _all(queue: deque[Row]) -> list[Row]:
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
    join = work.find(row.parent_id) if row.role == Role.BRANCH else None
    if join is not None and join.kind == kind:
        work.tell(join, Wait(join.id, WaitKind.BRANCH, row.id, _OWN, None, False), row)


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
    if row.compensates or row.rule.has_then_steps:
        compensation.release_arguments(work, row)
    row.set(dict.fromkeys(rules.ARGUMENTS))


def _draw_consequences(work: UnitOfWork, row: Row) -> None:
    """Whatever is added here needs a column in `rules.CONSEQUENCES`, which keeps the shortcuts off such a row."""
    if row.windowed and row.parent_id is not None:
        joining.widen(work, work.row(row.parent_id), 1)
    free_key(work, row)
    if compensation.is_owed(row):
        work.look_at_compensation(row)


def free_key(work: UnitOfWork, row: Row) -> None:
    """Once what the row's end has cancelled has really stopped."""
    if row.key is None or row.key_turn is None:
        return
    if row.key_slot is not None and row.has_children and (row.doom_id is not None or row.kind != Kind.TASK):
        if waits.is_armed(work, row, WaitKind.RELEASE):
            return
        if deferred.in_tree(work, row, up_to=Job.SWEEP):
            work.defer(Job.FREE_KEY, row)
            return
        # The key waits for nothing that has yet to start, which could be waiting for this very key.
        cancelling = work.rows(found.id for found in islice(tree.cancelling(work, row), tree.PAGE))
        for straggler in cancelling.values():
            waits.watch(work, row, WaitKind.RELEASE, straggler)
        if cancelling:
            return
    key_policies.leave(work, row, row.key)
    work.freed_keys[row.key] = None


def deliver(work: UnitOfWork, waiter: Row, wait: Wait, target: Row | None) -> None:
    """`target` is None if it was pruned before the wait was armed."""
    if wait.kind == WaitKind.RESULT and target is not None and target.parent_id == waiter.id:
        work.effects.followers[target.id] = waiter.id
    if wait.kind == WaitKind.BRANCH:
        joining.arrive(work, waiter, wait.target_id, target)
    elif wait.kind == WaitKind.STOP:
        waiter.blockers -= 1
        if waiter.blockers <= 0:
            work.look_at_compensation(waiter)
    elif wait.kind == WaitKind.RELEASE:
        free_key(work, waiter)
    elif waiter.verdict is not None:
        return
    elif wait.kind == WaitKind.OWNER:
        if waiter.state is State.IDLE and not waiter.spared:
            # Started in a cancelled tree while the body unwound, and it did not turn out to be clean-up.
            cascade.cancel(work, waiter, CancelReason.PARENT, (target and target.doom_id) or wait.target_id)
        elif waiter.is_open and waiter.phase != Phase.DECIDED:
            cascade.cancel(work, waiter, CancelReason.ORPHANED_INTENT, wait.target_id)
    elif target is not None and target.verdict is State.SUCCESS:
        _deliver_success(work, waiter, wait, target)
    elif target is not None and target.verdict is State.ERROR and wait.kind != WaitKind.AFTER:
        work.fail(waiter, work.blob(target, "error"), target.id)
    elif not deferred.will_be_swept(work, waiter):  # `parent` outranks `dep-failure`
        cascade.cancel(work, waiter, CancelReason.DEP_FAILURE, wait.target_id)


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
