"""Cancelling a task and all below it.

A child is written under its tree's lock and reads its parent's `doom_id`; the cascade sets `doom_id` on
every row that it passes, finished or not, under the same lock. So a child is either found or born cancelled.
A large subtree takes several steps. Until the last, an attempt in that tree looks whether the cascade is coming for it,
as it begins and as it ends.
"""

from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

from vega_celery.lifecycle.drafts import Role
from vega_celery.lifecycle.jobs import Deferred, Job
from vega_celery.lifecycle.sending import has_left_outbox
from vega_celery.lifecycle.states import FINAL, CancelReason, State
from vega_celery.store import deferred, tree
from vega_celery.store.rows import Row
from vega_celery.store.tree import Span
from vega_celery.store.unit_of_work import UnitOfWork

_LOSERS = "losers"
_COST_OF_STOPPING = 40  # of a row whose end has consequences


def cancel(work: UnitOfWork, row: Row, reason: CancelReason, cause_id: str) -> None:
    stop(work, row, reason, cause_id)
    cancel_descendants(work, row, cause_id if reason is CancelReason.PARENT else row.id)


def stop(work: UnitOfWork, row: Row, reason: CancelReason, cause_id: str) -> None:
    """Accepts a cancel for this row alone. The first reason wins."""
    if row.verdict is not None:
        return
    row.reason, row.cause_id = reason.value, cause_id
    if row.state is State.RUNNING or (has_left_outbox(row.sent_at) and not row.is_new):
        work.effects.revokes.append(row.id)
    work.move(row, State.CANCELLING if row.state is State.RUNNING else State.CANCELLED)


def cancel_descendants(work: UnitOfWork, row: Row, cause_id: str) -> None:
    """Cancels the row's descendants, now and to come."""
    if row.doom_id is None:
        row.doom_id = cause_id
        sweep(work, row, cause_id)


def catch_up(work: UnitOfWork, row: Row) -> None:
    """Brings a cascade that is on its way down to this row now, so the row ends as it would after a single step."""
    if row.verdict is None and (way := deferred.way_of_sweep(work, row)):
        cause_id = way[0].doom_id or way[0].id
        for below in (*way[1:], row):
            cancel(work, below, CancelReason.PARENT, cause_id)


def sweep(work: UnitOfWork, top: Row, cause_id: str, losers_only: bool = False, from_branch: int | None = None) -> None:
    """Cancels what is below `top` now, or only its unfinished branches."""
    if top.has_children:
        span = Span.first(top) if from_branch is None else Span(top.id, from_branch)
        if work.is_over_budget:
            _defer(work, top, cause_id, [(span, losers_only)])
        else:
            _sweep(work, top, cause_id, [(span, losers_only)])


def go_on(work: UnitOfWork, jobs: list[Deferred]) -> None:
    """With sweeps that were deferred."""
    for cause_id in dict.fromkeys(job.other_id or "" for job in jobs):
        own = [(Span(job.task_id, job.position), job.detail == _LOSERS) for job in jobs if job.other_id == cause_id]
        _sweep(work, work.row(jobs[0].task_id), cause_id, own)


def _sweep(work: UnitOfWork, in_tree: Row, cause_id: str, spans: Iterable[tuple[Span, bool]]) -> None:
    """Each span comes with whether only its unfinished branches are cancelled."""
    left = deque(spans)
    while left:
        span, losers_only = left.popleft()
        together, kind = [span], (span.position, losers_only)
        most = 1 if span.is_page else tree.NARROW  # a read that is cut off has still looked at every page it was given
        while left and len(together) < most and (left[0][0].position, left[0][1]) == kind:
            together.append(left.popleft()[0])
        found = tree.unreached(work, together, losers_only)
        reached = _affordable(work, found)
        _cancel_found(work, reached, cause_id)

        is_cut = len(reached) < len(found)
        again = together if is_cut else [following for it in together for following in it.following(work)]
        left.extend((it, losers_only) for it in again)
        # Levels come in order, so only the last two can have children that were not reached.
        open_from = reached[-1].depth - 1 if is_cut else float("inf")
        parents = (it for it in reached if it.has_children and (tree.is_wide(it) or it.depth >= open_from))
        left.extend((Span.first(it), False) for it in parents)
        if work.is_over_budget:
            break
    _defer(work, in_tree, cause_id, left)


def _defer(work: UnitOfWork, in_tree: Row, cause_id: str, spans: Iterable[tuple[Span, bool]]) -> None:
    for span, losers_only in spans:
        detail = _LOSERS if losers_only else None
        work.defer_in(in_tree, Job.SWEEP, span.top_id, other_id=cause_id, detail=detail, position=span.position)


def _affordable(work: UnitOfWork, found: list[Any]) -> list[Any]:
    """The first row, and as many more as the step has room for."""
    room = work.room
    for count, it in enumerate(found[: tree.PAGE], 1):
        room -= 1 if it.quiet or it.state in FINAL else _COST_OF_STOPPING
        if room <= 0:
            return found[:count]
    return found[: tree.PAGE]


def _cancel_found(work: UnitOfWork, reached: list[Any], cause_id: str) -> None:
    quiet: list[Any] = []
    finished: list[Any] = []
    others: list[Any] = []
    for found in reached:
        if work.has_read(found.id):
            others.append(found)
        elif found.quiet:
            quiet.append(found)
        else:
            (finished if found.state in FINAL else others).append(found)
    tree.set_doom_id(work, [found.id for found in finished], cause_id)
    tree.cancel_quiet(work, quiet, cause_id)
    for row in work.rows(found.id for found in sorted(others, key=lambda found: found.seq)).values():
        row.doom_id = cause_id
        work.room -= _COST_OF_STOPPING * (row.verdict is None and not row.is_new)
        stop(work, row, CancelReason.PARENT, cause_id)
    # These joins are decided or cancelled, so the arrivals are only counted.
    arrivals = Counter(found.parent_id for found in quiet if found.role == Role.BRANCH)
    for join in work.rows(arrivals).values():
        join.failed += arrivals[join.id]
