"""Hypothesis drives the real store, as callers and workers would, and compares it with the model after each step."""

import copy
import os
import sys
from itertools import count

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tests.machine.model import FAILED, FINAL, Model, Node, Refused
from tests.support import current, task, vega
from vega_celery import Failure, KeyHeld, NotResumable, WaitCycle
from vega_celery.lifecycle.drafts import Draft
from vega_celery.runtime import codec
from vega_celery.runtime.messages import Stamp
from vega_celery.settle import attempts, recovery, starting, timers
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import workers
from vega_celery.store.claims import Claimant
from vega_celery.worker import claiming, running

EXAMPLES = int(os.environ.get("VEGA_MACHINE_EXAMPLES", "25"))
MAX_RECOVERIES = 1
ERROR = codec.encode_error(ValueError("it broke"), "json")

picks = st.integers(0, 50)
sometimes = st.sampled_from([False, False, True])
keys = st.sampled_from([{}, {}, {}, {"key": "a"}, {"key": "a"}, {"key": "b", "key_limit": 2}]) | st.fixed_dictionaries(
    {"key": st.just("a"), "on_conflict": st.sampled_from(["queue", "drop", "replace", "latest"])}
)
places = st.fixed_dictionaries({"parent": st.none() | picks, "after": st.lists(picks, max_size=2) | st.just([])})


@task(max_recoveries=MAX_RECOVERIES)
def work(value=None):
    """Never run: the machine plays the worker."""


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return FAILED if isinstance(value, Failure) else value


def choose(candidates, pick):
    return candidates[-1 - pick % len(candidates)]


