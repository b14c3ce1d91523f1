"""Finds the rows that stand for a task now: the live attempt's row, the latest run, and the top of a failure."""

from collections.abc import Callable
from typing import Any

from vega_celery.lifecycle.errors import ClaimLost
from vega_celery.lifecycle.states import UNSUCCESSFUL
from vega_celery.store.claims import Claim
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def claimed(work: UnitOfWork, claim: Claim) -> Row:
    """The claim's row. Raises `ClaimLost` if its attempt may no longer write."""
    row = work.find(claim.id)
    if row is None or not row.is_live(claim.epoch):
        raise ClaimLost(claim.id)
    return row


def latest(work: UnitOfWork, row: Row) -> Row:
    """The latest run that resumes the row, or else the row itself."""
    while newer := work.find(row.resumed_id):
        row = newer
    return row


def top_of(row: Any, find: Callable[[Any], Any]) -> Any:
    """The top of the row's unbroken line of unsuccessful ancestors. A resume from above does not run clean-up again."""
    while not row.spared and (parent := find(row.parent_id)) and parent.state in UNSUCCESSFUL:
        row = parent
    return row
