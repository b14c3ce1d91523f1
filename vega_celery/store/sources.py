"""Finds the task that raised the error with which another has failed."""

from sqlalchemy import Connection, bindparam, case, select

from vega_celery.lifecycle import search
from vega_celery.lifecycle.search import Source
from vega_celery.store.schema import tasks

_task = tasks.c
_READ = select(
    *_task["id", "name", "error_group", "error_source", "error_text"],
    case((_task.error_group.is_(None), _task.error)).label("error"),
    case((_task.reason.is_(None), _task.cause_id)).label("cause_id"),
).where(_task.id == bindparam("id"), _task.error.is_not(None) | _task.error_group.is_not(None))


def behind(connection: Connection, cause_id: str | None) -> Source | None:
    """None if the cause has not failed. It takes no lock, since a failed row keeps its error."""
    unfilled = None
    while cause_id is not None and (cause := connection.execute(_READ, {"id": cause_id}).first()):
        if cause.error_group is not None:
            return Source(cause.error_source or cause.id, cause.error_group, cause.error_text)
        unfilled, cause_id = cause, cause.cause_id
    if unfilled is None:
        return None
    columns = search.error_columns(unfilled.name, unfilled.error, 0, None)
    return Source(unfilled.id, columns["error_group"], columns["error_text"])
