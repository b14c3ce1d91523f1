"""Holds the store against what the bodies wrote down, what was asked for, and what was broken when."""

import json
from collections import Counter, defaultdict
from itertools import pairwise

from tests.chaos import workload
from vega_celery.runtime import codec

FINAL = ("success", "error", "cancelled")


class Verdict:
    def __init__(self, site, roots, cancels, faults):
        """`roots` are specs by id. `cancels` says when each cancel had been committed."""
        self.site, self.roots, self.cancels, self.faults = site, roots, cancels, faults
        self.specs = {spec["path"]: spec for top in roots.values() for spec in workload.walk(top)}
        columns = "id, state, reason, attempt, result, parent_id, root_id, role, branch, origin_id, spent, kind"
        self.rows = {row.id: row for row in site.sql(f"SELECT {columns} FROM vega_tasks")}
        self.events, self.children = defaultdict(list), defaultdict(list)
        for event in site.sql("SELECT task_id, what, reason, attempt, at FROM vega_events ORDER BY seq"):
            self.events[event.task_id].append(event)
        for row in self.rows.values():
            self.children[row.parent_id].append(row)
        self.runs = self._read_runs()

    def problems(self):
        yield from (f"check: {finding}" for finding in self.site.vega.check())
        for name in ("unfinished", "outcomes", "doubled", "merged", "stale", "cancelled", "reruns", "keys", "undone"):
            yield from (f"{name}: {problem}" for problem in getattr(self, f"_{name}")())

    def _read_runs(self):
        """Each task's runs, oldest first. A run that was killed has no `ended`."""
        runs = defaultdict(list)
        for file in (self.site.folder / "probe").glob("*.jsonl"):
            for line in map(json.loads, file.read_text().split("\n")[:-1]):
                if line["what"] == "begin":
                    runs[line["id"]].append(line)
                else:
                    runs[line["id"]][-1] |= {"ended": line["at"], "raised": line["raised"]}
        return {task_id: sorted(own, key=lambda run: run["attempt"]) for task_id, own in runs.items()}

    def _value(self, task_id):
        return codec.decode(self.rows[task_id].result, None)

    def _had_backup(self, task_id):
        return any(event.what == "task:backup" for event in self.events[task_id])

    def _was_hit(self, run, until):
        """Whether the run's worker was killed or frozen, or lost a process, between its claim and `until`."""
        claims = [it.at for it in self.events[run["id"]] if it.attempt == run["attempt"]]
        since = min(claims, default=run["at"]) - 0.5
        return any(it.worker == run["worker"] and it.began <= until and it.ended >= since for it in self.faults)

    def _unfinished(self):
        yield from (f"{task_id} was accepted and is gone" for task_id in self.roots if task_id not in self.rows)
        yield from (f"{row.id} is {row.state}" for row in self.rows.values() if row.state not in FINAL)

    def _outcomes(self):
        for task_id, spec in self.roots.items():
            state, expected = self.rows[task_id].state, workload.succeeds(spec)
            if expected is not None and task_id not in self.cancels and state != ("success" if expected else "error"):
                yield f"{task_id} ended {state}: {self.site.vega.handle(task_id).snapshot().error!r}"

    def _doubled(self):
        tasks = Counter((self.rows[task_id].root_id, runs[0]["path"]) for task_id, runs in self.runs.items())
        yield from (f"{path} ran as {count} tasks" for (_, path), count in tasks.items() if count > 1)
        for task_id, runs in self.runs.items():
            if len({run["attempt"] for run in runs}) < len(runs):
                yield f"{task_id} ran twice on one claim"
        for task_id, events in self.events.items():
            if sum(it.what == "queued" and it.reason is None for it in events) > 1:
                yield f"{task_id} was dispatched twice"
            if sum(it.what in FINAL for it in events) > 1:
                yield f"{task_id} ended twice"
        for row in self.rows.values():
            earlier = self.rows.get(row.origin_id)
            if earlier and earlier.state == "success" and row.id in self.runs and row.kind == "task":
                yield f"{row.id} did again what {earlier.id} had done"

    def _merged(self):
        for join_id, runs in self.runs.items():
            path, _, role = runs[0]["path"].partition("/")
            if role != "then":
                continue
            spec = self.specs[path]
            branches = sorted((it for it in self.children[join_id] if it.role == "branch"), key=lambda it: it.branch)
            good = [it.state == "success" and it.reason is None for it in branches]
            values = [self._value(it.id) if ok else {"failure": it.id} for it, ok in zip(branches, good, strict=True)]
            for run in runs:
                merged = [run["merged"]] if spec["kind"] == "one" else run["merged"]
                if spec["need"]:
                    is_right = len(merged) == spec["need"] and merged == [it for it in values if it in merged]
                    is_right &= not any("failure" in it for it in merged)
                else:
                    tolerate = spec["rule"]["tolerate"]
                    is_right = merged == values and (tolerate == "all" or good.count(False) <= tolerate)
                asked = [it["path"] for it in spec["branches"]]
                in_place = len(values) == len(asked) or "deadline" in spec["rule"]
                in_place &= all(value[0] == it for value, it, ok in zip(values, asked, good, strict=False) if ok)
                if not is_right or not in_place or run["merged"] != runs[0]["merged"]:
                    yield f"{join_id} ({path}) was given {str(merged)[:300]}"

    def _stale(self):
        """A stored result comes from a run that really finished, and that still had its claim."""
        for row in self.rows.values():
            if row.state == "success" and (value := self._value(row.id)):
                _, author, attempt = value
                finished = [run for run in self.runs.get(author, ()) if "ended" in run and not run["raised"]]
                if attempt not in [run["attempt"] for run in finished]:
                    yield f"{row.id} has a result that no run gave"
                elif attempt != self.rows[author].attempt and not self._had_backup(author):
                    yield f"{author} has the result of attempt {attempt}, which attempt {row.attempt} had replaced"

    def _cancelled(self):
        for task_id, runs in self.runs.items():
            row = self.rows[task_id]
            claimed = {it.attempt: it.at for it in self.events[task_id] if it.what in ("running", "task:backup")}
            for run in runs:
                if run["attempt"] not in claimed:
                    yield f"{task_id} ran with no claim"
                elif row.role != "undo" and claimed[run["attempt"]] > self.cancels.get(row.root_id, float("inf")):
                    yield f"{task_id} was claimed after its tree's cancel"

    def _reruns(self):
        for task_id, runs in self.runs.items():
            for run, again in pairwise(runs):
                is_meant = run.get("raised") == "Retry" or self._had_backup(task_id)
                if not is_meant and not self._was_hit(run, again["at"]):
                    yield f"{task_id} ran again after attempt {run['attempt']} on {run['worker']}, for no reason"

    def _keys(self):
        by_key = defaultdict(list)
        for run in (run for runs in self.runs.values() for run in runs):
            was_frozen = any(
                it.kind == "freeze" and it.worker == run["worker"] and it.began <= run.get("ended", 0) <= it.ended + 5
                for it in self.faults
            )
            if run.get("key") and "ended" in run and not was_frozen:
                by_key[run["key"]] += [(run["at"], 1, run["id"]), (run["ended"], -1, run["id"])]
        for key, edges in by_key.items():
            inside = 0
            for _, change, task_id in sorted(edges):
                inside += change
                if inside > int(key[len("limit")]):
                    yield f"{task_id} ran beside another holder of {key}"

    def _undone(self):
        for task_id, runs in self.runs.items():
            spec = self.specs.get(runs[0]["path"], {})
            for join in (it for it in self.children[task_id] if it.kind == "join" and spec.get("compensates")):
                below = self.children[join.id]
                began = any(self._began(it) for it in below if it.role != "undo")
                undone = [it for it in below if it.role == "undo" and it.state == "success" and it.id in self.runs]
                if len(undone) != (began and join.state != "success"):
                    yield f"{join.id} ended {join.state}, and was compensated {len(undone)} times"

    def _began(self, row):
        return bool(row.attempt) or row.state == "success"
