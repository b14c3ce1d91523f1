"""Endings that Celery has yet to be told of. A report is taken for a lease, and marked once it is made."""

from collections.abc import Collection

from sqlalchemy import Boolean, Double, bindparam, select, update

from vega_celery.store import rules
from vega_celery.store.apps import is_own
from vega_celery.store.database import Database
from vega_celery.store.schema import tasks
from vega_celery.store.sql import among, now, update_unlocked

# A late report is one that a process took on itself and never made: a process that ends a task has a lease in which to
# report it. A row that had already ended when it was written has no such process.
_is_late = (tasks.c.report_at > tasks.c.finished_at) & (tasks.c.finished_at > tasks.c.created_at)
_is_ours_to_report = is_own() & (
    tasks.c.app.is_(None) | among(tasks.c.app, "reported_apps") | among(tasks.c.name, "known")
)
_TAKE_REPORTS = [
    update_unlocked(
        tasks,
        tasks.c.report_at <= select(now()).scalar_subquery(),  # as a subquery, so that the index can compare with it
        ~among(tasks.c.name, "names"),
        _is_ours_to_report,
        condition,
        first=tasks.c.report_at,
    )
    .values(report_at=now() + bindparam("lease"))
    .returning(tasks.c.id)
    for condition in (~_is_late, _is_late)
]
_PUT_OFF_REPORT = (
    update(tasks)
    .where(among(tasks.c.id), tasks.c.report_at.is_not(None))
    .values(report_at=now() + bindparam("seconds", type_=Double))
)
_is_allowed = bindparam("any", type_=Boolean) | tasks.c.canvas.is_(None)
_TAKE_THESE_REPORTS = (
    update_unlocked(tasks, among(tasks.c.id), tasks.c.report_at <= now(), _is_allowed, is_own())
    .values(report_at=now() + bindparam("lease"))
    .returning(tasks.c.id)
)
_reported = {"report_at": None, "canvas": rules.erased_canvas(tasks.c, tasks.c.keeps_payload, is_reported=True)}
_REPORTED_ONE = update(tasks).where(among(tasks.c.id), tasks.c.report_at.is_not(None)).values(_reported)
_REPORTED_MANY = update_unlocked(tasks, among(tasks.c.id), tasks.c.report_at.is_not(None)).values(_reported)
_UNMARKED = select(tasks.c.id).where(among(tasks.c.id), tasks.c.report_at.is_not(None))


def take_due(database: Database, known: Collection[str], but: Collection[str]) -> tuple[list[str], list[str]]:
    """Takes due reports. Returns the ids that were left to upkeep, and those that a process took and never reported.

    `known` are the names of the tasks that this worker knows. Tasks with a name in `but` are left alone.
    """
    where = {
        "lease": database.lease,
        "names": but,
        "known": known,
        "apps": database.app.ids,
        "reported_apps": database.app.reported_ids,
    }
    due, late = ([row.id for row in database.all(statement, **where)] for statement in _TAKE_REPORTS)
    return due, late


def put_off(database: Database, task_id: str, seconds: float) -> None:
    database.write(_PUT_OFF_REPORT, ids=[task_id], seconds=seconds)


def take(database: Database, ids: list[str], with_canvas: bool = True) -> list[str]:
    """Takes those of the reports that are due, and returns their ids. `with_canvas=False` skips rows with a canvas."""
    where = {"ids": ids, "any": with_canvas, "lease": database.lease, "apps": database.app.reported_ids}
    return [row.id for row in database.all(_TAKE_THESE_REPORTS, **where)]


def mark_made(database: Database, ids: list[str]) -> int:
    """Marks the reports as made, and returns how many rows that changed.

    Locks are waited for only one row at a time, which cannot deadlock.
    """
    if len(ids) == 1:
        return database.write(_REPORTED_ONE, ids=ids)
    marked = database.write(_REPORTED_MANY, ids=ids)
    locked = database.all(_UNMARKED, ids=ids) if marked < len(ids) else []
    return marked + sum(database.write(_REPORTED_ONE, ids=[row.id]) for row in locked)
