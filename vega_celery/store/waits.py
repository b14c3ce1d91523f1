"""Who waits for whom.

A wait is armed under the lock of its target's tree, and the target ends under that same lock. So either the
arming sees the ending, or the ending sees `watched` and the wait.
"""

from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import bindparam, select, update

from vega_celery.lifecycle.states import Word
from vega_celery.store.rows import Row
from vega_celery.store.schema import waits
from vega_celery.store.sql import among
from vega_celery.store.step import Step


class Why(Word):
    AFTER = "after"
    FEED = "feed"  # the next step of a chain, which takes the target's result
    RESULT = "result"  # a returned handle
    BRANCH = "branch"  # a borrowed branch
    STOP = "stop"  # a compensation waits until the target has really ended
    RELEASE = "release"  # so does the key of a task that cancelled the target
    OWNER = "owner"  # an open block, or what may be clean-up, in the target's body
    ADDED = "added"  # never armed: the `add` with this id borrowed the task in `branch_name`


GATES = (Why.AFTER, Why.FEED)
ON_VERDICT = (Why.AFTER, Why.FEED, Why.RESULT, Why.BRANCH)
ON_END = (Why.STOP, Why.RELEASE, Why.OWNER)


class Wait(NamedTuple):
    waiter_id: str
    kind: str
    target_id: str
    branch: int
    branch_name: str | None
    pending: bool


_of_waiter = (waits.c.waiter_id == bindparam("waiter")) & among(waits.c.kind, "kinds")
_OF = select(waits).where(_of_waiter).order_by(waits.c.branch)
_ADDED = select(waits.c.branch_name).where(
    waits.c.waiter_id == bindparam("waiter"), waits.c.kind == Why.ADDED.value, waits.c.target_id == bindparam("add")
)
_BORROWERS = select(waits.c.waiter_id).where(waits.c.target_id == bindparam("target"), waits.c.kind == Why.BRANCH.value)
_ARM = update(waits).where(_of_waiter, among(waits.c.target_id)).values(pending=True)
_TAKE = (
    update(waits)
    .where(among(waits.c.target_id), among(waits.c.kind, "kinds"), waits.c.pending)
    .values(pending=False)
    .returning(*waits.c)
)


def add(
    step: Step,
    waiter: Row,
    kind: Why,
    target_id: str,
    branch: int = 0,
    name: str | None = None,
    pending: bool = False,
) -> Wait:
    wait = Wait(waiter.id, kind.value, target_id, branch, name, pending)
    step.new_waits.append(wait._asdict())
    return wait


def watch(step: Step, waiter: Row, kind: Why, target: Row) -> None:
    """Adds a wait that is armed at once."""
    add(step, waiter, kind, target.id, pending=True)
    target.watched = True


def of(step: Step, waiter: Row, kinds: Iterable[Why]) -> list[Wait]:
    return [Wait._make(found) for found in step.execute(_OF, waiter=waiter.id, kinds=_words(kinds))]


def borrowed_by(step: Step, join: Row, add_id: str) -> str | None:
    """The task that this `add` has borrowed already."""
    return step.execute(_ADDED, waiter=join.id, add=add_id).scalar() if join.borrows else None


def arm(step: Step, waiter: Row, kinds: Iterable[Why], targets: list[Row]) -> None:
    for target in targets:
        target.watched = True
    if targets:
        step.execute(_ARM, waiter=waiter.id, kinds=_words(kinds), ids=[target.id for target in targets])


def take(step: Step, targets: Iterable[Row], kinds: Iterable[Why]) -> list[Wait]:
    """Disarms and returns the armed waits on `targets`, so that each is delivered once."""
    ids = [target.id for target in targets if target.watched]
    return [Wait._make(found) for found in step.execute(_TAKE, ids=ids, kinds=_words(kinds))] if ids else []


def _words(kinds: Iterable[Why]) -> list[str]:
    return [kind.value for kind in kinds]


def borrowers(step: Step, target: Row) -> list[str]:
    return list(step.execute(_BORROWERS, target=target.id).scalars()) if target.watched else []
