"""The waiters, their lines, and the turns and throttles that the lines wait for.

All of these change under their queue's lock, but for the removal of a waiter, which needs only its tree's. So a line
may be empty, and a turn or a throttle may have no line, until a release comes to them.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Integer, Table, bindparam, delete, exists, select, union_all, update

from vega_celery.lifecycle.flow import FIRST, NO_KEY, LineName, Rate, Waiter
from vega_celery.lifecycle.states import State
from vega_celery.store.database import stripe_of
from vega_celery.store.rows import line_of
from vega_celery.store.schema import lines, tasks, throttles, turns, waiters
from vega_celery.store.sql import among, among_first, insert_many, upsert_many
from vega_celery.store.unit_of_work import UnitOfWork

STEP = 1e-6
"""How far apart the times are that put the changes of one transaction in order."""


@dataclass(eq=False)
class Line:
    name: LineName
    head: int
    served_at: float
    is_throttled: bool = False

    @cached_property
    def id(self) -> str:
        return self.name.id

    @property
    def waits_for(self) -> str:
        return self.name.throttle_id if self.is_throttled else self.name.turn_id

    @property
    def rank(self) -> float:
        """A throttle's lines take turns. A fair key's lines go by their oldest waiters."""
        return self.served_at if self.is_throttled else self.head


class Turn(NamedTuple):
    id: str
    app: str
    queue: str
    fair_key: str
    at: float

    @classmethod
    def of(cls, line: LineName, at: float) -> "Turn":
        return cls(line.turn_id, line.app, line.queue, line.fair_key, at if line.fair_key else FIRST)


class Throttle(NamedTuple):
    id: str
    app: str
    queue: str
    throttle_key: str
    at: float

    @classmethod
    def of(cls, line: LineName, at: float) -> "Throttle":
        return cls(line.throttle_id, line.app, line.queue, line.throttle_key, at)


def is_own_in(table: Table, queue: ColumnElement[Any]) -> ColumnElement[bool]:
    """Whether a turn or a throttle is this app's, and of the queue. As `is_own`, it needs the parameter `apps`."""
    return (table.c.queue == queue) & ((table.c.app == "") | among(table.c.app, "apps"))


_task = tasks.c
_line = lines.c
_waiter = waiters.c
_queue = bindparam("in_queue", type_=_line.queue.type)
_most = bindparam("most", type_=Integer)
_HELD_BACK = select(
    *(_task[name] for name in ("seq", "id", "stripe", "app", "queue", "fair_key", "is_waking")),
    *(_task[f"throttle_{name}"] for name in ("key", "claims", "period")),
).where(among(_task.id), _task.state == State.PARKED_COORDINATOR.value)
_KEYS_OF = select(_task.queue, _task.throttle_key).where(among(_task.id)).distinct()
_REMOVE_WAITERS = delete(waiters).where(among(_waiter.task_id))
_LINES = select(lines).where(among(_line.id))
_EXISTING = union_all(*(select(table.c.id, table.c.at).where(among(table.c.id)) for table in (turns, throttles)))
_REMOVE = {table: delete(table).where(among(table.c.id)) for table in (lines, turns, throttles)}
_WAKE = (
    update(throttles)
    .where(among(throttles.c.throttle_key, "keys"), throttles.c.queue + "" == _queue)
    .values(at=bindparam("now"))
)
_HAS_TURNS = select(exists().where(is_own_in(turns, _queue), turns.c.at > FIRST))
_HAS_LINES = select(exists().where(among(_line.throttle_key, "keys")))
_NEXT_TURNS, _DUE_THROTTLES = (
    select(table).where(is_own_in(table, _queue), condition).order_by(table.c.at).limit(_most)
    for table, condition in ((turns, ~among(turns.c.fair_key, "but")), (throttles, throttles.c.at <= bindparam("now")))
)
_ELSEWHERE = select(throttles).where(
    among(throttles.c.throttle_key, "keys"), throttles.c.queue != _queue, throttles.c.at + 0 > bindparam("since")
)
_first_line = lines.alias("first").c
_first_lines = select(_first_line.id).order_by(_first_line.rank).limit(_most)
_FIRST_LINES = {
    table: select(lines)
    .join_from(table, lines, among_first(_line.id, _first_lines.where(_first_line.waits_for == table.c.id)))
    .where(among(table.c.id))
    .order_by(_line.rank + 0)
    for table in (turns, throttles)
}
# From `head` on, since an old snapshot keeps the index entries of those who have gone.
_first_waiter = waiters.alias("first").c
_first_waiters = (
    select(_first_waiter.task_id)
    .where(_first_waiter.line_id == _line.id, _first_waiter.seq >= _line.head)
    .order_by(_first_waiter.seq)
    .limit(_most)
)
_FIRST_WAITERS = (
    select(*(_line[name] for name in LineName._fields), *waiters.c)
    .join_from(lines, waiters, among_first(_waiter.task_id, _first_waiters))
    .where(among(_line.id))
    .order_by(_waiter.seq + 0)
)


