"""Runs a join's compensation, once, after the join has ended without success and its branches have stopped."""

from itertools import islice

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Phase, Role, compensation_id, load_drafts
from vega_celery.lifecycle.jobs import Job
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.settle import writing
from vega_celery.settle.joins import merge
from vega_celery.settle.workflows import undoing
from vega_celery.store import branches, deferred, outcomes, tree, waits
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import FEW, UnitOfWork


def is_owed(join: Row) -> bool:
    """Whether the join has ended without success, and its compensation has yet to start."""
    return join.compensates and join.state in (State.ERROR, State.CANCELLED)


def takes_values(work: UnitOfWork, join: Row) -> bool:
    """Whether the join has a compensation that takes the branches' outcomes."""
    return join.compensates and load_drafts(work.blob(join, "undo") or b"[]")[0].takes_input


def start_when_stopped(work: UnitOfWork, join: Row) -> None:
    """Starts the compensation if all the join's work has ended. An inner join's compensation comes first.

    A workflow counts as a join here, and its undos as its compensation.
    Otherwise the join waits for some of the unfinished tasks, and this is called again when they have ended.
    """
    if not is_owed(join) or waits.is_armed(work, join, WaitKind.STOP):
        return
    if join.undone_from is not None:
        undoing.go_on(work, join)
        return
    if deferred.in_tree(work, join, up_to=Job.GATE):
        work.defer(Job.COMPENSATE, join)  # the branches may not all be written, or all be cancelled, yet
        return
    stragglers: dict[str, Row] = {}
    inner_joins = []
    for row in work.rows(found.id for found in islice(tree.unsettled(work, join), tree.PAGE)).values():
        if not row.is_final:
            stragglers[row.id] = row
        elif awaited := [wait.target_id for wait in waits.of(work, row, [WaitKind.STOP]) if wait.pending]:
            stragglers |= work.rows(awaited[:1])
        else:
            inner_joins.append(row)
    if not stragglers and not inner_joins:
        stragglers = _unfinished_borrowed(work, join)
    if any(row.is_final for row in stragglers.values()):
        work.defer(Job.COMPENSATE, join)  # an inner join has yet to hear that the task it waits for has ended
    elif inner_joins:
        for row in (*inner_joins, join):
            work.queue_compensation(row)
    elif stragglers:
        undoing.wait_for(work, join, list(stragglers.values()))
    elif join.is_workflow:
        undoing.go_on(work, join)
    else:
        _start(work, join)


def _unfinished_borrowed(work: UnitOfWork, join: Row) -> dict[str, Row]:
    """Some of the join's borrowed tasks that have not ended. Empty only if there is none."""
    # The ids are read without a lock, so those tasks may all have ended by the time that their rows are read.
    while _has_borrowed(join) and (ids := waits.unfinished_borrowed(work, join, FEW)):
        if unfinished := {row.id: row for row in work.rows(ids).values() if not row.is_final}:
            return unfinished
    return {}


def spend(work: UnitOfWork, join: Row, low: int) -> None:
    """Sets `spent` on the branches whose results the compensation got: a page from `low` on now, and the rest later."""
    branches.spend(work, join, low)
    if low + tree.PAGE < join.total:
        work.defer(Job.SPEND, join, position=low + tree.PAGE)


def has_run_or_will(work: UnitOfWork, join: Row) -> bool:
    return join.verdict not in (None, State.SUCCESS) and work.blob(join, "undo") is not None


def release_arguments(work: UnitOfWork, join: Row, position: int | None = None) -> None:
    """Erases the arguments that the parts of a join kept in case of a resume, now that the join has succeeded."""
    if join.is_open and deferred.of_task(work, join, Job.SEAL):
        work.defer(Job.ERASE, join)
    elif join.has_children:
        span = tree.Span.first(join) if position is None else tree.Span(join.id, position)
        parts = tree.parts(work, span)
        tree.stop_keeping_arguments(work, [found.id for found in parts])
        for later in tree.spans_after(work, span, parts):
            work.defer_in(join, Job.ERASE, later.top_id, position=later.position)


def _has_borrowed(join: Row) -> bool:
    """Whether the join has taken up borrowed branches. A join that never got past its gate has not."""
    return join.borrows and join.phase != Phase.GATED


def _start(work: UnitOfWork, join: Row) -> None:
    """Writes and admits the compensation's steps, unless none of the join's work ever began."""
    join.compensates = False
    join.blockers = 0
    has_begun = tree.has_begun_below(work, join) or (_has_borrowed(join) and waits.has_borrowed_begun(work, join))
    if not has_begun:
        return
    drafts = load_drafts(work.blob(join, "undo") or b"[]")
    for number, draft in enumerate(drafts):
        draft.id = compensation_id(join.id, number)
        # An expiry was reckoned at the join's call. It says when the work is too late, not when undoing the work is.
        draft.options = values.without_expiry(draft.options)
    merge_error = None
    if drafts[0].takes_input:
        try:
            drafts[0].input = merge.real_outcomes(join.named, outcomes.of(work, join), work.transaction.database.id)
        except merge.Unmergeable as unmergeable:
            merge_error = unmergeable.error
    steps = writing.write_chain(work, drafts, join, Role.UNDO, spared=True)
    work.to_admit += steps
    if merge_error is not None:
        work.move(steps[0], State.PARKED_DEPS)
        work.fail(steps[0], merge_error, join.id)
        return
    spend(work, join, 0)
    borrowed_ids = waits.succeeded_borrowed(work, join) if _has_borrowed(join) else []
    for row in work.rows(borrowed_ids[:FEW]).values():
        row.spent = True
    for task_id in borrowed_ids[FEW:]:
        work.defer(Job.SPEND, join, other_id=task_id)
