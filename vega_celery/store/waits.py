"""Who waits for whom.

A wait is armed under the lock of its target's tree, and the target ends under that same lock. So either the
arming sees the ending, or the ending sees `watched` and the wait.
"""

from collections.abc import Collection, Iterable
from typing import Any

from sqlalchemy import bindparam, delete, select, true, update

from vega_celery.lifecycle.placeholders import Placeholder
from vega_celery.lifecycle.states import FINAL, State
from vega_celery.lifecycle.waits import Wait, WaitKind
from vega_celery.store.database import Database
from vega_celery.store.rows import Row
from vega_celery.store.schema import tasks, waits
from vega_celery.store.sql import among, one_of
from vega_celery.store.unit_of_work import UnitOfWork

_of_waiter = (waits.c.waiter_id == bindparam("waiter")) & among(waits.c.kind, "kinds")
_OF = select(waits).where(_of_waiter).order_by(waits.c.branch)
_ADDED = select(waits.c.branch_name).where(
    waits.c.waiter_id == bindparam("waiter"),
    waits.c.kind == WaitKind.ADDED.value,
    waits.c.target_id == bindparam("add"),
)
_BORROWERS = select(waits.c.waiter_id).where(
    waits.c.target_id == bindparam("target"), waits.c.kind == WaitKind.BRANCH.value
)
_USERS = select(waits.c.waiter_id).where(waits.c.target_id == bindparam("target"), waits.c.kind == WaitKind.USES.value)
_USES = _USERS.where(waits.c.waiter_id == bindparam("waiter"))
_USED = select(waits.c.target_id).where(_of_waiter, among(waits.c.target_id))
_REMOVE = delete(waits).where(_of_waiter, waits.c.target_id == bindparam("target"))
_ARM = update(waits).where(_of_waiter, among(waits.c.target_id)).values(pending=True)
_ARM_ONE = _ARM.where(waits.c.branch == bindparam("of_branch"))
_ANY_ARMED = select(waits.c.target_id).where(_of_waiter, waits.c.pending).limit(1)


def _armed_on(wait: Any) -> list[Any]:
    return [among(wait.target_id), among(wait.kind, "kinds"), wait.pending]


MOST_TAKEN = 1000
_TAKE = update(waits).where(*_armed_on(waits.c)).values(pending=False).returning(*waits.c)
_some = waits.alias("some").c
# `IS TRUE` has PostgreSQL run the subquery once, and not join it.
_TAKE_SOME = _TAKE.where(
    waits.c.waiter_id.in_(select(_some.waiter_id).where(*_armed_on(_some)).limit(MOST_TAKEN)).is_(true())
)
# These reads lock no tree: once a borrowed task has ended, or has begun, that stays true.
_borrowed = select(tasks.c.id).where(
    waits.c.waiter_id == bindparam("waiter"), waits.c.kind == WaitKind.BRANCH.value, tasks.c.id == waits.c.target_id
)
_BORROWED_UNFINISHED = _borrowed.where(~one_of(tasks.c.state, FINAL), tasks.c.name != Placeholder.PROMISE.value).limit(
    bindparam("most")
)
_BORROWED_SUCCEEDED = _borrowed.where(tasks.c.state == State.SUCCESS.value)
_BORROWED_BEGUN = _borrowed.where((tasks.c.attempt > 0) | (tasks.c.state == State.SUCCESS.value)).limit(1)
_AGES = select(tasks.c.id, tasks.c.seq).where(among(tasks.c.id))


def add(
    work: UnitOfWork,
    waiter: Row,
    kind: WaitKind,
    target_id: str,
    branch: int = 0,
    name: str | None = None,
    pending: bool = False,
) -> Wait:
    wait = Wait(waiter.id, kind.value, target_id, branch, name, pending)
    work.new_waits.append(wait._asdict())
    return wait


def use(work: UnitOfWork, workflow: Row, target: Row) -> None:
    """Keeps `target` for as long as the workflow may run. Its children need no such wait."""
    if target.parent_id != workflow.id and work.execute(_USES, waiter=workflow.id, target=target.id).first() is None:
        add(work, workflow, WaitKind.USES, target.id)


