"""Each step and task of a workflow has its effect once."""

from itertools import pairwise

from tests.chaos.workflows import workload


def repeats(flows):
    for acts in flows.by_path.values():
        yield from pairwise(act for act in acts if act.kind != "workflow")


def effects(record):
    flows = record.workflows
    for act, again in repeats(flows):
        if problem := _wrong_with_repeat(flows, act, again):
            yield f"{act} {problem}, and ran again as {again}{record.story(act.id)}"


def _wrong_with_repeat(flows, act, again):
    if undo := flows.undo_of(act, before=again.claimed):
        return "was still being undone" if undo.ended > again.at else None
    if not flows.counts(act):
        return None
    if act.raised is None:
        return "succeeded"
    if flows.was_caught(act):
        return "had a failure that its workflow went on from"
    # Only a recorded outcome bars a repeat, and these two interrupt a step before it has one.
    is_interrupted = act.was_hit and act.raised in ("Aborted", "SystemExit")
    return (
        f"raised {act.raised}, with no retry or resume since" if act.life == again.life and not is_interrupted else None
    )


def step_ids(record):
    """A step keeps its id until it is undone, and then gets one that no step has had."""
    flows, first_with = record.workflows, {}
    for act in flows.of_kind("step"):
        if (first := first_with.setdefault(act.details["step_id"], act)).path != act.path:
            yield f"{act} has the id of {first}"
    for act, again in (pair for pair in repeats(flows) if pair[0].kind == "step"):
        step_id = again.details["step_id"]
        if flows.undo_of(act, before=again.claimed):
            if first_with[step_id] is not again:
                yield f"{act} was undone, and {again} has the id of {first_with[step_id]}"
        elif step_id != act.details["step_id"]:
            yield f"{act} was not undone, and {again} has another id{record.story(act.id)}"


def complete(record):
    """When a workflow has succeeded, all that it needs has been done and not undone, in whichever run."""
    flows = record.workflows
    for path, (*_, last) in flows.caller.runs.items():
        if flows.run_succeeded(last) and last not in record.cancels:
            for spec in workload.needed(flows.specs[path]):
                if not any(flows.has_succeeded(it) and not flows.undo_of(it) for it in flows.by_path[spec["path"]]):
                    yield f"{last} succeeded without the {spec['kind']} {spec['path']}{record.story(last)}"
