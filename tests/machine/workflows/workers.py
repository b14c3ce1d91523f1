"""What workers do: run a workflow's body from stop to stop, lose it, run plain tasks, and act on timers."""

from functools import partial

from celery.exceptions import WorkerLostError
from hypothesis import strategies as st

from tests.machine.base import MAX_RECOVERIES, choose, picks, sometimes
from tests.machine.moves import move
from tests.machine.workflows.base import PLACEHOLDERS, Base
from tests.machine.workflows.model import BROKEN, LOST, Entry, Task
from tests.machine.workflows.replay import Replay
from tests.machine.workflows.stretches import DEVIATIONS, OVER, Order, Stretch
from tests.support import by_hand, vega
from vega_celery.lifecycle import values
from vega_celery.runtime import codec
from vega_celery.settle import attempts, timers
from vega_celery.settle.attempts import Ending, How
from vega_celery.worker import running

ALL_THE_WAY = 100
distances = st.sampled_from([ALL_THE_WAY, ALL_THE_WAY, 1, 2, 3, 5])
failing_calls = st.sampled_from([(), (), (0,), (1,), (2,), (1, 3), (2, 3, 4), (3, 4, 5, 6, 7), (0, 2, 4, 6)])
deviations = st.sampled_from([None] * 15 + list(DEVIATIONS))


