"""Counts the failed tasks and the held workflows in their groups."""

from sqlalchemy import LargeBinary, case, func, literal_column, select

from vega_celery.lifecycle.filters import Filter
from vega_celery.store import rules
from vega_celery.store.database import Database
from vega_celery.store.reads.overview import BRIEF_BYTES
from vega_celery.store.reads.search import GROUP_ID, conditions
from vega_celery.store.reads.task_reads import Found
from vega_celery.store.schema import tasks

_task = tasks.c
_SOURCE_ID = func.coalesce(_task.error_source, _task.id)


def groups(database: Database, wanted: Filter, most: int | None) -> list[Found]:
    """The group that was seen last comes first. `of` is the number of groups.

    `sources` counts the tasks that raised the error. `example_id` is one of them, and `error` the start of its error.
    """
    source = (
        select(
            GROUP_ID.label("id"),
            func.count().label("tasks"),
            func.max(case((rules.is_unresolved(_task), literal_column("1")))).label("is_unresolved"),
            func.min(_task.failed_at).label("at"),
            func.max(_task.seq).label("newest"),
        )
        .where(_task.error_group.is_not(None), *conditions(database, wanted))
        .group_by(GROUP_ID, _SOURCE_ID)
        .subquery()
        .c
    )
    last_at = func.max(source.at).label("last_at")
    group = (
        select(
            source.id,
            func.count().label("sources"),
            func.sum(source.tasks).label("tasks"),
            func.count(source.is_unresolved).label("unresolved"),
            func.min(source.at).label("first_at"),
            last_at,
            func.max(source.newest).label("newest"),
            func.count().over().label("of"),
        )
        .group_by(source.id)
        .order_by(last_at.desc(), source.id)
        .limit(most)
        .subquery()
    )
    example = tasks.alias("example")
    error = func.substr(func.coalesce(example.c.error, _task.error), 1, BRIEF_BYTES, type_=LargeBinary)
    described = (
        select(
            group, _task.error_group, func.coalesce(example.c.id, _task.id).label("example_id"), error.label("error")
        )
        .join_from(group, tasks, _task.seq == group.c.newest)
        .outerjoin(example, example.c.id == _task.error_source)  # which may have been pruned
    )
    return database.all(described.order_by(group.c.last_at.desc(), group.c.id))
