"""Statements over a subtree. A tree shares one lock, so a step that holds a row sees all below it at rest."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Double, Select, bindparam, literal_column, or_, select, true, update
from sqlalchemy import Row as Found

from vega_celery.lifecycle.drafts import BRANCH_ROLES, Kind, Role
from vega_celery.lifecycle.states import FINAL, WAITING, CancelReason, State
from vega_celery.store import rules
from vega_celery.store.rows import Row
from vega_celery.store.schema import tasks
from vega_celery.store.sql import among, descending, flag, one_of
from vega_celery.store.unit_of_work import UnitOfWork

PAGE = 1000
"""The branches, or the rows of a subtree, that one statement takes."""
NARROW = 100
"""A walk enters a join of up to this many branches. A wider one is walked by itself, a page at a time."""
_UNNUMBERED = -1

Condition = Callable[[Any], ColumnElement[bool]]


class Span(NamedTuple):
    """Some of a row's children, with all below them: every child, those that are no branch, or a page."""

    top_id: str
    position: int | None

    @classmethod
    def first(cls, top: Any) -> "Span":
        return cls(top.id, None if top.total <= NARROW else _UNNUMBERED)

    @property
    def is_page(self) -> bool:
        return self.position not in (None, _UNNUMBERED)

    def following(self, work: UnitOfWork) -> list["Span"]:
        if self.position is None:
            return []
        position = 0 if self.position == _UNNUMBERED else self.position + PAGE
        return [Span(self.top_id, position)] if position < work.row(self.top_id).total else []


def is_wide(found: Any) -> bool:
    return bool(found.total > NARROW)


def _columns(c: Any) -> list[ColumnElement[Any]]:
    # A statement can cancel such a row. Its join is stopped too, so no branch is to get its place.
    has_no_consequence = rules.has_no_consequence(c, but=["windowed"])
    quiet = one_of(c.state, WAITING) & (c.kind == Kind.TASK.value) & has_no_consequence
    names = ("id", "seq", "parent_id", "kind", "role", "state", "attempt", "has_children", "cause_id", "reports")
    return [*(c[name] for name in (*names, "total", "spared", "compensates")), flag(quiet, "quiet")]


def _any(c: Any) -> Any:
    return true()


def _unspared(c: Any) -> Any:
    return ~c.spared


def _undoomed(c: Any) -> Any:
    """Below a doomed row all is doomed, or has a sweep of its own to come."""
    return _unspared(c) & c.doom_id.is_(None)


def _unfinished(c: Any) -> Any:
    return ~one_of(c.state, FINAL)


def _losing(c: Any) -> Any:
    return one_of(c.role, BRANCH_ROLES) & _unfinished(c)


def _part(c: Any) -> Any:
    return _unspared(c) & (c.role != Role.CHILD.value)


def _unspared_or_undo(c: Any) -> Any:
    return _unspared(c) | (c.role == Role.UNDO.value)


def _no_undo(c: Any) -> Any:
    return c.role != Role.UNDO.value


def _cancelling(c: Any) -> Any:
    return one_of(c.state, [State.CANCELLING])


def _unsettled(c: Any) -> Any:
    return _unfinished(c) | (c.compensates & one_of(c.state, [State.ERROR, State.CANCELLED]))


def _begun(c: Any) -> Any:
    return or_(c.attempt > 0, c.state == State.SUCCESS.value)


@cache
def _below(
    position: int | None, takes: Condition, enters: Condition, top: Condition, wanted: Condition, on_postgres: bool
) -> Select[Any]:
    """Rows come level by level. It lists wide joins, and does not enter them."""
    t, child = tasks.c, tasks.alias("child").c
    page = (t.branch >= bindparam("low")) & (t.branch < bindparam("high"))
    in_span = true() if position is None else t.branch.is_(None) if position == _UNNUMBERED else page
    first = select(*_columns(t), literal_column("0").label("depth"))
    found = first.where(among(t.parent_id), in_span, takes(t), top(t)).cte("below", recursive=True)
    f = found.c
    depth = (f.depth + literal_column("1")).label("depth")
    children = select(*_columns(child), depth).where(child.parent_id == f.id, takes(child))
    walked = descending(found, children, on_postgres, f.has_children, f.total <= NARROW, enters(f))
    return select(walked, flag(wanted(walked.c), "matches")).where(wanted(walked.c) | (walked.c.total > NARROW))


def _read(
    work: UnitOfWork,
    spans: Sequence[Span],
    takes: Condition,
    enters: Condition = _any,
    top: Condition = _any,
    wanted: Condition = _any,
    most: int | None = None,
) -> list[Found[Any]]:
    """The spans have one position."""
    position = spans[0].position
    on_postgres = work.transaction.database.is_postgres
    statement = _below(position and min(position, 0), takes, enters, top, wanted, on_postgres).limit(most)
    page = {"low": position, "high": (position or 0) + PAGE}
    return list(work.execute(statement, ids=[span.top_id for span in spans], **page))


