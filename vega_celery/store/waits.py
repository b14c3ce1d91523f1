"""Who waits for whom.

A wait is armed under the lock of its target's tree, and the target ends under that same lock. So either the
arming sees the ending, or the ending sees `watched` and the wait.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from sqlalchemy import bindparam, select, true, update

from vega_celery.lifecycle.states import FINAL, State, Word
from vega_celery.store.rows import Row
from vega_celery.store.schema import tasks, waits
from vega_celery.store.sql import among, one_of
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
_ARM_ONE = _ARM.where(waits.c.branch == bindparam("of_branch"))
_ANY_ARMED = select(waits.c.target_id).where(_of_waiter, waits.c.pending).limit(1)


def _armed_on(c: Any) -> list[Any]:
    return [among(c.target_id), among(c.kind, "kinds"), c.pending]


MOST_TAKEN = 1000
_TAKE = update(waits).where(*_armed_on(waits.c)).values(pending=False).returning(*waits.c)
_some = waits.alias("some").c
# `IS TRUE` has PostgreSQL run the subquery once, and not join it.
_TAKE_SOME = _TAKE.where(
    waits.c.waiter_id.in_(select(_some.waiter_id).where(*_armed_on(_some)).limit(MOST_TAKEN)).is_(true())
)
_lent = select(tasks.c.id).where(
    waits.c.waiter_id == bindparam("waiter"), waits.c.kind == Why.BRANCH.value, tasks.c.id == waits.c.target_id
)
_LENT_UNFINISHED = _lent.where(~one_of(tasks.c.state, FINAL)).limit(bindparam("most"))
_LENT_SUCCEEDED = _lent.where(tasks.c.state == State.SUCCESS.value)
_LENT_BEGUN = _lent.where((tasks.c.attempt > 0) | (tasks.c.state == State.SUCCESS.value)).limit(1)
_AGES = select(tasks.c.id, tasks.c.seq).where(among(tasks.c.id))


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


def arm_one(step: Step, wait: Wait, target: Row) -> None:
    target.watched = True
    step.execute(_ARM_ONE, waiter=wait.waiter_id, kinds=[wait.kind], ids=[target.id], of_branch=wait.branch)


def is_armed(step: Step, waiter: Row, kind: Why) -> bool:
    return step.execute(_ANY_ARMED, waiter=waiter.id, kinds=[kind.value]).first() is not None


def take(step: Step, targets: Iterable[Row], kinds: Collection[Why], are_all_taken: bool) -> list[Wait]:
    """Disarms and returns armed waits on `targets`, so that each is delivered once. After `MOST_TAKEN`, ask again."""
    ids = [target.id for target in targets if target.watched]
    statement = _TAKE if are_all_taken else _TAKE_SOME
    return [Wait._make(found) for found in step.execute(statement, ids=ids, kinds=_words(kinds))] if ids else []


def oldest_first(step: Step, taken: list[Wait]) -> list[Wait]:
    ages = {found.id: found.seq for found in step.execute(_AGES, ids=[wait.waiter_id for wait in taken])}
    return sorted(taken, key=lambda wait: ages.get(wait.waiter_id, 0))


def lent_unfinished(step: Step, join: Row, most: int) -> list[str]:
    """This and the next two lock no tree: what they find of a task that has ended, or begun, stays true."""
    return list(step.execute(_LENT_UNFINISHED, waiter=join.id, most=most).scalars())


def lent_succeeded(step: Step, join: Row) -> list[str]:
    return list(step.execute(_LENT_SUCCEEDED, waiter=join.id).scalars())


def has_lent_begun(step: Step, join: Row) -> bool:
    return step.execute(_LENT_BEGUN, waiter=join.id).first() is not None


def _words(kinds: Iterable[Why]) -> list[str]:
    return [kind.value for kind in kinds]


def borrowers(step: Step, target: Row) -> list[str]:
    return list(step.execute(_BORROWERS, target=target.id).scalars()) if target.watched else []
