"""Starts a new tree with one PostgreSQL statement: a task that waits for nothing, or a small join of such tasks."""

from dataclasses import replace
from itertools import islice

from vega_celery.lifecycle.drafts import Branch, Draft, Entry, Kind, Plan
from vega_celery.settle import starting
from vega_celery.settle.step import drain
from vega_celery.store import outbox, shortcuts
from vega_celery.store.database import Database, NoTransaction
from vega_celery.store.unit_of_work import Effects, UnitOfWork

_MOST_BRANCHES, _MOST_BYTES = 16, 16 << 10


def start(database: Database, draft: Draft, publishes: bool) -> Effects | None:
    """None if the tree is not that simple, or exists. Nothing is written then, and the settle step takes over."""
    if draft.starts_at_once:
        # The join's way would do for it too, and make each call slower.
        message = shortcuts.start(database, draft.id or "", draft)
        return None if message is None else Effects(messages=[message])
    return _start_join(database, draft) if publishes else None


def _start_join(database: Database, draft: Draft) -> Effects | None:
    """The settle step reads nothing for such a join, so it runs in memory, and its rows are then written."""
    if draft.kind != Kind.JOIN or not draft.has_new_id or draft.is_open or draft.then:
        return None
    plan = Plan.load(draft.plan or "{}")
    if plan.deadline is not None or plan.max_parallel is not None:
        return None
    lanes = list(islice(draft.branches, _MOST_BRANCHES + 1))
    has_no_gate = replace(draft, kind=Kind.TASK.value).starts_at_once
    if not (has_no_gate and 0 < len(lanes) <= _MOST_BRANCHES and all(map(_is_plain, lanes))):
        return None
    work = UnitOfWork(NoTransaction(database))
    work.absent.add(draft.id or "")
    starting.start(work, replace(draft, branches=lanes), starting.Origin())
    drain(work)
    outbox.collect(work)
    at = shortcuts.write_new_tree(database, *work.unwritten())
    return None if at is None else Effects(messages=[letter._replace(sent_at=at) for letter in work.effects.messages])


def _is_plain(entry: Entry) -> bool:
    if not isinstance(entry, Branch) or len(entry.steps) > 1:
        return False
    (step,) = entry.steps
    return step.starts_at_once and (step.id is None or step.has_new_id) and len(step.payload or b"") <= _MOST_BYTES
