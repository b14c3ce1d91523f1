"""Statements over a subtree. A tree has one lock, so while a transaction holds a row, nothing below it changes."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Double, Executable, Select, bindparam, literal_column, or_, select, true, update
from sqlalchemy import Row as Found

from vega_celery.lifecycle.drafts import BRANCH_ROLES, Kind, Role
from vega_celery.lifecycle.states import FINAL, UNSUCCESSFUL, WAITING, CancelReason, State
from vega_celery.store import rules
from vega_celery.store.rows import Row
from vega_celery.store.schema import tasks
from vega_celery.store.sql import among, descending, flag, one_of
from vega_celery.store.unit_of_work import UnitOfWork

PAGE = 1000
"""The branches, or the rows of a subtree, that one statement takes."""
NARROW = 100
"""A walk enters a join of up to this many branches. A wider one is walked by itself, a page at a time."""
_UNNUMBERED = -1  # the position of the children that have no branch number

_WALKED = (
    "id",
    "seq",
    "parent_id",
    "kind",
    "role",
    "state",
    "attempt",
    "has_children",
    "reason",
    "cause_id",
    "successors",
    "reports",
    "total",
    "spared",
    "compensates",
    "is_held",
)

Condition = Callable[[Any], ColumnElement[bool]]  # takes the columns of `tasks`, of an alias or of a CTE


class Span(NamedTuple):
    """Some of a row's children, with all their descendants.

    `position` says which children: None for all, `_UNNUMBERED` for those that are no branch, or else the first branch
    of a page.
    """

    top_id: str
    position: int | None

    @classmethod
    def first(cls, top: Any) -> "Span":
        return cls(top.id, None if top.total <= NARROW else _UNNUMBERED)

    @property
    def is_page(self) -> bool:
        return self.position not in (None, _UNNUMBERED)

    def following(self, work: UnitOfWork) -> list["Span"]:
        """The next span of the same row, as a list of one. Empty after the last span."""
        if self.position is None:
            return []
        position = 0 if self.position == _UNNUMBERED else self.position + PAGE
        return [Span(self.top_id, position)] if position < work.row(self.top_id).total else []


def is_wide(found: Any) -> bool:
    return bool(found.total > NARROW)


def spans_after(work: UnitOfWork, span: Span, found: Sequence[Found[Any]]) -> list[Span]:
    """What is left of a walk that has read `found` in the span: the next page, and the wide joins."""
    return span.following(work) + [Span.first(row) for row in found if is_wide(row)]


def _columns(row: Any) -> list[ColumnElement[Any]]:
    """What a walk reads of each row. `has_no_consequence` marks a row that can be cancelled with no more reads."""
    # `windowed` does not matter here: the row's join is stopped too, so no other branch is to get the row's place.
    has_no_consequence = rules.has_no_consequence(row, but=["windowed"])
    is_simply_cancelled = one_of(row.state, WAITING) & (row.kind == Kind.TASK.value) & has_no_consequence
    flags = [flag(is_simply_cancelled, "has_no_consequence"), flag(rules.is_in_flow(row), "is_in_flow")]
    is_reporting = one_of(row.state, [State.SUCCESS]) & row.reason.is_(None) & row.report_at.is_not(None)
    flags.append(flag(is_reporting & row.successors.is_not(None), "owes_successors"))
    return [*(row[name] for name in _WALKED), *flags]


def _always(row: Any) -> Any:
    return true()


def _not_clean_up(row: Any) -> Any:
    return ~row.spared


def _not_yet_cancelled(row: Any) -> Any:
    """Not yet reached by a cancel. All below a row with a `doom_id` is cancelled, or has a sweep of its own to come."""
    return _not_clean_up(row) & row.doom_id.is_(None)


def _unfinished(row: Any) -> Any:
    return ~one_of(row.state, FINAL)


def _unfinished_branch(row: Any) -> Any:
    return one_of(row.role, BRANCH_ROLES) & _unfinished(row)


def _part(row: Any) -> Any:
    return _not_clean_up(row) & (row.role != Role.CHILD.value)


def _not_clean_up_or_undo(row: Any) -> Any:
    return _not_clean_up(row) | (row.role == Role.UNDO.value)


def _not_undo(row: Any) -> Any:
    return row.role != Role.UNDO.value


def _cancelling(row: Any) -> Any:
    return one_of(row.state, [State.CANCELLING])


def _unsettled(row: Any) -> Any:
    return _unfinished(row) | (row.compensates & one_of(row.state, UNSUCCESSFUL))


def _left_by_a_failure(row: Any) -> Any:
    return _not_clean_up(row) & one_of(row.state, UNSUCCESSFUL)


def _in_the_way_of_a_resume(row: Any) -> Any:
    return _unsettled(row) | row.owes_successors | (one_of(row.state, UNSUCCESSFUL) & (row.role == Role.UNDO.value))


def _held(row: Any) -> Any:
    return row.is_held.is_not(None)


def _begun(row: Any) -> Any:
    return or_(row.attempt > 0, row.state == State.SUCCESS.value)


@cache
def _below(
    position: int | None, takes: Condition, enters: Condition, top: Condition, wanted: Condition, on_postgres: bool
) -> Select[Any]:
    """The statement that reads a span's rows, level by level. It lists wide joins, and does not enter them.

    Every row must meet `takes`, and a row of the first level also `top`. The statement goes below the rows that meet
    `enters`, and sets `matches` on those that meet `wanted`. Of the others it returns only the wide joins.
    """
    task = tasks.c
    child = tasks.alias("child").c
    in_span: ColumnElement[bool]
    if position is None:
        in_span = true()
    elif position == _UNNUMBERED:
        in_span = task.branch.is_(None)
    else:
        in_span = (task.branch >= bindparam("low")) & (task.branch < bindparam("high"))
    first = select(*_columns(task), literal_column("0").label("depth"))
    found = first.where(among(task.parent_id), in_span, takes(task), top(task)).cte("below", recursive=True)
    parent = found.c
    depth = (parent.depth + literal_column("1")).label("depth")
    children = select(*_columns(child), depth).where(child.parent_id == parent.id, takes(child))
    walked = descending(found, children, on_postgres, parent.has_children, parent.total <= NARROW, enters(parent))
    return select(walked, flag(wanted(walked.c), "matches")).where(wanted(walked.c) | (walked.c.total > NARROW))


def _read(
    work: UnitOfWork,
    spans: Sequence[Span],
    takes: Condition,
    enters: Condition = _always,
    top: Condition = _always,
    wanted: Condition = _always,
    most: int | None = None,
) -> list[Found[Any]]:
    """Runs `_below` for the spans, which must all have the same position."""
    position = spans[0].position
    on_postgres = work.transaction.database.is_postgres
    # All pages share the cached statement of position 0, since a page's bounds are parameters.
    cached_position = None if position is None else min(position, 0)
    statement = _below(cached_position, takes, enters, top, wanted, on_postgres).limit(most)
    page = {"low": position, "high": (position or 0) + PAGE}
    return list(work.execute(statement, ids=[span.top_id for span in spans], **page))


def _walk(
    work: UnitOfWork, top: Row, takes: Condition, wanted: Condition = _always, enters: Condition = _always
) -> Iterator[Found[Any]]:
    """Yields the `wanted` descendants of `top`, parents first, also those below wide joins.

    `_below` explains the conditions.
    """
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
_SET_DOOM_ID = update(tasks).where(among(tasks.c.id)).values(doom_id=bindparam("cause"))
_MARK_RESUMED_ABOVE = update(tasks).where(among(tasks.c.id)).values(is_resumed_above=True)
_CANCEL = _SET_DOOM_ID.values(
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
_STAGED_CHILDREN = (
    select(tasks.c.id)
    .where(tasks.c.parent_id == bindparam("top"), tasks.c.state == State.IDLE.value, tasks.c.name == bindparam("name"))
    .order_by(tasks.c.seq)
)
_PARKED_CHILDREN = select(tasks.c.id).where(
    tasks.c.parent_id == bindparam("top"), tasks.c.state == State.PARKED_DEPS.value, tasks.c.name == bindparam("name")
)
_ERASE = (
    update(tasks)
    .where(among(tasks.c.id))
    .values(keeps_payload=False, **rules.erased_arguments(tasks.c, tasks.c.state, keeps_payload=False))
    .values(canvas=rules.erased_canvas(tasks.c, keeps_payload=False, is_reported=tasks.c.report_at.is_(None)))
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
    """The rows that a cascade has still to reach. The list is cut off after `PAGE + 1` rows.

    With `losers_only`, only the unfinished branches and their descendants.
    """
    return _read(work, spans, _not_yet_cancelled, top=_unfinished_branch if losers_only else _always, most=PAGE + 1)


def parts(work: UnitOfWork, span: Span) -> list[Found[Any]]:
    """The rows that were written with the join, and not those that their bodies started."""
    return _read(work, [span], _part)


def descendants(work: UnitOfWork, top: Row, spared: bool = False) -> list[Found[Any]]:
    """All rows below `top`. Clean-up is included only with `spared`."""
    return list(_walk(work, top, _always if spared else _not_clean_up))


def cancelling(work: UnitOfWork, top: Row) -> Iterator[Found[Any]]:
    return _walk(work, top, _not_clean_up, _cancelling)


def unsettled(work: UnitOfWork, top: Row) -> Iterator[Found[Any]]:
    """The descendants that have not ended, compensations included, and the joins that have yet to start one."""
    return _walk(work, top, _not_clean_up_or_undo, _unsettled, enters=_not_undo)


def in_the_way_of_a_resume(work: UnitOfWork, top: Row) -> Iterator[Found[Any]]:
    """The descendants that have not ended or owe a compensation or links, and the undos that did not succeed."""
    return _walk(work, top, _always, _in_the_way_of_a_resume)


def mark_resumed_above(work: UnitOfWork, span: Span) -> list[Found[Any]]:
    """Marks and returns the span's unsuccessful rows that have no success above them."""
    found = _read(work, [span], _left_by_a_failure)
    _update(work, _MARK_RESUMED_ABOVE, [row.id for row in found])
    return found