class Workers(Base):
    def __init__(self):
        super().__init__()
        self.step_ids = {}  # by what stands for it in the model

    def queued_runs(self):
        return [it for it in self.with_messages() if it.program]

    @move(10, when=queued_runs, pick=picks, deviates=deviations, stops=distances, failing=failing_calls)
    def begin_a_stretch(self, pick, deviates, stops, failing):
        run = choose(self.queued_runs(), pick)
        if not self.passes_the_gate(run):
            return
        can_deviate = deviates and run.made and not run.carries
        deviation = (choose(sorted(run.made), pick), deviates) if can_deviate else (None, None)
        self.stretches[run] = Stretch(run.id, deviation), Replay(self.model, run, deviation)
        self._compare_stretches(run)
        self.go_on(0, stops, failing, hears=False)

    @move(5, when=lambda self: self.stretches, pick=picks, stops=distances, failing=failing_calls, hears=sometimes)
    def go_on(self, pick, stops, failing, hears):
        """Calls that are only replayed do not count as stops."""
        run = choose(list(self.stretches), pick)
        stretch, replay = self.stretches[run]
        while stops and replay.stop != OVER:
            where, index = replay.stop
            stops -= where != "call" or index not in run.made or not run.entries.get(index, Entry()).answer
            order = Order(hears, BROKEN if index in failing else ("value", next(self.numbers)))
            stretch.go_on(order)
            replay.go_on(order)
            self._compare_stretches(run)
        if replay.stop == OVER:
            del self.stretches[run]

    def _compare_stretches(self, run):
        stretch, replay = self.stretches[run]
        self.tell(run, f"comes to {stretch.stop}, after {stretch.answers[-1:]}")
        assert stretch.stop == replay.stop, (run.id, stretch.answers)
        self.agrees_with_the_model()
        assert stretch.answers == list(map(_as_the_body_sees, replay.answers)), run.id
        if replay.stop[0] == "step":
            assert self.step_ids.setdefault(run.step_names[replay.stop[1]], stretch.step_id) == stretch.step_id
            assert len(set(self.step_ids.values())) == len(self.step_ids)

    @move(3, when=lambda self: self.stretches, pick=picks, is_deploy=sometimes)
    def lose_a_stretch(self, pick, is_deploy):
        run = choose(list(self.stretches), pick)
        stretch, _ = self.stretches.pop(run)
        self.tell(run, "is interrupted" if is_deploy else "is lost")
        recorded = [it.answer for index, it in sorted(run.entries.items()) if index in run.made and it.answer]
        self.zombies.append((stretch, list(map(_as_the_body_sees, recorded))))
        error = codec.encode_error(WorkerLostError(), "json")
        ending = Ending(How.INTERRUPTED if is_deploy else How.LOST, error, by_body=False)
        self.runtime.apply(lambda work: attempts.settle(work, run.id, stretch.claim.epoch, ending))
        if run.is_cancelled:
            self.model.halt(run)
        elif is_deploy or run.recoveries < MAX_RECOVERIES:
            run.state, run.recoveries = "queued", run.recoveries + (not is_deploy)
        else:
            self.model.end(run, LOST)

    @move(2, when=lambda self: self.zombies, pick=picks, hears=sometimes, fails=sometimes)
    def let_a_zombie_run(self, pick, hears, fails):
        """It changes nothing, gets no answer that was not recorded, and is stopped by its first write."""
        zombie = stretch, recorded = choose(self.zombies, pick)
        before, steps = self._whole_store(), 0
        while stretch.stop != OVER:
            steps += stretch.stop[0] == "step"
            stretch.go_on(Order(hears, BROKEN if fails else ("value", "of a zombie")))
        self.zombies.remove(zombie)
        assert self._whole_store() == before
        assert stretch.answers == recorded[: len(stretch.answers)]
        assert steps <= 1

    def _whole_store(self):
        return [self.site.sql(f"SELECT * FROM vega_{table} ORDER BY 1, 2, 3") for table in ("tasks", "steps", "waits")]

    def queued_tasks(self):
        return [it for it in self.with_messages() if not it.program]

    @move(8, when=queued_tasks, pick=picks, how=st.sampled_from([How.RETURNED, How.RETURNED, How.RAISED, None]))
    def begin_a_task(self, pick, how):
        task = choose(self.queued_tasks(), pick)
        if not self.passes_the_gate(task):
            return
        claim = self.claims[task] = by_hand.claim(vega.handle(task.id), self.rows[task.id].epoch)
        task.state, task.attempts = "running", 1
        self.tell(task, "begins")
        if task.undoes:
            assert ("value", codec.decode(claim.input or values.NONE, None)) == task.undoes
        if how:
            self.end_a_task(0, how)

    @move(3, when=lambda self: self.claims, pick=picks, how=st.sampled_from([How.RETURNED, How.RAISED, How.HALTED]))
    def end_a_task(self, pick, how):
        task = choose(list(self.claims), pick)
        error, value = codec.encode_error(ArithmeticError("it broke"), "json"), codec.encode(task.id, "json")
        how = How.RETURNED if how is How.HALTED and not task.is_cancelled else how
        self.tell(task, how.name)
        running.commit(self.runtime, self.claims.pop(task), Ending(how, error if how is How.RAISED else value))
        if how is How.HALTED:
            self.model.halt(task)
        else:
            self.model.end(task, BROKEN if how is How.RAISED else ("value", task.id))

    def with_timers(self):
        return [it for it in self.tasks() if isinstance(it.parked_on, int) and it.call(it.parked_on)["timeout"]]

    @move(4, when=with_timers, pick=picks)
    def reach_a_timer(self, pick):
        """All other tasks are offered too, since none of them has a timer that is due."""
        run = choose(self.with_timers(), pick)
        self.tell(run, "reaches its timer")
        self.runtime.apply(partial(timers.wake, ids=[it.id for it in self.tasks()]))
        self.runtime.apply(partial(timers.wake, ids=[run.id], early=True))
        self.model.look(run, run.parked_on, is_time_up=True)
        self.model.wake(run)

    def with_staged(self):
        return [it for it in self.model.promises.values() if it.staged]

    @move(2, when=with_staged)
    def admit_decisions(self):
        ids = [row.id for row in self.rows.values() if row.name in PLACEHOLDERS]
        self.runtime.apply(partial(timers.wake, ids=ids, early=True))
        for promise in self.with_staged():
            self.model.decide(promise)


def _as_the_body_sees(answer):
    how, what = answer
    return how, what.id if isinstance(what, Task) else what
