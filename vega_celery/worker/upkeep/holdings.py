"""Keeps what the store says this worker holds in step with what it does hold."""

from functools import partial
from typing import TYPE_CHECKING

from celery.exceptions import WorkerLostError

from vega_celery.lifecycle import values
from vega_celery.runtime import rescues, setbacks
from vega_celery.settle import recovery
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import losses, outbox, workers
from vega_celery.store.agenda import RECOVERY, Agenda
from vega_celery.store.workers import Holding
from vega_celery.worker.processes import is_alive

if TYPE_CHECKING:
    from vega_celery.worker.node import Node

_ABANDONED = Ending(How.LOST, values.stored_error(WorkerLostError, "its attempt ended unrecorded"), by_body=False)
_CUT_OFF = Ending(How.INTERRUPTED, values.stored_error(WorkerLostError, "its worker ended it"), by_body=False)


class Holdings:
    def __init__(self) -> None:
        self._next = 0.0
        self._has_said_stopping = False

    def reconcile(self, node: "Node", agenda: Agenda) -> None:
        if node.deliveries.is_stopping and not self._has_said_stopping:
            # For a supervisor that loses patience, and kills the worker.
            losses.note_stopping(node.runtime.database, node.id)
            self._has_said_stopping = True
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
        abandoned = [it for it in claims if it.delivery in finished or not is_alive(it.pid)]
        left = _end(node, abandoned)
        node.deliveries.forget_finished(finished - {it.delivery for it in left})

    def let_go_of_all(self, node: "Node") -> None:
        database = node.runtime.database
        held = workers.held_by(database, node.id)
        outbox.let_go(database, node.id, [it.id for it in held], lost=False)
        if node.deliveries.is_stopping:
            _end(node, [it for it in held if it.epoch is not None])


def _end(node: "Node", claims: list[Holding]) -> list[Holding]:
    """Returns those that could not be ended."""
    left: list[Holding] = []
    by_token: dict[str | None, list[Holding]] = {}
    for claim in claims:
        by_token.setdefault(claim.token, []).append(claim)
    for own in by_token.values():
        ending = _CUT_OFF if node.deliveries.was_cut_off(own[0].pid) else _ABANDONED
        left += setbacks.attempt(node.runtime, RECOVERY, own, partial(recovery.end_claims, ending=ending))
        if ending is _ABANDONED:
            rescues.note(rescues.ABANDONED_CLAIM, (it.id for it in own if it not in left))
    return left
