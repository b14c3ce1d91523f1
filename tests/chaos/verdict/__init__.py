"""The rules that a run's record must meet. Each yields its problems."""

from tests.chaos import workload
from tests.chaos.verdict import canvas, costs, joins, tasks

RULES = (
    *(tasks.check, tasks.unfinished, tasks.outcomes, tasks.doubled, tasks.stale, tasks.cancelled, tasks.keys),
    *(costs.reruns, costs.recoveries, costs.time_limits),
    *(joins.merged, joins.late_branches, joins.undone, joins.undo_order),
    canvas.canvases,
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
    }
