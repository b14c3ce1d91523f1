"""What is known after a run: the store, what the bodies wrote down, what was asked for, and what was broken when."""

import json
from collections import defaultdict
from datetime import datetime

from tests.chaos import workload
from tests.chaos.workflows.record import WorkflowRecord
from vega_celery.runtime import codec

FINAL = ("success", "error", "cancelled")
_COLUMNS = """
    id, name, kind, state, reason, cause_id, attempt, recoveries, result, error, parent_id, root_id, role, branch,
    origin_id, worker, created_at, started_at, finished_at, epoch, is_held, fair_key, throttle_key
"""


def clock(at):
    """As in the workers' logs."""
    return f"{datetime.fromtimestamp(at):%H:%M:%S.%f}"[:-3]


def described(fault):
    return f"{fault.kind}{f' of {fault.worker}' if fault.worker else ''} until {clock(fault.ended)}"


class Record:
    def __init__(self, site, caller, faults, pauses):
        self.site, self.faults, self.lease = site, faults, caller.lease
        self.pauses, self.flow_left = pauses, caller.flow_left()
        self.roots, self.canvases = caller.roots, caller.canvases
        self.cancels = caller.cancels | caller.workflows.cancels
        tops = [*self.roots.values(), *self.canvases.values()]
        self.specs = {spec["path"]: spec for top in tops for spec in workload.walk(top)}
        self.rows = {row.id: row for row in site.sql(f"SELECT {_COLUMNS} FROM vega_tasks")}
        self.events, self.children = defaultdict(list), defaultdict(list)
        for event in site.sql("SELECT task_id, what, reason, attempt, at FROM vega_events ORDER BY seq"):
            self.events[event.task_id].append(event)
        for row in self.rows.values():
            self.children[row.parent_id].append(row)
        self.runs = {}  # by task, oldest first. A run that was killed has no `ended`.
        self.added = defaultdict(list)  # by open join, each `add` that returned
        self._read_files()
        self.timed_out = [row for row in self.rows.values() if _has_timed_out(row)]
        self.workflows = WorkflowRecord(self, caller.workflows)

    def _read_files(self):
        for file in (self.site.folder / "probe").glob("*.jsonl"):
            for line in map(json.loads, file.read_text().split("\n")[:-1]):
                if line["what"] == "begin":
                    self.runs.setdefault(line["id"], []).append(line)
                elif line["what"] == "added":
                    self.added[line["join"]].append(line)
                else:
                    self.runs[line["id"]][-1] |= {"ended": line["at"], "raised": line["raised"]}
        for own in self.runs.values():
            own.sort(key=lambda run: run["attempt"])

    def value(self, task_id):
        return codec.decode(self.rows[task_id].result, None)

    def had_backup(self, task_id):
        return any(event.what == "task:backup" for event in self.events[task_id])

    def run_of(self, task_id, attempt):
        return next((run for run in self.runs.get(task_id, ()) if run["attempt"] == attempt), None)

    def below(self, task_id):
        for child in self.children[task_id]:
            yield child
            yield from self.below(child.id)

    def joins(self):
        """Each join that a body made, with its spec."""
        for task_id, runs in self.runs.items():
            yield from ((it, self.specs[runs[0]["path"]]) for it in self.children[task_id] if it.kind == "join")

    def branches(self, join):
        return sorted((it for it in self.children[join.id] if it.role == "branch"), key=lambda it: it.branch)

    def was_hit(self, kinds, worker, since, until):
        """Whether a fault of these kinds could act on the worker, or with None on any, at some time in the span."""
        # A thawed worker acts on timers that ran out meanwhile. One with silent connections may be taken for dead,
        # and from then on must claim nothing until it has reported.
        lingers = {"freeze": self.lease / 2, "silence": 2 * self.lease}
        return any(
            it.began <= until and it.ended + lingers.get(it.kind, 0.5) >= since
            for it in self.faults
            if it.kind in kinds and worker in (None, it.worker)
        )

    def story(self, task_id):
        """The task's events and runs, with the faults around its claims, one to a line."""
        lines = self._history(task_id)
        moves = [it for it in self.events[task_id] if ":" not in it.what or it.what.startswith("parked")]
        ends = [*(it.at for it in moves[1:]), float("inf")]
        spans = [(move.at, end) for move, end in zip(moves, ends, strict=False) if move.what == "running"]
        near = [it for it in self.faults if any(it.began <= b + 1 and it.ended >= a - self.lease for a, b in spans)]
        lines += [(it.began, f"FAULT {described(it)}") for it in near[:12]]
        return "".join(f"\n    {clock(at)} {text}" for at, text in sorted(lines, key=lambda line: line[0]))

    def _history(self, task_id):
        lines = [(it.at, f"{it.what} {it.reason or ''}".strip()) for it in self.events[task_id][:20]]
        for run in self.runs.get(task_id, ()):
            lines.append((run["at"], f"attempt {run['attempt']} of {run['path']} began on {run['worker']}"))
            if "ended" in run:
                lines.append((run["ended"], f"attempt {run['attempt']} raised {run['raised'] or 'nothing'}"))
        return lines

    def save(self, problems):
        """The store goes with its server, so this keeps what a search for a cause needs."""
        (self.site.folder / "problems.txt").write_text("".join(f"{problem}\n" for problem in problems))
        faults = sorted(self.faults, key=lambda it: it.began)
        (self.site.folder / "faults.txt").write_text("".join(f"{clock(it.began)} {described(it)}\n" for it in faults))
        with open(self.site.folder / "tasks.txt", "w") as file:
            for row in self.rows.values():
                history = "; ".join(f"{clock(at)} {text}" for at, text in sorted(self._history(row.id)))
                place = f"root={row.root_id} parent={row.parent_id} {row.role}={row.branch} worker={row.worker}"
                file.write(
                    f"{row.id} {row.name} {row.state} {place}: {history} {bytes(row.error or b'')[:300] or ''}\n"
                )


def _has_timed_out(row):
    """By its own limit, hard or soft. A row that ends with another's error has a cause."""
    return row.state == "error" and row.cause_id is None and b"TimeLimitExceeded" in row.error
