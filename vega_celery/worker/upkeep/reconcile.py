"""The reconcile job: corrects the store's record of which messages and claims this worker holds."""

from functools import partial

from celery.exceptions import WorkerLostError

from vega_celery.lifecycle import values
from vega_celery.runtime import rescues, setbacks
from vega_celery.settle import recovery
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import outbox, workers
from vega_celery.store.agenda import RECOVERY, Agenda
from vega_celery.store.workers import Held
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.processes import is_alive

_ABANDONED = Ending(How.LOST, values.stored_error(WorkerLostError, "its attempt ended unrecorded"), by_body=False)
_CUT_OFF = Ending(How.INTERRUPTED, values.stored_error(WorkerLostError, "its worker ended it"), by_body=False)


class Reconciler:
    def __init__(self, main: MainProcess) -> None:
        self._main = main
        self._next_look = 0.0

    def reconcile(self, agenda: Agenda) -> None:
        main = self._main
        # These keep a place or a throttle's share from free workers until they are marked, so that is not put off.
        if stalled := main.deliveries.take_stalled(longer_than=main.tick):
            outbox.hold(main.runtime.database, main.id, stalled)
        if agenda.now < self._next_look:
            return
        self._next_look = agenda.now + main.beat_interval
        database = main.runtime.database
        finished = main.deliveries.finished() - main.deferred_writes.tokens()
        holdings = workers.held_by(database, main.id)
        marked = {held.id for held in holdings if held.epoch is None}  # messages that the store says are waiting here
        if unmarked := main.deliveries.waiting_ids(longer_than=main.tick) - marked:
            outbox.hold(database, main.id, list(unmarked))
        if gone := marked - main.deliveries.waiting_ids():
            outbox.let_go(database, main.id, list(gone), lost=False)
        # Ends what every hook has missed: a claim whose delivery is over, or whose process died with Celery unaware.
        spoken_for = main.deliveries.begun() | main.deferred_writes.tokens()
        claims = [held for held in holdings if held.epoch is not None and held.delivery not in spoken_for]
        abandoned = [claim for claim in claims if claim.delivery in finished or not is_alive(claim.pid)]
        left = _end_claims(main, abandoned)
        main.deliveries.forget_finished(finished - {claim.delivery for claim in left})

    def let_go_of_all(self) -> None:
        """Releases the worker's messages as it leaves. If it was told to shut down, ends its claims too."""
        main = self._main
        database = main.runtime.database
        holdings = workers.held_by(database, main.id)
        outbox.let_go(database, main.id, [held.id for held in holdings], lost=False)
        if main.deliveries.is_stopping:
            _end_claims(main, [held for held in holdings if held.epoch is not None])


def _end_claims(main: MainProcess, claims: list[Held]) -> list[Held]:
    """Ends the claims as lost or as cut off, and returns the claims that could not be ended."""
    left: list[Held] = []
    by_token: dict[str | None, list[Held]] = {}
    for claim in claims:
        by_token.setdefault(claim.token, []).append(claim)
    for together in by_token.values():
        ending = _CUT_OFF if main.deliveries.was_cut_off(together[0].pid) else _ABANDONED
        left += setbacks.attempt(main.runtime, RECOVERY, together, partial(recovery.end_claims, ending=ending))
        if ending is _ABANDONED:
            rescues.note(rescues.ABANDONED_CLAIM, (claim.id for claim in together if claim not in left))
    return left
