"""Messages that are owed to the broker.

A message is marked as sent just before it is published. If the publish fails it is put back; if the process
dies in between, it is a lost message like any other.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

from sqlalchemy import (
    Boolean,
    ColumnElement,
    Double,
    Table,
    bindparam,
    case,
    exists,
    func,
    or_,
    select,
    true,
    union,
    update,
)

from vega_celery.lifecycle.sending import EARLIEST_SEND, IN_OUTBOX, NEVER_RESEND, PASSED_OVER
from vega_celery.store.apps import is_of_own_task, is_own
from vega_celery.store.database import Database
from vega_celery.store.parcels import Parcel
from vega_celery.store.schema import parcels, tasks
from vega_celery.store.sql import BATCH, among, now, update_unlocked
from vega_celery.store.unit_of_work import UnitOfWork

_LONGEST_BACKOFF = 3600.0


class StoredMessage(NamedTuple):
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


_LETTER = tuple(tasks.c[name] for name in StoredMessage._fields)
_LETTERS = select(*_LETTER).where(among(tasks.c.id))


def is_own_message(table: Table) -> ColumnElement[bool]:
    return is_own() if table is tasks else is_of_own_task(table.c.task_id)


def _overdue(table: Table) -> list[ColumnElement[bool]]:
    return [
        table.c.queue == bindparam("in_queue"),
        table.c.sent_at >= bindparam("since"),
        table.c.sent_at < bindparam("before"),
        (table.c.sent_at < EARLIEST_SEND) | (table.c.sent_at + func.coalesce(table.c.backoff, 0) < bindparam("before")),
        table.c.worker_id.is_(None),
        among(table.c.name, "names"),
        is_own_message(table),
        or_(bindparam("any_priority"), func.coalesce(table.c.priority, 0) == bindparam("of_priority")),
    ]


def _sent_again(table: Table) -> dict[str, Any]:
    """Each time that a message is taken for lost, the next time takes twice as long."""
    doubled = func.coalesce(table.c.backoff * 2, bindparam("lease", type_=Double))
    backoff = case(
        (table.c.sent_at < EARLIEST_SEND, table.c.backoff),
        (doubled > _LONGEST_BACKOFF, _LONGEST_BACKOFF),
        else_=doubled,
    )
    return {"sent_at": now(), "backoff": backoff}


_TAKE_UNSENT = (
    update_unlocked(tasks, among(tasks.c.id), tasks.c.sent_at == IN_OUTBOX, is_own())
    .values(sent_at=now())
    .returning(tasks.c.seq, *_LETTER)
)
_TAKE_LETTERS = (
    update_unlocked(tasks, *_overdue(tasks), first=tasks.c.sent_at)
    .values(_sent_again(tasks))
    .returning(tasks.c.seq, *_LETTER)
)
_TAKE_PARCELS = (
    update_unlocked(parcels, *_overdue(parcels), first=parcels.c.sent_at)
    .values(_sent_again(parcels))
    .returning(*parcels.c)
)
_PUT_BACK = [
    update_unlocked(table, among(table.c.id), table.c.sent_at > IN_OUTBOX).values(sent_at=IN_OUTBOX)
    for table in (tasks, parcels)
]
_DELAY = [
    update_unlocked(table, among(table.c.id), table.c.sent_at > IN_OUTBOX).values(
        sent_at=now() + bindparam("seconds", type_=Double)
    )
    for table in (tasks, parcels)
]
_passed = {"sent_at": PASSED_OVER, "worker_id": None}
_PASS_OVER = [
    update_unlocked(
        tasks, among(tasks.c.id), tasks.c.sent_at > IN_OUTBOX, tasks.c.epoch == bindparam("at_epoch")
    ).values(_passed),
    update_unlocked(parcels, among(parcels.c.id)).values(_passed),
]
_NAMES_PASSED_OVER = union(
    *(
        select(it.c.queue, it.c.name).where(
            among(it.c.queue, "queues"), it.c.sent_at == PASSED_OVER, is_own_message(it)
        )
        for it in (tasks, parcels)
    )
)
_PASSED_OVER = [
    select(*columns)
    .where(it.c.queue == bindparam("queue"), it.c.sent_at == PASSED_OVER, it.c.name == bindparam("name"))
    .where(is_own_message(it))
    .limit(BATCH)
    for it, columns in ((tasks, _LETTER), (parcels, tuple(parcels.c)))
]
_UNSEND_PARCELS = update(parcels).where(among(parcels.c.id)).values(sent_at=IN_OUTBOX)
_NEVER_AGAIN = update(tasks).where(among(tasks.c.id), tasks.c.sent_at > IN_OUTBOX).values(sent_at=NEVER_RESEND)
_HOLD = [
    update_unlocked(table, among(table.c.id), table.c.sent_at.is_not(None)).values(worker_id=bindparam("holder"))
    for table in (tasks, parcels)
]
_is_lost = bindparam("lost", type_=Boolean)
_LET_GO = [
    update_unlocked(table, among(table.c.id), table.c.worker_id == bindparam("holder"), is_a_hold).values(
        worker_id=None, sent_at=case((_is_lost & table.c.sent_at.is_not(None), IN_OUTBOX), else_=table.c.sent_at)
    )
    # A hold can land on a row that a step is just ending, and is let go like any other.
    for table, is_a_hold in (
        (tasks, tasks.c.sent_at.is_not(None) | tasks.c.finished_at.is_not(None)),
        (parcels, true()),
    )
]


def collect(work: UnitOfWork) -> None:
    """Ends a step: a few messages are taken at once, which saves a statement; many wait in the outbox."""
    _leave_to_other_apps(work)
    rows = list(work.outgoing.values())
    if not work.has_broker or len(rows) > BATCH:
        work.effects.unsent += [row.id for row in rows]
        return
    stored = []
    for row in rows:
        row.sent_at = work.now
        if all(name in vars(row) for name in ("payload", "options", "canvas")):
            work.effects.messages.append(StoredMessage(*(getattr(row, name) for name in StoredMessage._fields)))
        else:
            stored.append(row.id)
    if stored:
        work.effects.messages += [StoredMessage._make(found) for found in work.execute(_LETTERS, ids=stored)]


def _leave_to_other_apps(work: UnitOfWork) -> None:
    """Their messages and reports need their own broker and backend, and wait in the rows for their workers."""
    transaction, effects = work.transaction, work.effects

    def is_others(task_id: str) -> bool:
        row, database = work.find(task_id), transaction.database
        if row is None or row.app == database.app.id:
            return False
        return not database.app.covers(row.app, transaction.connection, database.lease)

    work.outgoing = {task_id: row for task_id, row in work.outgoing.items() if not is_others(task_id)}
    effects.reports = [it for it in effects.reports if not (work.has_read(it) and is_others(it))]
    if others := [parcel.id for parcel in effects.parcels if is_others(parcel.task_id)]:
        work.execute(_UNSEND_PARCELS, ids=others)
        effects.parcels = [parcel for parcel in effects.parcels if parcel.id not in others]


def message_of(database: Database, task_id: str) -> StoredMessage | None:
    found = database.all(_LETTERS, ids=[task_id])
    return StoredMessage._make(found[0]) if found else None


def take_unsent(database: Database, ids: list[str]) -> list[StoredMessage]:
    return _in_order(database.all(_TAKE_UNSENT, ids=ids, apps=database.app.ids))


def _in_order(taken: list[Any]) -> list[StoredMessage]:
    return [StoredMessage._make(found[1:]) for found in sorted(taken, key=lambda found: found.seq)]


def take_overdue(
    database: Database,
    queue: str,
    names: Collection[str],
    sent: tuple[float, float],
    priority: int | None = None,
    most: int = BATCH,
) -> tuple[list[StoredMessage], list[Parcel]]:
    """A batch of the queue's messages that no worker holds, and whose `sent_at` is in the half-open range `sent`."""
    where = {"in_queue": queue, "names": names, "since": sent[0], "before": sent[1], "apps": database.app.ids}
    where["most"] = most
    where |= {"any_priority": priority is None, "of_priority": priority or 0, "lease": float(database.lease)}
    return (
        _in_order(database.all(_TAKE_LETTERS, **where)),
        [Parcel._make(found) for found in database.all(_TAKE_PARCELS, **where)],
    )


