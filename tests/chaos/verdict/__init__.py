"""The rules that a run's record must meet. Each yields its problems."""

from tests.chaos import workload
from tests.chaos.verdict import canvas, costs, effects, flow, joins, tasks, undos, workflows

RULES = (
    *(tasks.check, tasks.unfinished, tasks.outcomes, tasks.doubled, tasks.stale, tasks.cancelled, tasks.keys),
    *(costs.reruns, costs.recoveries, costs.time_limits),
    *(joins.merged, joins.late_branches, joins.undone, joins.undo_order),
    canvas.canvases,
    *(flow.throttles, flow.pauses, flow.flow_keys, flow.lines),
    *(workflows.endings, workflows.replays, workflows.answers, workflows.timers, workflows.workflow_keys),
    *(effects.effects, effects.step_ids, effects.complete),
    *(undos.undos, undos.undo_turns),
)


def problems(record):
    """Each begins with its rule's name."""
    return [f"{rule.__name__}: {problem}" for rule in RULES for problem in rule(record)]


def work_met(record):
    """How often the run reached each of the rarer cases."""
    made = list(record.joins())
    maps = [spec["branches"] for _, spec in made if spec["kind"] == "map"]
    late = [join for join, spec in made if "waits_after" in spec]
    shapes = [spec["shape"] for spec in record.canvases.values()]
    return {
        "keyed maps": sum("domain" in items[0] for items in maps),
        "huge maps": sum(len(items) >= workload.HUGE[0] for items in maps),
        "chains": shapes.count("chain"),
        "chords": len(shapes) - shapes.count("chain"),
        "open joins that fired at a deadline": sum(join.id in record.runs for join in late),
        "open joins that failed at a deadline": sum(join.state == "error" for join in late),
        "nested compensations": sum(1 for _ in joins.nested_compensations(record)),
        "tasks with a time limit": sum(runs[0]["is_limited"] for runs in record.runs.values()),
        **flow.met(record),
    }


def workflows_met(record):
    """What the workflows did, by their bodies' own record."""
    flows = record.workflows
    answers = {(line["path"], line["how"]) for it in flows.stretches for line in it.answers}
    return {
        "workflows": len({it.path for it in flows.stretches}),
        "steps": len(flows.of_kind("step")),
        "steps repeated after a fault": sum(
            not flows.counts(act) for act, _ in effects.repeats(flows) if act.kind == "step"
        ),
        "parks": sum(it.raised == "Parked" for it in flows.stretches),
        "undos": len(flows.of_kind("undo")),
        "timeouts": sum(how == "timeout" for _, how in answers),
        "promises": len(flows.caller.decisions),
        "retries": sum(it.raised == "Retry" for it in flows.stretches),
        "cancelled runs": len(flows.caller.cancels),
        "resumed runs": sum(len(runs) - 1 for runs in flows.caller.runs.values()),
    }
