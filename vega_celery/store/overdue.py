"""Finds what is stuck: work of upkeep's, or of Celery's canvas, that is long overdue while workers live."""

import time
from collections.abc import Iterator

from sqlalchemy import Executable, bindparam, case, exists, func, select

from vega_celery.lifecycle.apps import ids_of
from vega_celery.lifecycle.placeholders import HAS_TRACKED_STEPS, Placeholder
from vega_celery.lifecycle.states import ACTIVE, FINAL, State
from vega_celery.store import apps, deferred
from vega_celery.store.agenda import REPORT, TIMER
from vega_celery.store.database import Database
from vega_celery.store.schema import tasks, workers
from vega_celery.store.setbacks import has_failed
from vega_celery.store.sql import now, one_of

LEASES_OVERDUE = 4
_UNTRACKED_SECONDS = 86400  # an untracked step leaves no trace while it runs
_MOST_FINDINGS = 1000

_t, _sibling = tasks.c, tasks.alias("sibling").c
_before = bindparam("before", type_=_t.wake_at.type)
_LIVE = select(now(), func.max(workers.c.expires_at - workers.c.seen_at).label("lease")).where(
    workers.c.expires_at > now(), workers.c.queues != "[]"
)
# The steps of a replacement's canvas are its siblings.
_quiet_since = _before - case((_t[HAS_TRACKED_STEPS], 0), else_=_UNTRACKED_SECONDS)
_PLACEHOLDERS = select(_t.id).where(
    *(_t.state == State.PARKED_DEPS.value, _t.name == Placeholder.REPLACEMENT.value, _t.created_at < _quiet_since),
    ~exists().where(_sibling.id == _t.parent_id, one_of(_sibling.state, ACTIVE | {State.QUEUED})),
    ~exists().where(
        *(_sibling.parent_id == _t.parent_id, _sibling.id != _t.id),
        ~one_of(_sibling.state, FINAL) | _sibling.report_at.is_not(None) | (_sibling.finished_at >= _quiet_since),
    ),
)
_OWED = {
    TIMER: (_t.wake_at < _before, "its timer is overdue"),
    REPORT: (_t.report_at.is_not(None) & (_t.finished_at < _before), "its report to Celery is overdue"),
}


def find(database: Database) -> Iterator[tuple[str, str, str]]:
    """Each finding's task, rule and problem. Where there may be one, this watches the store for a lease."""
    at, lease = list(database.all(_LIVE)[0])
    if lease is None:
        return
    before = at - LEASES_OVERDUE * lease
    idle = _standing_still(database, before, lease)
    if database.all(_LIVE)[0].lease is None:
        return
    served = _apps_with_workers(database, lease)
    for job, (is_owed, problem) in _OWED.items():
        is_stuck = has_failed(job, _t.id)
        for app_id in {app_id for kind, app_id in idle if kind == job}:
            is_stuck |= _t.app.is_not_distinct_from(app_id)
        for row in database.all(select(_t.id, _t.app).where(is_owed, is_stuck).limit(_MOST_FINDINGS), before=before):
            cause = "" if row.app in served else f", and its app, {row.app}, has no worker"
            yield row.id, f"overdue-{job}", problem + cause
    for root_id in deferred.due(database, for_seconds=LEASES_OVERDUE * lease):
        yield root_id, "overdue-step", "the rest of a wide change to its tree is overdue"
    for row in database.by_index(_PLACEHOLDERS, before=before):
        yield row.id, "overdue-placeholder", "it waits for a canvas of which nothing is left to run"


def _standing_still(database: Database, before: float, lease: float) -> set[tuple[str, str | None]]:
    """The jobs, by app, whose overdue rows get no fewer. A backlog that is being worked off is not stuck."""

    def counts() -> dict[tuple[str, str | None], int]:
        return {(job, it.app): it.size for job in _OWED for it in database.all(_counting(job), before=before)}

    first = counts()
    idle, until = set(first), time.monotonic() + 1.25 * lease  # a report that was taken is due again in a lease
    while idle and time.monotonic() < until:
        time.sleep(min(lease / 10, 0.5))
        latest = counts()
        idle = {key for key in idle if latest.get(key, 0) >= first[key]}
    return idle


def _counting(job: str) -> Executable:
    return select(_t.app, func.count().label("size")).where(_OWED[job][0]).group_by(_t.app)


def _apps_with_workers(database: Database, lease: float) -> set[str | None]:
    at, known = database.run(apps.read)
    return {None, *(it for app in known.values() if app.is_served(at) for it in ids_of(app, known.values(), at, lease))}
