"""What the workflows' bodies wrote down. The store adds when each claim began and ended, and the shape of the trees."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from tests.chaos.faults import INTERRUPTIONS
from tests.chaos.workflows import bodies, workload

_STILL_CLAIMED = ("running", "cancelling")


@dataclass
class Act:
    """One execution of a step, a task, a join's `then` or an undo; or one stretch of a workflow."""

    path: str
    id: str
    epoch: int
    at: float
    kind: str
    worker: str
    retries: int
    details: dict
    claimed: float = 0  # acts are ordered by this, since a frozen worker can act after its successor
    was_hit: bool = False  # by a fault that can take its claim, while it had that claim
    ended: float | None = None
    raised: str | None = "nothing yet"
    error: str = ""
    answers: list = field(default_factory=list)  # of a stretch

    @property
    def value(self):
        return [self.path, self.id, self.epoch]

    @property
    def life(self):
        """A retry and a resume each begin another."""
        return self.id, self.retries

    def __str__(self):
        return f"{self.kind} {self.path} (claim {self.epoch} of {self.id})"


class WorkflowRecord:
    def __init__(self, record, caller):
        self._record, self.caller = record, caller
        self.specs = {spec["path"]: spec for root in caller.roots.values() for spec in workload.walk(root)}
        self.arrivals = {}  # by path, when a body first came to the wait or the sleep
        self._by_value = {}
        self._read_files()
        self.acts = sorted(self._by_value.values(), key=lambda act: (act.claimed, act.at))
        self.by_path, self.by_id, self.undos = defaultdict(list), defaultdict(list), defaultdict(list)
        for act in self.acts:
            self.by_id[act.id].append(act)
            (self.undos[act.details["undoes"]] if act.kind == "undo" else self.by_path[act.path]).append(act)
        self.stretches = self.of_kind("workflow")
        given = [line for it in self.stretches for line in it.answers if line["how"] in ("value", "error")]
        self._witnessed = {tuple(line["answer"]) for line in given}
        self._witnessed |= {tuple(it.details["given"] or ()) for it in self.of_kind("undo")}
        self._caught = {tuple(line["answer"]) for it in self.stretches for line in self._gone_on_from(it)}

    def _read_files(self):
        stretches = {}
        for file in (self._record.site.folder / "probe").glob("*.workflows"):
            for line in map(json.loads, file.read_text().split("\n")[:-1]):
                what, value = line.pop("what"), (line["path"], line["id"], line["epoch"])
                if what == "begin":
                    own = [line.pop(name) for name in ("path", "id", "epoch", "at", "kind", "worker", "retries")]
                    act = self._by_value[value] = self._with_its_claim(Act(*own, line))
                    stretches.setdefault((act.id, act.epoch), act)
                elif what == "end":
                    act = self._by_value[value]
                    act.ended, act.raised, act.error = line["at"], line["raised"], line.get("error", "")
                elif what == "arrived":
                    self.arrivals[line["path"]] = min(line["at"], self.arrivals.get(line["path"], line["at"]))
                else:
                    stretches[line["id"], line["epoch"]].answers.append(line)

    def _with_its_claim(self, act):
        moves = [it for it in self._record.events[act.id] if not it.what.startswith(("task:", "join:"))]
        since = [index for index, move in enumerate(moves) if move.what == "running"][act.epoch - 1]
        until = next((move.at for move in moves[since:] if move.what not in _STILL_CLAIMED), float("inf"))
        act.claimed = moves[since].at
        act.was_hit = self._record.was_hit(INTERRUPTIONS, act.worker, act.claimed, until)
        return act

    def _gone_on_from(self, stretch):
        """The failures that the body caught. In a run that was cancelled, only those that it did some work after."""
        steps = [it for it in self.by_id[stretch.id] if it.epoch == stretch.epoch and it.kind == "step"]
        work = [it.at for it in steps if it.raised != "Broken" and not it.was_hit]
        work += [line["at"] for line in stretch.answers if line["how"] == "value"]
        last = max(work, default=0) if self._record.rows[stretch.id].reason else float("inf")
        return [line for line in stretch.answers if line.get("is_caught") and line["at"] < last]

    def of_kind(self, *kinds):
        return [act for act in self.acts if act.kind in kinds]

    def author_of(self, value):
        return self._by_value.get(tuple(value or ()))

    def counts(self, act):
        """Whether its outcome was recorded. Only a fault excuses one that was not, and then no body has seen it.

        None for a step that a fault has hit, and of which nothing more is known.
        """
        if tuple(act.value) in self._witnessed or not act.was_hit:
            return True
        if act.kind == "step":
            return None if act.ended else False
        row = self._record.rows[act.id]
        return row.epoch == act.epoch and row.state == ("error" if act.raised else "success")

    def has_succeeded(self, act):
        return act.raised is None and self.counts(act)

    def was_caught(self, act):
        """Whether a body has seen its failure, and gone on."""
        return tuple(act.value) in self._caught

    def run_succeeded(self, run_id):
        """A run that reuses an earlier one has no stretch."""
        stretches = [it for it in self.by_id[run_id] if it.kind == "workflow"]
        return any(map(self.has_succeeded, stretches)) if stretches else self._record.rows[run_id].state == "success"

    def owner(self, act):
        """The id of the run that made the call."""
        rows = self._record.rows
        row = rows[act.id if act.kind == "step" else rows[act.id].parent_id]
        while row.name != bodies.as_workflow.name:
            row = rows[row.parent_id]
        return row.id

    def undo_of(self, act, before=float("inf")):
        """The first undo that succeeded, of the act itself or of a join or a workflow that it was part of."""
        parts = act.path.split(".")
        around = [undo for end in range(2, len(parts)) for undo in self.undos[".".join(parts[:end])]]
        own = [undo for undo in self.undos[act.path] if undo.details["given"] == act.value]
        done = [it for it in own + around if act.claimed < it.claimed < before and self.has_succeeded(it)]
        return min(done, key=lambda undo: undo.claimed, default=None)

    def has(self, row):
        """Whether the row is a promise, or in the tree of a workflow or of one of its undos."""
        names = ("vega.promise", bodies.as_workflow.name, bodies.as_undo.name)
        return self._record.rows[row.root_id].name in names
