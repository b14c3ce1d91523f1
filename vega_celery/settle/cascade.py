"""Cancels a task and its descendants.

A child is written under its tree's lock and reads its parent's `doom_id`; the cascade sets `doom_id` on
every row that it passes, finished or not, under the same lock. So a child is either found or born cancelled.
A large subtree takes several transactions. Until the last of them, each attempt in that tree checks, as it begins and
as it ends, whether the cascade is going to reach its row.
"""

from collections import Counter, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from vega_celery.lifecycle.drafts import Role
from vega_celery.lifecycle.jobs import Deferred, Job
from vega_celery.lifecycle.sending import has_left_outbox
from vega_celery.lifecycle.states import FINAL, CancelReason, State
from vega_celery.store import deferred, tree
from vega_celery.store.rows import Row
from vega_celery.store.tree import Span
from vega_celery.store.unit_of_work import UnitOfWork

_Found = Any  # a row as `tree.unreached` gives it: a few columns, and not a `Row` of the unit of work

_LOSERS = "losers"  # the `detail` of a deferred sweep with `losers_only`
_COST_OF_STOPPING = 40  # what stopping a row whose end has consequences takes from the budget


class _ToSweep(NamedTuple):
    span: Span
    losers_only: bool  # only the span's unfinished branches are cancelled, with their descendants


def cancel(work: UnitOfWork, row: Row, reason: CancelReason, cause_id: str) -> None:
    """Cancels the row and its descendants."""
    stop(work, row, reason, cause_id)
    cancel_descendants(work, row, cause_id if reason is CancelReason.PARENT else row.id)


def cancel_together(work: UnitOfWork, rows: list[Row], reason: CancelReason, cause_id: str | None = None) -> None:
    """Cancels the rows and their descendants. With no `cause_id`, each row is its own cause."""
    # All rows are stopped before any cascade, so that a row below another gets `reason` too, and not `parent`.
    for row in rows:
        stop(work, row, reason, row.id if cause_id is None else cause_id)
    for row in rows:
        cancel_descendants(work, row, row.id)


def stop(work: UnitOfWork, row: Row, reason: CancelReason, cause_id: str) -> None:
    """Accepts a cancel for this row alone. The first reason wins."""
    if row.verdict is not None:
        return
    row.reason, row.cause_id = reason.value, cause_id
    if row.state is State.RUNNING or (has_left_outbox(row.sent_at) and not row.is_new):
        work.effects.revokes.append(row.id)
    work.move(row, State.CANCELLING if row.state is State.RUNNING else State.CANCELLED)


def cancel_descendants(work: UnitOfWork, row: Row, cause_id: str) -> None:
    """Cancels the row's descendants, including those that are written later."""
    if row.doom_id is None:
        row.doom_id = cause_id
        sweep(work, row, cause_id)


def catch_up(work: UnitOfWork, row: Row) -> None:
    """Brings a deferred cascade down to this row now, so that the row ends as if nothing had been deferred."""
    if row.verdict is None and (ancestors := deferred.path_of_sweep(work, row)):
        cause_id = ancestors[0].doom_id or ancestors[0].id
        for below in (*ancestors[1:], row):
            cancel(work, below, CancelReason.PARENT, cause_id)


def sweep(work: UnitOfWork, top: Row, cause_id: str, losers_only: bool = False, from_branch: int | None = None) -> None:
    """Cancels the descendants that `top` has now. With `losers_only`, only its unfinished branches and theirs."""
    if top.has_children:
        span = Span.first(top) if from_branch is None else Span(top.id, from_branch)
        if work.is_over_budget:
            _defer(work, top, cause_id, [_ToSweep(span, losers_only)])
        else:
            _sweep(work, top, cause_id, [_ToSweep(span, losers_only)])


