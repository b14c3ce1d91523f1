"""Starts a new tree with one PostgreSQL statement: a task that waits for nothing, or a small join of such tasks."""

from itertools import islice

from vega_celery.lifecycle.drafts import Branch, Draft, Entry, Kind, Plan
from vega_celery.settle import starting
from vega_celery.settle.step import drain
from vega_celery.store import outbox, shortcuts
from vega_celery.store.database import Database, NoTransaction
from vega_celery.store.unit_of_work import Effects, UnitOfWork

_MOST_BRANCHES = 16
_MOST_BYTES = 16 << 10  # of one branch's arguments


def start(database: Database, draft: Draft, publishes: bool) -> Effects | None:
    """Returns None, and writes nothing, if the tree is not that simple or exists. The settle step then takes over."""
    if draft.is_flow_controlled:
        return None
    if draft.starts_at_once:
        # A single task could be written as a join is, but that would make each call slower.
        message = shortcuts.start(database, draft.id or "", draft)
        return None if message is None else Effects(messages=[message])
    return _start_join(database, draft) if publishes else None


def _start_join(database: Database, draft: Draft) -> Effects | None:
    """The settle step reads nothing for such a join, so it runs in memory, and one statement writes its rows."""
    if draft.kind != Kind.JOIN or not draft.has_new_id or draft.is_open or draft.then:
        return None
    plan = Plan.load(draft.plan or "{}")
    if plan.deadline is not None or plan.max_parallel is not None:
        return None
    entries = list(islice(draft.branches, _MOST_BRANCHES + 1))
    has_no_gate = draft.but(kind=Kind.TASK.value).starts_at_once
    if not (has_no_gate and 0 < len(entries) <= _MOST_BRANCHES and all(map(_is_plain, entries))):
        return None
    work = UnitOfWork(NoTransaction(database))
    work.absent.add(draft.id or "")
    starting.start(work, draft.but(branches=entries), starting.Origin())
    drain(work)
    outbox.collect(work)
    rows, events = work.unwritten()
    sent_at = shortcuts.write_new_tree(database, rows, events)
    if sent_at is None:
        return None
    return Effects(messages=[message._replace(sent_at=sent_at) for message in work.effects.messages])


def _is_plain(entry: Entry) -> bool:
    """Whether the entry is one small task that starts at once, under an id that need not be looked up."""
    if not isinstance(entry, Branch) or len(entry.steps) > 1:
        return False
    (step,) = entry.steps
    is_free = step.starts_at_once and not step.is_flow_controlled
    return is_free and (step.id is None or step.has_new_id) and len(step.payload or b"") <= _MOST_BYTES