def pass_over(database: Database, messages: Iterable[tuple[str, int]]) -> None:
    """Takes each message's id and epoch."""
    by_epoch: dict[int, list[str]] = {}
    for task_id, epoch in messages:
        by_epoch.setdefault(epoch, []).append(task_id)
    for epoch, ids in by_epoch.items():
        if database.write(_PASS_OVER[0], ids=ids, at_epoch=epoch) < len(ids):
            database.write(_PASS_OVER[1], ids=ids)


def names_passed_over(database: Database, queues: Collection[str]) -> list[tuple[str, str]]:
    """Each with its queue."""
    return [(it.queue, it.name) for it in database.all(_NAMES_PASSED_OVER, queues=queues, apps=database.app.ids)]


def passed_over(database: Database, queue: str, name: str) -> list[StoredMessage | Parcel]:
    letters, packed = (database.all(it, queue=queue, name=name, apps=database.app.ids) for it in _PASSED_OVER)
    return [*map(StoredMessage._make, letters), *map(Parcel._make, packed)]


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
        database.write(statement, ids=ids, holder=worker_id, lost=lost)


def with_overdue(database: Database, queues: Sequence[str], before: float) -> list[str]:
    """The queues that have a message which was last sent before `before` and which no worker holds."""
    tests = (
        or_(
            *(
                exists().where(
                    t.c.queue == queue,
                    t.c.sent_at.between(EARLIEST_SEND, before),
                    t.c.worker_id.is_(None),
                    is_own_message(t),
                )
                for t in (tasks, parcels)
            )
        )
        for queue in queues
    )
    return list(compress(queues, database.all(select(*tests), apps=database.app.ids)[0]))
