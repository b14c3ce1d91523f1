"""Messages that are owed to the broker, and endings that are owed to Celery.

A message is marked as sent just before it is published. If the publish fails it is put back; if the process
dies in between, it is a lost message like any other.
"""

from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any, NamedTuple

from sqlalchemy import (
    Boolean,
    ColumnElement,
    Double,
    Table,
    Update,
    bindparam,
    case,
    exists,
    func,
    or_,
    select,
    true,
    update,
)

from vega_celery.lifecycle.states import State
from vega_celery.store.database import Database
from vega_celery.store.parcels import Parcel
from vega_celery.store.schema import parcels, tasks
from vega_celery.store.sql import among, now
from vega_celery.store.step import Step

BATCH = 200
_LONGEST_BACKOFF = 3600.0


class Letter(NamedTuple):
    """All that a task's message is made from."""

    id: str
    name: str
    epoch: int
    stripe: int
    retries: int
    parent_id: str | None
    root_id: str
    queue: str | None
    priority: int | None
    sent_at: float
    payload: bytes | None
    options: bytes | None
    canvas: bytes | None
    run: str | None = None


_LETTER = tuple(tasks.c[name] for name in Letter._fields)
_LETTERS = select(*_LETTER).where(among(tasks.c.id))


def _unlocked(table: Table, *conditions: ColumnElement[bool], first: Any = None) -> Update:
    other = select(table.c.id).where(*conditions).with_for_update(skip_locked=True).correlate(None)
    if first is not None:
        other = other.order_by(first).limit(BATCH)
    # Materialised, since a subquery that is run again would pass its limit.
    chosen = other.cte("chosen").prefix_with("MATERIALIZED")
    return update(table).where(table.c.id.in_(select(chosen.c.id)))


def _overdue(table: Table) -> list[ColumnElement[bool]]:
    return [
        table.c.queue == bindparam("in_queue"),
        table.c.sent_at < bindparam("before"),
        (table.c.sent_at == 0) | (table.c.sent_at + func.coalesce(table.c.backoff, 0) < bindparam("before")),
        table.c.worker_id.is_(None),
        among(table.c.name, "names"),
        or_(bindparam("any_priority"), func.coalesce(table.c.priority, 0) == bindparam("of_priority")),
    ]


def _sent_again(table: Table) -> dict[str, Any]:
    """Each time that a message is taken for lost, the next time takes twice as long."""
    doubled = func.coalesce(table.c.backoff * 2, bindparam("lease", type_=Double))
    backoff = case(
        (table.c.sent_at == 0, table.c.backoff), (doubled > _LONGEST_BACKOFF, _LONGEST_BACKOFF), else_=doubled
    )
    return {"sent_at": now(), "backoff": backoff}


_TAKE_UNSENT = (
    _unlocked(tasks, among(tasks.c.id), tasks.c.sent_at == 0).values(sent_at=now()).returning(tasks.c.seq, *_LETTER)
)
_TAKE_LETTERS = (
    _unlocked(tasks, *_overdue(tasks), first=tasks.c.sent_at)
    .values(_sent_again(tasks))
    .returning(tasks.c.seq, *_LETTER)
)
_TAKE_PARCELS = (
    _unlocked(parcels, *_overdue(parcels), first=parcels.c.sent_at).values(_sent_again(parcels)).returning(*parcels.c)
)
_PUT_BACK = [_unlocked(table, among(table.c.id), table.c.sent_at > 0).values(sent_at=0) for table in (tasks, parcels)]
_DELAY = [
    _unlocked(table, among(table.c.id), table.c.sent_at > 0).values(sent_at=now() + bindparam("seconds", type_=Double))
    for table in (tasks, parcels)
]
_NEVER_AGAIN = update(tasks).where(among(tasks.c.id), tasks.c.sent_at > 0).values(sent_at=1e300)
_HOLD = [
    _unlocked(table, among(table.c.id), table.c.sent_at.is_not(None)).values(worker_id=bindparam("holder"))
    for table in (tasks, parcels)
]
_LET_GO = [
    _unlocked(table, among(table.c.id), table.c.worker_id == bindparam("holder"), is_a_hold).values(
        worker_id=None, sent_at=table.c.sent_at * bindparam("keep")
    )
    # A hold can land on a row that a step is just ending, and is let go like any other.
    for table, is_a_hold in (
        (tasks, tasks.c.sent_at.is_not(None) | tasks.c.finished_at.is_not(None)),
        (parcels, true()),
    )
]
_TAKE_REPORTS = (
    _unlocked(tasks, tasks.c.report_at <= select(now()).scalar_subquery(), first=tasks.c.report_at)
    .values(report_at=now() + bindparam("lease"))
    .returning(tasks.c.id)
)
_is_allowed = bindparam("any", type_=Boolean) | tasks.c.canvas.is_(None)
_TAKE_THESE_REPORTS = (
    _unlocked(tasks, among(tasks.c.id), tasks.c.report_at <= now(), _is_allowed)
    .values(report_at=now() + bindparam("lease"))
    .returning(tasks.c.id)
)
_reported = {"report_at": None, "canvas": case((tasks.c.state != State.SUCCESS.value, tasks.c.canvas))}
_REPORTED_ONE = update(tasks).where(among(tasks.c.id), tasks.c.report_at.is_not(None)).values(_reported)
_REPORTED_MANY = _unlocked(tasks, among(tasks.c.id), tasks.c.report_at.is_not(None)).values(_reported)


