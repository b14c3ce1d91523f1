"""A workflow ends as its calls dictate, gets true answers, and gets the same ones in each replay."""

from collections import defaultdict
from itertools import pairwise

from tests.chaos.verdict.undos import in_turn

_PLANNED = (None, "Parked", "Retry", "Broken", "JoinFailed")
_UNDO_HAS_FAILED = "is error, so resume that first"
"""A retry may not start a child again while one of that child's undos stands failed."""


def endings(record):
    flows = record.workflows
    for row in record.rows.values():
        if row.is_held:
            yield f"{row.id} is held: {bytes(row.error)[:400]}{record.story(row.id)}"
        elif flows.has(row) and row.state == "error" and not _is_planned(bytes(row.error).decode()):
            yield f"{row.id} ({row.name}) failed with {bytes(row.error)[:400]}{record.story(row.id)}"
    for act in flows.acts:
        is_stopped = act.raised == "Aborted" and record.rows[act.id].reason
        is_lost = act.was_hit and act.raised in ("Aborted", "SystemExit", "nothing yet")
        if act.raised not in _PLANNED and _UNDO_HAS_FAILED not in act.error and not is_stopped and not is_lost:
            yield f"{act} raised {act.raised}: {act.error}{record.story(act.id)}"
    for run_id in flows.caller.followed:
        yield f"{run_id} is {record.rows[run_id].state}, and neither succeeded nor let itself be resumed"


def _is_planned(error):
    return "Broken" in error or _UNDO_HAS_FAILED in error


def replays(record):
    longest = {}
    for stretch in record.workflows.stretches:
        answers = [(line["path"], line["how"], line["answer"]) for line in stretch.answers]
        earlier = longest.setdefault(stretch.life, answers)
        if differs := next(((a, b) for a, b in zip(earlier, answers, strict=False) if a != b), None):
            yield f"{stretch} got {differs[1]} in place of {differs[0]}{record.story(stretch.id)}"
        longest[stretch.life] = max(earlier, answers, key=len)


def answers(record):
    """A value is that of the call's own effect, which has not been undone. A promise gives its first decision."""
    flows = record.workflows
    yield from (f"promise {name} was decided twice" for name in flows.caller.second_winners)
    for stretch, line in _answers(flows, "value", "error"):
        spec, answer = flows.specs[line["path"]], line["answer"]
        if spec["kind"] == "promise":
            is_right = (line["how"], answer) == ("error" if spec["rejects"] else "value", [spec["path"]])
        elif line["how"] == "error":
            is_right = f"{answer[0]}.".startswith(f"{spec['path']}.")
        else:
            is_right = _stands(flows, answer, spec, stretch)
        if not is_right:
            yield f"{stretch} got the {line['how']} {answer} from {spec['path']}{record.story(stretch.id)}"
    for act in flows.of_kind("join"):
        merged, branches = act.details["merged"], flows.specs[act.path]["calls"]
        pairs = zip(merged, branches, strict=False)
        if len(merged) != len(branches) or not all(_stands(flows, value, spec, act) for value, spec in pairs):
            yield f"{act} was given {merged}{record.story(act.id)}"


def _stands(flows, value, spec, receiver):
    act = flows.author_of(value)
    return act and act.path == spec["path"] and not act.raised and not flows.undo_of(act, before=receiver.claimed)


def timers(record):
    """No sleep or timeout ends early, and no wait times out on a promise that was decided before the wait began."""
    flows = record.workflows
    for stretch, line in _answers(flows, "timeout", "slept"):
        spec, arrived = flows.specs[line["path"]], flows.arrivals[line["path"]]
        if line["at"] - arrived < (spec.get("timeout") or spec["seconds"]):
            yield f"{stretch} left {spec['path']} after {line['at'] - arrived:.3f} s{record.story(stretch.id)}"
        if flows.caller.decisions.get(spec["path"], arrived) < arrived:
            yield f"{stretch} timed out on {spec['path']}, which had been decided{record.story(stretch.id)}"


def _answers(flows, *hows):
    return ((stretch, line) for stretch in flows.stretches for line in stretch.answers if line["how"] in hows)


def workflow_keys(record):
    """A run has its key from its first stretch to the end of its last undo, also while it is parked."""
    flows, turns, spans = record.workflows, in_turn(record), defaultdict(list)
    for path, runs in flows.caller.runs.items():
        for run_id in runs if (key := flows.specs[path]["key"]) else ():
            own = [*flows.by_id[run_id], *(attempts[-1] for attempts in turns.get(run_id, ()))]
            if own:
                ends = [act.claimed if act.was_hit else act.ended or act.at for act in own]
                spans[key].append((own[0].claimed, max(ends), run_id))
    for key, held in spans.items():
        for (_, ended, one), (began, _, other) in pairwise(sorted(held)):
            if began < ended:
                yield f"{other} began while {one} had {key}{record.story(one)}\n  and then:{record.story(other)}"
