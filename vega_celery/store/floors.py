"""Where in a key's index entries the live ones begin.

While any session holds a snapshot, PostgreSQL keeps the entries of every task that has had the key. So slots and
turns rise, and from time to time a floor is stored, below which look-ups do not read.

A floor is written under the key's stripe, in the transaction that saw what it says, so it is never ahead of the rows.
Without one a look-up reads everything, so any floor may be deleted. Code for schema 0001 knows no floors. It takes the
lowest free slot, and turn 1 or the one after the last in line: each is below `HIGH`, or above a live entry.
"""

import zlib

from sqlalchemy import BigInteger, ColumnElement, Sequence, bindparam, delete, func, insert, select, tuple_, update

from vega_celery.lifecycle.states import State
from vega_celery.store.database import Database
from vega_celery.store.schema import key_floors, tasks
from vega_celery.store.unit_of_work import UnitOfWork

HIGH = 1 << 32
# Between two numbers there is room for the turns that code for schema 0001 counts on from the first.
_GAP = 1 << 20
_ONE_IN = 32
_BATCH = 2000

# The states of a contender that does not hold the key: in line, or not yet due.
COLUMNS = {State.PARKED_COORDINATOR: "line_from", State.QUEUED: "queued_from", State.PARKED_DEPS: "gated_from"}

_f = key_floors.c
KEY = bindparam("of_key", type_=key_floors.c.key.type)
# The newest entry is the live one, so this reads no dead ones.
_floor = select(key_floors).where(_f.key == KEY).order_by(_f.number.desc()).limit(1).cte("floor")


def stored(name: str) -> ColumnElement[int]:
    return select(_floor.c[name]).scalar_subquery()


def ranges(column: ColumnElement[int], name: str) -> list[ColumnElement[bool]]:
    """Where the live entries are, in ascending order."""
    return [(column >= 0) & (column < HIGH), column >= func.coalesce(stored(name), HIGH)]


def waiting(state: State) -> list[ColumnElement[bool]]:
    c = tasks.c
    return [(c.key == KEY) & (c.state == state.value) & it for it in ranges(c.key_turn, COLUMNS[state])]


def next_number() -> ColumnElement[int]:
    """Above the floor even if the sequence was set back. A gap in the tasks' numbers costs nothing."""
    drawn = Sequence(f"{tasks.name}_seq_seq", data_type=BigInteger).next_value() * _GAP + HIGH
    return func.greatest(drawn, stored("number") + _GAP)


def _first_turn(state: State) -> ColumnElement[int]:
    first = select(tasks.c.key_turn).where(waiting(state)[-1]).order_by(tasks.c.key_turn).limit(1)
    return func.least(first.scalar_subquery(), bindparam("new", type_=_f.number.type))


_values = {"number": bindparam("new"), **{name: _first_turn(state) for state, name in COLUMNS.items()}}
_ADD = insert(key_floors).values(key=KEY, **_values).inline()
_MOVE = update(key_floors).where(_f.key == KEY, _f.number == bindparam("old")).values(_values)
_old = select(_f.key, _f.number).where(_f.at <= bindparam("cutoff")).limit(_BATCH).with_for_update(skip_locked=True)
_PRUNE = delete(key_floors).where(tuple_(_f.key, _f.number).in_(_old))


def is_due(number: int) -> bool:
    """Dead entries cannot be counted, so a floor rises at one look-up in so many, and most keys never get one."""
    return zlib.crc32(str(number).encode()) % _ONE_IN == 0


def lift(work: UnitOfWork, key: str, old: int | None, new: int, slots: list[int]) -> None:
    """Slots that are held now are listed, so that one long holder does not keep the floor down."""
    values = {"of_key": key, "new": new, "slots": "{" + ",".join(map(str, slots)) + "}", "at": work.now}
    if old is None:
        work.execute(_ADD, **values)
    else:
        work.execute(_MOVE, **values, old=old)


def prune(database: Database, cutoff: float) -> None:
    while database.is_postgres and database.write(_PRUNE, cutoff=cutoff) == _BATCH:
        pass
