"""Messages that are owed to the broker.

A message is marked as sent just before it is published. If the publish fails it is put back; if the process
dies in between, it is a lost message like any other.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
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
    fair_key: str | None = None
    throttle_key: str | None = None


_MESSAGE_COLUMNS = tuple(tasks.c[name] for name in StoredMessage._fields)
_MESSAGES = select(*_MESSAGE_COLUMNS).where(among(tasks.c.id))


def is_own_message(table: Table) -> ColumnElement[bool]:
    """Whether a row of `tasks` or of `parcels` is this app's."""
    return is_own() if table is tasks else is_of_own_task(table.c.task_id)


def _overdue(table: Table) -> list[ColumnElement[bool]]:
    """The conditions for `_in_range`. A message that was really sent must also have waited out its backoff."""
    return [
        table.c.queue == bindparam("in_queue"),
        table.c.sent_at >= bindparam("since"),
        table.c.sent_at < bindparam("before"),
        (table.c.sent_at < EARLIEST_SEND) | (table.c.sent_at + func.coalesce(table.c.backoff, 0) < bindparam("before")),
        table.c.worker_id.is_(None),
        or_(bindparam("any_priority"), func.coalesce(table.c.priority, 0) == bindparam("of_priority")),
    ]


def _to_send(table: Table) -> list[ColumnElement[bool]]:
    return [*_overdue(table), among(table.c.name, "names"), is_own_message(table)]


def _of_unknown_task(table: Table) -> list[ColumnElement[bool]]:
    """Only rows with this very app id: any other may be a neighbour's, whose tasks are all unknown here."""
    owner = tasks.alias("owner").c
    has_own_owner = exists().where(owner.id == parcels.c.task_id, owner.app == bindparam("own_id"))
    is_ours = tasks.c.app == bindparam("own_id") if table is tasks else has_own_owner
    return [*_overdue(table), ~among(table.c.name, "names"), is_ours]


