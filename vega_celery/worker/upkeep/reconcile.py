"""Keeps what the store says this worker holds in step with what it does hold."""

from functools import partial

from celery.exceptions import WorkerLostError

from vega_celery.lifecycle import values
from vega_celery.runtime import rescues, setbacks
from vega_celery.settle import recovery
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import losses, outbox, workers
from vega_celery.store.agenda import RECOVERY, Agenda
from vega_celery.store.workers import Held
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.processes import is_alive

_ABANDONED = Ending(How.LOST, values.stored_error(WorkerLostError, "its attempt ended unrecorded"), by_body=False)
_CUT_OFF = Ending(How.INTERRUPTED, values.stored_error(WorkerLostError, "its worker ended it"), by_body=False)


class Reconciler:
    def __init__(self, main: MainProcess) -> None:
        self._main = main
        self._next = 0.0
        self._has_said_stopping = False

    def reconcile(self, agenda: Agenda) -> None:
        main = self._main
        if main.deliveries.is_stopping and not self._has_said_stopping:
            # For a supervisor that loses patience, and kills the worker.
            losses.note_stopping(main.runtime.database, main.id)
            self._has_said_stopping = True
        if agenda.now < self._next:
            return
        self._next = agenda.now + main.beat_interval
        database = main.runtime.database
        finished = main.deliveries.finished() - main.deferred_writes.tokens()
        held = workers.held_by(database, main.id)
        marked = {it.id for it in held if it.epoch is None}
        if unmarked := main.deliveries.waiting_ids(longer_than=main.tick) - marked:
            outbox.hold(database, main.id, list(unmarked))
        if gone := marked - main.deliveries.waiting_ids():
            outbox.let_go(database, main.id, list(gone), lost=False)
        # The net under every hook: a claim whose delivery is over, or whose process died with Celery unaware.
        spoken_for = main.deliveries.begun() | main.deferred_writes.tokens()
        claims = [it for it in held if it.epoch is not None and it.delivery not in spoken_for]
        abandoned = [it for it in claims if it.delivery in finished or not is_alive(it.pid)]
        left = _end(main, abandoned)
        main.deliveries.forget_finished(finished - {it.delivery for it in left})

    def let_go_of_all(self) -> None:
        main = self._main
        database = main.runtime.database
        held = workers.held_by(database, main.id)
        outbox.let_go(database, main.id, [it.id for it in held], lost=False)
        if main.deliveries.is_stopping:
            _end(main, [it for it in held if it.epoch is not None])


def _end(main: MainProcess, claims: list[Held]) -> list[Held]:
    """Returns those that could not be ended."""
    left: list[Held] = []
    by_token: dict[str | None, list[Held]] = {}
    for claim in claims:
        by_token.setdefault(claim.token, []).append(claim)
    for own in by_token.values():
        ending = _CUT_OFF if main.deliveries.was_cut_off(own[0].pid) else _ABANDONED
        left += setbacks.attempt(main.runtime, RECOVERY, own, partial(recovery.end_claims, ending=ending))
        if ending is _ABANDONED:
            rescues.note(rescues.ABANDONED_CLAIM, (it.id for it in own if it not in left))
    return left
