"""A part of a workflow's call takes the outcome of an earlier one with the same name and arguments."""

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Kind, lineage
from vega_celery.lifecycle.jobs import Job
from vega_celery.lifecycle.offers import LENT, Likeness, digest_of
from vega_celery.lifecycle.states import State
from vega_celery.settle import runs, successors, waiting
from vega_celery.store import offers
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def takes_earlier_outcome(work: UnitOfWork, row: Row) -> bool:
    """`row` has all its arguments. If the earlier part has failed, this one resumes it, and so has yet to run."""
    if row.likeness in (None, LENT):
        return False
    fed = digest_of(work.blob(row, "input") or values.NONE) if row.takes_input else ""
    inherited = Likeness.load(row.likeness)
    likeness = inherited._replace(fed=fed)
    row.likeness = likeness.dump()
    if inherited.fed not in (None, fed):
        row.lineage = None  # it is another call than the one that it was to resume
        row.origin_id = None if row.kind == Kind.TASK else row.origin_id
    earlier = work.find(row.origin_id) if inherited == likeness else _take(work, row.offered_by, likeness)
    if earlier is None:
        return False
    earlier = _with_outcome(work, earlier)
    row.origin_id = earlier.id
    row.lineage = lineage(earlier.lineage, earlier.id, earlier.created_at)
    if earlier.state is State.SUCCESS:
        if not successors.are_owed(work, earlier):
            row.canvas = row.successors = None
        work.succeed(row, work.blob(earlier, "result"), "reused")
        row.finished_at = earlier.finished_at  # which decides a race as it was decided before
        if earlier.successors is not None or (earlier.doom_id is not None and earlier.has_children):
            work.defer(Job.RESTART, row, other_id=earlier.id)
    elif not earlier.is_final:
        row.canvas = row.successors = None
        if row.state is not State.PARKED_DEPS:
            work.move(row, State.PARKED_DEPS)
        waiting.follow(work, row, earlier)
    return earlier.state not in (State.ERROR, State.CANCELLED)


def _take(work: UnitOfWork, workflow_id: str | None, likeness: Likeness) -> Row | None:
    """Each offer is taken once. What is left of it tells the part's own call, should the body come to that."""
    workflow = work.find(workflow_id)
    while workflow is not None and (found := offers.first(work, runs.latest(work, workflow), likeness)):
        seq, offer = found
        offers.change(work, seq, call=LENT)
        part = work.find(offer.part_id)
        earlier = None if part is None else runs.latest(work, part)
        if earlier is not None and not earlier.spent and earlier.likeness != LENT:
            earlier.likeness = LENT
            return earlier
    return None


def _with_outcome(work: UnitOfWork, part: Row) -> Row:
    """A part that ended before it was admitted may stand for a success that it was to reuse."""
    earlier = part
    while earlier.is_final and earlier.state is not State.SUCCESS and earlier.attempt == 0:
        origin = work.find(earlier.origin_id)
        if origin is None or earlier.lineage is None:
            return part
        earlier = origin
    is_own_outcome = earlier.kind == Kind.TASK or earlier.rule.runs_then
    return earlier if earlier.state is State.SUCCESS and is_own_outcome and not earlier.spent else part
