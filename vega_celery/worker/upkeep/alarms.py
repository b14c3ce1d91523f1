"""Acts on rows whose time has come: countdowns, deadlines, backups, and tasks written in a caller's transaction."""

from functools import partial
from typing import TYPE_CHECKING

from vega_celery.settle import timers
from vega_celery.store import workers

if TYPE_CHECKING:
    from vega_celery.worker.node import Node


def wake_due(node: "Node", agenda: workers.Agenda) -> None:
    if agenda.next_wake is not None and agenda.next_wake <= agenda.now:
        due = workers.due(node.runtime.database, agenda.now)
        if due and not node.apply_alone(partial(timers.wake, ids=[it.id for it in due]), [it.stripe for it in due]):
            for row in due:
                node.apply_alone(partial(timers.wake, ids=[row.id]), [row.stripe])
