"""What applications and operators do: start, decide promises, cancel, resume, prune and forget."""

from functools import partial

from hypothesis import strategies as st
from sqlalchemy import NullPool

from tests.machine.base import choose, picks, sometimes
from tests.machine.moves import move
from tests.machine.workflows.base import Base
from tests.machine.workflows.model import BROKEN, FORGOTTEN, Task
from tests.machine.workflows.programs import PROMISES, programs
from tests.machine.workflows.stretches import acted_out
from tests.support import vega
from vega_celery import NotResumable
from vega_celery.lifecycle import values
from vega_celery.settle import forgetting
from vega_celery.store import forgotten

MOST_AT_ONCE = 2
names = st.sampled_from(PROMISES)


class Callers(Base):
    def has_room(self):
        """With few workflows at a time, each gets far."""
        roots = [it for it in self.tasks() if it.program and not it.parent]
        return sum(not self.model.is_at_rest(it) for it in roots) < MOST_AT_ONCE

    @move(2, when=has_room, program=programs, key=st.sampled_from([None, "k"]))
    def start(self, program, key):
        options = {"key": key, **self.flow_options()}
        run = self.model.add(Task(acted_out.apply_async([program], **options).id, program=program, key=key))
        self.tell(run, f"is {run.id}, with {options}: {program}")

    def waits_for_promises(self):
        return any(call["kind"] == "promise" for it in self.tasks() if it.program for call in it.program["calls"])

    @move(
        2,
        when=waits_for_promises,
        name=names,
        rejects=sometimes,
        ending=st.sampled_from([None, None, "commit", "commit", "rollback"]),
    )
    def decide(self, name, rejects, ending):
        """With an `ending`, in the caller's own transaction."""
        promise, outcome = self.model.promise(name), BROKEN if rejects else ("value", next(self.numbers))

        def make():
            return vega.promise(name).reject(ArithmeticError()) if rejects else vega.promise(name).resolve(outcome[1])

        self.tell(promise, f"is given {outcome}, {ending or 'at once'}")
        if ending is None:
            assert make() == self.model.decide(promise, outcome)
            return
        with self.site.engine(poolclass=NullPool).connect() as connection:
            connection.begin()
            with vega.transaction(connection):
                assert make() is None
            getattr(connection, ending)()
        promise.staged += [outcome] * (ending == "commit")

    def cancellable(self):
        return [it for it in self.tasks() if it.attempts or it.parent or it.carries]

    @move(2, when=cancellable, pick=picks)
    def cancel(self, pick):
        """Mostly a workflow that has begun and has not ended."""
        live = [it for it in self.cancellable() if it.program and not it.is_final]
        task = choose(live if live and pick % 3 != 2 else self.cancellable(), pick)
        self.tell(task, "is cancelled")
        assert vega.handle(task.id).cancel() == self.model.cancel(task)

    @move(2, when=lambda self: self.stretches, pick=picks)
    def cancel_in_a_stretch(self, pick):
        run = choose(list(self.stretches), pick)
        self.tell(run, "is cancelled")
        assert vega.handle(run.id).cancel() == self.model.cancel(run)

    def to_resume(self):
        failed = [it for it in self.tasks("error", "cancelled") if (it.undoes or not it.parent) and not it.resumed]
        return failed + [it for it in self.tasks() if it.is_held]

    @move(6, when=to_resume, pick=picks)
    def resume(self, pick):
        self.resume_task(choose(self.to_resume(), pick))

    def failed_children(self):
        return [it for it in self.tasks("error", "cancelled") if it.parent and not it.resumed]

    @move(when=failed_children, pick=picks)
    def resume_a_child(self, pick):
        self.resume_task(choose(self.failed_children(), pick))

    def resume_task(self, task):
        """A run that ended long enough ago to be pruned in part may be refused."""
        try:
            new_id = vega.handle(task.id).resume().id
        except NotResumable:
            assert not task.is_held
            assert not self.model.is_resumable(task) or any(it.is_gone for it in self.model.below(task))
            return
        if task.is_held:
            self.tell(task, "is released")
            assert new_id == task.id
            self.model.wake(task)
        else:
            self.tell(task, f"is resumed as {len(self.model.tasks)}, which is {new_id}")
            assert self.model.is_resumable(task)
            self.model.run_again(task).id = new_id
            assert vega.handle(task.id).resume().id == new_id

    def needed(self):
        """What the runs that are not at rest have started or waited for."""
        busy = [it for it in self.model.tasks if not it.is_final or self.model.owed(it)]
        used = [entry.task for run in busy for entry in run.entries.values() if entry.task]
        return {*busy, *used, *(it.latest for it in used)}

    @move(when=lambda self: self.tasks("success", "error", "cancelled"))
    def prune(self):
        vega.prune(0)
        self.read_rows()
        for task in self.tasks():
            task.is_gone = task.id not in self.rows
            if task.is_gone:
                self.tell(task, "is pruned")
            assert not task.is_gone or task not in self.needed(), task
        for name, promise in self.model.promises.items():
            if self.row_of_promise(name) is None:
                assert promise not in self.needed()
                assert promise.is_received or not promise.is_final
                self.model.promises[name] = Task(name, state="parked:deps", staged=promise.staged)

    def forgettable(self):
        return [*self.tasks("success", "error"), *(it for it in self.model.promises.values() if it.is_final)]

    @move(when=forgettable, pick=picks)
    def forget(self, pick):
        """A task's value that is erased too early shows later, as a wrong answer or a wrong undo."""
        task = choose(self.forgettable(), pick)
        self.tell(task, "is forgotten")
        (vega.promise(task.id) if task.id in PROMISES else vega.handle(task.id)).forget()
        self.runtime.apply(partial(forgetting.look_again, ids=forgotten.due(self.runtime.database, float("inf"))))
        self.read_rows()
        task.is_received = True
        for name, promise in self.model.promises.items():
            if promise.outcome != FORGOTTEN and (row := self.row_of_promise(name)) and row.result == values.FORGOTTEN:
                assert promise not in self.needed()
                promise.outcome = FORGOTTEN