def go_on(work: UnitOfWork, jobs: list[Deferred]) -> None:
    """Continues the deferred sweeps of one tree. Those with the same cause are done together."""
    for cause_id in dict.fromkeys(job.other_id or "" for job in jobs):
        to_sweep = [
            _ToSweep(Span(job.task_id, job.position), losers_only=job.detail == _LOSERS)
            for job in jobs
            if job.other_id == cause_id
        ]
        _sweep(work, work.row(jobs[0].task_id), cause_id, to_sweep)


def _sweep(work: UnitOfWork, in_tree: Row, cause_id: str, to_sweep: Iterable[_ToSweep]) -> None:
    """Cancels the spans until the transaction is over budget, and defers the rest. `in_tree` is any row of the tree."""
    left = deque(to_sweep)
    while left:
        spans, losers_only = _take_alike(left)
        unreached = tree.unreached(work, spans, losers_only)
        reached = _within_budget(work, unreached)
        _cancel_found(work, reached, cause_id)

        is_cut_short = len(reached) < len(unreached)
        next_spans = spans if is_cut_short else [later for span in spans for later in span.following(work)]
        left.extend(_ToSweep(span, losers_only) for span in next_spans)
        # Rows come level by level, so only those of the last two levels can have children that were not reached.
        incomplete_from = reached[-1].depth - 1 if is_cut_short else float("inf")
        for found in reached:
            if found.has_children and (tree.is_wide(found) or found.depth >= incomplete_from):
                left.append(_ToSweep(Span.first(found), losers_only=False))
        if work.is_over_budget:
            break
    _defer(work, in_tree, cause_id, left)


def _take_alike(left: deque[_ToSweep]) -> tuple[list[Span], bool]:
    """Takes from the front the spans that one statement can read. Returns them and their `losers_only`."""
    first, losers_only = left.popleft()
    spans = [first]
    # Pages are read one at a time: a read that is cut off has still looked at every page that it was given.
    most = 1 if first.is_page else tree.NARROW
    while left and len(spans) < most and left[0].span.position == first.position and left[0].losers_only == losers_only:
        spans.append(left.popleft().span)
    return spans, losers_only


def _defer(work: UnitOfWork, in_tree: Row, cause_id: str, to_sweep: Iterable[_ToSweep]) -> None:
    for span, losers_only in to_sweep:
        detail = _LOSERS if losers_only else None
        work.defer_in(in_tree, Job.SWEEP, span.top_id, other_id=cause_id, detail=detail, position=span.position)


def _within_budget(work: UnitOfWork, unreached: list[_Found]) -> list[_Found]:
    """The first row, and as many more as the budget allows, up to a page."""
    budget = work.budget_left
    for count, found in enumerate(unreached[: tree.PAGE], 1):
        budget -= 1 if found.has_no_consequence or found.state in FINAL else _COST_OF_STOPPING
        if budget <= 0:
            return unreached[:count]
    return unreached[: tree.PAGE]


def _cancel_found(work: UnitOfWork, reached: list[_Found], cause_id: str) -> None:
    """Sets `doom_id` on the rows, and cancels the unfinished ones: by one statement where that is enough."""
    without_consequence: list[_Found] = []
    finished: list[_Found] = []
    one_by_one: list[_Found] = []
    for found in reached:
        if work.has_read(found.id):
            one_by_one.append(found)
        elif found.has_no_consequence:
            without_consequence.append(found)
        elif found.state in FINAL:
            finished.append(found)
        else:
            one_by_one.append(found)
    tree.set_doom_id(work, [found.id for found in finished], cause_id)
    tree.cancel_without_consequence(work, without_consequence, cause_id)
    for row in work.rows(found.id for found in sorted(one_by_one, key=lambda found: found.seq)).values():
        row.doom_id = cause_id
        if row.verdict is None and not row.is_new:
            work.budget_left -= _COST_OF_STOPPING
        stop(work, row, CancelReason.PARENT, cause_id)
    # The joins of these branches are already decided or cancelled, so the arrivals are only counted.
    arrivals = Counter(found.parent_id for found in without_consequence if found.role == Role.BRANCH)
    for join in work.rows(arrivals).values():
        join.failed += arrivals[join.id]
