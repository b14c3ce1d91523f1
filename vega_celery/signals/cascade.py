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
from vega_celery.lifecycle.states import FINAL, CancelReason, State
from vega_celery.store import deferred, tree
from vega_celery.store.rows import Row
from vega_celery.store.step import Step
from vega_celery.store.tree import Span

_LOSERS = "losers"
_COST_OF_STOPPING = 40  # of a row whose end has consequences


def cancel(step: Step, row: Row, reason: CancelReason, cause_id: str) -> None:
    stop(step, row, reason, cause_id)
    doom(step, row, cause_id if reason is CancelReason.PARENT else row.id)


def stop(step: Step, row: Row, reason: CancelReason, cause_id: str) -> None:
    """Accepts a cancel for this row alone. The first reason wins."""
    if row.verdict is not None:
        return
    row.reason, row.cause_id = reason.value, cause_id
    if row.state is State.RUNNING or (row.sent_at and not row.is_new):
        step.effects.revokes.append(row.id)
    step.move(row, State.CANCELLING if row.state is State.RUNNING else State.CANCELLED)


def doom(step: Step, row: Row, cause_id: str) -> None:
    """Cancels the row's descendants, now and to come."""
    if row.doom_id is None:
        row.doom_id = cause_id
        sweep(step, row, cause_id)


def catch_up(step: Step, row: Row) -> None:
    """Brings a cascade that is on its way down to this row now, so the row ends as it would after a single step."""
    if row.verdict is None and (way := deferred.way_of_sweep(step, row)):
        cause_id = way[0].doom_id or way[0].id
        for below in (*way[1:], row):
            cancel(step, below, CancelReason.PARENT, cause_id)


def sweep(step: Step, top: Row, cause_id: str, losers_only: bool = False, from_branch: int | None = None) -> None:
    """Cancels what is below `top` now, or only its unfinished branches."""
    if top.has_children:
        span = Span.first(top) if from_branch is None else Span(top.id, from_branch)
        if step.is_spent:
            _defer(step, top, cause_id, [(span, losers_only)])
        else:
            _sweep(step, top, cause_id, [(span, losers_only)])


def go_on(step: Step, jobs: list[Deferred]) -> None:
    """With sweeps that were deferred."""
    for cause_id in dict.fromkeys(job.other_id or "" for job in jobs):
        own = [(Span(job.task_id, job.position), job.detail == _LOSERS) for job in jobs if job.other_id == cause_id]
        _sweep(step, step.row(jobs[0].task_id), cause_id, own)


def _sweep(step: Step, in_tree: Row, cause_id: str, spans: Iterable[tuple[Span, bool]]) -> None:
    """Each span comes with whether only its unfinished branches are cancelled."""
    left = deque(spans)
    while left:
        span, losers_only = left.popleft()
        together, kind = [span], (span.position, losers_only)
        most = 1 if span.is_page else tree.NARROW  # a read that is cut off has still looked at every page it was given
        while left and len(together) < most and (left[0][0].position, left[0][1]) == kind:
            together.append(left.popleft()[0])
        found = tree.undoomed(step, together, losers_only)
        reached = _affordable(step, found)
        _cancel_found(step, reached, cause_id)

        is_cut = len(reached) < len(found)
        again = together if is_cut else [following for it in together for following in it.following(step)]
        left.extend((it, losers_only) for it in again)
        # Levels come in order, so only the last two can have children that were not reached.
        open_from = reached[-1].depth - 1 if is_cut else float("inf")
        parents = (it for it in reached if it.has_children and (tree.is_wide(it) or it.depth >= open_from))
        left.extend((Span.first(it), False) for it in parents)
        if step.is_spent:
            break
    _defer(step, in_tree, cause_id, left)


def _defer(step: Step, in_tree: Row, cause_id: str, spans: Iterable[tuple[Span, bool]]) -> None:
    for span, losers_only in spans:
        detail = _LOSERS if losers_only else None
        step.defer_in(in_tree, Job.SWEEP, span.top_id, other_id=cause_id, detail=detail, position=span.position)


def _affordable(step: Step, found: list[Any]) -> list[Any]:
    """The first row, and as many more as the step has room for."""
    room = step.room
    for count, it in enumerate(found[: tree.PAGE], 1):
        room -= 1 if it.quiet or it.state in FINAL else _COST_OF_STOPPING
        if room <= 0:
            return found[:count]
    return found[: tree.PAGE]


def _cancel_found(step: Step, reached: list[Any], cause_id: str) -> None:
    quiet: list[Any] = []
    finished: list[Any] = []
    others: list[Any] = []
    for found in reached:
        if step.has_read(found.id):
            others.append(found)
        elif found.quiet:
            quiet.append(found)
        else:
            (finished if found.state in FINAL else others).append(found)
    tree.doom(step, [found.id for found in finished], cause_id)
    tree.cancel_quiet(step, quiet, cause_id)
    for row in step.rows(found.id for found in sorted(others, key=lambda found: found.seq)).values():
        row.doom_id = cause_id
        step.room -= _COST_OF_STOPPING * (row.verdict is None and not row.is_new)
        stop(step, row, CancelReason.PARENT, cause_id)
    # These joins are decided or cancelled, so the arrivals are only counted.
    arrivals = Counter(found.parent_id for found in quiet if found.role == Role.BRANCH)
    for join in step.rows(arrivals).values():
        join.failed += arrivals[join.id]
