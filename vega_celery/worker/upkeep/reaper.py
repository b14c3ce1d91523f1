"""The reaper job: recovers the claims and messages of workers whose lease has run out.

Any number of workers may reap at once, since each write is fenced.
"""

from collections.abc import Sequence
from functools import partial

from celery.exceptions import WorkerLostError

from vega_celery.lifecycle import values
from vega_celery.lifecycle.states import FINAL, State
from vega_celery.runtime import rescues, setbacks
from vega_celery.settle import recovery, suspects
from vega_celery.store import losses, outbox, workers
from vega_celery.store.agenda import RECOVERY, Agenda
from vega_celery.store.database import Database
from vega_celery.store.unit_of_work import UnitOfWork
from vega_celery.store.workers import Held
from vega_celery.worker.main_process import MainProcess
from vega_celery.worker.upkeep.heartbeat import Heartbeat

_LOST = values.stored_error(WorkerLostError, "its worker stopped reporting, and the task has no recoveries left")


def _judge(database: Database, silent: list[Held]) -> None:
    """Records, for each silent worker, which of its claims most likely caused its loss."""
    tokens: dict[str, set[str]] = {}  # by worker id
    for held in silent:
        if held.epoch is not None and held.token is not None:
            tokens.setdefault(held.worker_id, set()).add(held.token)
    for worker_id, worker_tokens in tokens.items():
        running = database.run(partial(losses.suspects_in, worker_id=worker_id))
        losses.record(database, worker_id, suspects.judge(worker_tokens, running))


def _recover(work: UnitOfWork, held: Sequence[Held]) -> None:
    recovery.reap(work, held[0].worker_id, held, _LOST)


class Reaper:
    def __init__(self, main: MainProcess, heartbeat: Heartbeat) -> None:
        self._main, self._heartbeat = main, heartbeat
        self._next_full_look = 0.0

    def reap(self, agenda: Agenda) -> None:
        main = self._main
        now = agenda.now
        lease, database = main.lease, main.runtime.database
        has_expired = agenda.next_expiry is not None and agenda.next_expiry <= now
        if not self._heartbeat.may_judge(now):
            return
        # With no expired lease, a periodic look still finds holders that died before their first beat, and have no row.
        if not has_expired and now < self._next_full_look:
            return
        self._next_full_look = now + 2 * main.beat_interval
        messages: dict[str, list[str]] = {}  # by worker id
        lost: dict[tuple[str, int], list[Held]] = {}  # by worker id and stripe
        too_young = set()  # workers that took up a row less than a lease ago
        silent = workers.held_by_silent(database, now)
        _judge(database, silent)
        for held in silent:
            if held.state in (None, State.QUEUED, *FINAL):
                messages.setdefault(held.worker_id, []).append(held.id)
            elif (held.started_at or 0) <= now - lease:
                lost.setdefault((held.worker_id, held.stripe), []).append(held)
            else:
                too_young.add(held.worker_id)  # taking up the row was a sign of life
        for worker_id, ids in messages.items():
            outbox.let_go(database, worker_id, ids, lost=True)
            rescues.note(rescues.SILENT_WORKER, ids)
        for holdings in lost.values():
            left = setbacks.attempt(main.runtime, RECOVERY, holdings, _recover)
            rescues.note(rescues.SILENT_WORKER, (held.id for held in holdings if held not in left))
        if has_expired:
            workers.forget_expired(database, now, but=too_young)
