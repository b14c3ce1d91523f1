"""Logs rescues: work that upkeep does because a process or the broker failed to. A healthy system logs none."""

import logging
from collections.abc import Iterable

logger = logging.getLogger("vega_celery.rescues")

LOST_MESSAGE = "its message was lost, and is sent again"
LATE_REPORT = "its end had not been reported to Celery"
ABANDONED_CLAIM = "its attempt ended unrecorded"
LEFT_UNDONE = "a process left the rest of a wide change to its tree undone"
SILENT_WORKER = "the process that held it stopped reporting"


def note(why: str, task_ids: Iterable[str]) -> None:
    for task_id in task_ids:
        logger.warning("Rescued task %s: %s", task_id, why)
