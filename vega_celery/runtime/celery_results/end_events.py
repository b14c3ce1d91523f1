"""Sends the event by which a monitor such as Flower learns of a task's end, where Celery's worker sends none."""

import logging

from celery.utils.saferepr import saferepr
from kombu.utils.encoding import safe_repr

from vega_celery.lifecycle.states import FINAL, State
from vega_celery.runtime import codec
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import task_reads

logger = logging.getLogger("vega_celery")


def send(runtime: Runtime, row: task_reads.Found) -> None:
    """Sends the event for an ended row, unless Celery knows the row by another id."""
    if row.known_as is not None:
        return
    if row.state == State.SUCCESS:
        kind = "task-succeeded"
        seconds = float(row.finished_at - (row.started_at or row.created_at))
        fields = {"result": saferepr(codec.decode(row.result, runtime.accept), 1024), "runtime": seconds}
    elif row.state == State.ERROR:
        kind = "task-failed"
        error = codec.decode_error(row.error, runtime.accept)
        fields = {"exception": safe_repr(error), "traceback": codec.traceback_of(row.error)}
    else:
        kind = "task-revoked"
        fields = {"terminated": False, "signum": None, "expired": False}
    runtime.mode.send_event(kind, row.worker, uuid=row.id, name=row.name, **fields)


def send_for_dropped_message(runtime: Runtime, task_id: str) -> None:
    """Celery says that a task has started before its claim is tried. If the task had ended unheard, this says so."""
    try:
        for row in task_reads.for_report(runtime.database, [task_id]):
            if row.state in FINAL and not row.is_monitored:
                send(runtime, row)
    except Exception as error:
        # Not raised: Celery would call the task failed.
        logger.warning("The event of the end of task %s could not be sent: %r", task_id, error)
