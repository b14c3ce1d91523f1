"""The contract for what happens around a workflow's body: waits, promises, cancels, undos, keys and resumes."""

from dataclasses import dataclass, field, replace

FAILED = ("error", "cancelled")
FINAL = ("success", *FAILED)
BROKEN, CANCELLED, TIMED_OUT = (("error", name) for name in ("ArithmeticError", "TaskCancelled", "WaitTimeout"))
LOST, FORGOTTEN = ("error", "WorkerLostError"), ("error", "ValueError")


@dataclass
class Entry:
    """A call in a workflow's record."""

    answer: tuple | None = None
    task: "Task | None" = None  # that it started or waited for
    saw: str | None = None  # the state in which the call found or left its task
    ended_run: bool = False
    has_undo: bool = False  # that this run has yet to consider
    is_undone: bool = False
    was_carried: bool = False  # its answer is from before a retry or a resume


@dataclass(eq=False)
class Task:
    """A workflow if it has a program. A child or an undo gets its id when its row is found."""

    id: str | None = None
    parent: "Task | None" = field(default=None, repr=False)
    program: dict | None = field(default=None, repr=False)
    state: str = "queued"
    outcome: tuple | None = None
    is_cancelled: bool = False
    is_doomed: bool = False
    is_gone: bool = False
    key: str | None = None
    attempts: int = 0
    resumed: "Task | None" = field(default=None, repr=False)
    reuses: tuple | None = None  # the outcome of an earlier run that succeeded
    undoes: tuple | None = None  # of an undo: the outcome that it is given
    # Of a promise:
    staged: list = field(default_factory=list)
    is_received: bool = False
    # Of a workflow:
    entries: dict = field(default_factory=dict, repr=False)  # by a call's index
    made: set = field(default_factory=set)  # the calls that were recorded since the last retry or resume
    step_names: dict = field(default_factory=dict, repr=False)  # by index: what stands for a step's id
    carries: str | None = None  # "retry" or "resume", until the next stretch begins
    retries: int = 0
    recoveries: int = 0
    has_had_undos: bool = False
    is_waking: bool = False
    is_held: bool = False
    parked_on: "int | Task | None" = None  # a call, or a task that must end before a start can be made again

    @property
    def is_final(self):
        return self.state in FINAL

    @property
    def has_failed(self):
        return self.state in FAILED

    @property
    def latest(self):
        return self.resumed.latest if self.resumed else self

    def call(self, index):
        return self.program["calls"][index]

    def last_failures(self):
        """The new failures after which the body has done nothing but sleep and look, and the calls among them."""
        tail, failures = [], []
        for index in sorted(self.made, reverse=True):
            entry, kind = self.entries[index], self.call(index)["kind"]
            has_failed = entry.answer and (entry.answer[0] == "error" or (kind == "ready" and entry.saw in FAILED))
            if entry.ended_run:
                continue
            has_failed = has_failed and not entry.was_carried
            if not has_failed and kind not in ("sleep", "ready"):
                break
            tail.append(index)
            failures = list(tail) if has_failed else failures
        return failures


