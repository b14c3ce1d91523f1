"""A change is guarded by `ctx.patched`, with runs parked before it and beyond it."""

from tests.support import PATIENCE, vega
from tests.workflows.bodies import held, parked
from tests.workflows.faults.releases import deploy, effects, patched

MODULES = ["tests.workflows.faults.releases"]
GATES = ("first", "second", "third")
OLD, NEW = ["charge", "pack", "ship"], ["charge", "check", "pack", "ship"]


class Run:
    def __init__(self, name):
        self.name, self.handle, self._passed = name, patched.delay(name), 0
        parked(self.handle)

    def open_gate(self):
        vega.promise(f"{GATES[self._passed]} {self.name}").resolve()
        self._passed += 1
        return self

    def to_next_gate(self):
        self.open_gate()
        parked(self.handle, 1 + self._passed)
        return self

    def finish(self):
        while self._passed < len(GATES):
            self.open_gate()
        assert self.handle.get(PATIENCE) == "ship"
        return effects(self.name)


def test_only_the_runs_that_had_not_passed_the_line_take_the_new_way_and_a_rollback_holds_those(bare):
    deploy(bare, 1)
    before, beyond = Run("before"), Run("beyond").to_next_gate()
    rolled_before, rolled_beyond = Run("rolled before"), Run("rolled beyond").to_next_gate()

    deploy(bare, 2)
    assert [before.finish(), beyond.to_next_gate().finish(), Run("new").finish()] == [NEW, OLD, NEW]
    rolled_before.to_next_gate()
    rolled_beyond.to_next_gate()
    not_there_yet = Run("not there yet")

    deploy(bare, 1)
    assert [rolled_beyond.finish(), not_there_yet.finish()] == [OLD, OLD]
    assert "is now the step effect with other arguments" in str(held(rolled_before.open_gate().handle))
    assert effects("rolled before") == NEW[:3]

    deploy(bare, 2)
    rolled_before.handle.resume()
    assert rolled_before.finish() == NEW


def test_removing_the_guard_holds_only_the_runs_that_took_the_old_way(bare):
    deploy(bare, 1)
    old = Run("old").to_next_gate()

    deploy(bare, 2)
    guarded, before = Run("guarded").to_next_gate(), Run("before")

    deploy(bare, 3)
    assert [guarded.to_next_gate().finish(), before.finish()] == [NEW, NEW]
    assert "is now the step effect with other arguments" in str(held(old.open_gate().handle))
    unguarded = Run("unguarded").to_next_gate()

    deploy(bare, 2)
    old.handle.resume()
    assert old.finish() == OLD
    # Its record has no patch, so it is taken for a run that passed before the line existed.
    held(unguarded.open_gate().handle)
    assert effects("unguarded") == NEW[:3]
