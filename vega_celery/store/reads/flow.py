"""Reads that say what flow control holds back, and why. `lifecycle/flow.py` explains the terms.

They count in the waiters' index, and bring back no more rows than a screen can use.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Executable,
    FromClause,
    Row,
    ScalarSelect,
    Select,
    Text,
    bindparam,
    case,
    func,
    literal_column,
    select,
    union_all,
)

from vega_celery.lifecycle.flow import NO_KEY, HeldBy, Rate
from vega_celery.lifecycle.sending import PAUSED
from vega_celery.store import rules
from vega_celery.store.database import Database, Transaction
from vega_celery.store.flow import claim_log, passes
from vega_celery.store.flow.claim_log import Span
from vega_celery.store.flow.pauses import is_paused
from vega_celery.store.schema import lines, parcels, tasks, throttles, waiters
from vega_celery.store.sql import HIGHEST_SEQ, among

MOST_COUNTED = 100_000
"""Where a count of the tasks that are ahead may stop."""

_task = tasks.c
_line = lines.c
_waiter = waiters.c


class Throttled(NamedTuple):
    """A task's throttle, and the queue in which it waits for that."""

    key: str
    rate: Rate
    queue: str


class Ahead(NamedTuple):
    tasks: int
    other_keys: int
    """The other fair keys with which the task takes turns."""


# Only its throttle can hold a line that has no fair key, even while a release is about to look at that line.
_waits_for_throttle = (_line.throttle_key != NO_KEY) & (
    (_line.fair_key == NO_KEY)
    | select(throttles.c.id).where(throttles.c.id == _line.waits_for).correlate(lines).scalar_subquery().is_not(None)
)
_is_paused_parcel = parcels.c.sent_at == PAUSED


def _branches(*conditions: ColumnElement[bool]) -> ScalarSelect[int]:
    """Counts the branches that are held back in a parcel. They are in no line."""
    in_range = (_task.parent_id == parcels.c.task_id, _task.branch >= parcels.c.low, _task.branch < parcels.c.high)
    held_back = select(func.count()).where(*in_range, _task.rides, rules.is_held_back(_task), *conditions)
    return held_back.correlate(parcels).scalar_subquery()


def _held_by(queue: ColumnElement[str], *waits_for_throttle: ColumnElement[bool]) -> ColumnElement[str]:
    """A `HeldBy`. A task that nothing holds any longer waits for its turn to be released."""
    word = {by: literal_column(f"'{by}'", Text) for by in HeldBy}
    throttled = ((condition, word[HeldBy.THROTTLE]) for condition in waits_for_throttle)
    return case((is_paused(queue), word[HeldBy.PAUSE]), *throttled, else_=word[HeldBy.TURN])


def for_snapshot(table: FromClause) -> list[Any]:
    """The row's throttle and keys, and `held_by`. Only a row that is held back costs a look-up."""
    row = table.c
    line_id = select(_waiter.line_id).where(_waiter.task_id == row.id).correlate(table).scalar_subquery()
    in_line = select(_waits_for_throttle).where(_line.id == line_id).correlate(table).scalar_subquery()
    held_by = case((rules.is_held_back(row), _held_by(row.queue, in_line))).label("held_by")
    return [row.fair_key, row.throttle_key, row.throttle_claims, row.throttle_period, held_by]


def _sizes(*conditions: ColumnElement[bool]) -> Any:
    """The columns of the lines that have waiters, with their `size` and the `seq` of the oldest."""
    of_line = _waiter.line_id == _line.id
    size = select(func.count()).where(of_line).scalar_subquery()
    oldest = select(func.min(_waiter.seq)).where(of_line).scalar_subquery()
    sized = select(*_line["queue", "fair_key", "throttle_key"], size.label("size"), oldest.label("seq"))
    return sized.where(*conditions).cte("sized").prefix_with("MATERIALIZED").c


def _totals() -> Executable:
    size = select(func.count()).where(_waiter.line_id == _line.id).scalar_subquery()
    each = union_all(
        select(_line.queue, _held_by(_line.queue, _waits_for_throttle).label("held_by"), size.label("size")),
        select(parcels.c.queue, _held_by(parcels.c.queue), _branches()).where(_is_paused_parcel),
    ).subquery()
    return select(each.c.queue, each.c.held_by, func.sum(each.c.size).label("tasks")).group_by(
        *each.c["queue", "held_by"]
    )


def _largest(key: str, *others: str) -> Select[Any]:
    """The waiters in groups, by the lines' column `key` and the `others`."""
    line = _sizes(_line[key] != NO_KEY)
    groups = [line[name] for name in (key, *others)]
    waiting = func.sum(line.size)
    top = (
        select(line[key].label("key"), waiting.label("waiting"), func.min(line.seq).label("seq"))
        .add_columns(func.count().over().label("of"), func.sum(waiting).over().label("all_waiting"))
        .where(line.size > 0)
        .group_by(*groups)
        .order_by(waiting.desc(), *groups)
        .limit(bindparam("most", type_=BigInteger))
        .subquery()
        .c
    )
    oldest = _task["id", "queue", "throttle_claims", "throttle_period"]
    return select(*top, *oldest).where(_task.seq == top.seq).order_by(top.waiting.desc(), top.key, _task.queue)


def _counted(rows: Select[Any], most: Any = MOST_COUNTED) -> ScalarSelect[int]:
    return select(func.count()).select_from(rows.limit(most).subquery()).scalar_subquery()


