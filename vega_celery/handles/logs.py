"""Makes `LogLine`s from the parts that the store has read."""

from vega_celery.handles import views
from vega_celery.lifecycle import logs
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.lifecycle.snapshots import LogLine
from vega_celery.runtime import checks
from vega_celery.store.database import Database
from vega_celery.store.reads import log_reads


def all_lines(database: Database, task_id: str) -> list[LogLine]:
    parts = log_reads.parts(database, seq_of(database, task_id))
    return [view(part.attempt, line) for part in parts for line in logs.load(part.lines)]


def seq_of(database: Database, task_id: str) -> int:
    seq = log_reads.seq_of(database, task_id) if checks.is_storable(task_id) else None
    if seq is None:
        raise UnknownTask(task_id)
    return seq


def view(attempt: int, line: logs.Line) -> LogLine:
    at, level, logger, message = line.fields()
    return LogLine(attempt, views.to_datetime(at), level, logger, message, line.left_out)
