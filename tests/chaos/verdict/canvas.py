"""Celery's own chains and chords: each step runs as one task, in order, with the right value, and none hangs."""

from collections import defaultdict

from celery import states


def canvases(record):
    ran_as = defaultdict(list)
    for task_id, runs in record.runs.items():
        ran_as[runs[0]["path"]].append(task_id)
    for path, spec in record.canvases.items():
        if problem := next(_problems(record, spec["stages"], ran_as), None):
            yield f"{path} ({spec['shape']}): {problem}"


def _problems(record, stages, ran_as):
    """Only the first is of use, since it explains the others."""
    told = record.site.app.backend.get_task_meta(stages[-1][0]["path"])
    ending = f"the result backend has {told['status']} {str(told['result'])[:200]}"
    before, is_stopped = [], False
    for stage in stages:
        for step in stage:
            path = step["path"]
            if ran_as[path] not in ([], [path]):
                yield f"{path} ran as {ran_as[path]}"
            elif is_stopped and ran_as[path]:
                yield f"{path} ran after a step had failed or been cancelled{record.story(path)}"
            elif not is_stopped and path not in record.rows:
                last = max(before, key=lambda row: row.finished_at, default=None)
                yield f"{path} was never started, and {ending}{record.story(last.id) if last else ''}"
            elif not is_stopped:
                yield from _step_problems(record, step, before)
        before = [record.rows[step["path"]] for step in stage] if not is_stopped else []
        is_stopped = is_stopped or any(row.state != "success" or row.reason for row in before)
    if not is_stopped and (told["status"], told["result"]) != (states.SUCCESS, record.value(before[0].id)):
        yield f"it succeeded, and {ending}{record.story(before[0].id)}"
    if is_stopped and told["status"] not in states.PROPAGATE_STATES and not (before and before[0].state == "success"):
        yield f"a step failed or was cancelled, and {ending}"


def _step_problems(record, step, before):
    row = record.rows[step["path"]]
    values = [record.value(it.id) for it in before]
    right = values if len(values) > 1 else next(iter(values), None)
    for run in record.runs.get(row.id, ()):
        if run["given"] != right:
            yield f"{row.id} was given {run['given']}, not {right}{record.story(row.id)}"
        if early := [it.id for it in before if it.finished_at > run["at"]]:
            yield f"{row.id} began before {early} had ended{record.story(row.id)}"
    is_disturbed = row.id in record.cancels or any(it.id == row.id for it in record.timed_out)
    if not is_disturbed and (row.state, row.reason) != ("error" if step["fails"] else "success", None):
        yield f"{row.id} is {row.state}: {bytes(row.error or b'')[:200] or row.reason}{record.story(row.id)}"
