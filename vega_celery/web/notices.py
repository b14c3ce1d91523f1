"""What a task's page says of the action that led to it."""

from vega_celery.lifecycle.snapshots import Snapshot

_NOTICES = {
    "cancelled": "Cancelled, with whatever was unfinished below it.",
    "requested": "Cancel requested: the task stops when it next checks its signal.",
    "too-late": "The task had already ended. Whatever was unfinished below it is cancelled.",
    "resumed": "This is the new run. It reuses what succeeded before.",
    "replayed": "This same run is replayed. If it still differs from its record, it is held again.",
    "decided": "You have decided this promise.",
    "decided-before": "This promise had been decided already. Nothing has changed.",
}


def of_task(task: Snapshot, did: str) -> str | None:
    return _NOTICES.get(did)
