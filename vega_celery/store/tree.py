"""Statements over a subtree. A tree shares one lock, so a step that holds a row sees all below it at rest."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Select, bindparam, case, or_, select, true, update
from sqlalchemy import Row as Found
from sqlalchemy.sql.selectable import FromClause

from vega_celery.lifecycle.drafts import Kind, Role
from vega_celery.lifecycle.states import FINAL, WAITING, CancelReason, State
from vega_celery.store.rows import Row
from vega_celery.store.schema import tasks
from vega_celery.store.sql import among, flag, one_of
from vega_celery.store.step import Step

LANES = (Role.BRANCH, Role.STEP)
ARGUMENTS = ("payload", "options", "input", "undo")
_BATCH = 10_000


def _columns(table: FromClause) -> list[ColumnElement[Any]]:
    c = table.c
    # Ending such a row has no consequence but a count on its parent.
    quiet = one_of(c.state, WAITING) & ~c.watched & c.key_turn.is_(None) & (c.kind == Kind.TASK.value)
    names = ("id", "seq", "parent_id", "kind", "role", "state", "attempt", "has_children", "cause_id", "reports")
    return [*(c[name] for name in names), flag(quiet, "quiet")]


def _below(
    top: ColumnElement[bool] | None = None, *, doomed: bool = True, spared: bool = False, children: bool = True
) -> Select[Any]:
    def enters(table: FromClause) -> list[ColumnElement[bool]]:
        return [
            true() if spared else ~table.c.spared,
            true() if doomed else table.c.doom_id.is_(None),
            true() if children else table.c.role != Role.CHILD.value,
        ]

    first = select(*_columns(tasks)).where(tasks.c.parent_id == bindparam("top"), *enters(tasks))
    found = (first if top is None else first.where(top)).cte("below", recursive=True)
    child = tasks.alias("child")
    deeper = select(*_columns(child)).where(found.c.has_children, child.c.parent_id == found.c.id, *enters(child))
    return select(found.union_all(deeper))


_unfinished = ~one_of(tasks.c.state, FINAL)
# Below a doomed row all is doomed already.
_UNDOOMED = _below(doomed=False)
_UNDOOMED_LOSERS = _below(one_of(tasks.c.role, LANES) & _unfinished, doomed=False)
_ALL = {spared: _below(spared=spared) for spared in (False, True)}
_PARTS = _below(children=False)
_DOOM = update(tasks).where(among(tasks.c.id)).values(doom_id=bindparam("cause"))
_CANCEL = _DOOM.values(
    state=State.CANCELLED.value,
    reason=CancelReason.PARENT.value,
    cause_id=bindparam("cause"),
    finished_at=bindparam("at"),
    report_at=case((tasks.c.reports, bindparam("at"))),
    wake_at=None,
    sent_at=None,
    worker_id=None,
    rides=False,
)
_IDLE_CHILDREN = (
    select(tasks.c.id)
    .where(tasks.c.parent_id == bindparam("top"), tasks.c.state == State.IDLE.value, among(tasks.c.role, "roles"))
    .order_by(tasks.c.seq)
)
_PARKED_CHILDREN = select(tasks.c.id).where(
    tasks.c.parent_id == bindparam("top"), tasks.c.state == State.PARKED_DEPS.value, tasks.c.name == bindparam("name")
)
_succeeded = tasks.c.state == State.SUCCESS.value
_ERASE = (
    update(tasks)
    .where(among(tasks.c.id))
    .values({name: case((~_succeeded, tasks.c[name])) for name in ARGUMENTS})
    .values(keeps_payload=False)
)


def _ancestors() -> Select[Any]:
    up = select(tasks.c.id, tasks.c.parent_id).where(tasks.c.id == bindparam("start")).cte("up", recursive=True)
    parent = tasks.alias("parent")
    # An ancestor is older than all below it, which bounds the walk.
    further = select(parent.c.id, parent.c.parent_id).where(
        parent.c.id == up.c.parent_id,
        or_(parent.c.seq >= bindparam("oldest"), parent.c.id == bindparam("sought")),
    )
    walked = up.union_all(further)
    return select(walked.c.id).where(walked.c.id == bindparam("sought"))


_IS_ANCESTOR = _ancestors()


def undoomed(step: Step, top: Row, losers_only: bool = False) -> list[Found[Any]]:
    """What a cascade from `top` has still to reach, or only its unfinished branches and all below them."""
    if not top.has_children:
        return []
    return list(step.execute(_UNDOOMED_LOSERS if losers_only else _UNDOOMED, top=top.id))


def descendants(step: Step, top: Row, spared: bool = False) -> list[Found[Any]]:
    return list(step.execute(_ALL[spared], top=top.id)) if top.has_children else []


def parts(step: Step, join: Row) -> list[str]:
    """The rows that were written with the join, and not those that their bodies started."""
    return list(step.execute(_PARTS, top=join.id).scalars()) if join.has_children else []


def idle_children(step: Step, parent: Row, roles: Sequence[Role]) -> list[Row]:
    if not parent.has_children:
        return []
    ids = step.execute(_IDLE_CHILDREN, top=parent.id, roles=[role.value for role in roles]).scalars()
    return list(step.rows(ids).values())


def parked_children(step: Step, parent: Row, name: str) -> list[Row]:
    if not parent.has_children:
        return []
    return list(step.rows(step.execute(_PARKED_CHILDREN, top=parent.id, name=name).scalars()).values())


def is_at_or_above(step: Step, ancestor: Row, row: Row | None) -> bool:
    if row is None or ancestor.root_id != row.root_id:
        return False
    if ancestor.id in (row.id, row.parent_id):
        return True
    found = step.execute(_IS_ANCESTOR, start=row.parent_id, sought=ancestor.id, oldest=ancestor.seq)
    return found.first() is not None


def doom(step: Step, ids: list[str], cause_id: str) -> None:
    for at in range(0, len(ids), _BATCH):
        step.execute(_DOOM, ids=ids[at : at + _BATCH], cause=cause_id)


def cancel_quiet(step: Step, quiet: list[Found[Any]], cause_id: str) -> None:
    for at in range(0, len(quiet), _BATCH):
        batch = quiet[at : at + _BATCH]
        ids = [found.id for found in batch]
        step.execute(_CANCEL, ids=ids, cause=cause_id, at=step.now)
        step.effects.reports += [found.id for found in batch if found.reports]
        attempts = [found.attempt for found in batch]
        step.note_many(ids, attempts, State.CANCELLED, reason=CancelReason.PARENT.value, cause_id=cause_id)


def stop_keeping_arguments(step: Step, ids: list[str]) -> None:
    for at in range(0, len(ids), _BATCH):
        step.execute(_ERASE, ids=ids[at : at + _BATCH])
