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
from vega_celery.store.flow import overdue as releases
from vega_celery.store.schema import tasks, workers
from vega_celery.store.setbacks import has_failed
from vega_celery.store.sql import now, one_of

LEASES_OVERDUE = 4
_UNTRACKED_SECONDS = 86400  # an untracked step of a canvas leaves no trace while it runs
_MOST_FINDINGS = 1000

_Work = tuple[str, str | None, str | None]  # a job, an app, and for a release its queue
_RELEASE = "release"

_task = tasks.c
_sibling = tasks.alias("sibling").c
_before = bindparam("before", type_=_task.wake_at.type)
# The time, and the longest lease of a live worker that serves a queue. The lease is NULL if there is no such worker.
_LIVE = select(now(), func.max(workers.c.expires_at - workers.c.seen_at).label("lease")).where(
    workers.c.expires_at > now(), workers.c.queues != "[]"
)
_inactive_since = _before - case((_task[HAS_TRACKED_STEPS], 0), else_=_UNTRACKED_SECONDS)
# Replacements whose canvas has long shown no sign of life. The steps of the canvas are the replacement's siblings.
_PLACEHOLDERS = select(_task.id).where(
    _task.state == State.PARKED_DEPS.value,
    _task.name == Placeholder.REPLACEMENT.value,
    _task.created_at < _inactive_since,
    # The parent is neither running nor queued.
    ~exists().where(_sibling.id == _task.parent_id, one_of(_sibling.state, ACTIVE | {State.QUEUED})),
    # Every sibling ended long ago, and has been reported.
    ~exists().where(
        _sibling.parent_id == _task.parent_id,
        _sibling.id != _task.id,
        ~one_of(_sibling.state, FINAL) | _sibling.report_at.is_not(None) | (_sibling.finished_at >= _inactive_since),
    ),
)
_OWED = {
    TIMER: (_task.wake_at < _before, "its timer is overdue"),
    REPORT: (_task.report_at.is_not(None) & (_task.finished_at < _before), "its report to Celery is overdue"),
}


def find(database: Database) -> Iterator[tuple[str, str, str]]:
    """Each finding's task, rule and problem. If something looks overdue, this watches the store for a lease."""
    at, lease = list(database.all(_LIVE)[0])
    if lease is None:
        return
    before = at - LEASES_OVERDUE * lease
    stalled = _standing_still(database, before, lease)
    if database.all(_LIVE)[0].lease is None:
        return
    served = _apps_with_workers(database, lease)
    for job, (is_owed, problem) in _OWED.items():
        is_stuck = has_failed(job, _task.id)
        for app_id in {app_id for kind, app_id, _ in stalled if kind == job}:
            is_stuck |= _task.app.is_not_distinct_from(app_id)
        for row in database.all(
            select(_task.id, _task.app).where(is_owed, is_stuck).limit(_MOST_FINDINGS), before=before
        ):
            cause = "" if row.app in served else f", and its app, {row.app}, has no worker"
            yield row.id, f"overdue-{job}", problem + cause
    for (queue, app_id), ids in releases.find(database, before, lease).items():
        if (_RELEASE, app_id, queue) in stalled:
            for task_id in sorted(set(ids))[:_MOST_FINDINGS]:
                yield task_id, f"overdue-{_RELEASE}", f"its release in queue {queue!r} is overdue, though there is room"
    for root_id in deferred.due(database, for_seconds=LEASES_OVERDUE * lease):
        yield root_id, "overdue-step", "the rest of a wide change to its tree is overdue"
    for row in database.by_index(_PLACEHOLDERS, before=before):
        yield row.id, "overdue-placeholder", "it waits for a canvas of which nothing is left to run"


def _standing_still(database: Database, before: float, lease: float) -> set[_Work]:
    """The work whose overdue rows get no fewer. A backlog that is being worked off is not stuck."""

    def counts() -> dict[_Work, int]:
        sizes: dict[_Work, int] = {
            (_RELEASE, app_id, queue): len(ids)
            for (queue, app_id), ids in releases.find(database, before, lease).items()
        }
        for job in _OWED:
            sizes |= {(job, row.app, None): row.size for row in database.all(_counting(job), before=before)}
        return sizes

    first = counts()
    stalled = set(first)
    until = time.monotonic() + 1.25 * lease  # a report that was taken is due again in a lease
    while stalled and time.monotonic() < until:
        time.sleep(min(lease / 10, 0.5))
        latest = counts()
        stalled = {key for key in stalled if latest.get(key, 0) >= first[key]}
    return stalled


def _counting(job: str) -> Executable:
    return select(_task.app, func.count().label("size")).where(_OWED[job][0]).group_by(_task.app)


def _apps_with_workers(database: Database, lease: float) -> set[str | None]:
    """Every id of each app that has a live worker, and None, which stands for any app."""
    at, known = database.run(apps.read)
    served: set[str | None] = {None}
    for app in known.values():
        if app.is_served(at):
            served |= ids_of(app, known.values(), at, lease)
    return served
