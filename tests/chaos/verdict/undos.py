"""Each undo that a workflow owes runs once, with its call's value, and in its turn."""

from collections import defaultdict
from itertools import pairwise

from tests.chaos.workflows import workload


def undos(record):
    """`reruns` judges the attempts of one undo task. Another task may follow only one that has failed."""
    flows = record.workflows
    for undo in flows.of_kind("undo"):
        act, run_id = flows.author_of(undo.details["given"]), undo.details["run_id"]
        if act is None or act.path != undo.details["undoes"] or act.raised or flows.owner(act) != run_id:
            yield f"{undo} of run {run_id} was given {undo.details['given']}"
        if flows.run_succeeded(run_id):
            yield f"{undo} ran though {run_id} succeeded{record.story(run_id)}"
    for act in flows.of_kind("step", "task", "join", "workflow"):
        if flows.specs[act.path].get("undo") and flows.has_succeeded(act) and not flows.run_succeeded(flows.owner(act)):
            last_attempts = {it.id: it for it in flows.undos[act.path] if it.details["given"] == act.value}
            endings = [it.raised for it in last_attempts.values()]
            if endings != ["Broken"] * (len(endings) - 1) + [None]:
                found = f"its undos raised {endings}" if endings else "it was never undone"
                yield f"{act} succeeded, its workflow did not, and {found}{record.story(flows.owner(act))}"


def undo_turns(record):
    """After all else in the run, one at a time, and the latest call's first. A resumed undo has no turn."""
    flows = record.workflows
    for run_id, turns in in_turn(record).items():
        spec = flows.specs[flows.by_id[run_id][0].path]
        made = [it["path"] for it in workload.walk(spec)]
        undone = [attempts[0].details["undoes"] for attempts in turns]
        if undone != sorted(undone, key=made.index, reverse=True):
            yield f"{run_id} undid its calls in the order {undone}"
        for earlier, later in pairwise(turns):
            if (earlier[-1].ended or float("inf")) > later[0].at:
                yield f"{later[0]} began before {earlier[-1]} had ended{record.story(earlier[-1].id)}"
        own = {attempts[0].id for attempts in turns}
        for act in (act for row in (record.rows[run_id], *record.below(run_id)) for act in flows.by_id[row.id]):
            if act.id not in own and not act.was_hit and (act.ended or float("inf")) > turns[0][0].at:
                yield f"{turns[0][0]} began before {act} had ended{record.story(act.id)}"


def in_turn(record):
    """By a run's id, the attempts of each undo that the run itself started, in the order in which those began."""
    by_run = defaultdict(dict)
    for undo in record.workflows.of_kind("undo"):
        if record.rows[undo.id].origin_id is None:
            by_run[undo.details["run_id"]].setdefault(undo.id, []).append(undo)
    return {run_id: list(turns.values()) for run_id, turns in by_run.items()}
