"""Writes and deletes what bodies have logged.

A write takes no tree's stripe, so a slow one holds up no task. It takes one of a few locks of its own, and so does
whoever deletes lines. So a write either comes before the delete, or sees that the task is gone or forgotten.
"""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, func, insert, or_, select

from vega_celery.lifecycle import logs as log_lines
from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import retired_id
from vega_celery.lifecycle.logs import Line
from vega_celery.lifecycle.states import State
from vega_celery.store.claims import Claim
from vega_celery.store.database import STRIPES, Database, Transaction
from vega_celery.store.rows import Row
from vega_celery.store.schema import logs, tasks
from vega_celery.store.sql import among, flag, upsert_many
from vega_celery.store.unit_of_work import UnitOfWork

_LOCKS = 32
FORGOTTEN_EPOCH = -1
"""Of the empty row that marks a task as forgotten. A task that has succeeded needs none, since its result says so."""

_log, _task = logs.c, tasks.c
_is_forgotten = or_(
    _task.result == values.FORGOTTEN, exists().where(_log.task_seq == _task.seq, _log.epoch == FORGOTTEN_EPOCH)
)
_RUNS = select(
    _task.seq, func.coalesce(_task.run, _task.id).label("run"), _task.created_at, flag(_is_forgotten, "is_forgotten")
).where(among(_task.id))
_OF_ATTEMPT = select(logs).where(_log.task_seq == bindparam("seq"), _log.attempt == bindparam("number"))
_DELETE_PART = delete(logs).where(*(column == bindparam(f"of_{column.name}") for column in logs.primary_key))
_DELETE = delete(logs).where(_log.task_seq.in_(select(_task.seq).where(among(_task.id))))


class Part(NamedTuple):
    """The lines of one claim that are written together."""

    claim: Claim
    number: int
    lines: list[Line]
    may_exceed_limits: bool


def append(database: Database, parts: list[Part]) -> None:
    """Stores the parts, but for those of tasks that were pruned or forgotten. Safe to repeat."""
    database.transact(partial(_append, parts=parts), _locks(part.claim.stripe for part in parts))


def remove(work: UnitOfWork, rows: Collection[Row]) -> None:
    """Deletes the tasks' lines. Call this before their rows are deleted."""
    if have_run := [row for row in rows if row.attempt]:
        work.transaction.lock(_locks(row.stripe for row in have_run))
        work.execute(_DELETE, ids=[row.id for row in have_run])


def forget(work: UnitOfWork, row: Row) -> None:
    """Deletes the task's lines, and keeps out those that are on their way."""
    remove(work, [row])
    if row.attempt and row.state is not State.SUCCESS:
        work.execute(insert(logs), task_seq=row.seq, epoch=FORGOTTEN_EPOCH, part=0, attempt=0, lines=b"")


def _locks(stripes: Iterable[int]) -> set[int]:
    return {STRIPES + stripe % _LOCKS for stripe in stripes}


def _append(transaction: Transaction, parts: list[Part]) -> None:
    connection = transaction.connection
    seqs = _seqs(connection, [part.claim for part in parts])
    rows = []
    for part in parts:
        if (seq := seqs.get(_run_of(part.claim))) is None:
            continue
        if part.may_exceed_limits:
            upsert_many(connection, logs, _make_room(connection, seq, part))
        else:
            rows.append(_row(seq, part.claim.attempt, (part.claim.epoch, part.number), part.lines))
    upsert_many(connection, logs, rows)


def _run_of(claim: Claim) -> tuple[str, float]:
    """Tells the claim's row from a rerun, and from a task that got the id after pruning."""
    return claim.run or claim.id, claim.created_at


def _seqs(connection: Connection, claims: list[Claim]) -> dict[tuple[str, float], int]:
    """By `_run_of`, the rows that take lines. A rerun may have moved a claim's row to a retired id."""
    ids = [task_id for claim in claims for task_id in (claim.id, retired_id(claim.id, claim.call))]
    found = connection.execute(_RUNS, {"ids": ids})
    return {(row.run, row.created_at): row.seq for row in found if not row.is_forgotten}


def _make_room(connection: Connection, seq: int, part: Part) -> list[dict[str, Any]]:
    """Deletes the rows that the part pushes out. Returns the rows to write: its own, and those that it shortens."""
    attempt, own_key = part.claim.attempt, (part.claim.epoch, part.number)
    found = connection.execute(_OF_ATTEMPT, {"seq": seq, "number": attempt})
    stored = {(row.epoch, row.part): log_lines.load(row.lines) for row in found}
    whole = {own_key: part.lines, **stored}  # a repeat finds the part stored already
    keys = sorted(whole)
    kept = dict(zip(keys, log_lines.trimmed([whole[key] for key in keys]), strict=True))
    if emptied := [key for key in stored if not kept[key]]:
        parameters = [{"of_task_seq": seq, "of_epoch": epoch, "of_part": number} for epoch, number in emptied]
        connection.execute(_DELETE_PART, parameters)
    return [_row(seq, attempt, key, lines) for key, lines in kept.items() if lines and lines != stored.get(key)]


def _row(seq: int, attempt: int, key: tuple[int, int], lines: list[Line]) -> dict[str, Any]:
    epoch, number = key
    return {"task_seq": seq, "epoch": epoch, "part": number, "attempt": attempt, "lines": log_lines.dump(lines)}
