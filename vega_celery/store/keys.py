"""Who holds a key and who waits for it. These columns change only under the key's own stripe."""

from collections.abc import Collection, Iterator, Sequence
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
from vega_celery.store.sql import among, each_of
from vega_celery.store.tree import PAGE
from vega_celery.store.unit_of_work import UnitOfWork

NO_TURN = -1
"""The turn of a contender that does not wait. No look-up reads index entries with this turn."""

_task = tasks.c
_has_key = _task.key == floors.KEY
_NO_LIMIT = (1 << 31) - 1
_CONTENDED = (
    select(_task.key).where(among(_task.key, "keys"), _task.key_turn.is_not(None), _task.reason.is_(None)).distinct()
)


class Standing(NamedTuple):
    """Who holds a key, and who is next in line."""

    holders: dict[int, str]  # task ids by slot
    first: tuple[str, int] | None  # the next waiter's id and its limit
    turn: int  # a new turn, behind all others
    lowest_slot: int  # all who take a slot count up from here, so the unique index refuses a second holder


def lock(work: UnitOfWork, key: str) -> None:
    work.transaction.lock([stripe_of(key)])


def look_ahead(work: UnitOfWork, wanted: Collection[str]) -> None:
    """Locks the keys, and notes those that nobody holds or waits for. The first look-up of such a key is then free."""
    work.transaction.lock(map(stripe_of, wanted))
    is_postgres = work.transaction.database.is_postgres
    for free in work.execute(_free(is_postgres), keys=wanted).all():
        work.free_keys[free.key] = _with_floor(work, free.key, {}, None, free.turn, free.floor)


def holders(work: UnitOfWork, key: str) -> list[str]:
    return [] if key in work.free_keys else list(standing(work, key).holders.values())


def standing(work: UnitOfWork, key: str) -> Standing:
    """Whoever makes a row hold the key, or wait for it, asks this first. So the key counts as free no longer."""
    if key in work.free_keys:
        return work.free_keys.pop(key)  # type: ignore[no-any-return]
    lock(work, key)
    is_postgres = work.transaction.database.is_postgres
    rows = work.execute(_standing(is_postgres), of_key=key).all()
    held = {row.number: row.id for row in rows if row.what == "holder" and row.id is not None}
    line = sorted((row.number, row.id, row.more or 1) for row in rows if row.what == "waiter")  # turn, id, limit
    turn, floor = next((row.number, row.more) for row in rows if row.what == "next")
    return _with_floor(work, key, held, line[0][1:] if line else None, turn, floor)


def _with_floor(
    work: UnitOfWork, key: str, held: dict[int, str], first: tuple[str, int] | None, turn: int, floor: int | None
) -> Standing:
    if work.transaction.database.is_postgres and floors.is_due(turn):
        floors.lift(work, key, floor, turn, list(held))
        floor = turn
    return Standing(held, first, turn, lowest_slot=floor or floors.HIGH)


def waiters(
    work: UnitOfWork, key: str, names: Collection[str] = (), most: int = _NO_LIMIT, in_line: bool = False
) -> list[str]:
    """Contenders that do not hold the key: those in line, and those not yet due."""
    if key in work.free_keys:
        return []
    lock(work, key)
    return list(work.execute(_waiters(bool(names), in_line), of_key=key, names=names, most=most).scalars())


def contended(work: UnitOfWork, wanted: Sequence[str]) -> Iterator[str]:
    """The `wanted` keys that a task which is not ending holds or waits for. No key is locked, so this may be stale."""
    for start in range(0, len(wanted), PAGE):
        yield from list(work.execute(_CONTENDED, keys=wanted[start : start + PAGE]).scalars())


def _earliest(rows: Select[Any], where: ColumnElement[bool], most: Any) -> Select[Any]:
    return select(rows.where(where).order_by(_task.key_turn).limit(most).subquery())


@cache
def _standing(is_postgres: bool) -> Executable:
    """One statement whose rows are of three kinds, told apart by `what`.

    "holder": `number` is its slot. "waiter": `number` is its turn and `more` its limit; there is one waiter at most for
    each of the floor's ranges. "next": `number` is a new turn and `more` the key's floor.
    """

    def rows_of(what: str, task_id: Any, number: Any, more: Any) -> Select[Any]:
        named = {"what": literal_column(f"'{what}'"), "id": task_id, "number": number, "more": cast(more, BigInteger)}
        return select(*(column.label(name) for name, column in named.items()))

    holding = rows_of("holder", _task.id, _task.key_slot, null())
    holders = [holding.where(_has_key, in_range) for in_range in floors.ranges(_task.key_slot, "number")]
    line = floors.waiting(State.PARKED_COORDINATOR)
    if is_postgres:
        # One look-up for each slot. With `= ANY` the planner reads all of the key's entries, and filters them.
        slot = func.unnest(cast(floors.stored("slots"), ARRAY(BigInteger))).column_valued("slot")
        holder = select(_task.id).where(_has_key, _task.key_slot == slot).correlate_except(tasks).scalar_subquery()
        holders.append(rows_of("holder", holder, slot, null()))
        number = floors.next_number()
    else:
        last = select(_task.key_turn).where(line[0]).order_by(_task.key_turn.desc()).limit(1)
        number = func.coalesce(last.scalar_subquery(), 0) + 1
    return union_all(
        *holders,
        *(_earliest(rows_of("waiter", _task.id, _task.key_turn, _task.key_limit), in_range, 1) for in_range in line),
        rows_of("next", null(), number, floors.stored("number")),
    )


@cache
def _free(is_postgres: bool) -> Executable:
    """Those of the `keys` that have no holder and no waiter, each with a new turn and its floor."""
    key = select(each_of("keys", is_postgres).label("key")).subquery("wanted").c.key
    contenders = [
        *((_task.key == key) & in_range for in_range in floors.ranges(_task.key_slot, "number", key)),
        *(in_range for state in floors.COLUMNS for in_range in floors.waiting(state, key)),
    ]
    # `LIMIT` makes each a look-up by index. The planner could turn `NOT EXISTS` into a join.
    is_free = [
        select(_task.id).where(it).limit(1).correlate_except(tasks).scalar_subquery().is_(None) for it in contenders
    ]
    turn = floors.next_number(key) if is_postgres else literal_column("1")
    lists_no_slot = func.coalesce(floors.stored("slots", key), "{}") == "{}"
    return select(key, turn.label("turn"), floors.stored("number", key).label("floor")).where(lists_no_slot, *is_free)


@cache
def _waiters(by_name: bool, in_line: bool) -> Executable:
    rows = select(_task.id).where(_task.key_slot.is_(None))
    if by_name:
        rows = rows.where(among(_task.name, "names"))
    most = bindparam("most", type_=BigInteger)
    states = [State.PARKED_COORDINATOR] if in_line else floors.COLUMNS
    conditions = [in_range for state in states for in_range in floors.waiting(state)]
    return union_all(*(_earliest(rows, condition, most) for condition in conditions)).limit(most)
