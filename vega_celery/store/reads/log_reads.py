"""Reading what bodies have logged. A log is read by its task's `seq`, which stays with the run if the id does not."""

from sqlalchemy import bindparam, select

from vega_celery.store.database import Database
from vega_celery.store.logs import FORGOTTEN_EPOCH
from vega_celery.store.reads.task_reads import Found
from vega_celery.store.schema import logs, tasks
from vega_celery.store.sql import now

_log = logs.c
_of_task = (_log.task_seq == bindparam("seq")) & (_log.epoch > FORGOTTEN_EPOCH)
_SEQ = select(tasks.c.seq).where(tasks.c.id == bindparam("id"))
_ENDED = select((now() - tasks.c.finished_at).label("seconds_ago")).where(tasks.c.seq == bindparam("seq"))
_KEYS = select(_log.epoch, _log.part, _log.attempt).where(_of_task)
_PARTS = select(logs).where(_of_task, _log.attempt >= bindparam("first")).order_by(_log.attempt, _log.epoch, _log.part)
_NEWEST = select(logs).where(_of_task).order_by(_log.epoch.desc(), _log.part.desc()).limit(bindparam("most"))


def seq_of(database: Database, task_id: str) -> int | None:
    return next((found.seq for found in database.all(_SEQ, id=task_id)), None)


def ended(database: Database, seq: int) -> Found | None:
    """A row with `seconds_ago`, which is None until the task ends. No row if the task has been pruned."""
    return next(iter(database.all(_ENDED, seq=seq)), None)


def keys(database: Database, seq: int) -> list[Found]:
    """The parts without their lines."""
    return database.all(_KEYS, seq=seq)


def parts(database: Database, seq: int, first_attempt: int = 0) -> list[Found]:
    return database.all(_PARTS, seq=seq, first=first_attempt)


def last_parts(database: Database, seq: int, most: int) -> list[Found]:
    """Oldest first."""
    return database.all(_NEWEST, seq=seq, most=most)[::-1]
