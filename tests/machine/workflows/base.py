"""The store and the model side by side, and their comparison after each move."""

import sys
from itertools import count

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tests.machine import gate, moves
from tests.machine.workflows.model import Model
from tests.support import current, vega
from vega_celery.lifecycle import promises

_TABLES = ("tasks", "steps", "waits", "events", "deferred", "forgotten")
_READ = f"id, name, parent_id, stripe, state, epoch, attempt, is_held, wake_at, result, {gate.COLUMNS}"
PLACEHOLDERS = ("vega.promise", "vega.decision")


class Base(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.site, self.runtime = current.site, vega.runtime
        for table in _TABLES:
            self.site.sql(f"DELETE FROM vega_{table}")
        self.model, self.numbers, self.rows = Model(), count(), {}
        self.stretches = {}  # by a run of the model: the real stretch and the model's
        self.zombies = []  # each a real stretch that has lost its claim, and the answers that were recorded by then
        self.claims = {}  # by a plain task of the model
        self.story = []

    @rule(data=st.data())
    def make_a_move(self, data):
        self.data = data
        moves.make_one(self, data)

    def flow_options(self):
        """Of the next start. This and the next two methods are for a machine with flow control to replace."""
        return {}

    def passes_the_gate(self, task):
        return True

    def let_all_through(self):
        return False

    def with_messages(self):
        return [it for it in self.tasks("queued") if self.rows[it.id].state == "queued"]

    def tell(self, task, what):
        """Adds a line to what a failure prints. A task is known there by its place in the model."""
        self.story.append(f"> {self.model.tasks.index(task) if task in self.model.tasks else task.id} {what}")

    def tasks(self, *states):
        return [it for it in self.model.tasks if not it.is_gone and (not states or it.state in states)]

    def read_rows(self):
        self.rows = {row.id: row for row in self.site.sql(f"SELECT {_READ} FROM vega_tasks ORDER BY seq")}

    def row_of_promise(self, name):
        return self.rows.get(promises.id_of(name))

    @invariant()
    def agrees_with_the_model(self):
        self.read_rows()
        self.model.settle(has_key=lambda task: self.rows[task.id].key_slot is not None)
        rows = [row for row in self.rows.values() if row.name not in PLACEHOLDERS]
        known = {it.id for it in self.model.tasks}
        for task in (it for it in self.model.tasks if it.id is None):
            task.id = next((row.id for row in rows if row.parent_id == task.parent.id and row.id not in known), None)
            known.add(task.id)
            role = "an undo" if task.undoes else task.program or "a task"
            self.tell(task, f"is {task.id}, below {self.model.tasks.index(task.parent)}: {role}")
        real = {row.id: (gate.state_of(row), row.attempt, bool(row.is_held)) for row in rows}
        expected = {it.id: (it.state, it.attempts, it.is_held) for it in self.tasks()}
        for name, promise in self.model.promises.items():
            row = self.row_of_promise(name)
            real[name] = row.state if row and row.state != "idle" else "parked:deps"
            expected[name] = promise.state
        differ = {it: (real.get(it), expected.get(it)) for it in real | expected if real.get(it) != expected.get(it)}
        assert not differ, f"in the store, and in the model: {differ}"

    def teardown(self):
        try:
            if sys.exc_info()[1] is None:
                assert vega.check() == []
                self.run_to_the_end()
                assert vega.check() == []
        finally:
            if sys.exc_info()[1] is not None:
                print("\n".join(self.story))
            for stretch, _ in (*self.stretches.values(), *self.zombies):
                stretch.end()