def used(database: Database, workflow_id: str, ids: list[str]) -> set[str]:
    """Those of the tasks that the workflow keeps already."""
    return {found.target_id for found in database.all(_USED, waiter=workflow_id, kinds=[WaitKind.USES.value], ids=ids)}


def users(work: UnitOfWork, target: Row) -> list[Row]:
    return list(work.rows(work.execute(_USERS, target=target.id).scalars()).values())


def remove(work: UnitOfWork, waiter: Row, kind: WaitKind, target_id: str) -> None:
    work.execute(_REMOVE, waiter=waiter.id, kinds=[kind.value], target=target_id)


def watch(work: UnitOfWork, waiter: Row, kind: WaitKind, target: Row, branch: int = 0) -> None:
    """Adds a wait that is armed at once."""
    add(work, waiter, kind, target.id, branch, pending=True)
    target.watched = True


def of(work: UnitOfWork, waiter: Row, kinds: Iterable[WaitKind]) -> list[Wait]:
    return [Wait._make(found) for found in work.execute(_OF, waiter=waiter.id, kinds=_words(kinds))]


def borrowed_by(work: UnitOfWork, join: Row, add_id: str) -> str | None:
    """The id of the task that this call of `add` has borrowed already, if any."""
    return work.execute(_ADDED, waiter=join.id, add=add_id).scalar() if join.borrows else None


def arm(work: UnitOfWork, waiter: Row, kinds: Iterable[WaitKind], targets: list[Row]) -> None:
    for target in targets:
        target.watched = True
    if targets:
        work.execute(_ARM, waiter=waiter.id, kinds=_words(kinds), ids=[target.id for target in targets])


def arm_one(work: UnitOfWork, wait: Wait, target: Row) -> None:
    target.watched = True
    work.execute(_ARM_ONE, waiter=wait.waiter_id, kinds=[wait.kind], ids=[target.id], of_branch=wait.branch)


def is_armed(work: UnitOfWork, waiter: Row, kind: WaitKind) -> bool:
    return work.execute(_ANY_ARMED, waiter=waiter.id, kinds=[kind.value]).first() is not None


def take(work: UnitOfWork, targets: Iterable[Row], kinds: Collection[WaitKind], are_all_taken: bool) -> list[Wait]:
    """Disarms and returns armed waits on `targets`, so that each is delivered once.

    Without `are_all_taken` the number is limited, and a caller that gets `MOST_TAKEN` or more must ask again.
    """
    ids = [target.id for target in targets if target.watched]
    if not ids:
        return []
    statement = _TAKE if are_all_taken else _TAKE_SOME
    return [Wait._make(found) for found in work.execute(statement, ids=ids, kinds=_words(kinds))]


def oldest_first(work: UnitOfWork, taken: list[Wait]) -> list[Wait]:
    ages = {found.id: found.seq for found in work.execute(_AGES, ids=[wait.waiter_id for wait in taken])}
    return sorted(taken, key=lambda wait: ages.get(wait.waiter_id, 0))


def unfinished_borrowed(work: UnitOfWork, join: Row, most: int) -> list[str]:
    """Promises are left out: one may never be decided, and it does no work that would have to stop."""
    return list(work.execute(_BORROWED_UNFINISHED, waiter=join.id, most=most).scalars())


def succeeded_borrowed(work: UnitOfWork, join: Row) -> list[str]:
    return list(work.execute(_BORROWED_SUCCEEDED, waiter=join.id).scalars())


def has_borrowed_begun(work: UnitOfWork, join: Row) -> bool:
    return work.execute(_BORROWED_BEGUN, waiter=join.id).first() is not None


def _words(kinds: Iterable[WaitKind]) -> list[str]:
    return [kind.value for kind in kinds]


def borrowers(work: UnitOfWork, target: Row) -> list[str]:
    """The ids of the joins that have borrowed `target`."""
    return list(work.execute(_BORROWERS, target=target.id).scalars()) if target.watched else []
