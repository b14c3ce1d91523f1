"""Starts a small root join with one PostgreSQL statement. The step reads nothing, so it runs in memory."""

from dataclasses import replace
from itertools import islice

from vega_celery.lifecycle.drafts import Branch, Draft, Entry, Kind, Plan
from vega_celery.settle import starting
from vega_celery.settle.step import drain
from vega_celery.store import outbox, shortcuts
from vega_celery.store.database import Database, NoTransaction
from vega_celery.store.unit_of_work import Effects, UnitOfWork

_MOST_BRANCHES, _MOST_BYTES = 16, 16 << 10


def start(database: Database, draft: Draft) -> Effects | None:
    """None if the join is not that simple, or exists. Nothing is written then."""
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