def stripe_of_queue(queue: str | None) -> int:
    return stripe_of(f"queue {queue or ''}")


def lock(work: UnitOfWork, queues: Iterable[str | None]) -> None:
    work.transaction.lock(map(stripe_of_queue, queues))


def add(work: UnitOfWork, ids: Collection[str]) -> set[str]:
    """Puts those of the tasks that are still parked in their lines. Returns the queues that have got a new turn."""
    found = sorted(work.execute(_HELD_BACK, ids=ids), key=lambda row: row.seq)
    if not found:
        return set()
    lock(work, {row.queue for row in found})
    connection = work.transaction.connection
    wanted: dict[LineName, Line] = {}
    columns: dict[str, list[Any]] = {name: [] for name in ("task_id", "line_id", "seq", "stripe", "claims", "period")}
    for row in found:
        name = line_of(row)
        line = wanted.get(name) or wanted.setdefault(name, Line(name, row.seq, work.now + len(wanted) * STEP))
        rate = (row.throttle_claims, row.throttle_period) if name.throttle_key else (None, None)
        for column, value in zip(columns.values(), (row.id, line.id, row.seq, row.stripe, *rate), strict=True):
            column.append(value)
    insert_many(connection, waiters, {}, columns)

    changed = []
    for stored in map(_line_from, connection.execute(_LINES, {"ids": [line.id for line in wanted.values()]}).all()):
        head = wanted.pop(stored.name).head
        if head < stored.head:
            stored.head = head
            changed.append(stored)
    # A new line joins the others of its throttle, so that it overtakes none of them.
    new = list(wanted.values())
    held = existing(work, [it for line in new for it in (line.name.turn_id, line.name.throttle_id)])
    for line in new:
        line.is_throttled = line.name.throttle_key != NO_KEY and line.name.throttle_id in held
    save(work, changed + new)
    new_turns = {
        line.waits_for: Turn.of(line.name, line.served_at) for line in reversed(new) if line.waits_for not in held
    }
    save_turns(work, new_turns.values())
    return {turn.queue for turn in new_turns.values()}


def remove(work: UnitOfWork, ids: Collection[str]) -> None:
    if ids:
        work.transaction.connection.execute(_REMOVE_WAITERS, {"ids": ids})


def wake_throttles_of(work: UnitOfWork, ids: Collection[str]) -> set[str]:
    """Makes the throttles of these tasks due. Returns the tasks' queues."""
    keys: dict[str, list[str]] = {}
    for found in work.execute(_KEYS_OF, ids=ids):
        keys.setdefault(found.queue or "", []).extend(filter(None, [found.throttle_key]))
    lock(work, (queue for queue in keys if keys[queue]))
    for queue in keys:
        if keys[queue]:
            work.execute(_WAKE, in_queue=queue, keys=keys[queue], now=work.now)
    return set(keys)