def collect(step: Step) -> None:
    """Ends a step: a few messages are taken at once, which saves a statement; many wait in the outbox."""
    rows = list(step.outgoing.values())
    if not step.has_broker or len(rows) > BATCH:
        step.effects.unsent += [row.id for row in rows]
        return
    stored = []
    for row in rows:
        row.sent_at = step.now
        if all(name in vars(row) for name in ("payload", "options", "canvas")):
            step.effects.letters.append(Letter(*(getattr(row, name) for name in Letter._fields)))
        else:
            stored.append(row.id)
    if stored:
        step.effects.letters += [Letter._make(found) for found in step.execute(_LETTERS, ids=stored)]


def letter(database: Database, task_id: str) -> Letter | None:
    found = database.all(_LETTERS, ids=[task_id])
    return Letter._make(found[0]) if found else None


def take_unsent(database: Database, ids: list[str]) -> list[Letter]:
    return _in_order(database.all(_TAKE_UNSENT, ids=ids))


def _in_order(taken: list[Any]) -> list[Letter]:
    return [Letter._make(found[1:]) for found in sorted(taken, key=lambda found: found.seq)]


def take_overdue(
    database: Database, queue: str, names: Collection[str], before: float, priority: int | None = None
) -> tuple[list[Letter], list[Parcel]]:
    """A batch of the queue's messages that were last sent before `before` and that no worker holds."""
    where = {"in_queue": queue, "names": names, "before": before}
    where |= {"any_priority": priority is None, "of_priority": priority or 0, "lease": float(database.lease)}
    return (
        _in_order(database.all(_TAKE_LETTERS, **where)),
        [Parcel._make(found) for found in database.all(_TAKE_PARCELS, **where)],
    )


def put_back(database: Database, ids: list[str]) -> None:
    for statement in _PUT_BACK:
        database.write(statement, ids=ids)


def delay(database: Database, ids: list[str], seconds: float) -> None:
    """The broker hides these messages for that long, so they count as sent only then."""
    for statement in _DELAY:
        database.write(statement, ids=ids, seconds=seconds)


def never_again(database: Database, ids: list[str]) -> None:
    for task_id in ids:
        database.write(_NEVER_AGAIN, ids=[task_id])


def hold(database: Database, worker_id: str, ids: list[str]) -> None:
    """Says that a worker has these messages in memory, so that nobody takes them for lost."""
    for statement in _HOLD:
        database.write(statement, ids=ids, holder=worker_id)


def let_go(database: Database, worker_id: str, ids: list[str], lost: bool) -> None:
    for statement in _LET_GO:
        database.write(statement, ids=ids, holder=worker_id, keep=0.0 if lost else 1.0)


def take_reports(database: Database) -> list[str]:
    return [row.id for row in database.all(_TAKE_REPORTS, lease=database.lease)]


def take_these_reports(database: Database, ids: list[str], with_canvas: bool = True) -> list[str]:
    return [row.id for row in database.all(_TAKE_THESE_REPORTS, ids=ids, any=with_canvas, lease=database.lease)]


def mark_reported(database: Database, ids: list[str]) -> int:
    """One row is waited for, which cannot deadlock. Of many, a locked one is left to be reported again."""
    return database.write(_REPORTED_ONE if len(ids) == 1 else _REPORTED_MANY, ids=ids)


def with_overdue(database: Database, queues: Sequence[str], before: float) -> list[str]:
    """The queues that have a message which was last sent before `before` and which no worker holds."""
    tests = (
        or_(
            *(
                exists().where(t.c.queue == queue, t.c.sent_at < before, t.c.worker_id.is_(None))
                for t in (tasks, parcels)
            )
        )
        for queue in queues
    )
    return list(compress(queues, database.all(select(*tests))[0]))
