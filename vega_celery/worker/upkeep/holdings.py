"""Keeps what the store says this worker holds in step with what it does hold."""

import os
from typing import TYPE_CHECKING

from celery.exceptions import WorkerLostError

from vega_celery.lifecycle import values
from vega_celery.runtime import rescues, setbacks
from vega_celery.settle import recovery
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import outbox, workers
from vega_celery.store.agenda import RECOVERY, Agenda

if TYPE_CHECKING:
    from vega_celery.worker.node import Node

_ABANDONED = Ending(How.LOST, values.stored_error(WorkerLostError, "its attempt ended unrecorded"), by_body=False)


class Holdings:
    def __init__(self) -> None:
        self._next = 0.0

    def reconcile(self, node: "Node", agenda: Agenda) -> None:
        if agenda.now < self._next:
            return
        self._next = agenda.now + node.heartbeat.interval
        database = node.runtime.database
        finished = node.deliveries.finished() - node.errands.tokens()
        held = workers.held_by(database, node.id)
        marked = {it.id for it in held if it.epoch is None}
        if unmarked := node.deliveries.waiting_ids(longer_than=node.tick) - marked:
            outbox.hold(database, node.id, list(unmarked))
        if gone := marked - node.deliveries.waiting_ids():
            outbox.let_go(database, node.id, list(gone), lost=False)
        # The net under every hook: a claim whose delivery is over, or whose process died with Celery unaware.
        spoken_for = node.deliveries.begun() | node.errands.tokens()
        claims = [it for it in held if it.epoch is not None and it.delivery not in spoken_for]
        abandoned = [it for it in claims if it.delivery in finished or not _is_alive(it.pid)]
        left = setbacks.attempt(
            node.runtime, RECOVERY, abandoned, lambda work, some: recovery.end_claims(work, some, _ABANDONED)
        )
        rescues.note(rescues.ABANDONED_CLAIM, (it.id for it in abandoned if it not in left))
        node.deliveries.forget_finished(finished - {it.delivery for it in left})

    def let_go_of_all(self, node: "Node") -> None:
        database = node.runtime.database
        outbox.let_go(database, node.id, [it.id for it in workers.held_by(database, node.id)], lost=False)


def _is_alive(pid: int) -> bool:
    if os.name == "nt":
        return True  # there, signal 0 is a Ctrl-C
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