def has_turns(work: UnitOfWork, queue: str) -> bool:
    """Whether a fair key waits for its turn in the queue."""
    return bool(_read(work, _HAS_TURNS, in_queue=queue)[0][0])


def has_lines(work: UnitOfWork, throttle_keys: Collection[str]) -> bool:
    return bool(_read(work, _HAS_LINES, keys=throttle_keys)[0][0])


def existing(work: UnitOfWork, ids: Collection[str]) -> dict[str, float]:
    """The `at` of those of the turns and throttles that exist."""
    return {found.id: found.at for found in _read(work, _EXISTING, ids=ids)} if ids else {}


def next_turns(work: UnitOfWork, queue: str, most: int, but: Collection[str] = ()) -> list[Turn]:
    """The front of the rotation, without the fair keys in `but`."""
    return [Turn._make(found) for found in _read(work, _NEXT_TURNS, in_queue=queue, but=but, most=most)]


def due_throttles(work: UnitOfWork, queue: str, most: int) -> list[Throttle]:
    return [Throttle._make(found) for found in _read(work, _DUE_THROTTLES, in_queue=queue, now=work.now, most=most)]


def throttles_elsewhere(work: UnitOfWork, queue: str, keys: Collection[str], since: float) -> list[Throttle]:
    """The keys' throttles in other queues, but for those that have been due since before `since`."""
    return [Throttle._make(found) for found in _read(work, _ELSEWHERE, in_queue=queue, keys=keys, since=since)]


def first_lines(work: UnitOfWork, of: Sequence[Turn] | Sequence[Throttle], most: int) -> dict[str, list[Line]]:
    """By the id of each turn or throttle, up to `most` of the lines that wait for it, in order."""
    by_id: dict[str, list[Line]] = {it.id: [] for it in of}
    if of:
        statement = _FIRST_LINES[turns if isinstance(of[0], Turn) else throttles]
        for found in _read(work, statement, ids=list(by_id), most=most):
            by_id[found.waits_for].append(_line_from(found))
    return by_id


def first_waiters(work: UnitOfWork, line_ids: Collection[str], most: int) -> list[Waiter]:
    """Up to `most` of each line's waiters, oldest first."""
    return [
        Waiter(it.seq, it.task_id, it.stripe, _name_from(it), it.claims and Rate(it.claims, it.period))
        for it in (_read(work, _FIRST_WAITERS, ids=line_ids, most=most) if line_ids else ())
    ]


def save(work: UnitOfWork, changed: Iterable[Line], gone: Collection[str] = ()) -> None:
    stored = ("id", "head", "served_at", "waits_for", "rank")
    _save(work, lines, [line.name._asdict() | {name: getattr(line, name) for name in stored} for line in changed], gone)


def save_turns(work: UnitOfWork, changed: Iterable[Turn], gone: Collection[str] = ()) -> None:
    _save(work, turns, [turn._asdict() for turn in changed], gone)


def save_throttles(work: UnitOfWork, changed: Iterable[Throttle], gone: Collection[str] = ()) -> None:
    _save(work, throttles, [throttle._asdict() for throttle in changed], gone)


def _save(work: UnitOfWork, table: Table, rows: list[dict[str, Any]], gone: Collection[str]) -> None:
    upsert_many(work.transaction.connection, table, rows)
    if gone:
        work.transaction.connection.execute(_REMOVE[table], {"ids": gone})


def _read(work: UnitOfWork, statement: Any, **parameters: Any) -> Sequence[Any]:
    """Writes no task first, as `work.execute` would: a new row that is about to be held back is written only once."""
    return work.transaction.connection.execute(
        statement, {**parameters, "apps": work.transaction.database.app.ids}
    ).all()


def _name_from(found: Any) -> LineName:
    return LineName(found.app, found.queue, found.fair_key, found.throttle_key)


def _line_from(found: Any) -> Line:
    name = _name_from(found)
    return Line(name, found.head, found.served_at, is_throttled=found.waits_for != name.turn_id)