class Model:
    def __init__(self):
        self.tasks, self.promises, self.line = [], {}, []  # the first in line has the key

    def add(self, task):
        self.tasks.append(task)
        if task.reuses:
            self.end(task, task.reuses)
        elif task.parent and task.parent.is_doomed and not task.undoes:
            self.cancel(task)
        elif task.key:
            task.state = "parked:coordinator"
            self.line.append(task)
        return task

    def below(self, task):
        return [it for child in self.tasks if child.parent is task for it in (child, *self.below(child))]

    def promise(self, name):
        return self.promises.setdefault(name, Task(name, state="parked:deps"))

    def decide(self, promise, outcome=None):
        """Decisions that were committed in callers' transactions come first. True if `outcome` is what counts."""
        first = [*promise.staged, outcome][0]
        has_won = not promise.is_final and not promise.staged
        if first and not promise.is_final:
            self.end(promise, first)
        promise.staged = []
        return has_won

    def end(self, task, outcome):
        task.state, task.outcome = "success" if outcome[0] == "value" else "error", outcome
        if task.state == "error":
            self._doom(task)

    def halt(self, task):
        task.state, task.outcome, task.parked_on, task.is_held = "cancelled", CANCELLED, None, False

    def cancel(self, task):
        was_final = task.is_final
        if not task.is_final and not task.is_cancelled:
            task.is_cancelled = True
            if task.state == "running":
                task.state = "cancelling"
            else:
                self.halt(task)
        self._doom(task)
        return "too-late" if was_final else "cancelled" if task.is_final else "requested"

    def _doom(self, task):
        task.is_doomed = True
        for child in self.tasks:
            if child.parent is task and not child.undoes:
                self.cancel(child)

    def look(self, run, index, is_time_up=False):
        """Gives a wait or a sleep its answer, if it has one. The end of its task comes before the timeout."""
        entry = run.entries[index]
        if (task := entry.task) and not task.is_final and task.staged:
            self.decide(task)
        if task and task.is_final:
            entry.answer, entry.saw, task.is_received = task.outcome, task.state, True
        elif is_time_up or run.call(index)["timeout"] == 0:
            entry.answer = TIMED_OUT if task else ("value", None)

    def wake(self, run):
        run.state, run.parked_on, run.is_held = "queued", None, False

    def settle(self, has_key):
        """`has_key` asks the store, where the contract leaves it open whether a task has given its key up yet."""
        for run in self.tasks:
            if isinstance(run.parked_on, Task):
                if run.parked_on.is_final:
                    self.wake(run)
            elif run.parked_on is not None and (task := run.entries[run.parked_on].task) and task.is_final:
                self.look(run, run.parked_on)
                self.wake(run)
        for run in self.tasks[::-1]:
            self._go_on_undoing(run)
        self.line[1:] = [it for it in self.line[1:] if not it.is_final]
        if self.line and self._has_freed(self.line[0], has_key):
            del self.line[0]
        if self.line and self.line[0].state == "parked:coordinator":
            self.line[0].state = "queued"

    def owed(self, run):
        """The calls that have yet to be undone if they succeeded, the latest first."""
        return [it for _, it in sorted(run.entries.items(), reverse=True) if it.has_undo and run.has_failed]

    def _go_on_undoing(self, run):
        """A task that somebody has resumed counts by its latest run."""
        for entry in self.owed(run):
            task = entry.task and entry.task.latest
            if not all(map(self.is_at_rest, self.below(run))) or (task and not task.is_final):
                return
            outcome, entry.has_undo = task.outcome if task else entry.answer, False
            if outcome and outcome[0] == "value":
                entry.is_undone = True
                self.add(Task(parent=run, undoes=outcome))

    def is_at_rest(self, task):
        return task.is_final and not self.owed(task) and all(map(self.is_at_rest, self.below(task)))

    def _has_freed(self, holder, has_key):
        below = self.below(holder)
        if self.is_at_rest(holder) or (holder.state == "success" and not holder.is_doomed):
            return True
        may_be_undone = any(it.answer and it.answer[0] == "value" for it in self.owed(holder))
        is_undoing = may_be_undone or any(it.undoes and it.parent is holder and not it.is_final for it in below)
        is_bound = not holder.is_final or is_undoing or any(it.state == "cancelling" and not it.undoes for it in below)
        return not is_bound and not has_key(holder)

    def is_undone(self, task):
        return all(it.latest.state == "success" for it in self.below(task) if it.undoes)

    def is_resumable(self, task):
        """A child of a workflow that has ended with undos is resumed only with that workflow."""
        if task.parent and not task.undoes and task.parent.has_failed and task.parent.has_had_undos:
            return False
        return task.has_failed and self.is_at_rest(task) and self.is_undone(task)

    def run_again(self, task, parent=None):
        """A success is reused. An undo that is resumed by itself queues for its workflow's key."""
        task.resumed = Task(
            parent=parent,
            program=task.program,
            key=task.key or (task.parent.key if task.undoes and task.parent else None),
            reuses=task.outcome if task.state == "success" else None,
            undoes=task.undoes,
            entries={index: replace(entry) for index, entry in task.entries.items() if task.state != "success"},
            step_names=dict(task.step_names),
            carries="resume",
        )
        if task.state != "success" and (task.is_cancelled or task.outcome == LOST) and not task.carries:
            for index in task.last_failures():  # the body may never have got them
                task.resumed.entries[index].ended_run = True
        return self.add(task.resumed)
