"""Groups the failed tasks and the held workflows by name and type of error."""

from sqlalchemy import LargeBinary, case, func, literal, select

from vega_celery.lifecycle.states import State
from vega_celery.store.database import Database
from vega_celery.store.reads.overview import BRIEF_BYTES
from vega_celery.store.reads.task_reads import Found, last_event_at
from vega_celery.store.schema import tasks

_task = tasks.c
_AFTER_THE_TYPE = b'","message":'  # a stored error begins with its module and its type


def groups(database: Database) -> list[Found]:
    """The group that was seen last comes first. `id` and `error`, which is only its start, are of its newest task."""
    position = func.pg_catalog.position if database.is_postgres else func.instr
    start = func.substr(_task.error, 1, BRIEF_BYTES, type_=LargeBinary)
    failed = (
        select(
            _task.seq,
            _task.name,
            _task.is_held,
            func.substr(start, 1, position(start, literal(_AFTER_THE_TYPE, LargeBinary))).label("type"),
            case((_task.is_held, last_event_at(tasks)), else_=_task.finished_at).label("at"),
        )
        .where((_task.state == State.ERROR.value) | _task.is_held)
        .subquery()
        .c
    )
    group = (
        select(
            func.count().label("tasks"),
            func.min(failed.at).label("first_at"),
            func.max(failed.at).label("last_at"),
            func.max(failed.seq).label("newest"),
        )
        .group_by(failed.name, failed.type, failed.is_held)
        .subquery()
    )
    examples = select(group, _task.id, _task.name, _task.is_held, start.label("error"))
    return database.all(examples.where(_task.seq == group.c.newest).order_by(group.c.last_at.desc(), _task.seq.desc()))
