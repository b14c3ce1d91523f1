"""Where in a key's index entries the live ones begin.

While any session holds a snapshot, PostgreSQL keeps the entries of every task that has had the key. So slots and
turns rise, and from time to time a floor is stored, below which look-ups do not read.

A floor is written under the key's stripe, in the transaction that read the rows, so it is never ahead of them.
Without a floor a look-up reads everything, so any floor may be deleted. Code for schema 0001 knows no floors. It takes
the lowest free slot, and turn 1 or the turn after the last in line: each is below `HIGH`, or above a live entry.
"""

import zlib
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Select, Sequence, bindparam, func, insert, select, update

from vega_celery.lifecycle.states import State
from vega_celery.store import leftovers
from vega_celery.store.database import Database
from vega_celery.store.schema import key_floors, tasks
from vega_celery.store.unit_of_work import UnitOfWork

HIGH = 1 << 32
"""Rising slots and turns begin here. Every look-up also reads the numbers below, which code for schema 0001 uses."""
# Drawn numbers are this far apart, since code for schema 0001 counts its turns on from the last in line.
_GAP = 1 << 20
_ONE_IN = 32  # about one look-up in this many lifts the floor

# The floor's column for each state of a contender that does not hold the key: in line, or not yet due.
COLUMNS = {State.PARKED_COORDINATOR: "line_from", State.QUEUED: "queued_from", State.PARKED_DEPS: "gated_from"}

_floors = key_floors.c
KEY = bindparam("of_key", type_=key_floors.c.key.type)


def _newest(key: ColumnElement[str]) -> Select[Any]:
    """The key's newest index entry is its live floor, so reading backwards meets no dead entries."""
    return select(key_floors).where(_floors.key == key).order_by(_floors.number.desc()).limit(1)


_floor = _newest(KEY).cte("floor")


def stored(name: str, key: ColumnElement[str] = KEY) -> ColumnElement[int]:
    """The column `name` of the key's floor. NULL if the key has no floor."""
    if key is KEY:
        return select(_floor.c[name]).scalar_subquery()
    return _newest(key).with_only_columns(_floors[name]).correlate_except(key_floors).scalar_subquery()


def ranges(column: ColumnElement[int], name: str, key: ColumnElement[str] = KEY) -> list[ColumnElement[bool]]:
    """The two ranges of `column` that can hold live entries: below `HIGH`, and from the floor's column `name` up."""
    return [(column >= 0) & (column < HIGH), column >= func.coalesce(stored(name, key), HIGH)]


def waiting(state: State, key: ColumnElement[str] = KEY) -> list[ColumnElement[bool]]:
    """A condition for each of the `ranges`, which finds the key's contenders in that state."""
    task = tasks.c
    in_state = (task.key == key) & (task.state == state.value)
    return [in_state & in_range for in_range in ranges(task.key_turn, COLUMNS[state], key)]


def next_number(key: ColumnElement[str] = KEY) -> ColumnElement[int]:
    """A new slot or turn, drawn from the tasks' sequence, where a gap costs nothing.

    The number is above the floor even if the sequence was set back.
    """
    drawn = Sequence(f"{tasks.name}_seq_seq", data_type=BigInteger).next_value() * _GAP + HIGH
    return func.greatest(drawn, stored("number", key) + _GAP)


def _first_turn(state: State) -> ColumnElement[int]:
    """The new floor for a state: the earliest live turn from the old floor up, or else the new number."""
    first = select(tasks.c.key_turn).where(waiting(state)[-1]).order_by(tasks.c.key_turn).limit(1)
    return func.least(first.scalar_subquery(), bindparam("new", type_=_floors.number.type))


_values = {"number": bindparam("new"), **{name: _first_turn(state) for state, name in COLUMNS.items()}}
_ADD = insert(key_floors).values(key=KEY, **_values).inline()
_MOVE = update(key_floors).where(_floors.key == KEY, _floors.number == bindparam("old")).values(_values)
_PRUNE = leftovers.deletion(key_floors, _floors.at <= bindparam("cutoff"))


def is_due(number: int) -> bool:
    """Whether the look-up that drew `number` is to lift the floor.

    Dead entries cannot be counted, so one look-up in `_ONE_IN` is picked by a hash. Most keys never get a floor.
    """
    return zlib.crc32(str(number).encode()) % _ONE_IN == 0


def lift(work: UnitOfWork, key: str, old: int | None, new: int, slots: list[int]) -> None:
    """Raises the key's floor to `new`. The held `slots` are listed, so that a long holder does not keep it down."""
    values = {"of_key": key, "new": new, "slots": "{" + ",".join(map(str, slots)) + "}", "at": work.now}
    if old is None:
        work.execute(_ADD, **values)
    else:
        work.execute(_MOVE, **values, old=old)


def prune(database: Database, cutoff: float) -> None:
    if database.is_postgres:
        leftovers.delete_all(database, _PRUNE, cutoff=cutoff)
