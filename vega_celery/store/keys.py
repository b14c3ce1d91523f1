"""Who holds a key and who waits for it. These columns change only under the key's own stripe."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    Executable,
    Select,
    bindparam,
    cast,
    func,
    literal_column,
    null,
    select,
    union_all,
)

from vega_celery.lifecycle.states import State
from vega_celery.store import floors
from vega_celery.store.database import stripe_of
from vega_celery.store.schema import tasks
from vega_celery.store.sql import among
from vega_celery.store.tree import PAGE
from vega_celery.store.unit_of_work import UnitOfWork

NO_TURN = -1
"""The turn of a contender that does not wait. No look-up reads the index entries that it leaves."""

_t = tasks.c
_has_key = _t.key == floors.KEY
_ALL = (1 << 31) - 1
_CONTENDED = select(_t.key).where(among(_t.key, "keys"), _t.key_turn.is_not(None), _t.reason.is_(None)).distinct()


class Standing(NamedTuple):
    holders: dict[int, str]  # task ids by slot
    first: tuple[str, int] | None  # the next waiter's id and its limit
    turn: int  # one that is behind all others
    lowest_slot: int  # all who take a slot count up from here, so the unique index refuses a second holder


def lock(work: UnitOfWork, key: str) -> None:
    work.transaction.lock([stripe_of(key)])


def standing(work: UnitOfWork, key: str) -> Standing:
    lock(work, key)
    is_postgres = work.transaction.database.is_postgres
    found = work.execute(_standing(is_postgres), of_key=key).all()
    holders = {it.number: it.id for it in found if it.what == "holder" and it.id is not None}
    line = sorted((it.number, it.id, it.more or 1) for it in found if it.what == "waiter")
    turn, floor = next((it.number, it.more) for it in found if it.what == "next")
    if is_postgres and floors.is_due(turn):
        floors.lift(work, key, floor, turn, list(holders))
        floor = turn
    return Standing(holders, line[0][1:] if line else None, turn, floor or floors.HIGH)


def waiters(work: UnitOfWork, key: str, name: str | None = None, most: int = _ALL, in_line: bool = False) -> list[str]:
    """Contenders that do not hold the key: those in line, and those not yet due."""
    lock(work, key)
    return list(work.execute(_waiters(name is not None, in_line), of_key=key, name=name, most=most).scalars())


def contended(work: UnitOfWork, wanted: Sequence[str]) -> Iterator[str]:
    """Those that a task which is not ending holds or waits for. They are not locked, so this may be out of date."""
    for at in range(0, len(wanted), PAGE):
        yield from list(work.execute(_CONTENDED, keys=wanted[at : at + PAGE]).scalars())


def _earliest(rows: Select[Any], where: ColumnElement[bool], most: Any) -> Select[Any]:
    return select(rows.where(where).order_by(_t.key_turn).limit(most).subquery())


@cache
def _standing(is_postgres: bool) -> Executable:
    def found(what: str, task_id: Any, number: Any, more: Any) -> Select[Any]:
        named = {"what": literal_column(f"'{what}'"), "id": task_id, "number": number, "more": cast(more, BigInteger)}
        return select(*(column.label(name) for name, column in named.items()))

    holding = found("holder", _t.id, _t.key_slot, null())
    holders = [holding.where(_has_key, it) for it in floors.ranges(_t.key_slot, "number")]
    line = floors.waiting(State.PARKED_COORDINATOR)
    if is_postgres:
        # One look-up for each slot. With `= ANY` the planner reads all of the key's entries, and filters them.
        slot = func.unnest(cast(floors.stored("slots"), ARRAY(BigInteger))).column_valued("slot")
        holder = select(_t.id).where(_has_key, _t.key_slot == slot).correlate_except(tasks).scalar_subquery()
        holders.append(found("holder", holder, slot, null()))
        number = floors.next_number()
    else:
        last = select(_t.key_turn).where(line[0]).order_by(_t.key_turn.desc()).limit(1)
        number = func.coalesce(last.scalar_subquery(), 0) + 1
    return union_all(
        *holders,
        *(_earliest(found("waiter", _t.id, _t.key_turn, _t.key_limit), it, 1) for it in line),
        found("next", null(), number, floors.stored("number")),
    )


@cache
def _waiters(by_name: bool, in_line: bool) -> Executable:
    rows, most = select(_t.id).where(_t.key_slot.is_(None)), bindparam("most", type_=BigInteger)
    rows = rows.where(_t.name == bindparam("name")) if by_name else rows
    states = [State.PARKED_COORDINATOR] if in_line else floors.COLUMNS
    return union_all(*(_earliest(rows, it, most) for state in states for it in floors.waiting(state))).limit(most)
