"""Flow control's moves, for both machines: pauses, releases, time, and messages that come to the gate."""

from functools import partial

from hypothesis import strategies as st
from hypothesis.stateful import invariant

from tests.machine import gate
from tests.machine.base import choose, picks, sometimes
from tests.machine.moves import move
from tests.support import vega
from vega_celery.runtime.broker.messages import VegaHeader
from vega_celery.settle.flow.releasing import Outcome
from vega_celery.store import workers
from vega_celery.store.claims import Claimant
from vega_celery.store.flow import pauses
from vega_celery.worker import claiming

QUEUES = ("celery", "other")
# Seconds. No sum of an example's steps comes so near a period that the time which really passes could matter.
TICK, A_WHILE, A_PERIOD, EVERY_PERIOD = 3, 400, 1100, 2200
_MOST_RELEASES = 50
_TIMES = {
    "claim_log": ("at", "until"),
    "last_claims": ("at", "until"),
    "throttles": ("at",),
    "passes": ("at",),
    "tasks": ("started_at",),
}
_TABLES = ("pauses", "waiters", "lines", "turns", "throttles", "passes", "claim_log", "last_claims", "workers")


class Flow:
    """The machine gives `stored_rows()`, and calls `let_all_through` when it has nothing else to run."""

    def __init__(self):
        super().__init__()
        self.gate = gate.Gate()
        for table in _TABLES:
            self.site.sql(f"DELETE FROM vega_{table}")

    def held_back(self):
        return self.gate.held_back()

    def send_to_the_gate(self, row, epoch, by):
        header = VegaHeader("", row.stripe, epoch, row.queue, 0, 0, has_throttle=row.throttle_key is not None)
        claim = claiming._claim(self.runtime, row.id, header, by)
        if row.state == "queued" and row.epoch == epoch and not row.rides:
            self.gate.judge_claim(row, is_granted=claim is not None)
        return claim

    @move(when=lambda self: not self.gate.paused, queue=st.sampled_from([QUEUES[0], *QUEUES]))
    def pause(self, queue):
        """Not by `vega.pause`, which waits for claims that are under way."""
        assert self.runtime.apply(partial(pauses.add, queue=queue))
        self.gate.paused.add(queue)

    @move(3, when=lambda self: self.gate.paused, dies_midway=sometimes)
    def unpause(self, dies_midway):
        queue = self.gate.paused.pop()
        assert self.runtime.apply(partial(pauses.remove, queue=queue)) if dies_midway else vega.unpause(queue)
        self.gate.unreleased.add(queue)

    @move(6, when=held_back, seconds=st.sampled_from([TICK, TICK, TICK, A_WHILE, A_PERIOD]))
    def release_after(self, seconds):
        """Time passes as the store's times are set back."""
        self.gate.now += seconds
        for table, columns in _TIMES.items():
            self.site.sql(f"UPDATE vega_{table} SET {', '.join(f'{it} = {it} - {seconds}' for it in columns)}")
        for queue in QUEUES:
            is_done = (self.runtime.release(queue) is not Outcome.CUT_SHORT for _ in range(_MOST_RELEASES))
            assert any(is_done), f"the release of {queue} has no end"
        self.gate.unreleased.clear()
        self.gate.judge_release(self.stored_rows())

    @move(when=held_back, pick=picks)
    def deliver_what_is_held_back(self, pick):
        row = choose(self.held_back(), pick)
        assert self.send_to_the_gate(row, row.epoch, Claimant("too early", "x", "x")) is None

    @move(when=lambda self: not self.gate.processes and self.held_back())
    def add_a_worker(self):
        """Its lease is so long that `check` takes nothing for overdue."""
        workers.beat(self.runtime.database, "fleet", "fleet", QUEUES)
        self.site.sql("UPDATE vega_workers SET seen_at = 0")
        self.gate.processes = 1

    @invariant()
    def keeps_the_gates_promises(self):
        self.gate.judge_move(self.stored_rows())

    def let_all_through(self):
        """False if nothing was held back. Else something now has a message."""
        self.keeps_the_gates_promises()
        was_holding = bool(self.gate.paused or self.held_back())
        while self.gate.paused:
            self.unpause(dies_midway=False)
        self.release_after(EVERY_PERIOD)
        if not was_holding:
            gate.judge_paths(self.site.sql("SELECT task_id, what FROM vega_events ORDER BY seq"))
            left = [
                it for it in ("waiters", "lines", "turns", "throttles") if self.site.sql(f"SELECT 1 FROM vega_{it}")
            ]
            assert not left, f"nothing waits, and there are {left} left"
        waiting = [row for row in self.stored_rows() if gate.state_of(row) == "queued"]
        assert not (waiting and all(map(gate.is_held_back, waiting))), f"{waiting[0].id} is held back for ever"
        return was_holding
