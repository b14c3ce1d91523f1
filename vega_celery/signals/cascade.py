"""Cancelling a task and all below it.

A child is written under its tree's lock and reads its parent's `doom_id`; the cascade sets `doom_id` on
every row that it passes, finished or not, under the same lock. So a child is either found or born cancelled.
"""

from collections import Counter
from typing import Any

from vega_celery.lifecycle.drafts import Role
from vega_celery.lifecycle.states import FINAL, CancelReason, State
from vega_celery.store import tree
from vega_celery.store.rows import Row
from vega_celery.store.step import Step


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


def sweep(step: Step, top: Row, cause_id: str, losers_only: bool = False) -> None:
    """Cancels what is below `top` now, or only its unfinished branches."""
    quiet: list[Any] = []
    finished: list[Any] = []
    others: list[Any] = []
    for found in tree.undoomed(step, top, losers_only):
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
        stop(step, row, CancelReason.PARENT, cause_id)
    # These joins are decided or cancelled, so the arrivals are only counted.
    arrivals = Counter(found.parent_id for found in quiet if found.role == Role.BRANCH)
    for join in step.rows(arrivals).values():
        join.failed += arrivals[join.id]
