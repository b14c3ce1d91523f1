"""The settle step: however a task ends, this draws every consequence in the same transaction.

A task is *stopped* when others can count it: it ended, or its cancel was accepted. It has *ended* when its
state is final. The two differ only while it is `cancelling`.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from vega_celery.keys import policies
from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Kind, Phase, Role
from vega_celery.lifecycle.states import FINAL, CancelReason, State
from vega_celery.settle import admission, compensation, joining, stand_ins
from vega_celery.settle.work import Work
from vega_celery.signals import cascade
from vega_celery.store import outbox, tree, waits
from vega_celery.store.database import Database, Transaction
from vega_celery.store.rows import Row
from vega_celery.store.step import Effects
from vega_celery.store.waits import Wait, Why

T = TypeVar("T")


def apply(
    database: Database, change: Callable[[Work], T], stripes: Iterable[int] = (), has_broker: bool = True
) -> tuple[T, Effects]:
    """Commits `change` with all that follows from it. It may be called more than once."""

    def step(transaction: Transaction) -> tuple[T, Effects]:
        work = Work(transaction, has_broker)
        result = change(work)
        drain(work)
        outbox.collect(work)
        work.flush()
        work.flush_events()
        return result, work.effects

    return database.transact(step, stripes)


def drain(work: Work) -> None:
    """Stopping comes before starting, so nothing starts that this step is about to cancel."""
    while True:
        if work.stopped:
            _on_stopped(work, _all(work.stopped))
        elif work.ended:
            _on_ended(work, _all(work.ended))
        elif work.news:
            _deliver(work, *heapq.heappop(work.news)[2:])
        elif work.freed_keys:
            key = next(iter(work.freed_keys))
            if heir := policies.hand_over(work, key):
                admission.proceed(work, heir)
            else:
                del work.freed_keys[key]
        elif work.to_admit:
            admission.admit(work, work.to_admit.popleft())
        else:
            return


def announce(work: Work, rows: list[Row], kinds: Iterable[Why]) -> None:
    taken = waits.take(work, rows, kinds)
    waiters = work.rows(wait.waiter_id for wait in taken)
    for wait in taken:
        if wait.waiter_id in waiters:
            work.tell(waiters[wait.waiter_id], wait, work.row(wait.target_id))


def _all(queue: deque[Row]) -> list[Row]:
    rows = list(queue)
    queue.clear()
    return rows


def _on_stopped(work: Work, rows: list[Row]) -> None:
    for row in rows:
        row.slack = 0
        never_ran = row.kind != Kind.TASK and row.attempt == 0
        if row.state is State.ERROR and (row.cascades or never_ran):
            cascade.doom(work, row, row.id)
        elif row.state is State.ERROR:
            stand_ins.abandon_replacement(work, row)
        _tell_join(work, row, Kind.JOIN)
    announce(work, rows, waits.ON_VERDICT)


def _tell_join(work: Work, row: Row, kind: Kind) -> None:
    join = work.find(row.parent_id) if row.role == Role.BRANCH else None
    if join is not None and join.kind == kind:
        work.tell(join, Wait(join.id, Why.BRANCH, row.id, 0, None, False), row)


def _on_ended(work: Work, rows: list[Row]) -> None:
    for row in rows:
        _tell_join(work, row, Kind.SCOPE)
        if row.windowed and row.parent_id is not None:
            joining.widen(work, work.row(row.parent_id), 1)
        if row.state is State.SUCCESS and not row.keeps_payload:
            if row.compensates or row.rule.has_then_steps:
                compensation.release_arguments(work, row)
            row.payload = row.options = row.input = row.undo = None
        _owe_report(work, row)
        _await_stragglers(work, row)
    announce(work, rows, waits.ON_END)


def _owe_report(work: Work, row: Row) -> None:
    if row.reports and row.id in work.reported_by_caller:
        row.report_at = None if work.caller_has_reported else work.now + work.transaction.database.lease
    elif row.reports:
        row.report_at = work.now
        work.effects.reports.append(row.id)


def _await_stragglers(work: Work, row: Row) -> None:
    """A key is freed, and a compensation starts, only when the work that they concern has really stopped."""
    owes = compensation.is_owed(row)
    has_cancelled = row.key_slot is not None and (row.doom_id is not None or row.kind != Kind.TASK)
    below = tree.descendants(work, row) if owes or has_cancelled else []
    # The key waits for nothing that has yet to start, which could be waiting for this very key.
    cancelling = work.rows(found.id for found in below if has_cancelled and found.state == State.CANCELLING)
    for straggler in cancelling.values():
        waits.watch(work, row, Why.RELEASE, straggler)
    if not cancelling:
        _leave_key(work, row)
    if owes:
        unfinished = work.rows(found.id for found in below if found.state not in FINAL)
        unfinished |= {it.id: it for it in compensation.borrowed(work, row) if not it.is_final}
        row.blockers = len(unfinished)
        for straggler in unfinished.values():
            waits.watch(work, row, Why.STOP, straggler)
        if not unfinished:
            compensation.start(work, row)


def _leave_key(work: Work, row: Row) -> None:
    if row.key is not None and row.key_turn is not None:
        policies.leave(work, row, row.key)
        work.freed_keys[row.key] = None


def _deliver(work: Work, waiter: Row, wait: Wait, target: Row | None) -> None:
    """`target` is None if it was pruned before the wait was armed."""
    if wait.kind == Why.RESULT and target is not None and target.parent_id == waiter.id:
        work.effects.followers[target.id] = waiter.id
    if wait.kind == Why.BRANCH:
        joining.arrive(work, waiter, wait.target_id, target)
    elif wait.kind == Why.STOP:
        waiter.blockers -= 1
        if waiter.blockers == 0:
            compensation.start(work, waiter)
    elif wait.kind == Why.RELEASE:
        if not any(other.pending for other in waits.of(work, waiter, [Why.RELEASE])):
            _leave_key(work, waiter)
    elif waiter.verdict is not None:
        return
    elif wait.kind == Why.OWNER:
        if waiter.state is State.IDLE and not waiter.spared:
            # Started in a cancelled tree while the body unwound, and it did not turn out to be clean-up.
            cascade.cancel(work, waiter, CancelReason.PARENT, (target and target.doom_id) or wait.target_id)
        elif waiter.is_open and waiter.phase != Phase.DECIDED:
            cascade.cancel(work, waiter, CancelReason.ORPHANED_INTENT, wait.target_id)
    elif target is not None and target.verdict is State.SUCCESS:
        _deliver_success(work, waiter, wait, target)
    elif target is not None and target.verdict is State.ERROR and wait.kind != Why.AFTER:
        work.fail(waiter, work.blob(target, "error"), target.id)
    else:
        cascade.cancel(work, waiter, CancelReason.DEP_FAILURE, wait.target_id)


def _deliver_success(work: Work, waiter: Row, wait: Wait, target: Row) -> None:
    if wait.kind == Why.RESULT:
        work.succeed(waiter, work.blob(target, "result") if waiter.keeps_result else None)
        return
    if wait.kind == Why.FEED and waiter.takes_input:
        waiter.input = work.blob(target, "result") or values.NONE
    waiter.blockers -= 1
    if waiter.blockers == 0:
        admission.dependencies_met(work, waiter)
