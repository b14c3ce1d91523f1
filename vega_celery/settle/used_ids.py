"""A call whose `task_id` exists. It is a repeat of the call that wrote the row, or another call.

A repeat does nothing. Another call runs the task again if that is tracked by name and has ended. Otherwise the
task answers it, and whatever was to follow the call goes on from that task.
"""

from dataclasses import replace

from vega_celery.lifecycle.drafts import RERUNS, Draft, Kind, call_id, new_id, retired_id
from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.settle import placeholders
from vega_celery.store import renaming
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def is_another_call(work: UnitOfWork, draft: Draft, existing: Row, may_repeat: bool) -> bool:
    if not draft.has_given_id or existing.call == draft.call or existing.placeholder is Placeholder.TOMBSTONE:
        return False
    # The row may not say which call wrote it. Before a slash stands a message, and after it one delivery.
    if may_repeat and (existing.call is None or existing.call.split("/")[0] == (draft.call or "").split("/")[0]):
        return False
    return not work.rows([retired_id(draft.id or "", draft.call), _follower_id(draft)])


def runs_again(draft: Draft, existing: Row) -> bool:
    is_alike = existing.name == draft.name or (existing.call or "").startswith(RERUNS)
    return (draft.call or "").startswith(RERUNS) and is_alike and existing.is_final and existing.kind == Kind.TASK


def retire(work: UnitOfWork, existing: Row, draft: Draft) -> Draft:
    """Moves the ended run to another id, and returns the draft of the run that takes its place."""
    task_id, moved_to = existing.id, retired_id(existing.id, existing.call)
    existing.run, existing.known_as = existing.run or task_id, task_id
    if existing.report_at is not None and work.blob(existing, "canvas") is None:
        existing.report_at = None  # all that it owes is a result, in the place of the new run's
    renaming.rename(work, existing, new_id() if work.find(moved_to) else moved_to)
    work.effects.forgets.append((draft.name, task_id))
    # The epoch goes on, so that no message or attempt of the ended run can take the new one for its own.
    after = tuple(existing.id if it == task_id else it for it in draft.after)
    return replace(draft, run=new_id(), epoch=existing.epoch + 1, after=after)


def follower(draft: Draft, existing: Row) -> Draft | None:
    """Bare links are not sent for a row that does not say which call wrote it, since they may be its own."""
    if not (draft.has_next_step or (draft.continues and (draft.is_frozen or existing.call is not None))):
        return None
    return placeholders.follower(draft, existing, _follower_id(draft), known_as=draft.id)


def _follower_id(draft: Draft) -> str:
    return call_id(draft.id or "", 0, f"follower {draft.call}")
