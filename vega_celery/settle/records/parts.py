"""Finds the parts of a carried call in the tree. A part is a `Row`, or the few columns that `offers.parts_of` gives."""

from collections.abc import Iterator
from typing import Any

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Kind, Role
from vega_celery.lifecycle.offers import THEN, Catch, Form, Likeness
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.workflows import TASK_WORK, Call, CallKind
from vega_celery.settle import restoring, runs
from vega_celery.store import offers, tree, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

Found = Iterator[tuple[int, Any, Catch | None]]
"""Each part that is not spent, with the number of its branch, and any catch that comes from its input."""


def of_call(work: UnitOfWork, call: Call) -> Found:
    """An open join's branches belong to the calls that added them."""
    row = work.find(call.target) if call.kind in TASK_WORK else None
    if row is None:
        return
    if call.kind == CallKind.OPEN or (call.kind == CallKind.START and call.detail is not None):
        yield from _of_join(work, runs.latest(work, row), with_branches=call.kind == CallKind.START)
    elif call.kind == CallKind.ADD and row.role == Role.BRANCH and _is_in_chain_or_nested(row):
        yield from _of_branch(work, 0, restoring.rows_of_branch(work, row))
    elif row.kind == Kind.TASK:
        yield from _of_branch(work, 0, [row])


def branches_that_worked(work: UnitOfWork, call: Call) -> set[int]:
    """Those with a part that has succeeded, or that has a record or children."""
    return {
        branch
        for branch, part, _ in of_call(work, call)
        if part.state == State.SUCCESS or part.calls or (part.kind == Kind.TASK and part.has_children)
    }


def spend_shared(work: UnitOfWork, workflow: Row) -> None:
    """A retry may have reused a part of a join that has been undone since. The reuse is spent with it."""
    below = work.rows(found.id for found in tree.descendants(work, workflow))
    oldest_first = sorted(below.values(), key=lambda row: row.seq)
    undone: set[str] = set()
    for row in oldest_first:
        if row.spent or row.parent_id in undone:
            undone.add(row.id)
    for row in oldest_first:
        holder = row if row.origin_id in undone and row.attempt == 0 else None
        while holder is not None and holder.state is State.SUCCESS:
            holder.spent = True
            undone.add(holder.id)
            parent = below.get(holder.parent_id or "")
            holder = parent if parent is not None and parent.kind == Kind.JOIN else None


def has_begun(part: Any) -> bool:
    """Whether it has an outcome or an idempotency key to pass on."""
    return bool(part.state == State.SUCCESS or part.attempt or (part.lineage and was_admitted(part)))


def was_admitted(part: Any) -> bool:
    return Likeness.load(part.likeness).fed is not None


def input_of(part: Any) -> str:
    """A part that takes no value, and travelled in a parcel, was never admitted."""
    return Likeness.load(part.likeness).fed or ""


def _is_in_chain_or_nested(row: Row) -> bool:
    return row.kind == Kind.JOIN or not Likeness.load(row.likeness).form.startswith(Form.ADDED)


def _of_branch(work: UnitOfWork, number: int, steps: list[Row]) -> Found:
    for step in steps:
        yield from ((number, part, catch) for _, part, catch in _of(work, runs.latest(work, step)))


def _of(work: UnitOfWork, found: Any) -> Found:
    if found.kind == Kind.JOIN:
        yield from _of_join(work, work.row(found.id))
    elif found.likeness is not None and not found.spent:
        yield THEN, found, None


def _of_join(work: UnitOfWork, join: Row, with_branches: bool = True) -> Found:
    if join.spent:
        return
    built = restoring.with_branches(work, join)
    fed_catch = Catch.FED_UNDONE if _was_fed_undone_value(work, built) else None
    if join.likeness is not None:
        yield THEN, join, fed_catch if input_of(join) else None
    for child in offers.parts_of(work, built):
        is_then = child.role == Role.THEN
        latest = child if child.resumed_id is None else runs.latest(work, work.row(child.id))
        is_in_later_join = latest.id != child.id and latest.role != Role.CHILD
        if (is_then or with_branches) and not is_in_later_join:
            for _, part, catch in _of(work, latest):
                is_fed = is_then and input_of(part)
                yield THEN if is_then else child.branch, part, catch or (fed_catch if is_fed else None)
        fed_catch = None if is_then else fed_catch
    for number, steps in restoring.borrowed_from_earlier(work, built).items() if with_branches else ():
        if steps[-1].verdict not in (None, State.SUCCESS) and steps[-1].resumed_id is None:
            yield from _of_branch(work, number, steps)


def _was_fed_undone_value(work: UnitOfWork, join: Row) -> bool:
    borrowed = work.rows(waits.succeeded_borrowed(work, join)).values() if join.borrows else ()
    return any(row.spent and (work.blob(row, "result") or values.NONE) != values.NONE for row in borrowed)