def _rivals(by: HeldBy) -> ColumnElement[bool]:
    """The lines whose waiters may go before a task that is held so."""
    if by is HeldBy.THROTTLE:
        return (_line.throttle_key == bindparam("throttle_key")) & ~is_paused(_line.queue)
    in_queue = _line.queue == bindparam("queue")
    return in_queue if by is HeldBy.PAUSE else in_queue & ~_waits_for_throttle


@cache
def _older(by: HeldBy) -> Select[Any]:
    """How many of the rivals with the `fair_key` were written before `seq`."""
    of_key = _line.fair_key == bindparam("fair_key")
    older = select(_waiter.seq).where(_waiter.line_id == _line.id, _waiter.seq < bindparam("seq"))
    return select(_counted(older.where(_rivals(by), of_key)))


@cache
def _served_meanwhile(by: HeldBy) -> Executable:
    """How many other fair keys wait, and how many of their tasks go before this key's turn number `turn`."""
    turn = bindparam("turn", type_=BigInteger)
    size = _counted(select(_waiter.seq).where(_waiter.line_id == _line.id).correlate(lines), turn)
    keys = (
        select(_line.fair_key, func.sum(size).label("size"), func.max(_line.served_at).label("served_at"))
        .where(_rivals(by), _line.fair_key != NO_KEY)
        .group_by(_line.fair_key)
        .cte("fair_keys")
        .prefix_with("MATERIALIZED")
    )
    key, own = keys.c, keys.alias("own").c
    own_served_at = select(own.served_at).where(own.fair_key == bindparam("fair_key")).scalar_subquery()
    turns = case((key.served_at < own_served_at, turn), else_=turn - 1)
    is_other = (key.size > 0) & (key.fair_key != bindparam("fair_key"))
    served = func.sum(case((key.size < turns, key.size), else_=turns))
    return select(func.count().label("fair_keys"), served.label("tasks")).where(is_other)


_TOTALS = _totals()
_THROTTLES = _largest("throttle_key")
_FAIR_KEYS = _largest("fair_key", "queue")
# `+ 0` keeps the planner off the index on `seq`.
_OLDER_IN_PARCELS = select(func.sum(_branches(_task.seq + 0 < bindparam("seq")))).where(
    parcels.c.queue == bindparam("queue"), _is_paused_parcel
)
_NEXT_LOOKS = select(*throttles.c["throttle_key", "queue", "at"]).where(among(throttles.c.throttle_key, "keys"))


def totals(database: Database) -> Counter[tuple[str, HeldBy]]:
    """How many tasks are held back, by their queue and by what holds them."""
    found = database.by_index(_TOTALS)
    return Counter({(it.queue or "", HeldBy(it.held_by)): int(it.tasks) for it in found if it.tasks})


def largest_throttles(database: Database, most: int | None) -> list[Row[Any]]:
    """Each throttle `key` that has tasks `waiting`, with the `id`, the `queue` and the rate of its oldest.

    `of` is the number of all such keys, and `all_waiting` that of their tasks.
    """
    return database.by_index(_THROTTLES, most=most or HIGHEST_SEQ)


def largest_fair_keys(database: Database, most: int | None) -> list[Row[Any]]:
    """As `largest_throttles`, for each fair key in each queue."""
    return database.by_index(_FAIR_KEYS, most=most or HIGHEST_SEQ)


def ahead(database: Database, by: HeldBy, seq: int, queue: str, fair_key: str, throttle_key: str) -> Ahead:
    """About how many go before a task that is held back. Those with no fair key go first, and the keys take turns."""
    given = {"queue": queue, "throttle_key": throttle_key}

    def older(statement: Select[Any], fair_key: str, seq: int) -> int:
        return int(database.by_index(statement, **given, fair_key=fair_key, seq=seq)[0][0] or 0)

    with_no_key = [_older(by)] if by is HeldBy.THROTTLE else [_older(by), _OLDER_IN_PARCELS]
    first = sum(older(statement, NO_KEY, HIGHEST_SEQ if fair_key else seq) for statement in with_no_key)
    if not fair_key:
        return Ahead(first, 0)
    own = older(_older(by), fair_key, seq)
    others = database.by_index(_served_meanwhile(by), **given, fair_key=fair_key, turn=own + 1)[0]
    return Ahead(first + own + int(others.tasks or 0), others.fair_keys)


def room_at(database: Database, wanted: Sequence[Throttled]) -> list[float | None]:
    """When each throttle next has room, perhaps in the past. None if all of it is kept for tasks that were sent."""
    keys = {it.key for it in wanted}

    def read(transaction: Transaction) -> list[float | None]:
        connection = transaction.connection
        sent = Counter[tuple[str, str]]()
        for found in passes.throttled(transaction, keys, since=0):
            sent[found.throttle_key, found.queue] += found.unclaimed
        free = [it.rate.claims - sent[it.key, it.queue] for it in wanted]
        times = claim_log.times(connection, [Span(it.key, back, 1) for it, back in zip(wanted, free, strict=True)])
        # An older task with a slower rate may keep the throttle closed for longer.
        next_looks = {(key, queue): at for key, queue, at in connection.execute(_NEXT_LOOKS, {"keys": keys})}

        def room(it: Throttled, back: int) -> float:
            by_rate = times[it.key, back] + it.rate.period if (it.key, back) in times else 0
            return float(max(by_rate, next_looks.get((it.key, it.queue), 0)))

        return [room(it, back) if back > 0 else None for it, back in zip(wanted, free, strict=True)]

    return database.look(read) if wanted else []
