"""The statements on a workflow's offers. They change only under the workflow's stripe."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import bindparam, delete, select, update

from vega_celery.lifecycle.drafts import BRANCH_ROLES, Kind, Role
from vega_celery.lifecycle.offers import LENT, Catch, Form, Likeness, Offer
from vega_celery.store.rows import Row
from vega_celery.store.schema import offers, tasks
from vega_celery.store.sql import among, insert_many, one_of
from vega_celery.store.unit_of_work import UnitOfWork

_offer = offers.c
_of_task = _offer.task_id == bindparam("task")
_of_call = _of_task & (_offer.number == bindparam("of_number"))
_is_one = _offer.seq == bindparam("of_seq")
_offers = select(_offer.seq, *(_offer[name] for name in Offer._fields))
_FIRST = (
    _offers.where(_of_task, *(_offer[name] == bindparam(f"of_{name}") for name in ("call", "context", "fed")))
    .where(~among(_offer.form, "forms") | (_offer.form == Form.INNER.value))  # as `Likeness.may_take`
    .where(_offer.catch.is_(None) | (_offer.catch == Catch.GIVEN_UNDONE.value))
    .order_by(_offer.seq)
    .limit(1)
)
_UNCLEAR = _offers.where(_of_task, among(_offer.call), _offer.fed.is_(None) | _offer.catch.is_not(None))
_CONTEXTS = select(_offer.call, _offer.context, _offer.form).distinct().where(_of_task, among(_offer.call))
_SET_CONTEXT = update(offers).where(_of_task, among(_offer.call))
_BROKEN = select(_offer.branch).distinct().where(_of_call, _offer.call == LENT)
_CHANGE = update(offers).where(_is_one)
_REMOVE = delete(offers).where(_is_one)
_REMOVE_CALL = delete(offers).where(_of_call)
_REMOVE_BRANCH = _REMOVE_CALL.where(_offer.branch == bindparam("of_branch"))
_REMOVE_ALL = delete(offers).where(_of_task)
_PARTS = (
    select(*tasks.c["id", "kind", "role", "branch", "state", "likeness", "attempt", "calls", "has_children"])
    .add_columns(*tasks.c["origin_id", "resumed_id", "lineage", "spent"])
    .where(tasks.c.parent_id == bindparam("join"), one_of(tasks.c.role, (*BRANCH_ROLES, Role.THEN)))
    .where(tasks.c.likeness.is_not(None) | (tasks.c.kind == Kind.JOIN.value))
    .order_by(tasks.c.seq)
)
_ROWS_PER_INSERT = 1000


def parts_of(work: UnitOfWork, join: Row) -> list[Any]:
    """A few columns of each child of the join that is a part, or is a join itself."""
    return list(work.execute(_PARTS, join=join.id))


def write(work: UnitOfWork, workflow: Row, made: Sequence[Offer]) -> None:
    for start in range(0, len(made), _ROWS_PER_INSERT):
        columns = dict(zip(Offer._fields, zip(*made[start : start + _ROWS_PER_INSERT], strict=True), strict=True))
        insert_many(work.transaction.connection, offers, {"task_id": workflow.id}, columns)


def first(work: UnitOfWork, workflow: Row, likeness: Likeness) -> tuple[int, Offer] | None:
    """An offer that a part with this likeness may take, and its `seq`."""
    wanted = {"task": workflow.id, "of_context": likeness.context, "of_fed": likeness.fed, "forms": likeness.forms}
    firsts = (work.execute(_FIRST, of_call=call, **wanted).first() for call in likeness.calls)
    found = min(filter(None, firsts), key=lambda it: it.seq, default=None)
    return None if found is None else (found.seq, Offer._make(found[1:]))


def unclear(work: UnitOfWork, workflow: Row, calls: Collection[str]) -> dict[int, Offer]:
    """By `seq`, the offers of these calls that have a catch, or whose input is not known."""
    return {found.seq: Offer._make(found[1:]) for found in work.execute(_UNCLEAR, task=workflow.id, ids=calls)}


def contexts(work: UnitOfWork, workflow: Row, calls: Collection[str]) -> set[Likeness]:
    """The contexts and forms in which these calls are on offer."""
    return {Likeness(*found) for found in work.execute(_CONTEXTS, task=workflow.id, ids=calls)}


def set_context(work: UnitOfWork, workflow: Row, likeness: Likeness) -> None:
    work.execute(_SET_CONTEXT, task=workflow.id, ids=likeness.calls, context=likeness.context)


def broken_branches(work: UnitOfWork, workflow: Row, number: int) -> set[int]:
    """The branches of that call which have lent a part."""
    return set(work.execute(_BROKEN, task=workflow.id, of_number=number).scalars())


def change(work: UnitOfWork, seq: int, **columns: Any) -> None:
    work.execute(_CHANGE, of_seq=seq, **columns)


def remove(work: UnitOfWork, seq: int) -> None:
    work.execute(_REMOVE, of_seq=seq)


def remove_call(work: UnitOfWork, workflow: Row, number: int) -> None:
    work.execute(_REMOVE_CALL, task=workflow.id, of_number=number)


def remove_branches(work: UnitOfWork, workflow: Row, number: int, branches: Collection[int]) -> None:
    if branches:
        each = [{"task": workflow.id, "of_number": number, "of_branch": branch} for branch in branches]
        work.transaction.connection.execute(_REMOVE_BRANCH, each)


def remove_all(work: UnitOfWork, workflow: Row) -> None:
    work.execute(_REMOVE_ALL, task=workflow.id)
