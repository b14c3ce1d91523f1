"""All the moves together, and the end of each example."""

from tests.machine.workflows.callers import Callers
from tests.machine.workflows.workers import ALL_THE_WAY, Workers
from vega_celery.settle.attempts import How


class Machine(Workers, Callers):
    def run_to_the_end(self):
        """Nothing is stuck: once all that can run has run, all is at rest. So it is after resuming what failed."""
        self._drain()
        for is_undo in (True, False):
            for task in [it for it in self.to_resume() if (it.undoes if is_undo else not it.parent)]:
                if not task.resumed:  # else an earlier resume has started it again
                    self.resume_task(task)
                self._drain()

    def _drain(self):
        while True:
            self.agrees_with_the_model()
            awaited = [it.call(it.parked_on).get("name") for it in self.tasks() if isinstance(it.parked_on, int)]
            if self.zombies:
                self.let_a_zombie_run(0, hears=False, fails=False)
            elif self.stretches:
                self.go_on(0, ALL_THE_WAY, (), hears=False)
            elif self.claims:
                self.end_a_task(0, How.RETURNED)
            elif self.queued_tasks():
                self.begin_a_task(0, How.RETURNED)
            elif self.queued_runs():
                self.begin_a_stretch(0, None, ALL_THE_WAY, ())
            elif held := [it for it in self.tasks() if it.is_held]:
                self.resume_task(held[0])
            elif self.with_staged():
                self.admit_decisions()
            elif any(awaited):
                self.decide(next(filter(None, awaited)), rejects=False, ending=None)
            elif self.with_timers():
                self.reach_a_timer(0)
            elif not self.let_all_through():
                break
        assert all(map(self.model.is_at_rest, self.model.tasks))
