"""What is known about why a worker was lost."""

from typing import NamedTuple

from sqlalchemy import Connection, bindparam, select, update

from vega_celery.store.database import Database
from vega_celery.store.schema import tasks, workers

SUSPECT_FROM = 2
"""A task is a suspect once it has been lost together with others this often. Any killed worker causes one such loss."""


class Suspect(NamedTuple):
    token: str
    started_at: float
    shared_losses: int
    was_likeliest: bool | None


class Judgement(NamedTuple):
    """The judgement on a worker that fell silent."""

    was_stopping: bool = False
    likeliest: str | None = None  # the token of the claim that is likeliest to have brought the worker down
    is_blamed: bool = False  # the loss counts against the task of the likeliest claim


_SUSPECTS = (
    select(tasks.c.claim, tasks.c.started_at, tasks.c.shared_losses, tasks.c.was_likeliest)
    .where(tasks.c.worker_id == bindparam("worker"), tasks.c.live_epoch.is_not(None))
    .where(tasks.c.shared_losses >= SUSPECT_FROM)
)
_is_worker = workers.c.id == bindparam("worker")
_STOPPING = update(workers).where(_is_worker).values(is_stopping=True)
_JUDGE = (
    update(workers)
    .where(_is_worker, workers.c.judged_for.is_distinct_from(workers.c.expires_at))
    .values(judged_for=workers.c.expires_at, likeliest=bindparam("token"), is_blamed=bindparam("pays"))
)
_VERDICT = select(workers.c.is_stopping, workers.c.likeliest, workers.c.is_blamed).where(
    _is_worker, workers.c.judged_for == workers.c.expires_at
)


def suspects_in(connection: Connection, worker_id: str) -> list[Suspect]:
    return [Suspect._make(found) for found in connection.execute(_SUSPECTS, {"worker": worker_id})]


def note_stopping(database: Database, worker_id: str) -> None:
    database.write(_STOPPING, worker=worker_id)


def record(database: Database, worker_id: str, verdict: Judgement) -> None:
    """Stores the judgement, unless this silence of the worker has been judged already.

    The first must stand: claims are recovered a tree at a time, so later the last claim would seem to have run alone.
    """
    database.write(_JUDGE, worker=worker_id, token=verdict.likeliest, pays=verdict.is_blamed)


def judgement_on(connection: Connection, worker_id: str) -> Judgement | None:
    found = connection.execute(_VERDICT, {"worker": worker_id}).first()
    return None if found is None else Judgement(bool(found.is_stopping), found.likeliest, bool(found.is_blamed))
