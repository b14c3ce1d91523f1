"""Applies a new task's policy to the other tasks with its key, and passes a key on to the next in line."""

from collections import Counter
from collections.abc import Collection
from itertools import count

from vega_celery.lifecycle.drafts import Policy
from vega_celery.lifecycle.errors import KeyHeld
from vega_celery.lifecycle.events import Detail
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.settle import cascade
from vega_celery.store import keys, tree
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import FEW, UnitOfWork

_REASON_FOR_SUPERSEDED: dict[str | None, CancelReason] = {
    Policy.REPLACE.value: CancelReason.DEDUPE,
    Policy.LATEST.value: CancelReason.ORPHANED_INTENT,
}


def rival(work: UnitOfWork, key: str, parent: Row | None, names: Collection[str] = ()) -> Row | None:
    """A task that already does this key's work: a holder, or else a waiter. With `names`, only one of those tasks."""
    for holder in _rival_holders(work, key, parent):
        if not names or holder.name in names:
            return holder
    waiter_ids = keys.waiters(work, key, names, most=1)
    return work.find(waiter_ids[0]) if waiter_ids else None


def require_free(work: UnitOfWork, wanted: list[str], join: Row) -> None:
    """Raises `KeyHeld` unless the keys of a wide join's branches under `raise` are all free, and all different.

    Only a key that seems to be taken is locked.
    """
    if repeated := [key for key, times in Counter(wanted).items() if times > 1]:
        raise KeyHeld(repeated[0], join.id)
    for key in keys.contended(work, wanted):
        if other := rival(work, key, join):
            raise KeyHeld(key, other.id)


def contend(work: UnitOfWork, row: Row, key: str) -> bool:
    """Applies the new row's policy. `share` and `raise` were answered before the row was written.

    Returns False if the policy has cancelled only part of a long line of waiters. The row must then contend again, as
    if it had only just arrived.
    """
    keys.lock(work, key)
    if row.key_policy == Policy.DROP:
        if other := rival(work, key, work.find(row.parent_id)):
            cascade.cancel(work, row, CancelReason.DEDUPE, other.id)
            return True
    elif row.key_policy in _REASON_FOR_SUPERSEDED:
        waiters = list(work.rows(keys.waiters(work, key, most=FEW + 1)).values())
        is_whole_line = len(waiters) <= FEW
        holders = _rival_holders(work, key, work.find(row.parent_id)) if row.key_policy == Policy.REPLACE else []
        superseded = holders + waiters if is_whole_line else waiters
        cascade.cancel_together(work, superseded, _REASON_FOR_SUPERSEDED[row.key_policy], cause_id=row.id)
        if not is_whole_line:
            return False
    row.key_turn = keys.NO_TURN if work.is_due(row) else keys.standing(work, key).turn
    return True


def take(work: UnitOfWork, row: Row, key: str) -> bool:
    """Takes a free slot if nobody waits, and returns True. Otherwise parks the row, last in line."""
    standing = keys.standing(work, key)
    if standing.first is not None or len(standing.holders) >= (row.key_limit or 1):
        row.key_turn = standing.turn
        work.move(row, State.PARKED_COORDINATOR)
        work.describe(row, Detail(key=key, holder_id=next(iter(standing.holders.values()), None)))
        return False
    _hold(row, standing)
    return True


def leave(work: UnitOfWork, row: Row, key: str) -> None:
    """Gives up the row's slot, or its place in line."""
    keys.lock(work, key)
    row.key_turn = row.key_slot = None


def hand_over(work: UnitOfWork, key: str) -> Row | None:
    """Gives a free slot to the first row in line, and returns that row. None if there is no slot or no waiter."""
    standing = keys.standing(work, key)
    if standing.first is None:
        return None
    waiter_id, limit = standing.first
    if len(standing.holders) >= limit:
        return None
    row = work.row(waiter_id)
    _hold(row, standing)
    return row


def _hold(row: Row, standing: keys.Standing) -> None:
    row.key_slot = next(slot for slot in count(standing.lowest_slot) if slot not in standing.holders)
    row.key_turn = keys.NO_TURN


def _rival_holders(work: UnitOfWork, key: str, parent: Row | None) -> list[Row]:
    """The key's holders, without those that will not do a new task's work: the stopped, and its own ancestors."""
    holders = work.rows(keys.holders(work, key)).values()
    return [row for row in holders if row.verdict is None and not tree.is_at_or_above(work, row, parent)]
