"""Acts on rows whose time has come: countdowns, deadlines, backups, and tasks written in a caller's transaction."""

from typing import TYPE_CHECKING

from vega_celery.settle import timers
from vega_celery.store import workers

if TYPE_CHECKING:
    from vega_celery.worker.node import Node


def wake_due(node: "Node", agenda: workers.Agenda) -> None:
    if agenda.next_wake is not None and agenda.next_wake <= agenda.now:
        due = workers.due(node.runtime.database, agenda.now)
        ids = [row.id for row in due]
        if ids:
            node.runtime.apply(lambda work: timers.wake(work, ids), [row.stripe for row in due])
