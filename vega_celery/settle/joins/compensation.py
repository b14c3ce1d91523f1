"""Runs a join's compensation, once, after the join has ended without success and its branches have stopped."""

import base64
import json
from collections.abc import Sequence
from itertools import islice
from typing import Any

from vega_celery.lifecycle import values
from vega_celery.lifecycle.columns import SET_BY_A_CALL
from vega_celery.lifecycle.drafts import Draft, Phase, Role, compensation_id
from vega_celery.lifecycle.jobs import Job
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.settle import writing
from vega_celery.settle.joins import merge
from vega_celery.store import branches, deferred, outcomes, tree, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import FEW, UnitOfWork


def dump(steps: Sequence[Draft]) -> bytes:
    """The steps wait inside the join's row, so a join that succeeds leaves no trace of them."""

    def stored(value: object) -> object:
        return [base64.b64encode(value).decode()] if isinstance(value, bytes) else value

    return values.to_json([{name: stored(value) for name, value in step.columns().items()} for step in steps])


def _load(stored: bytes) -> list[Draft]:
    def loaded(value: Any) -> Any:
        return base64.b64decode(value[0]) if isinstance(value, list) else value

    return [
        Draft(**{name: loaded(step[name]) for name in SET_BY_A_CALL if name in step}) for step in json.loads(stored)
    ]


def is_owed(join: Row) -> bool:
    return join.compensates and join.state in (State.ERROR, State.CANCELLED)


def takes_values(work: UnitOfWork, join: Row) -> bool:
    return join.compensates and _load(work.blob(join, "undo") or b"[]")[0].takes_input


def start_when_stopped(work: UnitOfWork, join: Row) -> None:
    """Waits for some of what has not ended, and is called again when they have. An inner compensation comes first."""
    if not is_owed(join) or waits.is_armed(work, join, WaitKind.STOP):
        return
    if deferred.in_tree(work, join, up_to=Job.GATE):
        work.defer(Job.COMPENSATE, join)  # its branches may not all be written, or cancelled
        return
    stragglers: dict[str, Row] = {}
    inner = []
    for row in work.rows(found.id for found in islice(tree.unsettled(work, join), tree.PAGE)).values():
        if not row.is_final:
            stragglers[row.id] = row
        elif awaited := [wait.target_id for wait in waits.of(work, row, [WaitKind.STOP]) if wait.pending]:
            stragglers |= work.rows(awaited[:1])
        else:
            inner.append(row)
    while not stragglers and not inner and _has_borrowed(join) and (lent := waits.unfinished_borrowed(work, join, FEW)):
        stragglers = {row.id: row for row in work.rows(lent).values() if not row.is_final}
    if any(row.is_final for row in stragglers.values()):
        work.defer(Job.COMPENSATE, join)  # an inner join has yet to hear of that end
    elif inner:
        for row in (*inner, join):
            work.look_at_compensation(row)
    elif stragglers:
        join.blockers = len(stragglers)
        for straggler in stragglers.values():
            waits.watch(work, join, WaitKind.STOP, straggler)
    else:
        _start(work, join)


def spend(work: UnitOfWork, join: Row, low: int) -> None:
    """Marks the results that the compensation got, from that branch on."""
    branches.spend(work, join, low)
    if low + tree.PAGE < join.total:
        work.defer(Job.SPEND, join, position=low + tree.PAGE)


def release_arguments(work: UnitOfWork, join: Row, position: int | None = None) -> None:
    """The branches kept their arguments in case a resume had to run them again. The join has succeeded."""
    if join.is_open and deferred.of_task(work, join, Job.SEAL):
        work.defer(Job.ERASE, join)
    elif join.has_children:
        span = tree.Span.first(join) if position is None else tree.Span(join.id, position)
        parts = tree.parts(work, span)
        tree.stop_keeping_arguments(work, [found.id for found in parts])
        for later in (*span.following(work), *(tree.Span.first(found) for found in parts if tree.is_wide(found))):
            work.defer_in(join, Job.ERASE, later.top_id, position=later.position)


def _has_borrowed(join: Row) -> bool:
    """A join that never got past its gate took up none of them."""
    return join.borrows and join.phase != Phase.GATED


def _start(work: UnitOfWork, join: Row) -> None:
    join.compensates, join.blockers = False, 0
    if not tree.has_begun_below(work, join) and not (_has_borrowed(join) and waits.has_borrowed_begun(work, join)):
        return
    drafts, obstacle = _load(work.blob(join, "undo") or b"[]"), None
    for at, draft in enumerate(drafts):
        # An expiry was reckoned at the join's call, and says when the work is too late, not its undoing.
        draft.id, draft.options = compensation_id(join.id, at), values.without_expiry(draft.options)
    if drafts[0].takes_input:
        try:
            drafts[0].input = merge.real_outcomes(join.named, outcomes.of(work, join), work.transaction.database.id)
        except merge.Unmergeable as unmergeable:
            obstacle = unmergeable.error
    steps = writing.write_chain(work, drafts, join, Role.UNDO, spared=True)
    work.to_admit += steps
    if obstacle is not None:
        work.move(steps[0], State.PARKED_DEPS)
        work.fail(steps[0], obstacle, join.id)
        return
    spend(work, join, 0)
    lent = waits.succeeded_borrowed(work, join) if _has_borrowed(join) else []
    for row in work.rows(lent[:FEW]).values():
        row.spent = True
    for task_id in lent[FEW:]:
        work.defer(Job.SPEND, join, other_id=task_id)
