"""What workers do with a task: claim it, end it in every way, lose it, and come too late."""

from hypothesis import strategies as st

from tests.machine.base import ERROR, MAX_RECOVERIES, Base, choose, has, picks, work
from tests.machine.model import Node
from tests.machine.moves import move
from tests.support import by_hand
from vega_celery.lifecycle.drafts import Draft
from vega_celery.lifecycle.errors import ClaimLost
from vega_celery.runtime import codec
from vega_celery.settle import attempts, cancelling, recovery, starting, timers
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import workers
from vega_celery.store.claims import Claimant
from vega_celery.worker import running

endings = st.sampled_from([How.RETURNED] * 4 + [How.RAISED, How.RAISED, How.HALTED, How.RETRIES, How.FOLLOWS])


class Attempts(Base):
    def with_messages(self):
        return [node for node in self.model.nodes if node.has_message and not node.rides]

    @move(3, when=with_messages, pick=picks, worker=st.sampled_from("xy"))
    def claim(self, pick, worker):
        """False if flow control has refused it."""
        node = choose(self.with_messages(), pick)
        row, by = self.rows()[node.id], self.claimant(worker)
        if claim := self.deliver(row, row.epoch, by):
            self.begin(node, claim, by)
        else:
            self.judge_claim(row, is_granted=False)
        return claim is not None

    @move(7, when=with_messages, pick=picks, how=endings, to=picks, celery_reports=st.booleans())
    def run(self, pick, how, to, celery_reports):
        """Two steps in one, so that more joins come to their end."""
        if self.claim(pick, "x"):
            self.finish(0, how, to, celery_reports)

    def expiring(self):
        return [node for node in self.with_messages() if node.expires]

    @move(when=expiring, pick=picks)
    def expire(self, pick):
        node = choose(self.expiring(), pick)
        row = self.rows()[node.id]
        self.runtime.apply(lambda step: cancelling.drop(step, row.id, row.epoch, None))
        self.model.cancel(node, "abort")
        self.model.settle()

    @move(when=lambda self: self.live or self.stale, pick=picks)
    def deliver_a_duplicate(self, pick):
        node_id, claim, _ = choose(self.live + self.stale, pick)
        assert self.deliver(self.rows()[node_id], claim.epoch - 1, Claimant("duplicate", "x", "x")) is None

    @move(6, when=lambda self: self.live, pick=picks, how=endings, to=picks, celery_reports=st.booleans())
    def finish(self, pick, how, to, celery_reports):
        attempt = choose(self.live, pick)
        node, claim, target = self.model[attempt[0]], attempt[1], self.any_node(to)
        how = How.RETURNED if how is How.HALTED and not node.reason else how
        value, has_outcome = f"{node.id}#{claim.epoch}", how in (How.RETURNED, How.RAISED)
        stored = ERROR if how is How.RAISED else codec.encode(value, "json") if claim.keeps_result else None
        celery_reports = celery_reports and has_outcome
        ending = Ending(how, stored, self.real(target), Draft(work.name), celery_reports=celery_reports)
        running.commit(self.runtime, claim, ending)
        if self.retire(attempt, wins=how in (How.RETURNED, How.FOLLOWS)):
            if has_outcome:
                ended_at = node.ended_at
                self.model.end(node, *(("success", value) if how is How.RETURNED else ("error", None)))
                node.ended_at = ended_at if node.reason else node.ended_at
                node.report = "taken" if celery_reports and not node.reason else None
            elif node.reason:
                node.state = "cancelled"
            elif how is How.FOLLOWS:
                self.model.follow(node, target)
            else:
                node.state = "queued"
        self.model.settle()

    def in_their_bodies(self):
        return [it for it in self.live if self.model[it[0]].state == "running"]

    @move(2, when=in_their_bodies, pick=picks, ignore_result=st.booleans(), returns_it=st.booleans())
    def start_a_child(self, pick, ignore_result, returns_it):
        """Its value is kept, whatever its options, if it may become that of a branch."""
        attempt = choose(self.in_their_bodies(), pick)
        parent = self.model[attempt[0]]
        child = Node(f"n{next(self.numbers)}", parent, is_wanted=parent.is_wanted)
        child.keeps = parent.is_wanted or not ignore_result

        def make():
            with by_hand.body_of(attempt[1]):
                work.apply_async(task_id=child.id, ignore_result=ignore_result)

        self.call(lambda: self.model.add(child), make)
        if returns_it:
            self.finish(len(self.live) - 1 - self.live.index(attempt), How.FOLLOWS, 0, False)

    @move(when=lambda self: self.stale, pick=picks, how=st.sampled_from([How.RETURNED, How.RAISED, How.RETRIES]))
    def finish_again_or_too_late(self, pick, how):
        ending = Ending(how, ERROR if how is How.RAISED else codec.encode("stale", "json"), retry=Draft(work.name))
        running.commit(self.runtime, choose(self.stale, pick)[1], ending)

    @move(when=lambda self: self.stale, pick=picks)
    def start_a_child_too_late(self, pick):
        claim = choose(self.stale, pick)[1]
        try:
            self.runtime.apply(
                lambda step: starting.start(step, Draft(work.name, "late"), starting.Origin(claim.id, claim))
            )
        except ClaimLost:
            return
        raise AssertionError("an attempt with no claim started a child")

    @move(2, when=lambda self: self.live, pick=picks)
    def lapse(self, pick):
        """Branches that were claimed together are lost together, and at no cost."""
        by = choose(self.live, pick)[2]
        lost = {it[1].id: it for it in self.live if it[2] == by}
        held = [it for it in workers.held_by(self.runtime.database, by.worker_id) if it.token == by.token]
        assert sorted(it.id for it in held) == sorted(lost)
        self.runtime.apply(lambda step: recovery.reap(step, by.worker_id, held, ERROR))
        for attempt in (lost[it.id] for it in held):
            node = self.model[attempt[0]]
            if self.retire(attempt, wins=False):
                node.recoveries += len(lost) == 1
                if node.reason or node.recoveries <= MAX_RECOVERIES:
                    node.state = "cancelled" if node.reason else "queued"
                else:
                    self.model.end(node, "error")
            self.model.settle()

    @move(when=has("running"), pick=picks)
    def back_up(self, pick):
        node = choose([node for node in self.model.nodes if node.state == "running"], pick)
        task_id, by = self.real(node), self.claimant("z")
        self.runtime.apply(lambda step: timers.wake(step, [task_id], early=True))
        for (parcel_id,) in self.site.sql("SELECT id FROM vega_parcels WHERE epoch IS NOT NULL"):
            claim = self.runtime.apply(lambda step, parcel_id=parcel_id: attempts.claim_backup(step, parcel_id, by))
            self.judge_claim(self.rows()[node.id], is_granted=claim is not None)
            if claim is None:
                assert self.rows()[node.id].wake_at is not None, "the backup is not tried again"
                continue
            assert node.is_branch
            assert [it[0] for it in self.live].count(node.id) == 1
            node.attempts += 1
            self.live.append((node.id, claim, by))
