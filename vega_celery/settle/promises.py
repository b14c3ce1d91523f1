"""Writes and decides promises. The first decision to be committed wins."""

from vega_celery.lifecycle import promises, values
from vega_celery.lifecycle.drafts import Draft
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import State
from vega_celery.settle import writing
from vega_celery.store import tree
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def ensure(work: UnitOfWork, promise_id: str, name: str | None) -> Row:
    """The promise's row, which is written if there is none."""
    row = work.find(promise_id) or writing.write(work, promises.draft(promise_id, name), None)
    work.transaction.lock([row.stripe])
    if row.state is State.IDLE:
        work.move(row, State.PARKED_DEPS)
    return row


def admit(work: UnitOfWork, row: Row) -> None:
    """Admits a promise or a decision that was written in a caller's transaction."""
    promise_id = row.id if row.is_promise else row.parent_id
    catch_up(work, ensure(work, promise_id or "", values.to_text(work.blob(row, "label"))))


def decide(work: UnitOfWork, decision: Draft) -> bool:
    """Returns whether this decision is the one that counts, also when it is repeated after a lost reply."""
    promise = ensure(work, decision.decides or "", values.to_text(decision.label))
    catch_up(work, promise)
    _apply(work, promise, decision.id, decision.input, decision.payload)
    return promise.call == decision.id


def catch_up(work: UnitOfWork, row: Row) -> None:
    """If the row is a promise, applies the decisions that callers have committed, which go before any later one."""
    if row.is_promise:
        for staged in tree.staged_children(work, row, Placeholder.DECISION.value):
            row.has_children = True
            _apply(work, row, staged.id, work.blob(staged, "input"), work.blob(staged, "payload"))
            work.succeed(staged, None)


def receive(row: Row) -> None:
    """If the row is a promise, notes that a waiter has had its outcome. From now on it can be pruned."""
    if row.is_promise:
        row.is_received = True


def _apply(work: UnitOfWork, promise: Row, decision_id: str | None, value: bytes | None, error: bytes | None) -> None:
    if promise.is_final:
        return
    if promise.state is State.IDLE:
        work.move(promise, State.PARKED_DEPS)
    promise.call = decision_id
    if error is None:
        work.succeed(promise, value)
    else:
        work.fail(promise, error)
