"""What a newcomer does about others with its key, and how the key passes on."""

from collections import Counter
from itertools import count

from vega_celery.lifecycle.drafts import Policy
from vega_celery.lifecycle.errors import KeyHeld
from vega_celery.lifecycle.states import CancelReason
from vega_celery.signals import cascade
from vega_celery.store import keys, tree
from vega_celery.store.rows import Row
from vega_celery.store.step import FEW, Step

_SUPERSEDED: dict[str | None, CancelReason] = {
    Policy.REPLACE.value: CancelReason.DEDUPE,
    Policy.LATEST.value: CancelReason.ORPHANED_INTENT,
}


def rival(step: Step, key: str, parent: Row | None, name: str | None = None) -> Row | None:
    """A task that already stands for this work: a holder, or else one that waits."""
    for holder in _rival_holders(step, key, parent):
        if name in (None, holder.name):
            return holder
    return step.find(next(iter(keys.waiters(step, key, name, most=1)), None))


def require_free(step: Step, wanted: list[str], join: Row) -> None:
    """For the branches of a wide join under `raise`. Only a key that seems to be taken is locked."""
    if repeated := [key for key, times in Counter(wanted).items() if times > 1]:
        raise KeyHeld(repeated[0], join.id)
    for key in keys.contended(step, wanted):
        if other := rival(step, key, join):
            raise KeyHeld(key, other.id)


def contend(step: Step, row: Row, key: str) -> bool:
    """Applies the newcomer's policy. `share` and `raise` were answered before it was written.

    False if it has cancelled only some of a long line. It then comes again, as if it had only just arrived.
    """
    keys.lock(step, key)
    if row.key_policy == Policy.DROP:
        if other := rival(step, key, step.find(row.parent_id)):
            cascade.cancel(step, row, CancelReason.DEDUPE, other.id)
            return True
    elif row.key_policy in _SUPERSEDED:
        waiters = list(step.rows(keys.waiters(step, key, most=FEW + 1)).values())
        is_whole = len(waiters) <= FEW
        holders = _rival_holders(step, key, step.find(row.parent_id)) if row.key_policy == Policy.REPLACE else []
        _supersede(step, row, holders * is_whole + waiters, _SUPERSEDED[row.key_policy])
        if not is_whole:
            return False
    row.key_turn = keys.NO_TURN if step.is_due(row) else keys.standing(step, key).turn
    return True


def take(step: Step, row: Row, key: str) -> bool:
    """Takes a free slot if nobody waits, and otherwise the last place in line."""
    standing = keys.standing(step, key)
    if standing.first is not None or len(standing.holders) >= (row.key_limit or 1):
        row.key_turn = standing.turn
        return False
    _hold(row, standing)
    return True


def leave(step: Step, row: Row, key: str) -> None:
    keys.lock(step, key)
    row.key_turn = row.key_slot = None


def hand_over(step: Step, key: str) -> Row | None:
    """Gives a free slot to the first in line."""
    standing = keys.standing(step, key)
    if standing.first is None or len(standing.holders) >= standing.first[1]:
        return None
    row = step.row(standing.first[0])
    _hold(row, standing)
    return row


def _hold(row: Row, standing: keys.Standing) -> None:
    row.key_slot = next(slot for slot in count(standing.lowest_slot) if slot not in standing.holders)
    row.key_turn = keys.NO_TURN


def _supersede(step: Step, row: Row, others: list[Row], reason: CancelReason) -> None:
    # All are stopped before any cascade, so that one below another has this reason however far a cascade gets.
    for other in others:
        cascade.stop(step, other, reason, row.id)
    for other in others:
        cascade.doom(step, other, other.id)


def _rival_holders(step: Step, key: str, parent: Row | None) -> list[Row]:
    """A holder that is ending, or is the newcomer's ancestor, will not do the newcomer's work."""
    holders = step.rows(keys.standing(step, key).holders.values()).values()
    return [row for row in holders if row.verdict is None and not tree.is_at_or_above(step, row, parent)]
