"""What a page says of the action that led to it."""

from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import State

_OF_A_TASK = {
    "cancelled": "Cancelled, with whatever was unfinished below it.",
    "requested": "Cancel requested: the task stops when it next checks its signal.",
    "ignored": "The task ran on to its own end without checking its signal. Others count it as cancelled.",
    "too-late": "The task had already ended. Whatever was unfinished below it is cancelled.",
    "resumed": "This is the new run. It reuses what succeeded before.",
    "replayed": "This same run goes on, and is held again only if what held it has not been mended.",
    "decided": "You have decided this promise.",
    "decided-before": "This promise had been decided already. Nothing has changed.",
}
_OF_A_QUEUE = {
    "paused": "You have paused the queue. Its running tasks finish.",
    "paused-before": "The queue was paused already. Nothing has changed.",
    "unpaused": "You have unpaused the queue.",
    "unpaused-before": "The queue was not paused. Nothing has changed.",
}


def of_task(task: Snapshot, did: str) -> str | None:
    return _after_cancel(task) if did == "cancel" else _OF_A_TASK.get(did)


def _after_cancel(task: Snapshot) -> str | None:
    """It goes by the task as it is now, so a second click says what the first did."""
    if task.state is State.CANCELLING:
        return _OF_A_TASK["requested"]
    if task.state is State.CANCELLED:
        return _OF_A_TASK["cancelled"]
    if task.ignored_cancel is not None:
        return _OF_A_TASK["ignored"]
    return _OF_A_TASK["too-late"] if task.state.is_final else None


def of_queue(did: str) -> str | None:
    return _OF_A_QUEUE.get(did)