def first_held_below(work: UnitOfWork, top: Row) -> str | None:
    """The id of a held task that a workflow may be waiting for."""
    return next((found.id for found in _walk(work, top, _unfinished, _held)), None) if top.is_workflow else None


def has_begun_below(work: UnitOfWork, top: Row) -> bool:
    return any(_walk(work, top, _not_clean_up, _begun))


def idle_children(work: UnitOfWork, parent: Row, roles: Sequence[Role]) -> list[Row]:
    if not parent.has_children:
        return []
    ids = work.execute(_IDLE_CHILDREN, top=parent.id, roles=[role.value for role in roles]).scalars()
    return list(work.rows(ids).values())


def staged_children(work: UnitOfWork, parent: Row, name: str) -> list[Row]:
    """The children of that name which callers have committed. Their parent may not know of them yet."""
    ids = work.execute(_STAGED_CHILDREN, top=parent.id, name=name).scalars()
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
    _update(work, _SET_DOOM_ID, ids, cause=cause_id)


def cancel_without_consequence(work: UnitOfWork, rows: list[Found[Any]], cause_id: str) -> None:
    """Cancels, with one statement, waiting rows whose end has no consequence."""
    if ids := [found.id for found in rows]:
        work.execute(_CANCEL, ids=ids, cause=cause_id, at=work.now)
        work.effects.reports += [found.id for found in rows if found.reports]
        work.left_flow += [found.id for found in rows if found.is_in_flow]
        attempts = [found.attempt for found in rows]
        work.note_many(ids, attempts, State.CANCELLED, reason=CancelReason.PARENT.value, cause_id=cause_id)


def stop_keeping_arguments(work: UnitOfWork, ids: list[str]) -> None:
    _update(work, _ERASE, ids)


def _update(work: UnitOfWork, statement: Executable, ids: list[str], **values: str) -> None:
    if ids:
        work.execute(statement, ids=ids, **values)
        work.budget_left -= len(ids)