def has(state):
    return precondition(lambda self: any(node.state == state for node in self.model.nodes))


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.site, self.runtime = current.site, vega.runtime
        for table in ("tasks", "waits", "parcels", "events"):
            self.site.sql(f"DELETE FROM vega_{table}")
        self.model, self.numbers = Model(), count()
        self.live, self.stale = [], []  # attempts, as (model id, claim, claimant)

    def rows(self):
        found = self.site.sql("SELECT * FROM vega_tasks ORDER BY seq")
        return {f"{row.parent_id}/undo" if row.role == "undo" else row.id: row for row in found}

    def real(self, node):
        return self.rows()[node.id].id if node.id.endswith("/undo") else node.id

    def draft(self, place, key, **more):
        """A new node, and the options that ask for it."""
        nodes = self.model.nodes
        parent = choose(nodes, place["parent"]) if nodes and place["parent"] is not None else None
        after = [choose(nodes, pick) for pick in place["after"]] if nodes else []
        policy, limit = key.get("on_conflict", "queue"), key.get("key_limit", 1)
        node = Node(f"n{next(self.numbers)}", parent, after, key.get("key"), policy, limit, **more)
        options = {"task_id": node.id, "after": [self.real(it) for it in after], **key}
        return node, options | ({"parent": self.real(parent)} if parent else {})

    def call(self, predict, make):
        """A call that closes a cycle must be refused by both, and leave nothing behind."""
        before = copy.deepcopy(self.model)
        try:
            predict()
            self.model.settle()
        except Refused:
            self.model = before
        self.model.calling = []
        try:
            make()
        except WaitCycle:
            assert self.model is before
        else:
            assert self.model is not before

    @rule(place=places, key=keys)
    def start(self, place, key):
        node, options = self.draft(place, key)
        self.call(lambda: self.model.add(node), lambda: work.apply_async(**options))

    @rule(policy=st.sampled_from(["share", "raise"]))
    def start_unless_held(self, policy):
        node, options = self.draft({"parent": None, "after": []}, {"key": "a"})
        rivals = [
            self.real(it)
            for it in self.model.rivals("a", None)
            if policy == "raise" or it.branches is None or it.has_then
        ]
        try:
            task_id = work.apply_async(**options, on_conflict=policy).id
        except KeyHeld as held:
            task_id = held.holder.id
        assert task_id in (rivals or [node.id])
        if not rivals:
            self.model.add(node)
            self.model.settle()
            self.model.calling = []

    @rule(
        place=places,
        key=keys,
        branches=st.lists(picks | keys | keys, max_size=3),
        kind=st.sampled_from(["all", "all", "n", "map", "open"]),
        number=st.integers(0, 2),
        flags=st.fixed_dictionaries({"cancel_rest": sometimes, "has_then": st.booleans(), "compensates": sometimes}),
    )
    def join(self, place, key, branches, kind, number, flags):
        join, options = self.draft(place, key, branches=[], **flags)
        options |= {"cancel_rest": join.cancel_rest, "deadline": 3600, "then": work.s() if join.has_then else None}
        options |= {"compensate": work.s() if join.compensates else None}
        branches = [] if kind == "open" else [it for it in branches if isinstance(it, dict) or self.model.nodes]
        if any(isinstance(it, int) for it in branches):
            # Borrowed branches may decide the join at once, and then it is moot whether its own would deadlock.
            branches = [{} if isinstance(it, dict) and it.get("key") == join.key else it for it in branches]
        made = [self.branch(join, {} if kind == "map" else it) for it in branches]
        given = [it for _, it in made]
        if kind == "n" and given:
            join.need = min(number + 1, len(given))
        else:
            join.tolerate, join.is_open = number, kind == "open"
            options |= {"tolerate": number, "backup_after": 3600}
        join.max_parallel = 1 + number % 2 if kind == "map" else None

        def predict():
            self.model.add(join)
            join.branches = [node for node, _ in made]
            for node in join.branches:
                if node.parent is join:
                    self.model.add(node)

        def make():
            if kind == "open":
                opened = vega.open_join(**options)
                self.blocks = {**getattr(self, "blocks", {}), join.id: (opened, opened.__enter__())}
            elif join.need:
                vega.wait_n(join.need, given, **options)
            elif kind == "map":
                vega.map(work, range(len(given)), max_parallel=join.max_parallel, **options)
                for row in self.site.sql("SELECT id, branch FROM vega_tasks WHERE parent_id = :id", id=join.id):
                    join.branches[row.branch].id = row.id
            else:
                vega.wait_all(given, **options)

        self.call(predict, make)

    def branch(self, join, given):
        if not isinstance(given, dict):
            borrowed = choose(self.model.nodes, given)
            return borrowed, vega.handle(self.real(borrowed))
        key = {name: value for name, value in given.items() if name != "on_conflict"}
        node, options = self.draft({"parent": None, "after": []}, key, is_branch=True)
        node.parent = join
        return node, work.s().set(**options)

    def open_joins(self):
        return [node for node in self.model.nodes if node.is_open]

    @precondition(open_joins)
    @rule(pick=picks, given=picks | keys)
    def add_to_open_join(self, pick, given):
        join = choose(self.open_joins(), pick)
        if not isinstance(given, dict):
            return
        node, signature = self.branch(join, given)

        def predict():
            join.branches.append(node)
            self.model.add(node)
            if join.stage == "body":
                self.model.cancel(node, "parent")

        self.call(predict, lambda: self.blocks[join.id][1].add(signature))

    @precondition(open_joins)
    @rule(pick=picks, raises=sometimes)
    def close(self, pick, raises):
        join = choose(self.open_joins(), pick)
        self.blocks.pop(join.id)[0].__exit__(*((KeyError, KeyError(), None) if raises else (None, None, None)))
        join.is_open = False
        if raises:
            self.model.cancel(join, "orphaned-intent")
        self.model.settle()

    @has("queued")
    @rule(pick=picks, worker=st.sampled_from("xy"))
    def claim(self, pick, worker):
        node = choose([node for node in self.model.nodes if node.state == "queued"], pick)
        row, by = self.rows()[node.id], Claimant(f"t{next(self.numbers)}", worker, worker)
        claim = self.deliver(row, row.epoch, by)
        node.state, node.attempts = "running", node.attempts + 1
        assert claim.attempt == node.attempts
        if node.input is not None:
            assert plain(codec.decode(claim.input, None)) == node.input
        self.live.append((node.id, claim, by))

    def deliver(self, row, epoch, by):
        return claiming._claim(self.runtime, row.id, Stamp("", row.stripe, epoch, "celery", 0, 0), by)

    @precondition(lambda self: self.live or self.stale)
    @rule(pick=picks)
    def deliver_a_duplicate(self, pick):
        node_id, claim, _ = choose(self.live + self.stale, pick)
        assert self.deliver(self.rows()[node_id], claim.epoch - 1, Claimant("duplicate", "x", "x")) is None

    @precondition(lambda self: self.live)
    @rule(
        pick=picks,
        how=st.sampled_from([How.RETURNED] * 4 + [How.RAISED, How.HALTED, How.RETRIES, How.FOLLOWS]),
        to=picks,
    )
    def finish(self, pick, how, to):
        attempt = choose(self.live, pick)
        node, target = self.model[attempt[0]], choose(self.model.nodes, to)
        how = How.RETURNED if how is How.HALTED and not node.reason else how
        value = f"{node.id}#{attempt[1].epoch}"
        stored = ERROR if how is How.RAISED else codec.encode(value, "json")
        running.commit(self.runtime, attempt[1], Ending(how, stored, self.real(target), Draft(work.name)))
        if self.retire(attempt, wins=how in (How.RETURNED, How.FOLLOWS)):
            if how in (How.RETURNED, How.RAISED):
                ended_at = node.ended_at
                self.model.end(node, *(("success", value) if how is How.RETURNED else ("error", None)))
                node.ended_at = ended_at if node.reason else node.ended_at
            elif node.reason:
                node.state = "cancelled"
            elif how is How.FOLLOWS:
                self.model.follow(node, target)
            else:
                node.state = "queued"
        self.model.settle()

    def retire(self, attempt, wins):
        """True if the attempt speaks for its task: it won, or it has no twin left."""
        twins = [it for it in self.live if it[0] == attempt[0] and it is not attempt]
        for gone in [attempt, *(twins if wins else ())]:
            self.live.remove(gone)
            self.stale.append(gone)
        return wins or not twins

    @precondition(lambda self: self.stale)
    @rule(pick=picks, how=st.sampled_from([How.RETURNED, How.RAISED, How.RETRIES]))
    def finish_again_or_too_late(self, pick, how):
        ending = Ending(how, ERROR if how is How.RAISED else codec.encode("stale", "json"), retry=Draft(work.name))
        running.commit(self.runtime, choose(self.stale, pick)[1], ending)

    @precondition(lambda self: self.stale)
    @rule(pick=picks)
    def start_a_child_too_late(self, pick):
        claim = choose(self.stale, pick)[1]
        try:
            self.runtime.apply(
                lambda step: starting.start(step, Draft(work.name, "late"), starting.Origin(claim.id, claim))
            )
        except starting.ClaimLost:
            return
        raise AssertionError("an attempt with no claim started a child")

    @precondition(lambda self: self.live)
    @rule(pick=picks)
    def lapse(self, pick):
        attempt = choose(self.live, pick)
        worker_id, node = attempt[2].worker_id, self.model[attempt[0]]
        held = [it for it in workers.held_by(self.runtime.database, worker_id) if it.token == attempt[2].token]
        self.runtime.apply(lambda step: recovery.reap(step, worker_id, held, ERROR))
        if self.retire(attempt, wins=False):
            node.recoveries += 1
            if node.reason or node.recoveries <= MAX_RECOVERIES:
                node.state = "cancelled" if node.reason else "queued"
            else:
                self.model.end(node, "error")
        self.model.settle()

    @has("running")
    @rule(pick=picks)
    def back_up(self, pick):
        node = choose([node for node in self.model.nodes if node.state == "running"], pick)
        task_id, by = self.real(node), Claimant(f"t{next(self.numbers)}", "z", "z")
        self.runtime.apply(lambda step: timers.wake(step, [task_id], early=True))
        for (parcel_id,) in self.site.sql("SELECT id FROM vega_parcels"):
            claim = self.runtime.apply(lambda step, parcel_id=parcel_id: attempts.claim_backup(step, parcel_id, by))
            assert node.is_branch
            assert [it[0] for it in self.live].count(node.id) == 1
            node.attempts += 1
            self.live.append((node.id, claim, by))

    @precondition(lambda self: self.model.nodes)
    @rule(pick=picks)
    def cancel(self, pick):
        node = choose(self.model.nodes, pick)
        expected = (
            "too-late"
            if node.state in FINAL
            else "requested"
            if node.state in ("running", "cancelling")
            else "cancelled"
        )
        assert vega.handle(self.real(node)).cancel() == expected
        self.model.cancel(node, "abort")
        self.model.settle()

    def gathering(self):
        return [node for node in self.model.nodes if node.stage == "gathering" and node.verdict is None]

    @precondition(gathering)
    @rule(pick=picks)
    def reach_deadline(self, pick):
        join = choose(self.gathering(), pick)
        self.runtime.apply(lambda step: timers.wake(step, [join.id], early=True))
        self.model.reach_deadline(join)
        self.model.settle()

    @invariant()
    def agrees_with_the_model(self):
        def stored(row):
            return row.state, row.reason, plain(codec.decode(row.result, None))

        real = {node_id: stored(row) for node_id, row in self.rows().items()}
        expected = {node.id: (node.state, node.reason, node.value) for node in self.model.nodes}
        assert real == expected, str(
            [(it, real.get(it), expected.get(it)) for it in real | expected if real.get(it) != expected.get(it)]
        )

    def teardown(self):
        """Nothing is stuck: once all that can run has run, all is final. So it is after resuming what failed."""
        findings = vega.check()
        # Always closed, or the garbage collector would do it in the middle of a later example's transaction.
        for opened, _ in getattr(self, "blocks", {}).values():
            opened.__exit__(None, None, None)
        if sys.exc_info()[1] is not None:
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
            queued = [row for row in self.rows().values() if row.state == "queued"]
            if not queued:
                break
            claims = [self.deliver(row, row.epoch, Claimant(f"t{next(self.numbers)}", "x", "x")) for row in queued]
        stuck = [(row.id, row.state, row.key, row.key_slot) for row in self.rows().values() if row.state not in FINAL]
        assert not stuck, str((stuck, self.site.sql("SELECT waiter_id, kind, target_id FROM vega_waits WHERE pending")))
        assert vega.check() == []


def test_the_store_agrees_with_the_model(bare):
    vega.runtime.has_broker = False
    is_seeded = "VEGA_MACHINE_EXAMPLES" not in os.environ
    run_state_machine_as_test(
        Machine,
        settings=settings(
            max_examples=EXAMPLES,
            stateful_step_count=40,
            derandomize=is_seeded,
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink] if "VEGA_MACHINE_SHRINK" in os.environ else [Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
