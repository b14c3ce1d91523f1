"""What becomes of a parcel: part of it is claimed, some of that is given back, it comes twice, or it is dropped."""

from hypothesis import strategies as st

from tests.machine.base import ERROR, Base, choose, picks
from tests.machine.moves import move
from vega_celery.settle import cancelling, recovery
from vega_celery.store.parcels import Address


class Parcels(Base):
    def riding(self):
        return [node for node in self.model.nodes if node.has_message and node.rides]

    def open_parcel(self, pick, most=None):
        """One that has a rider, with the riders among its first rows."""
        rider = choose(self.riding(), pick)
        join, number = rider.parent, rider.parent.branches.index(rider)
        parcel = next(it for it in self.parcels() if it.task_id == join.id and it.low <= number < it.high)
        self.spent_parcels.append(parcel)
        return parcel, [it for it in join.branches[parcel.low : parcel.high][:most] if it in self.riding()]

    @move(7, when=riding, pick=picks, most=st.integers(1, 4))
    def claim_part_of_a_parcel(self, pick, most):
        (parcel, expected), by = self.open_parcel(pick, most), self.claimant()
        rows = self.rows()
        claims = self.carry(parcel, most, by)
        for node in expected:
            self.judge_claim(rows[node.id], is_granted=bool(claims))
        expected = expected if claims else []
        assert [claim.id for claim in claims] == [node.id for node in expected]
        for node, claim in zip(expected, claims, strict=True):
            self.begin(node, claim, by)
        self.batches.append([it for it in self.live if it[2] is by])

    @move(3, when=lambda self: self.batches, pick=picks, started=st.integers(0, 2))
    def give_back(self, pick, started):
        """Some may have been cancelled, backed up or taken for lost meanwhile."""
        batch = choose(self.batches, pick)
        self.batches.remove(batch)
        route = Address("work", self.rows()[batch[0][0]].queue if batch else None, None, None)
        self.runtime.apply(lambda step: recovery.give_back(step, [it[1] for it in batch[started:]], route))
        for attempt in batch[started:]:
            node = self.model[attempt[0]]
            if attempt in self.live and self.retire(attempt, wins=False):
                node.state, node.rides = "cancelled" if node.reason else "queued", True
                node.attempts -= not node.reason
        self.model.settle()

    @move(when=lambda self: self.spent_parcels, pick=picks)
    def deliver_a_parcel_again(self, pick):
        assert self.carry(choose(self.spent_parcels, pick), 10, self.claimant()) == []

    @move(when=riding, pick=picks)
    def deliver_a_rider_alone(self, pick):
        row = self.rows()[choose(self.riding(), pick).id]
        assert self.deliver(row, row.epoch, self.claimant()) is None

    @move(when=riding, pick=picks, is_unreadable=st.booleans())
    def drop_a_parcel(self, pick, is_unreadable):
        parcel, riders = self.open_parcel(pick)
        self.runtime.apply(lambda step: cancelling.drop_parcel(step, parcel.id, ERROR if is_unreadable else None))
        for node in riders:
            self.model.end(node, "error") if is_unreadable else self.model.cancel(node, "abort")
        self.model.settle()
