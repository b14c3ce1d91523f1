"""A workflow's waits: answers them, parks the workflow on one, and wakes it. Also holds one that cannot be replayed.

A wait gets its answer under the locks of both the workflow and the target. So it is the target's end or the timeout,
never both, and a wait that is armed cannot miss that end.
"""

from collections.abc import Mapping

from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import NotResumable, TaskCancelled, WaitTimeout
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.timers import Timer
from vega_celery.lifecycle.waits import Wait, WaitKind
from vega_celery.lifecycle.workflows import NO_CALL, Call, CallKind, Ruling
from vega_celery.settle import cycles, promises
from vega_celery.store import waits, workflows
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def look(work: UnitOfWork, call: Call, is_time_up: bool = False) -> Call:
    """The wait or the sleep with its answer, if it has one by now."""
    target = None if call.target is None else work.row(call.target)
    if target is not None and not target.is_final:
        promises.catch_up(work, target)
    if target is not None and target.is_final:
        return _with_outcome(work, call, target)
    if call.until is None or not (is_time_up or call.until <= work.now):
        return call
    if target is None:
        return call.answered()
    ended = "been decided" if target.is_promise else "ended"
    return call.failed(values.stored_error(WaitTimeout, f"{_named(work, target)} had not {ended} in time"))


def park(work: UnitOfWork, row: Row, call: Call) -> None:
    """Parks the workflow on a call that had no answer when the body came to it."""
    _leave(work, row)
    row.parked_on = call.number
    if call.number != NO_CALL:
        row.parks = (row.parks or 0) + 1
    call = look(work, call)
    if call.is_answered:
        _wake(work, row, call)
        return
    row.set_timer(Timer.WAKE, call.until)
    if call.kind == CallKind.SLEEP:
        row.due_at = call.until
    if call.target is not None:
        waits.watch(work, row, WaitKind.AWAIT, work.row(call.target), branch=row.epoch)
        if call.until is None:
            cycles.refuse(work, row, [call.target])


def deliver(work: UnitOfWork, row: Row, wait: Wait, target: Row | None) -> None:
    """The target of a wait has ended. A deferred delivery may come after the timeout, and is then about nothing."""
    if row.parked_on is not None and wait.branch == row.epoch and target is not None:
        _wake(work, row, _with_outcome(work, Call(row.parked_on, CallKind.WAIT.value, "", ""), target))


def reach_timer(work: UnitOfWork, row: Row) -> None:
    """A sleep has ended, or a wait has come to its timeout."""
    if row.parked_on is None or row.parked_on == NO_CALL:
        wake(work, row)
        return
    call = look(work, workflows.one(work, row, row.parked_on), is_time_up=True)
    if call.target is not None:
        waits.remove(work, row, WaitKind.AWAIT, call.target)
    _wake(work, row, call)


def hold(work: UnitOfWork, row: Row, error: bytes | None) -> None:
    """Parks a workflow, or a task of one, until it is resumed or cancelled. Nothing else in its tree changes."""
    _leave(work, row)
    row.is_held = True
    work.set_error(row, error)


def failed_target(work: UnitOfWork, row: Row, error: bytes | None) -> str | None:
    """The task that the workflow waited for, if the body has let that task's error through."""
    call = workflows.fatal_wait(work, row)
    is_same_type = call and values.error_start(call.value or b"")[0] == values.error_start(error or b"")[0]
    return call.target if call and is_same_type else None


def rule(work: UnitOfWork, row: Row, rulings: Mapping[str, Ruling]) -> None:
    """Stores a ruling on the calls in doubt that have each name."""
    if not row.is_held:
        raise NotResumable(f"task {row.id} is not held: give repeat or reuse to the run that `vega why` names as held")
    for name, ruling in rulings.items():
        if not workflows.rule(work, row, name, ruling):
            raise NotResumable(f"no call named {name!r} is in doubt in task {row.id}: its error gives the name")


def wake(work: UnitOfWork, row: Row) -> None:
    row.due_at = None
    work.send(row, "woken")


def _leave(work: UnitOfWork, row: Row) -> None:
    row.is_waking = row.is_waking or row.state is State.RUNNING or None
    row.redelivered = row.due_at = None
    work.move(row, State.PARKED_DEPS)


def _wake(work: UnitOfWork, row: Row, call: Call) -> None:
    if call.number != NO_CALL:
        workflows.answer(work, row, call)
    wake(work, row)


def _with_outcome(work: UnitOfWork, call: Call, target: Row) -> Call:
    """The record gets a copy of the outcome, so a replay reads no other task."""
    promises.receive(target)
    call = call._replace(saw=target.state.value)
    if target.state is State.ERROR:
        return call.failed(work.blob(target, "error"))
    if target.state is State.CANCELLED:
        arguments = [target.reason, target.id, target.cause_id]
        return call.failed(values.stored_error(TaskCancelled, "it was cancelled", arguments=arguments))
    result = work.blob(target, "result")
    if result == values.FORGOTTEN:
        return call.failed(values.stored_error(ValueError, f"the value of {_named(work, target)} was forgotten"))
    return call.answered(result)


def _named(work: UnitOfWork, row: Row) -> str:
    return f"promise {values.to_text(work.blob(row, 'label'))!r}" if row.is_promise else f"task {row!r}"