def _sent_again(table: Table) -> dict[str, Any]:
    """The columns to set on a message that is sent again. Each time it is taken for lost, its backoff doubles."""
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
    .returning(tasks.c.seq, *_MESSAGE_COLUMNS)
)
_TAKE_MESSAGES = (
    update_unlocked(tasks, *_to_send(tasks), first=tasks.c.sent_at)
    .values(_sent_again(tasks))
    .returning(tasks.c.seq, *_MESSAGE_COLUMNS)
)
_TAKE_PARCELS = (
    update_unlocked(parcels, *_to_send(parcels), first=parcels.c.sent_at)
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
_to_pass_over = {
    tasks: (among(tasks.c.id), tasks.c.sent_at > PASSED_OVER, tasks.c.epoch == bindparam("at_epoch")),
    parcels: (among(parcels.c.id), parcels.c.sent_at != PASSED_OVER),
}
_PASS_OVER_TASKS = update_unlocked(tasks, *_to_pass_over[tasks]).values(_passed)
_PASS_OVER_PARCELS = update_unlocked(parcels, *_to_pass_over[parcels]).values(_passed)
_PASS_OVER_UNKNOWN = [
    update_unlocked(table, *_of_unknown_task(table), first=table.c.sent_at).values(_passed)
    for table in (tasks, parcels)
]
_NOT_PASSED_OVER = union(*(select(table.c.id).where(*conditions) for table, conditions in _to_pass_over.items()))
_NAMES_PASSED_OVER = union(
    *(
        select(table.c.queue, table.c.name).where(
            among(table.c.queue, "queues"), table.c.sent_at == PASSED_OVER, is_own_message(table)
        )
        for table in (tasks, parcels)
    )
)
_PASSED_OVER = [
    select(*columns)
    .where(table.c.queue == bindparam("queue"), table.c.sent_at == PASSED_OVER, table.c.name == bindparam("name"))
    .where(is_own_message(table))
    .limit(BATCH)
    for table, columns in ((tasks, _MESSAGE_COLUMNS), (parcels, tuple(parcels.c)))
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
    # A hold can land on a row that a transaction is just ending, and is let go like any other.
    for table, is_a_hold in (
        (tasks, tasks.c.sent_at.is_not(None) | tasks.c.finished_at.is_not(None)),
        (parcels, true()),
    )
]


def collect(work: UnitOfWork) -> None:
    """Puts the messages of a finished unit of work into its effects.

    A few are marked as sent at once, which saves a statement. Many wait in the outbox.
    """
    _leave_to_other_apps(work)
    rows = list(work.outgoing.values())
    if not work.publishes or len(rows) > BATCH:
        work.effects.unsent += [row.id for row in rows]
        return
    unread_ids = []
    for row in rows:
        row.sent_at = work.let_through.get(row.id, work.now)
        if all(name in vars(row) for name in ("payload", "options", "canvas")):
            work.effects.messages.append(StoredMessage(*(getattr(row, name) for name in StoredMessage._fields)))
        else:
            unread_ids.append(row.id)
    if unread_ids:
        read = {found.id: StoredMessage._make(found) for found in work.execute(_MESSAGES, ids=unread_ids)}
        work.effects.messages += [read[task_id] for task_id in unread_ids]


def _leave_to_other_apps(work: UnitOfWork) -> None:
    """Takes other apps' messages and reports out of the effects, and leaves them in the rows for those apps' workers.

    They need their own app's broker and result backend.
    """
    transaction = work.transaction
    effects = work.effects

    def is_of_another_app(task_id: str) -> bool:
        row = work.find(task_id)
        database = transaction.database
        if row is None or row.app == database.app.id:
            return False
        return not database.app.covers(row.app, transaction.connection, database.lease)

    work.outgoing = {task_id: row for task_id, row in work.outgoing.items() if not is_of_another_app(task_id)}
    effects.reports = [
        task_id for task_id in effects.reports if not (work.has_read(task_id) and is_of_another_app(task_id))
    ]
    if others := [parcel.id for parcel in effects.parcels if is_of_another_app(parcel.task_id)]:
        work.execute(_UNSEND_PARCELS, ids=others)
        effects.parcels = [parcel for parcel in effects.parcels if parcel.id not in others]


def message_of(database: Database, task_id: str) -> StoredMessage | None:
    found = database.all(_MESSAGES, ids=[task_id])
    return StoredMessage._make(found[0]) if found else None


def take_unsent(database: Database, ids: list[str]) -> list[StoredMessage]:
    """Marks those of the tasks' messages that are in the outbox as sent, and returns them, oldest first."""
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
    """Marks a batch of the queue's messages as sent again, and returns them.

    They are messages that no worker holds, and whose `sent_at` is in the half-open range `sent`.
    """
    where = _in_range(queue, sent, priority)
    where |= {"names": names, "apps": database.app.ids, "most": most, "lease": float(database.lease)}
    return (
        _in_order(database.all(_TAKE_MESSAGES, **where)),
        [Parcel._make(found) for found in database.all(_TAKE_PARCELS, **where)],
    )


def pass_over_unknown(
    database: Database, queue: str, known: Collection[str], sent: tuple[float, float], priority: int | None
) -> None:
    """Marks a batch of such messages whose tasks are not `known` as passed over, as if they had come here."""
    for statement in _PASS_OVER_UNKNOWN:
        database.write(statement, names=known, own_id=database.app.id, **_in_range(queue, sent, priority))


def _in_range(queue: str, sent: tuple[float, float], priority: int | None) -> dict[str, Any]:
    since, before = sent
    priorities = {"any_priority": priority is None, "of_priority": priority or 0}
    return {"in_queue": queue, "since": since, "before": before, **priorities}


def pass_over(database: Database, messages: Iterable[tuple[str, int]]) -> set[str]:
    """Marks messages, each given as (id, epoch), as passed over. An id may be a task's or a parcel's.

    Returns the ids that have yet to be marked, since their rows were locked.
    """
    left = set()
    by_epoch: dict[int, list[str]] = {}
    for task_id, epoch in messages:
        by_epoch.setdefault(epoch, []).append(task_id)
    for epoch, ids in by_epoch.items():
        given = {"ids": ids, "at_epoch": epoch}
        if database.write(_PASS_OVER_TASKS, **given) < len(ids):
            database.write(_PASS_OVER_PARCELS, ids=ids)
            left |= {row.id for row in database.all(_NOT_PASSED_OVER, **given)}
    return left


def names_passed_over(database: Database, queues: Collection[str]) -> list[tuple[str, str]]:
    """The (queue, task name) pairs that have messages which were passed over."""
    rows = database.all(_NAMES_PASSED_OVER, queues=queues, apps=database.app.ids)
    return [(row.queue, row.name) for row in rows]


def passed_over(database: Database, queue: str, name: str) -> list[StoredMessage | Parcel]:
    message_rows, parcel_rows = (
        database.all(statement, queue=queue, name=name, apps=database.app.ids) for statement in _PASSED_OVER
    )
    return [*map(StoredMessage._make, message_rows), *map(Parcel._make, parcel_rows)]


def put_back(database: Database, ids: list[str]) -> None:
    """Returns messages to the outbox, after a publish has failed."""
    for statement in _PUT_BACK:
        database.write(statement, ids=ids)


def delay(database: Database, ids: list[str], seconds: float) -> None:
    """The broker hides these messages for that long, so they count as sent only then."""
    for statement in _DELAY:
        database.write(statement, ids=ids, seconds=seconds)


def never_again(database: Database, ids: list[str]) -> None:
    """Marks sent messages so that they are never taken for lost."""
    for task_id in ids:
        database.write(_NEVER_AGAIN, ids=[task_id])


def hold(database: Database, worker_id: str, ids: list[str]) -> None:
    """Says that a worker has these messages in memory, so that nobody takes them for lost."""
    for statement in _HOLD:
        database.write(statement, ids=ids, holder=worker_id)


def let_go(database: Database, worker_id: str, ids: list[str], lost: bool) -> None:
    """Ends the worker's `hold`. With `lost`, the messages go back to the outbox."""
    for statement in _LET_GO:
        database.write(statement, ids=ids, holder=worker_id, lost=lost)


def with_overdue(database: Database, queues: Sequence[str], before: float) -> list[str]:
    """The queues that have a message which was last sent before `before` and which no worker holds."""
    return list(compress(queues, database.all(_has_overdue(tuple(queues)), before=before, apps=database.app.ids)[0]))


@lru_cache(maxsize=16)
def _has_overdue(queues: tuple[str, ...]) -> Any:
    def has_overdue(table: Table, queue: str) -> ColumnElement[bool]:
        return exists().where(
            table.c.queue == queue,
            table.c.sent_at.between(EARLIEST_SEND, bindparam("before", type_=Double)),
            table.c.worker_id.is_(None),
            is_own_message(table),
        )

    return select(*(or_(has_overdue(tasks, queue), has_overdue(parcels, queue)) for queue in queues))
