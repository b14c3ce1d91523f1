"""A part of a workflow's join takes the outcome of an earlier one with the same name and arguments."""

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import lineage
from vega_celery.lifecycle.jobs import Job
from vega_celery.lifecycle.offers import LENT, Likeness, digest_of
from vega_celery.lifecycle.states import State
from vega_celery.settle import runs, waiting
from vega_celery.store import offers
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def takes_earlier_outcome(work: UnitOfWork, row: Row) -> bool:
    """`row` has all its arguments. If the earlier part has failed, this one resumes it, and so has yet to run."""
    if row.likeness in (None, LENT):
        return False
    fed = digest_of(work.blob(row, "input") or values.NONE) if row.takes_input else ""
    likeness = Likeness.load(row.likeness)._replace(fed=fed)
    if likeness.dump() == row.likeness:
        return False  # it resumes such a part already
    row.likeness = likeness.dump()
    earlier = _take(work, row.offered_by, likeness)
    if earlier is None:
        return False
    row.origin_id = earlier.id
    row.lineage = lineage(earlier.lineage, earlier.id, earlier.created_at)
    if earlier.state is State.SUCCESS:
        row.canvas = None
        work.succeed(row, work.blob(earlier, "result"), "reused")
        row.finished_at = earlier.finished_at  # which decides a race as it was decided before
        if earlier.doom_id is not None and earlier.has_children:
            work.defer(Job.RESTART, row, other_id=earlier.id)
    elif not earlier.is_final:
        row.canvas = None
        if row.state is not State.PARKED_DEPS:
            work.move(row, State.PARKED_DEPS)
        waiting.follow(work, row, earlier)
    return earlier.state not in (State.ERROR, State.CANCELLED)


def _take(work: UnitOfWork, workflow_id: str | None, likeness: Likeness) -> Row | None:
    """Each offer is taken once. What is left of it tells the part's own join, should the body come to that."""
    workflow = work.find(workflow_id)
    while workflow is not None and (found := offers.first(work, runs.latest(work, workflow), likeness)):
        seq, offer = found
        part = work.find(offer.part_id)
        if part is not None and not (earlier := runs.latest(work, part)).spent:
            offers.change(work, seq, call=LENT)
            earlier.likeness = LENT
            return earlier
        offers.remove(work, seq)
    return None
