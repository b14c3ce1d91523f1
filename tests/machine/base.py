"""What every move of the machine needs: the store, the model, and the comparison of the two."""

import copy
import sys
from itertools import count

from hypothesis import note
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tests.machine import gate, moves, orders
from tests.machine.model import FAILED, FINAL, UNKEPT, Model, Refused
from tests.support import current, task, vega
from vega_celery import Failure, NotResumable, WaitCycle
from vega_celery.lifecycle.sending import PAUSED
from vega_celery.runtime import codec
from vega_celery.runtime.broker.messages import VegaHeader
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import parcels, unit_of_work
from vega_celery.store.claims import Claimant
from vega_celery.worker import claiming, running

MAX_RECOVERIES = 1
HOUR = 3600
ERROR = codec.encode_error(ValueError("it broke"), "json")
_READ = f"""id, parent_id, origin_id, role, branch, stripe, state, reason, epoch, attempt, finished_at, report_at,
    wake_at, options, result, {gate.COLUMNS}"""

picks = st.integers(0, 50)
sometimes = st.sampled_from([False, False, True])


@task(max_recoveries=MAX_RECOVERIES)
def work(value=None):
    """Never run: the machine plays the worker."""


def plain(value):
    """A value of the store or of the model, as a reader gets it."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    return FAILED if isinstance(value, Failure) else None if value == UNKEPT else value


def choose(candidates, pick):
    return candidates[-1 - pick % len(candidates)]


def has(state):
    return lambda self: any(node.state == state for node in self.model.nodes)


def expires(row):
    return b'"expires"' in bytes(row.options or b"")


class Base(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.site, self.runtime = current.site, vega.runtime
        for table in ("tasks", "waits", "parcels", "events", "deferred"):
            self.site.sql(f"DELETE FROM vega_{table}")
        self.model, self.numbers, self.blocks = Model(), count(), {}
        self.last_agreed, self.unsettled, self.has_forked = [], [], False
        if unit_of_work.BUDGET == 1:
            self.model.before_settling = lambda model: self.unsettled.append(copy.deepcopy(model))
        self.live, self.stale = [], []  # attempts, as (model id, claim, claimant)
        self.spent_parcels, self.batches = [], []  # a batch is the attempts of one claim on a parcel

    @rule(data=st.data())
    def make_a_move(self, data):
        self.data = data
        self.unsettled.clear()
        if not self.has_forked:
            moves.make_one(self, data)

    def flow_options(self):
        """Of the next call. This and the next two methods are for a machine with flow control to replace."""
        return {}

    def judge_claim(self, row, is_granted):
        assert is_granted

    def let_all_through(self):
        return False

    def rows(self):
        found = self.site.sql(f"SELECT {_READ} FROM vega_tasks ORDER BY seq")
        return {f"{row.parent_id}/undo" if row.role == "undo" else row.id: row for row in found}

    def parcels(self):
        """Those that carry branches, in an order that does not depend on their random ids."""
        return self.site.sql(
            "SELECT p.* FROM vega_parcels p JOIN vega_tasks t ON t.id = p.task_id "
            f"WHERE p.epoch IS NULL AND p.sent_at <> {PAUSED} ORDER BY t.seq, p.low, p.high"
        )

    def real(self, node):
        return self.rows()[node.id].id if node.id.endswith("/undo") else node.id

    def any_node(self, pick):
        """Mostly one that has not failed, since whatever hangs on one that has is over at once."""
        sound = [node for node in self.model.nodes if node.verdict in (None, "success")]
        return choose(sound if sound and pick % 4 != 3 else self.model.nodes, pick)

    def claimant(self, worker="x"):
        return Claimant(f"t{next(self.numbers)}", worker, worker)

    def deliver(self, row, epoch, by):
        return claiming._claim(self.runtime, row.id, VegaHeader("", row.stripe, epoch, "celery", 0, 0), by)

    def carry(self, parcel, most, by):
        return [claim for claim, _ in parcels.claim(self.runtime.database, parcel.id, parcel.stripe, most, by)[0]]

    def begin(self, node, claim, by):
        node.state, node.attempts, node.rides = "running", node.attempts + 1, False
        assert (claim.attempt, claim.keeps_result) == (node.attempts, node.keeps)
        if node.input is not None:
            assert plain(codec.decode(claim.input, None)) == plain(node.input)
        self.live.append((node.id, claim, by))

    def retire(self, attempt, wins):
        """True if the attempt speaks for its task: it won, or it has no twin left."""
        twins = [it for it in self.live if it[0] == attempt[0] and it is not attempt]
        for gone in [attempt, *(twins if wins else ())]:
            self.live.remove(gone)
            self.stale.append(gone)
        return wins or not twins

    def call(self, predict, make):
        """A call that closes a cycle, or borrows what keeps no value, is refused by both and leaves nothing behind."""
        before, refusal = copy.deepcopy(self.model), None
        try:
            make()
        except (WaitCycle, ValueError) as error:
            if not isinstance(error, WaitCycle) and "keeps no result" not in str(error):
                raise
            refusal = error
        # A branch that is admitted in a later step fails with its cycle, since the call has returned.
        self.model.raises_cycles = refusal is not None or unit_of_work.BUDGET > 1
        try:
            predict()
            self.model.settle()
        except Refused:
            self.model = before
        self.model.calling = []
        assert (self.model is before) == (refusal is not None), refusal

    @invariant()
    def agrees_with_the_model(self):
        def stored(row):
            state = gate.state_of(row)
            # A report that is taken falls due again in a lease.
            report = row.report_at and ("taken" if row.report_at > row.finished_at + HOUR / 2 else "due")
            value = plain(codec.decode(row.result, None))
            return state, row.reason, value, report, state == "queued" and (bool(row.rides), expires(row), row.fair_key)

        def modelled(node):
            waiting = node.state == "queued" and (node.rides, node.expires, node.fair_key)
            return node.state, node.reason, plain(node.value), node.report_standing, waiting

        if self.has_forked:
            return
        rows = self.rows()
        for node in self.model.nodes:
            node.is_held_back = node.id in rows and gate.is_held_back(rows[node.id])
            if node.rides is None and node.state == "queued":
                node.rides = bool(node.id in rows and rows[node.id].rides)
        real = {node_id: stored(row) for node_id, row in rows.items()}
        expected = {node.id: modelled(node) for node in self.model.nodes}
        differ = {it: (real.get(it), expected.get(it)) for it in real | expected if real.get(it) != expected.get(it)}
        # If the store has taken another order that is as right, only `teardown` has more to check.
        self.has_forked = bool(differ) and set(differ) <= set().union(*map(orders.left_to_chance, self.unsettled))
        assert self.has_forked or not differ, str(differ)
        self.last_agreed = [copy.copy(node) for node in self.model.nodes]
        if riders := {(row.parent_id, row.branch) for row in rows.values() if row.state == "queued" and row.rides}:
            assert riders <= {(it.task_id, branch) for it in self.parcels() for branch in range(it.low, it.high)}

    def teardown(self):
        """Nothing is stuck: once all that can run has run, all is final. So it is after resuming what failed."""
        findings = vega.check()
        # Always closed, or the garbage collector would do it in the middle of a later example's transaction.
        for opened, _ in self.blocks.values():
            opened.__exit__(None, None, None)
        if sys.exc_info()[1] is not None:
            note("\n".join(map(str, ["Before the last step:", *self.last_agreed, "After it:", *self.model.nodes])))
            return
        assert findings == []
        self.run_to_the_end([claim for _, claim, _ in self.live])
        for row in self.rows().values():
            if row.parent_id is None and row.state != "success":
                try:
                    vega.handle(row.id).resume()
                except (NotResumable, WaitCycle):
                    continue
                self.run_to_the_end([])
        earlier = {row.id: row for row in self.rows().values()}
        for row in earlier.values():
            if row.origin_id and earlier[row.origin_id].state == "success":
                assert (row.state, row.attempt, row.result) == ("success", 0, earlier[row.origin_id].result)

    def run_to_the_end(self, claims):
        while True:
            for claim in filter(None, claims):
                running.commit(self.runtime, claim, Ending(How.RETURNED, codec.encode("done", "json")))
            queued = [row for row in self.rows().values() if row.state == "queued" and not row.rides]
            assert not any(expires(row) for row in queued if row.role == "undo")
            carriers = self.parcels()
            if not queued and not carriers and not self.let_all_through():
                break
            claims = [self.deliver(row, row.epoch, self.claimant()) for row in queued]
            claims += [claim for parcel in carriers for claim in self.carry(parcel, 10, self.claimant())]
        stuck = [(row.id, row.state, row.key, row.key_slot) for row in self.rows().values() if row.state not in FINAL]
        assert not stuck, str((stuck, self.site.sql("SELECT waiter_id, kind, target_id FROM vega_waits WHERE pending")))
        assert vega.check() == []