def _walk(
    work: UnitOfWork, top: Row, takes: Condition, wanted: Condition = _any, enters: Condition = _any
) -> Iterator[Found[Any]]:
    """Of the rows that it `takes`, it gives the `wanted`, and goes below those that it `enters`. Parents come first."""
    spans = [Span.first(top)] if top.has_children else []
    while spans:
        span = spans.pop()
        spans += span.following(work)
        for found in _read(work, [span], takes, enters, wanted=wanted):
            if is_wide(found):
                spans.append(Span.first(found))
            if found.matches:
                yield found


_at = bindparam("at", type_=Double)
_DOOM = update(tasks).where(among(tasks.c.id)).values(doom_id=bindparam("cause"))
_CANCEL = _DOOM.values(
    state=State.CANCELLED.value,
    reason=CancelReason.PARENT.value,
    cause_id=bindparam("cause"),
    report_at=rules.report_at(tasks.c, _at),
    **rules.LEFT_THE_QUEUE | rules.ended(_at),
)
_IDLE_CHILDREN = (
    select(tasks.c.id)
    .where(tasks.c.parent_id == bindparam("top"), tasks.c.state == State.IDLE.value, among(tasks.c.role, "roles"))
    .order_by(tasks.c.seq)
)
_PARKED_CHILDREN = select(tasks.c.id).where(
    tasks.c.parent_id == bindparam("top"), tasks.c.state == State.PARKED_DEPS.value, tasks.c.name == bindparam("name")
)
_ERASE = (
    update(tasks)
    .where(among(tasks.c.id))
    .values(keeps_payload=False, **rules.erased_arguments(tasks.c, tasks.c.state, keeps_payload=False))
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


def unreached(work: UnitOfWork, spans: Sequence[Span], losers_only: bool) -> list[Found[Any]]:
    """What a cascade has still to reach, or only the unfinished branches and all below them. Past `PAGE`, cut off."""
    return _read(work, spans, _undoomed, top=_losing if losers_only else _any, most=PAGE + 1)


def parts(work: UnitOfWork, span: Span) -> list[Found[Any]]:
    """The rows that were written with the join, and not those that their bodies started."""
    return _read(work, [span], _part)


def descendants(work: UnitOfWork, top: Row, spared: bool = False) -> list[Found[Any]]:
    return list(_walk(work, top, _any if spared else _unspared))


def cancelling(work: UnitOfWork, top: Row) -> Iterator[Found[Any]]:
    return _walk(work, top, _unspared, _cancelling)


def unsettled(work: UnitOfWork, top: Row) -> Iterator[Found[Any]]:
    """What has not ended, compensations included, and the joins that have yet to start theirs."""
    return _walk(work, top, _unspared_or_undo, _unsettled, enters=_no_undo)


def has_begun_below(work: UnitOfWork, top: Row) -> bool:
    return any(_walk(work, top, _unspared, _begun))


def idle_children(work: UnitOfWork, parent: Row, roles: Sequence[Role]) -> list[Row]:
    if not parent.has_children:
        return []
    ids = work.execute(_IDLE_CHILDREN, top=parent.id, roles=[role.value for role in roles]).scalars()
    return list(work.rows(ids).values())


def parked_children(work: UnitOfWork, parent: Row, name: str) -> list[Row]:
    if not parent.has_children:
        return []
    return list(work.rows(work.execute(_PARKED_CHILDREN, top=parent.id, name=name).scalars()).values())


def is_at_or_above(work: UnitOfWork, ancestor: Row, row: Row | None) -> bool:
    if row is None or ancestor.root_id != row.root_id:
        return False
    if ancestor.id in (row.id, row.parent_id):
        return True
    found = work.execute(_IS_ANCESTOR, start=row.parent_id, sought=ancestor.id, oldest=ancestor.seq)
    return found.first() is not None


def set_doom_id(work: UnitOfWork, ids: list[str], cause_id: str) -> None:
    _update(work, _DOOM, ids, cause=cause_id)


def cancel_quiet(work: UnitOfWork, quiet: list[Found[Any]], cause_id: str) -> None:
    if ids := [found.id for found in quiet]:
        work.execute(_CANCEL, ids=ids, cause=cause_id, at=work.now)
        work.effects.reports += [found.id for found in quiet if found.reports]
        attempts = [found.attempt for found in quiet]
        work.note_many(ids, attempts, State.CANCELLED, reason=CancelReason.PARENT.value, cause_id=cause_id)


def stop_keeping_arguments(work: UnitOfWork, ids: list[str]) -> None:
    _update(work, _ERASE, ids)


def _update(work: UnitOfWork, statement: Any, ids: list[str], **values: str) -> None:
    if ids:
        work.execute(statement, ids=ids, **values)
        work.room -= len(ids)
