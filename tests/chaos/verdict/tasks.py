"""No task is lost, stuck, doubled or wrong."""

from collections import Counter, defaultdict

from tests.chaos import workload
from tests.chaos.record import FINAL


def check(record):
    return record.site.vega.check()


def unfinished(record):
    yield from (f"{task_id} was accepted and is gone" for task_id in record.roots if task_id not in record.rows)
    for row in record.rows.values():
        if row.state not in FINAL:
            yield f"{row.id} ({row.name}, in {row.root_id}) is {row.state}{record.story(row.id)}"


def outcomes(record):
    """A time limit that ran out is judged by a rule of its own."""
    disturbed = {*record.cancels, *(row.root_id for row in record.timed_out)}
    for task_id, spec in record.roots.items():
        row, expected = record.rows.get(task_id), {True: "success", False: "error"}.get(workload.succeeds(spec))
        if row and expected and task_id not in disturbed and row.state != expected:
            error = repr(record.site.vega.handle(task_id).snapshot().error)[:300]
            yield f"{task_id} ({spec.get('rule', 'a task')}) is {row.state}, not {expected}: {error}"


def doubled(record):
    """A workflow's retry may start a task again, which `effects` judges."""
    rows = (row for row in map(record.rows.get, record.runs) if not record.workflows.has(row))
    tasks = Counter((row.root_id, record.runs[row.id][0]["path"]) for row in rows)
    yield from (f"{path} ran as {count} tasks in {root_id}" for (root_id, path), count in tasks.items() if count > 1)
    for task_id, runs in record.runs.items():
        if len({run["attempt"] for run in runs}) < len(runs):
            yield f"{task_id} ran twice on one claim{record.story(task_id)}"
    for task_id, events in list(record.events.items()):
        if _dispatches(events) > 1:
            yield f"{task_id} was dispatched twice{record.story(task_id)}"
        if sum(it.what in FINAL for it in events) > 1:
            yield f"{task_id} ended twice{record.story(task_id)}"
    for row in record.rows.values():
        earlier = record.rows.get(row.origin_id)
        if earlier and earlier.state == "success" and row.id in record.runs and row.kind == "task":
            yield f"{row.id} did again what {earlier.id} had done"


def _dispatches(events):
    """A task that flow control took out of the queue comes back without being dispatched again."""
    moves = [it for it in events if it.what in ("running", "queued") or it.what.startswith("parked")]
    path = [it.what for it in moves]
    queued = (at for at, it in enumerate(moves) if it.what == "queued" and it.reason is None)
    return sum(path[:at][-2:] != ["queued", "parked:coordinator"] for at in queued)


def stale(record):
    """A stored result comes from a run that really finished, and that still had its claim."""
    for row in record.rows.values():
        if row.state == "success" and not record.workflows.has(row) and (value := record.value(row.id)):
            _, author, attempt = value
            run = record.run_of(author, attempt)
            if run is None or "ended" not in run or run["raised"]:
                yield f"{row.id} has a result that no run gave{record.story(author)}"
            elif attempt != record.rows[author].attempt and not record.had_backup(author):
                yield f"{author} has the result of attempt {attempt}, which had been replaced{record.story(author)}"


def cancelled(record):
    for task_id, runs in record.runs.items():
        row = record.rows[task_id]
        claimed = {it.attempt: it.at for it in record.events[task_id] if it.what in ("running", "task:backup")}
        for run in runs:
            if run["attempt"] not in claimed:
                yield f"{task_id} ran with no claim{record.story(task_id)}"
            elif row.role != "undo" and (late := claimed[run["attempt"]] - record.cancels.get(row.root_id, 1e18)) > 0:
                yield f"{task_id} was claimed {late:.3f} s after the cancel of {row.root_id}{record.story(task_id)}"


def keys(record):
    """A body that was cut off may outlast its claim, and one that is told to exit writes its end late."""
    by_key = defaultdict(list)
    for run in (run for runs in record.runs.values() for run in runs if run.get("key") and "ended" in run):
        was_cut_off = record.was_hit(("freeze", "silence"), run["worker"], run["ended"] - 3, run["ended"])
        if not was_cut_off and run["raised"] != "SystemExit":
            by_key[run["key"]] += [(run["at"], 1, run["id"]), (run["ended"], -1, run["id"])]
    for key, edges in by_key.items():
        inside = Counter()
        for _, change, task_id in sorted(edges):
            inside[task_id] += change
            if inside.total() > int(key[len("limit")]):
                yield f"{list(+inside)} held {key} at once{record.story(task_id)}"
