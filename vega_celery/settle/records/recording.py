"""Records a workflow's calls. Each record is fenced by the claim, and committed together with what its call did."""

from collections.abc import Callable

from vega_celery.lifecycle.states import CancelReason
from vega_celery.lifecycle.workflows import Call
from vega_celery.settle import cascade, runs
from vega_celery.store import rules, waits, workflows
from vega_celery.store.claims import Claim
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork

Change = Callable[[UnitOfWork, Row, Call], Call]
"""Does what a call of the workflow in this row asks for, and returns the call with its answer."""


def record(work: UnitOfWork, claim: Claim, call: Call, change: Change | None) -> tuple[Call, CancelReason | None]:
    """Returns the call as it is stored, and the reason if the workflow has been cancelled."""
    work.rows(filter(None, [claim.id, call.target]))
    row = runs.claimed(work, claim)
    cascade.catch_up(work, row)
    stored = workflows.one(work, row, call.number) if call.number < (row.calls or 0) else None
    # A call that has its answer was committed before, and the reply was lost.
    if stored is not None and stored.is_answered:
        call = stored
    else:
        call = call if change is None else change(work, row, stored or call)
        # A wait that is asked again, and still has no answer, is no progress.
        if stored is None or call.is_answered:
            call = _write(work, row, call)
    return call, None if row.reason is None else CancelReason(row.reason)


def _write(work: UnitOfWork, row: Row, call: Call) -> Call:
    if call.at is None:
        call = call._replace(at=work.now - (call.took or 0))
    if target := work.find(call.target):
        waits.use(work, row, target)
    workflows.write(work, row, call)
    row.set(rules.recorded(row, call.number, call.undo is not None, call.is_progress))
    return call
