"""What a newcomer does about others with its key, and how the key passes on."""

from collections import Counter
from itertools import count

from vega_celery.lifecycle.drafts import Policy
from vega_celery.lifecycle.errors import KeyHeld
from vega_celery.lifecycle.states import CancelReason
from vega_celery.settle import cascade
from vega_celery.store import keys, tree
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import FEW, UnitOfWork

_SUPERSEDED: dict[str | None, CancelReason] = {
    Policy.REPLACE.value: CancelReason.DEDUPE,
    Policy.LATEST.value: CancelReason.ORPHANED_INTENT,
}


def rival(work: UnitOfWork, key: str, parent: Row | None, name: str | None = None) -> Row | None:
    """A task that already stands for this work: a holder, or else one that waits."""
    for holder in _rival_holders(work, key, parent):
        if name in (None, holder.name):
            return holder
    return work.find(next(iter(keys.waiters(work, key, name, most=1)), None))


def require_free(work: UnitOfWork, wanted: list[str], join: Row) -> None:
    """For the branches of a wide join under `raise`. Only a key that seems to be taken is locked."""
    if repeated := [key for key, times in Counter(wanted).items() if times > 1]:
        raise KeyHeld(repeated[0], join.id)
    for key in keys.contended(work, wanted):
        if other := rival(work, key, join):
            raise KeyHeld(key, other.id)


def contend(work: UnitOfWork, row: Row, key: str) -> bool:
    """Applies the newcomer's policy. `share` and `raise` were answered before it was written.

    False if it has cancelled only some of a long line. It then comes again, as if it had only just arrived.
    """
    keys.lock(work, key)
    if row.key_policy == Policy.DROP:
        if other := rival(work, key, work.find(row.parent_id)):
            cascade.cancel(work, row, CancelReason.DEDUPE, other.id)
            return True
    elif row.key_policy in _SUPERSEDED:
        waiters = list(work.rows(keys.waiters(work, key, most=FEW + 1)).values())
        is_whole = len(waiters) <= FEW
        holders = _rival_holders(work, key, work.find(row.parent_id)) if row.key_policy == Policy.REPLACE else []
        _supersede(work, row, holders * is_whole + waiters, _SUPERSEDED[row.key_policy])
        if not is_whole:
            return False
    row.key_turn = keys.NO_TURN if work.is_due(row) else keys.standing(work, key).turn
    return True


def take(work: UnitOfWork, row: Row, key: str) -> bool:
    """Takes a free slot if nobody waits, and otherwise the last place in line."""
    standing = keys.standing(work, key)
    if standing.first is not None or len(standing.holders) >= (row.key_limit or 1):
        row.key_turn = standing.turn
        return False
    _hold(row, standing)
    return True


def leave(work: UnitOfWork, row: Row, key: str) -> None:
    keys.lock(work, key)
    row.key_turn = row.key_slot = None


def hand_over(work: UnitOfWork, key: str) -> Row | None:
    """Gives a free slot to the first in line."""
    standing = keys.standing(work, key)
    if standing.first is None or len(standing.holders) >= standing.first[1]:
        return None
    row = work.row(standing.first[0])
    _hold(row, standing)
    return row


def _hold(row: Row, standing: keys.Standing) -> None:
    row.key_slot = next(slot for slot in count(standing.lowest_slot) if slot not in standing.holders)
    row.key_turn = keys.NO_TURN


def _supersede(work: UnitOfWork, row: Row, others: list[Row], reason: CancelReason) -> None:
    # All are stopped before any cascade, so that one below another has this reason however far a cascade gets.
    for other in others:
        cascade.stop(work, other, reason, row.id)
    for other in others:
        cascade.cancel_descendants(work, other, other.id)


def _rival_holders(work: UnitOfWork, key: str, parent: Row | None) -> list[Row]:
    """A holder that is ending, or is the newcomer's ancestor, will not do the newcomer's work."""
    holders = work.rows(keys.standing(work, key).holders.values()).values()
    return [row for row in holders if row.verdict is None and not tree.is_at_or_above(work, row, parent)]
