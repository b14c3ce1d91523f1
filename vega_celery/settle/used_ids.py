"""Handles a call whose `task_id` exists: either a repeat of the call that wrote the row, or another call.

A repeat does nothing. Another call runs the task again if the task is tracked by name and has ended. Otherwise the
existing task answers the call, and whatever was to follow the call goes on from that task.
"""

from vega_celery.lifecycle.drafts import RERUNS, Draft, Kind, call_id, new_id, retired_id
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.settle import placeholders
from vega_celery.store import renaming
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def is_another_call(work: UnitOfWork, draft: Draft, existing: Row, may_repeat: bool) -> bool:
    """Whether the call is new: neither the call that wrote `existing`, nor any other that was handled before."""
    calls = (draft.call, *draft.former_sequels)
    if not draft.has_given_id or existing.call in calls or existing.placeholder is Placeholder.TOMBSTONE:
        return False
    # A row that does not say which call wrote it may have been written by this call.
    if may_repeat and (existing.call is None or _message_of(existing.call) == _message_of(draft.call or "")):
        return False
    return not work.rows([retired_id(draft.id or "", draft.call), *(_follower_id(draft, call) for call in calls)])


def _message_of(call: str) -> str:
    """In a `call`, the part before a slash names a message, and the part after it names one delivery."""
    return call.split("/")[0]


def runs_again(draft: Draft, existing: Row) -> bool:
    """Whether another call with this draft runs the task again under the same id."""
    is_rerunnable = (draft.call or "").startswith(RERUNS)
    is_alike = existing.name == draft.name or (existing.call or "").startswith(RERUNS)
    return is_rerunnable and is_alike and existing.is_final and existing.kind == Kind.TASK


def retire(work: UnitOfWork, existing: Row, draft: Draft) -> Draft:
    """Moves the ended run to another id, and returns the draft of the run that takes its place."""
    task_id = existing.id
    moved_to = retired_id(task_id, existing.call)
    existing.run = existing.run or task_id
    existing.known_as = task_id
    if existing.report_at is not None and work.blob(existing, "canvas") is None:
        existing.report_at = None  # the report would only store a result, where the new run's belongs
    renaming.rename(work, existing, new_id() if work.find(moved_to) else moved_to)
    work.effects.forgets.append((draft.name, task_id))
    after = tuple(existing.id if target_id == task_id else target_id for target_id in draft.after)
    # The epoch goes on rising, so that no message or attempt of the ended run can take the new run for its own.
    return draft.but(run=new_id(), epoch=existing.epoch + 1, after=after)


def follower(draft: Draft, existing: Row) -> Draft | None:
    """The draft of a placeholder that passes the outcome of `existing` on to the call's canvas, if any is needed."""
    # Links alone are not sent if the row does not say which call wrote it, since they may be the row's own links.
    sends_links = draft.continues and (draft.is_frozen or existing.call is not None)
    if not (draft.has_next_step or sends_links):
        return None
    return placeholders.follower(draft, existing, _follower_id(draft, draft.call), known_as=draft.id)


def _follower_id(draft: Draft, call: str | None) -> str:
    return call_id(draft.id or "", 0, f"follower {call}")
